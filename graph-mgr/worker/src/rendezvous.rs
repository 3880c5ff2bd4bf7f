//! The rendezvous manager of a task.
//!
//! Receivers pull. A `_Send` leaves its tensor in the step's rendezvous, and a `_Recv` from another
//! task calls that task's `RecvTensor`, which may come before the step's own `RunGraph`.

use std::sync::{Arc, Weak};

use rondel_rendezvous::{Callback, Exchange, Key, Message, RendezvousMgr, Slots, Subscriber};
use rondel_status::{Result, Status};
use rondel_tensor::Tensor;
use tokio::task::AbortHandle;

use crate::peers::Peers;
use crate::proto::{RecvTensorRequest, RecvTensorResponse};
use crate::steps::{Steps, WorkerStep};
use crate::tasks::aside;
use crate::tensors;

/// Gives steps rendezvous that pull from one cluster's tasks.
pub struct GrpcRendezvousMgr {
    pub steps: Arc<Steps>,
    pub peers: Arc<Peers>,
}

impl RendezvousMgr<Tensor> for GrpcRendezvousMgr {
    /// `RunGraph` has begun the step. If it has ended since, nobody would clean it up again.
    fn open(&self, step: i64) -> Arc<dyn Exchange<Tensor>> {
        let state = self.steps.table.find_unless_ended(step);
        Arc::new(GrpcRendezvous { step, state, peers: self.peers.clone() })
    }

    fn clean_up(&self, step: i64) {
        self.steps.table.remove(step);
    }
}

struct GrpcRendezvous {
    step: i64,
    state: Arc<WorkerStep>,
    peers: Arc<Peers>,
}

impl GrpcRendezvous {
    /// Fetches a message into the local rendezvous, or aborts that.
    fn start_pull(&self, key: Key) -> AbortHandle {
        let step = self.step;
        let state = self.state.clone();
        let peers = self.peers.clone();
        let task = self.peers.tokio.spawn(async move {
            let pulled = pull(&peers, step, &key).await;
            if let Err(error) = pulled.and_then(|message| state.tensors.send(&key, message)) {
                state.tensors.abort(error);
            }
        });
        task.abort_handle()
    }
}

async fn pull(peers: &Peers, step: i64, key: &Key) -> Result<Message<Tensor>> {
    let source = key.source().parse()?;
    let request_id = peers.request_id();
    let request = RecvTensorRequest { step, key: key.to_string(), request_id };
    let response: RecvTensorResponse = peers.call(&source, "RecvTensor", &request).await?;
    if response.require_ack {
        peers.acknowledge(&source, request_id).await;
    }
    if response.is_dead {
        return Ok(Message { value: Tensor::vector::<f32>(&[]), is_dead: true });
    }
    aside(response.tensor.len(), move || tensors::decode(response.tensor)).await.map(Message::live)
}

impl Exchange<Tensor> for GrpcRendezvous {
    fn send(&self, key: &Key, message: Message<Tensor>) -> Result<()> {
        self.state.tensors.send(key, message)
    }

    fn try_recv(&self, key: &Key) -> Result<Option<Message<Tensor>>> {
        self.state.tensors.try_recv(key)
    }

    fn recv_then(&self, key: &Key, done: Callback<Tensor>) {
        if self.peers.is_local(key.source()) {
            return self.state.tensors.recv_then(key, done);
        }
        let pull = self.start_pull(key.clone());
        let arrived = move |message: Result<_>| {
            if message.is_err() {
                pull.abort();
            }
            done(message);
        };
        self.state.tensors.recv_then(key, Box::new(arrived));
    }

    fn subscribe(&self, slots: &Arc<Slots>, subscriber: Weak<dyn Subscriber<Tensor>>) -> bool {
        self.state.tensors.subscribe(slots, subscriber)
    }

    fn abort(&self, cause: Status) {
        self.state.tensors.abort(cause);
    }
}
