//! Collectives whose members are in several processes.
//!
//! Each process sends the others its signature, which they compare with their own. A small
//! collective's inputs travel in the same message, so it takes one exchange. A large one then becomes a
//! [call of the job's group](crate::sequencer).

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rondel_collective_executor::{Cluster, Key, Meeting, Peer, ProcessCall, Route, Signature};
use rondel_collectives::Fault;
use rondel_device::{Device, Done};
use rondel_rendezvous::GLOBAL_STEP;
use rondel_status::{Result, Status, bail, status};
use rondel_sync::Mutex;
use rondel_tensor::Tensor;
use smallvec::{SmallVec, smallvec};

use crate::parts::Part;
use crate::steps::JobRendezvousMgr;
use crate::wire::Frame;

/// The name of the part that holds a process's signature. Those of transfers are not empty.
const OPENING: String = String::new();

type Known = Mutex<HashMap<i64, Arc<[Peer]>>>;

pub struct Collectives {
    pub steps: JobRendezvousMgr,
    /// The groups that are full, in rank order.
    pub known: Arc<Known>,
}

/// The tensors that each process sent, by process.
type Said = SmallVec<[(usize, Vec<Tensor>); 2]>;

/// Collects that. The last to let go of it reports.
struct Tally<F: FnOnce(Result<Said>)> {
    key: Key,
    rank: usize,
    signature: Signature,
    state: Mutex<Option<(Result<Said>, F)>>,
}

impl<F: FnOnce(Result<Said>)> Tally<F> {
    fn check(&self, process: usize, part: Part) -> Result<Vec<Tensor>> {
        let Self { key, rank, signature: ours, .. } = self;
        match part.signature {
            Some(theirs) if theirs == *ours => Ok(part.tensors),
            Some(theirs) => Err(status!(
                InvalidArgument,
                "{key}: the calls differ: rank {rank} called {ours}, but rank {process} called {theirs}"
            )
            .with_cause(Fault::CallsDiffer(*rank, process))),
            None => bail!(DataLoss, "{key}: rank {process} sent no signature"),
        }
    }

    fn note(&self, process: usize, part: Result<Part>) {
        let theirs = part.and_then(|part| self.check(process, part));
        match (&mut *self.state.lock(), theirs) {
            (Some((Ok(said), _)), Ok(theirs)) => said.push((process, theirs)),
            (Some((said @ Ok(_), _)), Err(error)) => *said = Err(error),
            _ => {}
        }
    }
}

impl<F: FnOnce(Result<Said>)> Drop for Tally<F> {
    fn drop(&mut self) {
        if let Some((mut said, done)) = self.state.get_mut().take() {
            if let Ok(said) = &mut said {
                said.sort_unstable_by_key(|&(process, _)| process);
            }
            done(said);
        }
    }
}

/// The process of each member, in rank order.
fn processes(meeting: &Meeting) -> SmallVec<[usize; 8]> {
    meeting.peers().into_iter().flatten().map(|peer| peer.process).collect()
}

impl Collectives {
    /// Sends `ours` to the meeting's other processes, and gives what every process sent, if their
    /// calls match.
    fn exchange(
        &self,
        meeting: &Meeting,
        ours: Vec<Tensor>,
        done: impl FnOnce(Result<Said>) + Send + 'static,
    ) {
        let hub = &self.steps.hub;
        let key = meeting.request().key();
        let mut others = processes(meeting);
        let rank = hub.rank();
        others.retain(|process| *process != rank);
        others.sort_unstable();
        others.dedup();

        let signature = meeting.request().signature().clone();
        let part = Part { signature: Some(signature.clone()), tensors: ours };
        let frame = Frame::Part(key, OPENING, part);
        if let Err(error) = others.iter().try_for_each(|&process| hub.send(process, &frame)) {
            return done(Err(error));
        }
        let Frame::Part(_, _, Part { tensors: ours, .. }) = frame else {
            unreachable!("it was made above")
        };
        let tally = Arc::new(Tally {
            key,
            rank,
            signature,
            state: Mutex::new(Some((Ok(smallvec![(rank, ours)]), done))),
        });
        for process in others {
            let tally = tally.clone();
            hub.recv_part(key, (process, OPENING), Box::new(move |part| tally.note(process, part)));
        }
    }
}

impl Cluster for Collectives {
    fn known(&self, group: i64) -> Option<Arc<[Peer]>> {
        self.known.lock().get(&group).cloned()
    }

