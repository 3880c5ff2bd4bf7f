//! Transfers among the members of one meeting, each of which is local or remote.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rondel_device::{Device, Done};
use rondel_ring::{Link, Transfer};
use rondel_status::{Result, Status, status};
use rondel_sync::{Mutex, Registration};
use rondel_tensor::{DType, Tensor};

use crate::instance::Turn;
use crate::{Cluster, Collective, Key, Meeting, Member, Peer, Route, direct};

/// A chunk this large is handed over on another thread, so that neighbours compute side by side.
const PARALLEL_BYTES: usize = 64 << 10;

/// Names a transfer within its meeting: the sender, the receiver, and for the ring the pass and the
/// field.
type Slot = (usize, usize, usize, usize);

/// The way to other processes, and every member by rank.
type Remote = (Arc<dyn Cluster>, Arc<[Peer]>);

enum Half {
    Sent(Tensor),
    Awaited(Done<Tensor>),
}

#[derive(Default)]
struct State {
    halves: HashMap<Slot, Half>,
    aborted: Option<Status>,
}

pub struct Routes {
    key: Key,
    /// By rank; `None` for a member in another process.
    devices: Vec<Option<Arc<Device>>>,
    remote: Option<Remote>,
    state: Mutex<State>,
    cancellations: Mutex<Vec<Registration>>,
    pub turn: Turn,
}

impl Routes {
    /// The routes of a meeting, which any member's token aborts.
    pub fn open(meeting: Meeting) -> (Arc<Self>, Vec<Member>) {
        let key = meeting.request().key;
        let mut devices = vec![None; meeting.request().signature.size];
        let Meeting { members, peers, options, turn, .. } = meeting;
        for member in &members {
            devices[member.rank] = Some(member.device.clone());
        }
        let remote = options.cluster.clone().zip(peers);
        let routes = Arc::new(Self {
            key,
            devices,
            remote,
            state: Mutex::default(),
            cancellations: Mutex::default(),
            turn,
        });
        let register = |member: &Member| {
            let routes: Weak<Self> = Arc::downgrade(&routes);
            member.token.on_cancel(move |cause| {
                if let Some(routes) = &routes.upgrade() {
                    routes.abort(&cause);
                }
            })
        };
        let cancellations = members.iter().map(register).collect();
        *routes.cancellations.lock() = cancellations;
        (routes, members)
    }

    fn route(
        &self,
        (from, to, ..): Slot,
        buffer: String,
        dtype: DType,
        len: usize,
    ) -> Option<(&Arc<dyn Cluster>, Route)> {
        let (cluster, peers) = self
            .remote
            .as_ref()
            .filter(|_| self.devices[from].is_none() || self.devices[to].is_none())?;
        Some((
            cluster,
            Route {
                key: self.key,
                buffer,
                from: peers[from].clone(),
                to: peers[to].clone(),
                dtype,
                len,
            },
        ))
    }

    fn instance(&self) -> String {
        let Key { group, instance, frame, iteration, .. } = self.key;
        format!("{group}:{instance}:{frame}:{iteration}")
    }

    fn send(self: &Arc<Self>, slot: Slot, buffer: String, tensor: Tensor, done: Done<()>) {
        let Some(sender) = &self.devices[slot.0] else {
            return done(Err(status!(Internal, "a remote rank cannot send here")));
        };
        if let Some((cluster, route)) = self.route(slot, buffer, tensor.dtype(), tensor.len()) {
            let cluster = cluster.clone();
            let downloaded = move |tensor: Result<Tensor>| match tensor {
                Ok(tensor) => cluster.send(&route, tensor, done),
                Err(status) => done(Err(status)),
            };
            return sender.to_host(tensor, Box::new(downloaded));
        }
        let routes = self.clone();
        let moved = move |tensor: Result<Tensor>| {
            done(tensor.and_then(|tensor| routes.meet(slot, Half::Sent(tensor))));
        };
        sender.transfer(tensor, self.devices[slot.1].as_ref().unwrap_or(sender), Box::new(moved));
    }

    fn recv(&self, slot: Slot, buffer: String, dtype: DType, len: usize, done: Done<Tensor>) {
        match self.route(slot, buffer, dtype, len) {
            Some((cluster, route)) => cluster.recv(&route, done),
            None => drop(self.meet(slot, Half::Awaited(done))),
        }
    }

