//! The members of one collective in this process, all present.

use std::fmt;
use std::sync::Arc;

use rondel_device::{Device, Done, GlobalDeviceId};
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::{CancelToken, Mutex, Registration};
use rondel_tensor::Tensor;

use crate::executor::Options;
use crate::instance::Turn;
use crate::ring::HostBuffer;
use crate::routes::Routes;
use crate::{Algorithm, Call, Op, Peer, direct};

/// One device's part in a [`Meeting`]. Dropping it unfinished fails its call.
pub struct Member {
    pub(crate) device: Arc<Device>,
    pub(crate) call: Call,
    pub(crate) token: CancelToken,
    pub(crate) rank: usize,
    pub(crate) ticket: u64,
    pub(crate) waiting: Registration,
    /// The caller's guard, kept until every member of the group has come.
    pub(crate) gathering: Option<Box<dyn Send>>,
    done: Option<Done<Tensor>>,
}

impl Member {
    pub(crate) fn new(
        device: Arc<Device>,
        call: Call,
        token: CancelToken,
        done: Done<Tensor>,
    ) -> Self {
        Self {
            device,
            call,
            token,
            rank: 0,
            ticket: 0,
            waiting: Registration::default(),
            gathering: None,
            done: Some(done),
        }
    }

    /// The device.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The rank in the whole group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The call.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// Takes the call's input.
    pub fn take_input(&mut self) -> Option<Tensor> {
        self.call.take_input()
    }

    /// Whoever runs the meeting must end it when this is cancelled.
    pub fn token(&self) -> &CancelToken {
        &self.token
    }

    /// Gives the caller its result.
    pub fn finish(mut self, result: Result<Tensor>) {
        let done = self.done.take();
        // The caller may start its next step at once, and should find nothing of this one.
        drop(self);
        done.into_iter().zip([result]).for_each(|(done, result)| done(result));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.gathering = None;
        if let Some(done) = self.done.take() {
            done(Err(status!(Internal, "{} was dropped unfinished", self.call.key)));
        }
    }
}

/// Up to this many bytes of inputs in all, one exchange among the processes beats the ring's many
/// (`train-digits`).
const SHARED_BYTES: usize = 256 << 10;

/// What the cluster gives once the processes have agreed.
enum Agreed {
    Source(Option<usize>),
    Inputs(Vec<Tensor>),
}

type Answer = Result<Agreed>;

/// This process's calls of one collective, known to match each other and those of any other
/// process.
pub struct Meeting {
    pub(crate) members: Vec<Member>,
    /// Every member by rank, if some are in other processes.
    pub(crate) peers: Option<Arc<[Peer]>>,
    pub(crate) options: Arc<Options>,
    pub(crate) source: Option<usize>,
    pub(crate) turn: Turn,
}

impl Meeting {
    /// This process's members, in rank order.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// What all the calls have in common.
    pub fn call(&self) -> &Call {
        &self.members[0].call
    }

    /// The algorithm that was asked for.
    pub fn algorithm(&self) -> Algorithm {
        self.options.algorithm
    }

    /// Every member by rank, if some are in other processes.
    pub fn peers(&self) -> Option<&[Peer]> {
        self.peers.as_deref()
    }

    /// The global id of every member, by rank.
    pub fn global_ids(&self) -> Vec<GlobalDeviceId> {
        match &self.peers {
            Some(peers) => peers.iter().map(|peer| peer.global_id).collect(),
            None => self.members.iter().map(|member| member.device.global_id()).collect(),
        }
    }

    /// The rank that sends a broadcast. Before the processes have agreed, it is known only where
    /// that rank is.
    pub fn source(&self) -> Option<usize> {
        self.source
    }

    /// The members, for a backend to finish. The next round under this key may start at once.
    pub fn into_members(self) -> Vec<Member> {
        self.members
    }

    /// Fails every member, in other processes too.
    pub fn fail(self, cause: &Status) {
        if let Some(cluster) = self.options.cluster.as_ref().filter(|_| self.peers.is_some()) {
            cluster.abort(self.call().key, cause);
        }
        self.into_members().into_iter().for_each(|member| member.finish(Err(cause.clone())));
    }

    pub(crate) fn hold(
        mut members: Vec<Member>,
        peers: Option<Arc<[Peer]>>,
        options: Arc<Options>,
        turn: Turn,
    ) {
        members.sort_unstable_by(|a, b| a.device.name().cmp(b.device.name()));
        for (index, member) in members.iter_mut().enumerate() {
            member.waiting = Registration::default();
            member.rank = peers.as_ref().map_or(index, |peers| {
                peers.partition_point(|peer| peer.name < *member.device.name())
            });
        }
        let mut meeting = Self { members, peers, options, source: None, turn };
        if let Err(status) = meeting.check() {
            let key = meeting.call().key;
            return meeting.fail(&status.context(key));
        }
        if let Err(cause) = meeting.members.iter().try_for_each(|member| member.token.check()) {
            return meeting.fail(&cause);
        }
        if meeting.peers.is_some() {
            return meeting.agree();
        }
        meeting.end_gathering();
        meeting.dispatch();
    }

