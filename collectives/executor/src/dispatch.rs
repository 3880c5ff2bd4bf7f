//! From a full meeting to its result: checking the requests, agreeing with the other processes,
//! and choosing how it runs.

use std::sync::Arc;

use rondel_collective_call::Algorithm;
use rondel_status::{Code, Result, Status, bail, ensure};
use rondel_sync::{Mutex, Registration};
use rondel_tensor::Tensor;

use crate::instance::Turn;
use crate::options::Options;
use crate::ring::HostBuffer;
use crate::routes::Routes;
use crate::{Cluster, Meeting, Member, Peer, Signature, among_processes, direct};

/// Up to this many bytes of inputs in all, one exchange among the processes beats several
/// (`train-digits`).
const SHARED_BYTES: usize = 256 << 10;

/// What the cluster gives once the processes have agreed.
enum Agreed {
    Source(Option<usize>),
    Inputs(Vec<Tensor>),
}

type Answer = Result<Agreed>;

impl Meeting {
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
            let key = meeting.request().key;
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
        if let Some(other) =
            self.members.iter().find(|other| other.request.signature != first.request.signature)
        {
            bail!(
                InvalidArgument,
                "the calls differ: {} called {}, but {} called {}",
                first.device,
                first.request,
                other.device,
                other.request
            );
        }
        if first.request.signature.is_broadcast() {
            let senders: Vec<_> =
                self.members.iter().filter(|member| member.request.input.is_some()).collect();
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
        first.request.signature.check()
    }

    /// Parks the meeting until the cluster answers, which it may do before it returns the borrow.
    fn agree(self) {
        let Some(cluster) = self.options.cluster.clone() else { return };
        let key = self.request().key;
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
        if cluster.can_share() && self.shares_inputs() {
            cluster.share(&self, Box::new(|inputs| answered(inputs.map(Agreed::Inputs))));
        } else {
            cluster.agree(&self, Box::new(|source| answered(source.map(Agreed::Source))));
        }
        parts.lock().0 = Some(self);
        proceed(&parts);
    }

    /// Whether each process should get all the inputs, and compute the result for itself.
    fn shares_inputs(&self) -> bool {
        let request = self.request();
        let bytes = request
            .input()
            .map_or(usize::MAX, Tensor::byte_len)
            .saturating_mul(request.signature.size);
        let is_wanted = match self.algorithm() {
            Algorithm::Auto => bytes <= SHARED_BYTES,
            Algorithm::Reproducible => request.signature.reduces(),
            _ => false,
        };
        is_wanted && self.is_on_cpus() && !request.signature.is_broadcast()
    }

    fn is_on_cpus(&self) -> bool {
        self.peers().into_iter().flatten().all(|peer| peer.name.kind.as_deref() == Some("CPU"))
    }

    /// The cluster, if the meeting is large and should be one call of that.
    fn calling_cluster(&self) -> Option<Arc<dyn Cluster>> {
        let Signature { size, dtype, shape, .. } = self.request().signature();
        let bytes = shape.iter().fold(size * dtype.size()?, |bytes, &it| bytes.saturating_mul(it));
        let cluster = self.options.cluster.as_ref()?;
        let is_wanted = self.algorithm() == Algorithm::Auto
            && bytes > SHARED_BYTES
            && cluster.can_call(self.peers()?)
            && self.is_on_cpus()
            && among_processes::is_possible(self);
        is_wanted.then(|| cluster.clone())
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
    pub(crate) fn run_on_host(mut self) {
        let on_device = |member: &Member| {
            member.request.input().is_some_and(|input| input.device_buffer().is_some())
        };
        if let Some(index) = self.members.iter().position(on_device)
            && let Some(input) = self.members[index].take_input()
        {
            let device = self.members[index].device.clone();
            let downloaded = move |input: Result<Tensor>| match input {
                Ok(input) => {
                    self.members[index].request.input = Some(input);
                    self.run_on_host();
                }
                Err(status) => self.fail(&status),
            };
            return device.to_host(input, Box::new(downloaded));
        }
        if let Some(cluster) = self.calling_cluster() {
            return among_processes::run(self, &cluster);
        }
        let reduces = self.request().signature.reduces();
        if reduces && self.peers.is_some() && self.algorithm() == Algorithm::Reproducible {
            let cause = "across processes, only the CPUs of a job can reduce reproducibly";
            self.fail(&Status::new(Code::Unimplemented, cause));
        } else if reduces && (self.peers.is_some() || self.algorithm() == Algorithm::Ring) {
            let widen = !self.includes_tensorflow();
            self.run_ring(|member| HostBuffer::open(member, widen));
        } else if self.peers.is_some() {
            Routes::exchange(self);
        } else {
            direct::run(self.into_members());
        }
    }
}