    /// Leaves one half of a local transfer, or completes it. After an abort, a receiver is failed
    /// here.
    fn meet(&self, slot: Slot, half: Half) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(cause) = state.aborted.clone() {
            drop(state);
            if let Half::Awaited(done) = half {
                done(Err(cause.clone()));
            }
            return Err(cause);
        }
        let Some(other) = state.halves.remove(&slot) else {
            state.halves.insert(slot, half);
            return Ok(());
        };
        drop(state);
        let ((Half::Sent(tensor), Half::Awaited(done)) | (Half::Awaited(done), Half::Sent(tensor))) =
            (half, other)
        else {
            unreachable!("each transfer has one sender and one receiver");
        };
        match self.devices[slot.1]
            .as_ref()
            .filter(|_| tensor.byte_len() >= PARALLEL_BYTES && tensor.device_buffer().is_none())
        {
            Some(device) => device.pool().spawn(move || done(Ok(tensor))),
            None => done(Ok(tensor)),
        }
        Ok(())
    }

    fn abort(&self, cause: &Status) {
        let mut state = self.state.lock();
        if state.aborted.is_some() {
            return;
        }
        state.aborted = Some(cause.clone());
        let halves = std::mem::take(&mut state.halves);
        drop(state);
        if let Some((cluster, _)) = &self.remote {
            cluster.abort(self.key, cause);
        }
        for half in halves.into_values() {
            if let Half::Awaited(done) = half {
                done(Err(cause.clone()));
            }
        }
    }

    /// Runs a gather, an all-to-all or a broadcast, by sending each part straight to whoever needs
    /// it.
    pub fn exchange(meeting: Meeting) {
        let request = meeting.request().clone();
        let source = meeting.source.filter(|&source| source < meeting.request().signature.size);
        let senders = match (&request.signature.collective, source) {
            (Collective::Broadcast(None), Some(source)) => source..source + 1,
            (Collective::Broadcast(None), None) => {
                return meeting.fail(&status!(InvalidArgument, "{} has no sender", request.key));
            }
            _ => 0..request.signature.size,
        };
        let mut shape = request.signature.shape.to_vec();
        let splits = request.signature.collective == Collective::AllToAll;
        if splits {
            shape[0] /= request.signature.size;
        }
        let (routes, members) = Self::open(meeting);
        let buffer = |from, to| format!("{}:to:{from}:{to}", routes.instance());
        for mut member in members {
            let rank = member.rank;
            let input = member.take_input();
            // The member finishes when the last transfer lets go of this.
            let gathering = Arc::new(Gathering {
                parts: Mutex::new(Ok(vec![None; senders.len()])),
                member: Mutex::new(Some(member)),
                routes: routes.clone(),
            });
            for (to, input) in (0..request.signature.size).zip(input.iter().cycle()) {
                let gathering = gathering.clone();
                match if splits {
                    direct::part(input, to, request.signature.size)
                } else {
                    Ok(input.clone())
                } {
                    Ok(part) => routes.send(
                        (rank, to, 0, 0),
                        buffer(rank, to),
                        part,
                        Box::new(move |sent| sent.unwrap_or_else(|status| gathering.fail(status))),
                    ),
                    Err(status) => gathering.fail(status),
                }
            }
            for (index, from) in senders.clone().enumerate() {
                let gathering = gathering.clone();
                let len = shape.iter().product();
                let shape = shape.clone();
                let received = move |part: Result<Tensor>| match part
                    .and_then(|part| part.reshape(&shape[..]))
                {
                    Ok(part) if part.dtype() == request.signature.dtype => gathering
                        .parts
                        .lock()
                        .iter_mut()
                        .for_each(|parts| parts[index] = Some(part.clone())),
                    Ok(part) => gathering.fail(status!(
                        DataLoss,
                        "rank {from} sent {}, not {}",
                        part.dtype(),
                        request.signature.dtype
                    )),
                    Err(status) => gathering.fail(status),
                };
                routes.recv(
                    (from, rank, 0, 0),
                    buffer(from, rank),
                    request.signature.dtype,
                    len,
                    Box::new(received),
                );
            }
        }
    }
}

struct Gathering {
    parts: Mutex<Result<Vec<Option<Tensor>>>>,
    member: Mutex<Option<Member>>,
    routes: Arc<Routes>,
}

impl Gathering {
    fn fail(&self, status: Status) {
        let mut parts = self.parts.lock();
        if parts.is_ok() {
            *parts = Err(status.clone());
        }
        drop(parts);
        self.routes.abort(&status);
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        let Some(member) = self.member.get_mut().take() else { return };
        let result = std::mem::replace(self.parts.get_mut(), Ok(Vec::new())).and_then(|parts| {
            let parts = parts
                .into_iter()
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| status!(Internal, "a transfer was dropped"))?;
            if let [only] = &parts[..] {
                Ok(only.clone())
            } else {
                direct::join(&member.device, &parts)
            }
        });
        member.finish(result);
    }
}

/// The routes as the ring sees them, with the type of its chunks and whether local ones are read in
/// place.
pub struct RingLink(pub Arc<Routes>, pub DType, pub bool);

impl RingLink {
    fn name(&self, transfer: &Transfer) -> (Slot, String) {
        let buffer = self
            .0
            .remote
            .as_ref()
            .map_or_else(String::new, |_| transfer.tensorflow_key(self.0.instance()));
        ((transfer.from, transfer.to, transfer.pass as usize, transfer.field), buffer)
    }
}

impl Link<Tensor> for RingLink {
    fn send(&self, transfer: &Transfer, chunk: Tensor, done: Done<()>) {
        let (slot, buffer) = self.name(transfer);
        if self.2 && self.0.devices[transfer.to].is_some() {
            return done(self.0.meet(slot, Half::Sent(chunk)));
        }
        self.0.send(slot, buffer, chunk, done);
    }

    fn recv(&self, transfer: &Transfer, done: Done<Tensor>) {
        let (slot, buffer) = self.name(transfer);
        self.0.recv(slot, buffer, self.1, transfer.range.len(), done);
    }

    fn abort(&self, cause: &Status) {
        self.0.abort(cause);
    }
}