    /// From here on, the collective needs no further call to finish.
    fn end_gathering(&mut self) {
        for member in &mut self.members {
            member.gathering = None;
        }
    }

    fn check(&mut self) -> Result<()> {
        let first = &self.members[0];
        if let Some(other) = self.members.iter().find(|other| !first.call.matches(&other.call)) {
            bail!(
                InvalidArgument,
                "the calls differ: {} called {}, but {} called {}",
                first.device,
                first.call,
                other.device,
                other.call
            );
        }
        if first.call.op == Op::Broadcast {
            let senders: Vec<_> =
                self.members.iter().filter(|member| member.call.input.is_some()).collect();
            let devices = || senders.iter().map(|member| &member.device).collect::<Vec<_>>();
            let plausible = senders.len() == 1 || senders.is_empty() && self.peers.is_some();
            ensure!(
                plausible,
                InvalidArgument,
                "a broadcast needs exactly one sender, not {:?}",
                devices()
            );
            self.source = senders.first().map(|member| member.rank);
        }
        first.call.check()
    }

    /// Parks the meeting until the cluster answers, which it may do before it returns the borrow.
    fn agree(self) {
        let Some(cluster) = self.options.cluster.clone() else { return };
        let key = self.call().key;
        let abort = |member: &Member| {
            let cluster = cluster.clone();
            member.token.on_cancel(move |cause| cluster.abort(key, &cause))
        };
        let registrations: Vec<_> = self.members.iter().map(abort).collect();
        let parts = Arc::new(Mutex::new((None::<Self>, None)));
        let proceed = |parts: &Mutex<(Option<Self>, Option<Answer>)>| {
            let mut parts = parts.lock();
            let (Some(_), Some(_)) = &*parts else { return };
            let (Some(mut meeting), Some(answer)) = std::mem::take(&mut *parts) else { return };
            drop(parts);
            meeting.end_gathering();
            match answer {
                Ok(Agreed::Source(source)) => {
                    meeting.source = source;
                    meeting.dispatch();
                }
                Ok(Agreed::Inputs(inputs)) => direct::run_on(meeting.into_members(), inputs.into()),
                Err(status) => meeting.fail(&status),
            }
        };
        let shared = parts.clone();
        let answered = move |answer: Answer| {
            drop(registrations);
            shared.lock().1 = Some(answer);
            proceed(&shared);
        };
        if cluster.can_share() && self.is_small() {
            cluster.share(&self, Box::new(|inputs| answered(inputs.map(Agreed::Inputs))));
        } else {
            cluster.agree(&self, Box::new(|source| answered(source.map(Agreed::Source))));
        }
        parts.lock().0 = Some(self);
        proceed(&parts);
    }

    fn is_small(&self) -> bool {
        let call = self.call();
        let on_cpus = self
            .peers
            .iter()
            .flat_map(|peers| &**peers)
            .all(|peer| peer.name.kind.as_deref() == Some("CPU"));
        let bytes = call.input().map_or(usize::MAX, Tensor::byte_len).saturating_mul(call.size);
        self.algorithm() == Algorithm::Auto
            && call.op != Op::Broadcast
            && on_cpus
            && bytes <= SHARED_BYTES
    }

    fn dispatch(self) {
        let options = self.options.clone();
        if let Some(meeting) =
            options.backends.iter().try_fold(self, |meeting, backend| backend.take(meeting))
        {
            meeting.run_on_host();
        }
    }

    /// Downloads the inputs that are in a device's memory, one after another, and then runs.
    fn run_on_host(mut self) {
        let on_device = |member: &Member| {
            member.call.input().is_some_and(|input| input.device_buffer().is_some())
        };
        if let Some(index) = self.members.iter().position(on_device)
            && let Some(input) = self.members[index].take_input()
        {
            let device = self.members[index].device.clone();
            let downloaded = move |input: Result<Tensor>| match input {
                Ok(input) => {
                    self.members[index].call.input = Some(input);
                    self.run_on_host();
                }
                Err(status) => self.fail(&status),
            };
            return device.to_host(input, Box::new(downloaded));
        }
        let reduces = matches!(self.call().op, Op::AllReduce(_) | Op::ReduceScatter(_));
        if reduces && (self.peers.is_some() || self.algorithm() == Algorithm::Ring) {
            let widen = !self.includes_tensorflow();
            self.run_ring(|member| HostBuffer::open(member, widen));
        } else if self.peers.is_some() {
            Routes::exchange(self);
        } else {
            direct::run(self.into_members());
        }
    }

    pub(crate) fn includes_tensorflow(&self) -> bool {
        self.peers.is_some()
            && self.options.cluster.as_ref().is_some_and(|cluster| cluster.includes_tensorflow())
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.call(), self.call().key)
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.device, self.call)
    }
}
