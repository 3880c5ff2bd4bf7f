//! Collectives whose members are in several processes.
//!
//! Each process sends the others its call as text, which they compare with their own. A small
//! collective's inputs travel in the same message, so it takes one exchange.

use std::fmt::Write;
use std::sync::Arc;

use foldhash::HashMap;
use rondel_collective_executor::{Cluster, Key, Meeting, Peer, Route};
use rondel_device::{Device, Done};
use rondel_rendezvous::GLOBAL_STEP;
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::Mutex;
use rondel_tensor::Tensor;
use smallvec::{SmallVec, smallvec};

use crate::parts::Part;
use crate::steps::Steps;
use crate::wire::Frame;

/// The name of the part that holds a process's call. Those of transfers are not empty.
const OPENING: String = String::new();

/// The bytes that the text of most calls fits in.
const CALL_ROOM: usize = 96;

type Known = Mutex<HashMap<i64, Arc<[Peer]>>>;

pub struct Collectives {
    pub steps: Steps,
    /// The groups that are full, in rank order.
    pub known: Arc<Known>,
}

/// The tensors that each process sent, by process.
type Said = SmallVec<[(usize, Vec<Tensor>); 2]>;

/// Collects that. The last to let go of it reports.
struct Tally<F: FnOnce(Result<Said>)> {
    call: String,
    state: Mutex<Option<(Result<Said>, F)>>,
}

impl<F: FnOnce(Result<Said>)> Tally<F> {
    fn note(&self, key: Key, [rank, process]: [usize; 2], part: Result<Part>) {
        let theirs = part.and_then(|Part { call: theirs, tensors }| {
            let ours = &self.call;
            ensure!(
                theirs == *ours,
                InvalidArgument,
                "{key}: the calls differ: rank {rank} called {ours}, but rank {process} called {theirs}"
            );
            Ok(tensors)
        });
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
            said.iter_mut().for_each(|said| said.sort_unstable_by_key(|&(process, _)| process));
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
        let key = meeting.call().key();
        let mut others = processes(meeting);
        let rank = hub.rank();
        others.retain(|process| *process != rank);
        others.sort_unstable();
        others.dedup();

        let mut call = String::with_capacity(CALL_ROOM);
        _ = write!(call, "{}", meeting.call());
        let frame = Frame::Part(key, OPENING, Part { call, tensors: ours });
        if let Err(error) = others.iter().try_for_each(|&process| hub.send(process, &frame)) {
            return done(Err(error));
        }
        let Frame::Part(_, _, Part { call, tensors: ours }) = frame else {
            unreachable!("it was made above")
        };
        let tally =
            Arc::new(Tally { call, state: Mutex::new(Some((Ok(smallvec![(rank, ours)]), done))) });
        for process in others {
            let tally = tally.clone();
            hub.recv_part(
                key,
                (process, OPENING),
                Box::new(move |part| tally.note(key, [rank, process], part)),
            );
        }
    }
}

impl Cluster for Collectives {
    fn known(&self, group: i64) -> Option<Arc<[Peer]>> {
        self.known.lock().get(&group).cloned()
    }

    fn resolve(&self, group: i64, size: usize, device: &Device, done: Done<Arc<[Peer]>>) {
        let Steps { hub, directory } = self.steps.clone();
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
        let key = meeting.call().key();
        let ours = meeting.source().map(|rank| Tensor::scalar(rank as u64));
        let source = move |said: Said| {
            let senders = said.iter().flat_map(|(_, source)| source).map(Tensor::item::<u64>);
            match senders.collect::<Result<Vec<_>>>()?[..] {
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
        self.exchange(meeting, Vec::from_iter(ours), move |said| done(said.and_then(source)));
    }

    fn can_share(&self) -> bool {
        true
    }

    fn share(&self, meeting: &Meeting, done: Done<Vec<Tensor>>) {
        let ours =
            meeting.members().iter().filter_map(|member| member.call().input().cloned()).collect();
        let processes = processes(meeting);
        let key = meeting.call().key();
        let dtype = meeting.call().dtype();
        let shape = meeting.call().shape().clone();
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
