//! What a task holds, whichever session calls.

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rondel_rendezvous::Key;
use rondel_status::{Result, ensure};
use rondel_sync::Mutex;

use crate::access::Gate;
use crate::collectives::buffer_key;
use crate::grpc::Encoded;
use crate::proto::*;
use crate::sessions::Sessions;
use crate::task::{Common, Task};
use crate::{Hosts, tensors};

/// As many request ids as TensorFlow remembers.
const REMEMBERED_REQUESTS: usize = 100_000;

pub struct Worker {
    pub common: Common,
    pub own: Arc<Task>,
    pub sessions: Sessions,
    /// Calls that have not been answered.
    pub calls: AtomicUsize,
    allowed: Vec<Hosts>,
    /// For the allowed hosts, and for those that sessions brought.
    gates: [Gate; 2],
    requests: Mutex<(HashSet<i64>, VecDeque<i64>)>,
}

impl Worker {
    pub fn new(common: Common, own: Task, mut allowed: Vec<Hosts>) -> Self {
        let own = Arc::new(own);
        allowed.extend(own.hosts.iter().cloned());
        Self {
            common,
            sessions: Sessions::new(own.clone()),
            own,
            calls: AtomicUsize::new(0),
            allowed,
            gates: Default::default(),
            requests: Mutex::default(),
        }
    }

    /// Lets in loopback, the allowed hosts, and those of a cluster that one of these brought with a
    /// live session.
    pub async fn admit(&self, caller: IpAddr) -> Result<()> {
        let caller = caller.to_canonical();
        let [allowed, brought] = &self.gates;
        ensure!(
            caller.is_loopback()
                || allowed.admits(caller, &self.allowed).await
                || brought.admits(caller, &self.sessions.brought_hosts()).await,
            PermissionDenied,
            "{caller} is not a host of this task's cluster; to let it in, start the task with --allow {caller}"
        );
        Ok(())
    }

    /// Refuses a repeated request, since the first may have consumed a tensor.
    pub fn check_unique(&self, method: &str, id: i64) -> Result<()> {
        let (seen, order) = &mut *self.requests.lock();
        ensure!(
            id == 0 || seen.insert(id),
            Aborted,
            "The same {method} request was received twice (its id is {id})"
        );
        if id != 0 {
            order.push_back(id);
        }
        if order.len() > REMEMBERED_REQUESTS
            && let Some(oldest) = order.pop_front()
        {
            seen.remove(&oldest);
        }
        Ok(())
    }

    pub fn status(&self) -> Result<GetStatusResponse> {
        let devices = self.own.graphs.runtime().client().devices().iter();
        Ok(GetStatusResponse {
            devices: devices
                .map(|device| self.common.identity.attributes(device.name()))
                .collect::<Result<_>>()?,
        })
    }

    pub async fn recv_tensor(&self, request: RecvTensorRequest) -> Result<Encoded> {
        self.check_unique("RecvTensor", request.request_id)?;
        let key: Key = request.key.parse()?;
        let is_ours =
            self.common.identity.incarnation(&key.source().parse()?)? == key.incarnation();
        ensure!(
            is_ours,
            Aborted,
            "RecvTensor expects another incarnation of {}. Did this task restart?",
            key.source()
        );
        let message = self.common.steps.recv(request.step, &key).await?;
        let send_start_micros = tensors::unix_nanos() / 1000;
        let rest = RecvTensorResponse {
            is_dead: message.is_dead,
            send_start_micros,
            ..Default::default()
        };
        Ok(tensors::encode(message.value)?.inside(1, &rest))
    }

    pub async fn recv_buf(&self, request: RecvBufRequest) -> Result<Encoded> {
        let RecvBufRequest { step, key, bytes, source, request_id, incarnation, .. } = request;
        self.check_unique("RecvBuf", request_id)?;
        let is_ours = self.common.identity.incarnation(&source.parse()?)? == incarnation;
        ensure!(
            is_ours,
            FailedPrecondition,
            "RecvBuf expects another incarnation of {source}. Did this task restart?"
        );
        let tensor = self.common.steps.recv(step, &buffer_key(&source, &key)).await?.value;
        let held = tensor.byte_len();
        ensure!(
            held as i64 == bytes,
            InvalidArgument,
            "{source} sends {held} bytes as {key}, but {bytes} are expected"
        );
        let extra = Any {
            type_url: "type.googleapis.com/tensorflow.RecvBufRespExtra".into(),
            ..Default::default()
        };
        let rest = RecvBufResponse {
            send_start_micros: tensors::unix_nanos() / 1000,
            ..Default::default()
        };
        Ok(tensors::content(tensor)?.inside(1, &Empty {}).inside(2, &extra).inside(4, &rest))
    }

    /// Drops the variables of containers, or of the default one if none is named.
    pub fn clean_up_all(&self, mut containers: Vec<String>) {
        if containers.is_empty()
            || self.own.peers.task.job.as_ref().is_some_and(|job| containers.contains(job))
        {
            containers.push(String::new());
        }
        for device in self.own.graphs.runtime().client().devices() {
            for container in &containers {
                device.resources().clear(container);
            }
        }
    }
}