    fn resolve(&self, group: i64, size: usize, device: &Device, done: Done<Arc<[Peer]>>) {
        let JobRendezvousMgr { hub, directory } = self.steps.clone();
        let known = self.known.clone();
        let look_up = move |names: Vec<String>| {
            let mut peers = names
                .iter()
                .map(|name| directory.peer(name).cloned())
                .collect::<Result<Vec<_>>>()?;
            peers.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(known.lock().entry(group).or_insert(peers.into()).clone())
        };
        hub.groups.when_full(group, Box::new(|names| done(names.and_then(look_up))));
        match (size as u64, device.full_name().to_owned()) {
            (size, device) if hub.is_first() => hub.join(group, size, device),
            (size, device) => hub.tell(0, &Frame::Join(group, size, device)),
        }
    }

    fn agree(&self, meeting: &Meeting, done: Done<Option<usize>>) {
        let key = meeting.request().key();
        let algorithm = meeting.algorithm() as u64;
        let ours = [algorithm].into_iter().chain(meeting.source().map(|rank| rank as u64));
        let ours = Tensor::from(Vec::from_iter(ours));
        let source = move |said: Said| {
            let mut senders = Vec::<u64>::new();
            for (process, tensors) in &said {
                match tensors.first().map(Tensor::as_slice::<u64>) {
                    Some(Ok([theirs, source @ ..])) if *theirs == algorithm => {
                        senders.extend(source)
                    }
                    _ => bail!(InvalidArgument, "{key}: rank {process} has another algorithm"),
                }
            }
            match senders[..] {
                [] => Ok(None),
                [sender] => Ok(Some(sender as usize)),
                ref many => {
                    bail!(
                        InvalidArgument,
                        "{key}: a broadcast needs exactly one sender, not the ranks {many:?}"
                    )
                }
            }
        };
        self.exchange(meeting, vec![ours], move |said| done(said.and_then(source)));
    }

    fn can_share(&self) -> bool {
        true
    }

    fn share(&self, meeting: &Meeting, done: Done<Vec<Tensor>>) {
        let ours = meeting
            .members()
            .iter()
            .filter_map(|member| member.request().input().cloned())
            .collect();
        let processes = processes(meeting);
        let key = meeting.request().key();
        let dtype = meeting.request().signature().dtype;
        let shape = meeting.request().signature().shape.clone();
        let in_rank_order = move |said: Said| {
            let mut said: SmallVec<[_; 2]> =
                said.into_iter().map(|(process, inputs)| (process, inputs.into_iter())).collect();
            let next = |process: &usize| {
                let input = said
                    .binary_search_by_key(process, |said| said.0)
                    .ok()
                    .and_then(|at| said[at].1.next());
                input.filter(|input| input.dtype() == dtype && *input.shape() == shape).ok_or_else(|| {
                    status!(
                        InvalidArgument,
                        "{key}: rank {process} did not send its inputs; is its algorithm the same?"
                    )
                })
            };
            processes.iter().map(next).collect()
        };
        self.exchange(meeting, ours, |said| done(said.and_then(in_rank_order)));
    }

    /// Every process of the job must take part in a call of its group.
    fn can_call(&self, members: &[Peer]) -> bool {
        let processes = HashSet::from_iter(members.iter().map(|member| member.process));
        processes.len() == self.steps.hub.mailbox.size()
    }

    fn call(&self, key: Key, call: ProcessCall, done: Done<Tensor>) {
        self.steps.hub.call(key, call, done);
    }

    fn send(&self, route: &Route, tensor: Tensor, done: Done<()>) {
        let part = Part { tensors: vec![tensor], ..Part::default() };
        done(
            self.steps
                .hub
                .send(route.to.process, &Frame::Part(route.key, route.buffer.clone(), part)),
        );
    }

    fn recv(&self, route: &Route, done: Done<Tensor>) {
        let only = |mut part: Part| {
            part.tensors.pop().ok_or_else(|| status!(DataLoss, "a transfer holds no tensor"))
        };
        self.steps.hub.recv_part(
            route.key,
            (route.from.process, route.buffer.clone()),
            Box::new(move |part| done(part.and_then(only))),
        );
    }

    fn abort(&self, key: Key, cause: &Status) {
        self.steps.hub.abort_collective(key, cause, key.step == GLOBAL_STEP);
    }
}
