//! The steps of a task, and their rendezvous.
//!
//! Receivers pull. A `_Send` leaves its tensor in the step's rendezvous, and a `_Recv` from another
//! task calls that task's `RecvTensor`, which may come before the step's own `RunGraph`. A step
//! lasts until its `CleanupGraph`.

use std::collections::HashMap;
use std::sync::Arc;

use rondel_rendezvous::{Callback, Exchange, Key, Message, Rendezvous, StepTable};
use rondel_runtime::RemoteRendezvous;
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{CancelToken, Mutex, Pending};
use rondel_tensor::Tensor;
use tokio::task::AbortHandle;

use crate::peers::Peers;
use crate::proto::{RecvTensorRequest, RecvTensorResponse};
use crate::tensors;

/// A step that `RunGraph` has started.
#[derive(Default)]
pub struct Started {
    pub session: String,
    pub cancel: CancelToken,
    /// Ends the waits of its collectives.
    pub collectives: CancelToken,
    /// The end of a partial run, for its last call to await.
    pub partial: Mutex<Option<Pending<Result<Vec<Tensor>>>>>,
}

#[derive(Default)]
pub struct Steps {
    pub table: StepTable<Tensor>,
    started: Mutex<HashMap<i64, Arc<Started>>>,
}

impl Steps {
    /// The record of a step, and whether it is new.
    pub fn start(&self, id: i64, session: &str) -> Result<(Arc<Started>, bool)> {
        let mut started = self.started.lock();
        let mut is_new = false;
        let step = started.entry(id).or_insert_with(|| {
            is_new = true;
            Arc::new(Started { session: session.into(), ..Started::default() })
        });
        ensure!(step.session == session, Aborted, "another session is running step {id}");
        Ok((step.clone(), is_new))
    }

    pub fn find(&self, id: i64) -> Result<Arc<Started>> {
        self.started.lock().get(&id).cloned().ok_or_else(|| status!(Aborted, "Cleanup {id}"))
    }

    /// The rendezvous in which a started step runs. If its end came first, that is an aborted one
    /// outside the table, since nobody would clean up again.
    pub fn rendezvous(&self, id: i64) -> Arc<Rendezvous<Tensor>> {
        let started = self.started.lock();
        if started.contains_key(&id) {
            return self.table.find_or_create(id);
        }
        drop(started);
        let ended = Rendezvous::new();
        ended.abort(status!(Aborted, "Cleanup {id}"));
        Arc::new(ended)
    }

    /// Stops a step, and drops all that it holds.
    pub fn end(&self, id: i64, cause: impl FnOnce() -> Status) {
        let step = self.started.lock().remove(&id);
        // After a whole step, nobody else holds the record.
        if let Some(step) = step.filter(|step| Arc::strong_count(step) > 1) {
            let cause = cause();
            step.cancel.cancel(cause.clone());
            step.collectives.cancel(cause);
        }
        self.table.remove(id);
    }

    /// Ends the steps of the sessions that `select` picks.
    pub fn end_all(&self, select: impl Fn(&str) -> bool, cause: &Status) {
        let ids = Vec::from_iter(
            self.started.lock().iter().filter(|(_, step)| select(&step.session)).map(|(&id, _)| id),
        );
        ids.into_iter().for_each(|id| self.end(id, || cause.clone()));
    }

    /// The steps that have a rendezvous or a record.
    pub fn count(&self) -> usize {
        self.table.len().max(self.started.lock().len())
    }

    /// Waits for a message. A step that only this wait made goes with it.
    pub async fn recv(&self, id: i64, key: &Key) -> Result<Message<Tensor>> {
        let _tidy = OnDrop(Some(|| _ = self.table.remove_if_unused(id)));
        let rendezvous = self.table.find_or_create(id);
        rendezvous.recv_async(key).await
    }
}

/// Runs when its future is dropped, which is how a cancelled call shows.
pub struct OnDrop<F: FnOnce()>(pub Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}

/// Gives steps rendezvous that pull from one cluster's tasks.
pub struct Puller {
    pub steps: Arc<Steps>,
    pub peers: Arc<Peers>,
}

impl RemoteRendezvous for Puller {
    fn find(&self, step: i64) -> Arc<dyn Exchange<Tensor>> {
        Arc::new(Pulling { step, local: self.steps.rendezvous(step), peers: self.peers.clone() })
    }

    fn clean_up(&self, step: i64) {
        self.steps.end(step, || status!(Aborted, "Cleanup {step}"));
    }
}

struct Pulling {
    step: i64,
    local: Arc<Rendezvous<Tensor>>,
    peers: Arc<Peers>,
}

impl Pulling {
    fn pull(&self, key: Key) -> AbortHandle {
        let step = self.step;
        let local = self.local.clone();
        let peers = self.peers.clone();
        let pull = async move {
            let receive = async {
                let source = key.source().parse()?;
                let request_id = peers.request_id();
                let request = RecvTensorRequest { step, key: key.to_string(), request_id };
                let response: RecvTensorResponse =
                    peers.call(&source, "RecvTensor", &request).await?;
                if response.require_ack {
                    peers.acknowledge(&source, request_id).await;
                }
                let value = match response.is_dead {
                    true => Tensor::vector::<f32>(&[]),
                    false => {
                        aside(response.tensor.len(), move || tensors::decode(response.tensor))
                            .await?
                    }
                };
                local.send(&key, Message { value, is_dead: response.is_dead })
            };
            if let Err(error) = receive.await {
                local.abort(error);
            }
        };
        self.peers.tokio.spawn(pull).abort_handle()
    }
}

impl Exchange<Tensor> for Pulling {
    fn send(&self, key: &Key, message: Message<Tensor>) -> Result<()> {
        self.local.send(key, message)
    }

    fn try_recv(&self, key: &Key) -> Result<Option<Message<Tensor>>> {
        self.local.try_recv(key)
    }

    fn recv_then(&self, key: &Key, done: Callback<Tensor>) {
        let pull = (!self.peers.is_local(key.source())).then(|| self.pull(key.clone()));
        let arrived = move |message: Result<_>| {
            pull.filter(|_| message.is_err()).inspect(AbortHandle::abort);
            done(message);
        };
        self.local.recv_then(key, Box::new(arrived));
    }

    fn abort(&self, cause: Status) {
        self.local.abort(cause);
    }
}

/// Work on this many bytes would hold up the other calls of its thread.
pub const LONG_BYTES: usize = 256 << 10;

/// Does `work`, on another thread if it handles many `bytes`.
pub async fn aside<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes < LONG_BYTES {
        return work();
    }
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(status!(Internal, "the call failed: {error}")))
}
