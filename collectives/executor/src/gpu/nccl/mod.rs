//! Collectives by NCCL. One thread in each process sets up the cliques, launches their collectives
//! and watches them.
//!
//! NCCL needs all devices to see their launches in one [order], even those of different cliques,
//! and meetings form in any. A member gets its result only when NCCL has finished, since an abort
//! leaves garbage that nothing else would notice.

mod circle;
mod order;
mod queue;
mod set_up;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use rondel_cuda::Gpu;
use rondel_nccl::{CliqueKey, Cliques};
use rondel_status::{Result, status};
use rondel_sync::{CancelToken, Deadline, Registration};

use self::circle::Circle;
use self::queue::Queue;
use self::worker::Worker;
use super::Report;
use crate::Meeting;

/// How long a set-up or a launch may take, if the members have no timeout of their own.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The way to the thread, which ends after this is dropped and its last collective is over.
pub struct Launcher(Arc<Queue>);

pub struct Job {
    meeting: Meeting,
    /// Those of the meeting's members.
    gpus: Vec<Arc<Gpu>>,
    clique: CliqueKey,
    /// The latest [generation](queue) of the clique that any process has proposed so far.
    generation: u64,
    circle: Circle,
    /// Cancelled with any member, when the collective crosses processes. Within one, it always
    /// finishes.
    cancel: CancelToken,
    registrations: Vec<Registration>,
}

impl Launcher {
    /// Without `cliques`, the thread loads NCCL when it first has a use for it.
    pub fn start(cliques: Option<Cliques>, report: Option<Report>) -> Result<Self> {
        let queue = Arc::new(Queue::default());
        let worker = Worker::new(queue.clone(), cliques, report);
        std::thread::Builder::new()
            .name("rondel-nccl".into())
            .spawn(move || worker.serve())
            .map_err(|error| status!(ResourceExhausted, "cannot start NCCL's thread: {error}"))?;
        Ok(Self(queue))
    }

    pub fn submit(&self, meeting: Meeting, gpus: Vec<Arc<Gpu>>) {
        let clique = match CliqueKey::new(meeting.global_ids()) {
            Ok(clique) => clique,
            Err(cause) => return meeting.fail(&cause),
        };
        let cancel = CancelToken::new();
        let mut registrations = Vec::new();
        if let Some(cluster) = meeting.options.cluster.clone().filter(|_| meeting.peers.is_some()) {
            let key = meeting.request().key;
            let members = meeting.members.iter();
            registrations.extend(members.map(|member| member.token.forward_to(&cancel)));
            registrations.push(cancel.on_cancel(move |cause| cluster.abort(key, &cause)));
        }
        let circle = Circle::of(&meeting);
        self.0.push(Job { meeting, gpus, clique, generation: 0, circle, cancel, registrations });
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Job {
    fn deadline(&self) -> Deadline {
        Deadline::after(self.meeting.request().timeout.unwrap_or(TIMEOUT))
    }
}
