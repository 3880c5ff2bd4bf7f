//! The processes of a meeting, and the small messages by which they arrange its launch.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use rondel_status::Result;
use rondel_sync::CancelToken;
use rondel_tensor::Tensor;

use crate::{Cluster, Key, Meeting, Peer, Route};

/// Empty if the meeting is within this process.
#[derive(Clone, Default)]
pub struct Circle(Option<Across>);

#[derive(Clone)]
struct Across {
    cluster: Arc<dyn Cluster>,
    key: Key,
    own: Peer,
    /// The first member of each other process.
    others: Vec<Peer>,
}

impl Circle {
    pub fn of(meeting: &Meeting) -> Self {
        let Some((cluster, peers)) = meeting.options.cluster.clone().zip(meeting.peers()) else {
            return Self::default();
        };
        let own = peers[meeting.members[0].rank].clone();
        let mut others = Vec::<Peer>::new();
        for peer in peers.iter().filter(|peer| peer.process != own.process) {
            if others.iter().all(|other| other.process != peer.process) {
                others.push(peer.clone());
            }
        }
        Self(Some(Across { cluster, key: meeting.request().key, own, others }))
    }

    /// This process's number.
    pub fn process(&self) -> u64 {
        self.0.as_ref().map_or(0, |across| across.own.process as u64)
    }

    pub fn others(&self) -> usize {
        self.0.as_ref().map_or(0, |across| across.others.len())
    }

    /// Sends `message` to each other process. A failure cancels `cancel`.
    pub fn tell(&self, topic: &str, message: &Tensor, cancel: &CancelToken) {
        let Some(across) = &self.0 else { return };
        for other in &across.others {
            let cancel = cancel.clone();
            let sent =
                move |sent: Result<()>| sent.unwrap_or_else(|cause| _ = cancel.cancel(cause));
            let route = across.route(topic, &across.own, other, message);
            across.cluster.send(&route, message.clone(), Box::new(sent));
        }
    }

    /// Calls `heard` with each other process's message, which has the type and size of `like`.
    pub fn listen(
        &self,
        topic: &str,
        like: &Tensor,
        heard: impl Fn(Result<Tensor>) + Clone + Send + 'static,
    ) {
        let Some(across) = &self.0 else { return };
        for other in &across.others {
            let route = across.route(topic, other, &across.own, like);
            across.cluster.recv(&route, Box::new(heard.clone()));
        }
    }

    /// Every process's message, in any order.
    pub fn exchange(&self, topic: &str, ours: Tensor, cancel: &CancelToken) -> Result<Vec<Tensor>> {
        let (sender, messages) = channel();
        self.listen(topic, &ours, move |message| _ = sender.send(message));
        self.tell(topic, &ours, cancel);
        self.await_all(ours, &messages)
    }

    /// `ours`, and a message from each other process. An abort of the collective ends the wait.
    pub fn await_all(
        &self,
        ours: Tensor,
        theirs: &Receiver<Result<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        [Ok(ours)].into_iter().chain(theirs.iter().take(self.others())).collect()
    }
}

impl Across {
    fn route(&self, topic: &str, from: &Peer, to: &Peer, message: &Tensor) -> Route {
        let key @ Key { group, instance, frame, iteration, .. } = self.key;
        Route {
            key,
            buffer: format!("{group}:{instance}:{frame}:{iteration}:{topic}"),
            from: from.clone(),
            to: to.clone(),
            dtype: message.dtype(),
            len: message.len(),
        }
    }
}
