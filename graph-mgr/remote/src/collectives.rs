//! Collectives whose members are in several processes.
//!
//! Each process sends the others its call as text, which they compare with their own. A small collective's inputs travel
//! in the same message, so it takes one exchange.

use std::sync::Arc;

use foldhash::HashMap;
use rondel_collective_executor::{Cluster, Key, Meeting, Peer, Route};
use rondel_device::{Device, Done};
use rondel_rendezvous::GLOBAL_STEP;
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::Mutex;
use rondel_tensor::Tensor;

use crate::steps::Steps;
use crate::wire::Frame;

/// The name of the part that holds a process's call. Those of transfers start with a number.
const CALL: &str = "call";

type Known = Mutex<HashMap<i64, Arc<[Peer]>>>;

pub struct Collectives {
    pub steps: Steps,
    /// The groups that are full, in rank order.
    pub known: Arc<Known>,
}

/// What each process said, in any order.
type Said = Vec<(usize, Vec<Tensor>)>;

/// Collects that. The last to let go of it reports.
struct Tally {
    said: Mutex<Result<Said>>,
    done: Mutex<Option<Done<Said>>>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        if let Some(done) = self.done.get_mut().take() {
            done(std::mem::replace(self.said.get_mut(), Ok(Vec::new())));
        }
    }
}

impl Collectives {
    /// Sends `ours` to the meeting's other processes, and gives what every process sent, if their calls match.
    fn exchange(&self, meeting: &Meeting, ours: Vec<Tensor>, done: Done<Said>) {
        let (hub, key, call) = (&self.steps.hub, meeting.call().key(), meeting.call().to_string());
        let mut others = Vec::from_iter(meeting.peers().into_iter().flatten().map(|peer| peer.process));
        others.retain(|&process| process != hub.rank());
        others.sort_unstable();
        others.dedup();

        let message = ours.iter().cloned().chain([Tensor::string(&call)]).collect();
        let frame = Frame::Part(key, CALL.into(), message);
        if let Err(error) = others.iter().try_for_each(|&process| hub.send(process, &frame)) {
            return done(Err(error));
        }
        let tally = Arc::new(Tally { said: Mutex::new(Ok(vec![(hub.rank(), ours)])), done: Mutex::new(Some(done)) });
        for process in others {
            let (tally, call, rank) = (tally.clone(), call.clone(), hub.rank());
            let compare = move |mut theirs: Vec<Tensor>| {
                let text = theirs.pop().ok_or_else(|| status!(DataLoss, "rank {process} sent no call"))?;
                let text = String::from_utf8_lossy(text.as_strings()?.first().map_or(&[], |text| text));
                ensure!(
                    text == call,
                    InvalidArgument,
                    "{key}: the calls differ: rank {rank} called {call}, but rank {process} called {text}"
                );
                Ok(theirs)
            };
            let note = move |theirs: Result<Vec<Tensor>>| {
                let theirs = theirs.and_then(compare);
                let mut said = tally.said.lock();
                match (&mut *said, theirs) {
                    (Ok(said), Ok(theirs)) => said.push((process, theirs)),
                    (Ok(_), Err(error)) => *said = Err(error),
                    (Err(_), _) => {}
                }
            };
            hub.recv_part(key, process, CALL, Box::new(note));
        }
    }
}

impl Cluster for Collectives {
    fn resolve(&self, group: i64, size: usize, device: &Device, done: Done<Arc<[Peer]>>) {
        let known = self.known.lock().get(&group).cloned();
        if let Some(peers) = known {
            return done(Ok(peers));
        }
        let (Steps { hub, directory }, known) = (self.steps.clone(), self.known.clone());
        let look_up = move |names: Vec<String>| {
            let mut peers = names.iter().map(|name| directory.peer(name).cloned()).collect::<Result<Vec<_>>>()?;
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
        let (key, ours) = (meeting.call().key(), meeting.source().map(|rank| Tensor::scalar(rank as u64)));
        let source = move |said: Said| {
            let senders = said.iter().flat_map(|(_, source)| source).map(Tensor::item::<u64>);
            match senders.collect::<Result<Vec<_>>>()?[..] {
                [] => Ok(None),
                [sender] => Ok(Some(sender as usize)),
                ref many => {
                    bail!(InvalidArgument, "{key}: a broadcast needs exactly one sender, not the ranks {many:?}")
                }
            }
        };
        self.exchange(meeting, Vec::from_iter(ours), Box::new(move |said| done(said.and_then(source))));
    }

    fn can_share(&self) -> bool {
        true
    }

    fn share(&self, meeting: &Meeting, done: Done<Vec<Tensor>>) {
        let ours = meeting.members().iter().filter_map(|member| member.call().input().cloned()).collect();
        let processes = Vec::from_iter(meeting.peers().into_iter().flatten().map(|peer| peer.process));
        let (key, dtype, shape) = (meeting.call().key(), meeting.call().dtype(), meeting.call().shape().clone());
        let in_rank_order = move |said: Said| {
            let mut said: HashMap<_, _> =
                said.into_iter().map(|(process, inputs)| (process, inputs.into_iter())).collect();
            let next = |process: &usize| {
                let input = said.get_mut(process).and_then(Iterator::next);
                input.filter(|input| input.dtype() == dtype && *input.shape() == shape).ok_or_else(|| {
                    status!(
                        InvalidArgument,
                        "{key}: rank {process} did not send its inputs; is its algorithm the same?"
                    )
                })
            };
            processes.iter().map(next).collect()
        };
        self.exchange(meeting, ours, Box::new(|said| done(said.and_then(in_rank_order))));
    }

    fn send(&self, route: &Route, tensor: Tensor, done: Done<()>) {
        done(self.steps.hub.send(route.to.process, &Frame::Part(route.key, route.buffer.clone(), vec![tensor])));
    }

    fn recv(&self, route: &Route, done: Done<Tensor>) {
        let only = |mut part: Vec<Tensor>| part.pop().ok_or_else(|| status!(DataLoss, "a transfer holds no tensor"));
        self.steps.hub.recv_part(
            route.key,
            route.from.process,
            &route.buffer,
            Box::new(move |part| done(part.and_then(only))),
        );
    }

    fn abort(&self, key: Key, cause: &Status) {
        self.steps.hub.abort_collective(key, cause, key.step == GLOBAL_STEP);
    }
}
