//! The keyed transfers between this rank and one peer, with no I/O.
//!
//! A transfer is announced at once, so those under one key are matched in order. Its data is
//! *pushed* right behind if the sender has credit, and otherwise stays with the sender until a
//! receiver *accepts* it. So what waits unclaimed at a receiver is bounded, and holds up nothing
//! else. Data goes in pieces, from all running transfers in turn.
//!
//! The messages of [lanes](super::lanes) share the link: urgent ones go as notices, and bulk ones
//! take turns with the data.

use std::collections::{HashMap, VecDeque};

use rondel_status::{Result, Status, status};

use super::callbacks::Deferred;
use super::lanes::{Inlets, Lane};
use super::protocol::{kind, prefix};
use super::reserve::reserve;
use crate::link::{Closed, DEPTH, Head};

/// The bytes that all peers together may push to a rank before it receives them.
const CREDIT_BUDGET: usize = 1 << 20;
/// The least credit that a peer has.
const MIN_CREDIT: usize = 4096;
/// What a pushed transfer costs beyond its key and data.
const OVERHEAD: usize = 128;

pub type Payload = Box<dyn AsRef<[u8]> + Send>;
pub type Callback<T> = Box<dyn FnOnce(Result<T>) + Send>;
type Writer<'a> = dyn FnMut(&Head, &[u8]) -> Result<bool, Closed> + 'a;

struct Outgoing {
    id: u64,
    key: Vec<u8>,
    payload: Payload,
    sent: usize,
    /// Taken early if the transfer fails while a piece is half written.
    done: Option<Callback<()>>,
}

impl Outgoing {
    fn finish(self, result: Result<()>, deferred: &mut Deferred) {
        deferred.push(move || {
            drop(self.payload);
            if let Some(done) = self.done {
                done(result.clone());
            }
        });
    }
}

struct Incoming {
    key: Vec<u8>,
    len: usize,
    data: Vec<u8>,
    /// The credit to give back.
    cost: usize,
    /// Whether the data has been pushed or asked for.
    flowing: bool,
    complete: bool,
    receiver: Option<Receiver>,
}

/// A message on the bulk lane.
struct Parcel {
    group: u64,
    bytes: Vec<u8>,
    sent: usize,
}

pub struct Receiver {
    pub id: u64,
    pub done: Callback<Vec<u8>>,
}

impl Receiver {
    fn finish(self, result: Result<Vec<u8>>, deferred: &mut Deferred) {
        deferred.push(move || (self.done)(result));
    }
}

/// One of the two is empty.
#[derive(Default)]
struct Queue {
    unclaimed: VecDeque<u64>,
    receivers: VecDeque<Receiver>,
}

pub struct Exchange {
    piece: usize,
    window: usize,
    /// Messages that go before any data.
    notices: VecDeque<(Head, Vec<u8>)>,
    offered: HashMap<u64, Outgoing>,
    flowing: VecDeque<Outgoing>,
    /// Whether the link holds part of the first flowing transfer's next piece, which must then go
    /// next.
    mid_piece: bool,
    parcels: VecDeque<Parcel>,
    /// Likewise for the first parcel.
    mid_parcel: bool,
    pub inlets: Inlets,
    credit: usize,
    next_id: u64,
    incoming: HashMap<u64, Incoming>,
    queues: HashMap<Vec<u8>, Queue>,
    /// The peer's credit that is in use here, and the part of it that is free again.
    held: usize,
    owed: usize,
}

impl Exchange {
    pub fn new(piece: usize, ranks: usize) -> Self {
        let window = (CREDIT_BUDGET / ranks).max(MIN_CREDIT);
        Self {
            piece,
            window,
            notices: VecDeque::new(),
            offered: HashMap::new(),
            flowing: VecDeque::new(),
            mid_piece: false,
            parcels: VecDeque::new(),
            mid_parcel: false,
            inlets: Inlets::default(),
            credit: window,
            next_id: 0,
            incoming: HashMap::new(),
            queues: HashMap::new(),
            held: 0,
            owed: 0,
        }
    }

    pub fn post(&mut self, head: Head, body: &[u8]) {
        self.notices.push_back((head, body.to_vec()));
    }

    pub fn has_output(&self) -> bool {
        self.has_notices() || !self.flowing.is_empty() || !self.parcels.is_empty()
    }

    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    pub fn post_on_lane(&mut self, group: u64, lane: Lane, bytes: Vec<u8>) {
        if lane == Lane::Bulk {
            return self.parcels.push_back(Parcel { group, bytes, sent: 0 });
        }
        if bytes.len() <= self.piece {
            return self.notices.push_back(([kind::URGENT, group, 0], bytes));
        }
        let mut rest = bytes.len();
        for piece in bytes.chunks(self.piece) {
            rest -= piece.len();
            self.post([kind::URGENT, group, rest as u64], piece);
        }
    }

    /// Writes the notices, and a bounded amount of data. Returns whether anything went out.
    pub fn flush(
        &mut self,
        write: &mut Writer<'_>,
        deferred: &mut Deferred,
    ) -> Result<bool, Closed> {
        let mut progress = false;
        let mut pieces = 0;
        while pieces < 2 * DEPTH {
            let is_parcels_turn =
                self.mid_parcel || !self.mid_piece && (self.flowing.is_empty() || pieces % 2 == 1);
            if let Some((head, body)) =
                self.notices.front().filter(|_| !self.mid_piece && !self.mid_parcel)
            {
                if !write(head, body)? {
                    break;
                }
                self.notices.pop_front();
            } else if let Some(Parcel { group, bytes, sent }) =
                self.parcels.front_mut().filter(|_| is_parcels_turn)
            {
                let end = bytes.len().min(*sent + self.piece);
                let rest = bytes.len() - end;
                self.mid_parcel = !write(&[kind::BULK, *group, rest as u64], &bytes[*sent..end])?;
                if self.mid_parcel {
                    break;
                }
                *sent = end;
                pieces += 1;
                self.parcels.pop_front_if(|_| rest == 0);
            } else if let Some(transfer) = self.flowing.front_mut() {
                let rest = (*transfer.payload).as_ref().get(transfer.sent..).unwrap_or_default();
                let piece = &rest[..rest.len().min(self.piece)];
                let last = rest.len() <= self.piece;
                self.mid_piece = !write(&[kind::DATA, transfer.id, 0], piece)?;
                if self.mid_piece {
                    break;
                }
                transfer.sent += piece.len();
                pieces += 1;
                match self.flowing.pop_front_if(|transfer| last || transfer.done.is_none()) {
                    Some(transfer) => transfer.finish(Ok(()), deferred),
                    None => self.flowing.rotate_left(1),
                }
            } else {
                break;
            }
            progress = true;
        }
        Ok(progress)
    }

    /// Delivers the output to this same exchange, for a rank's transfers to itself.
    pub fn loop_back(&mut self, deferred: &mut Deferred) {
        while self.has_output() {
            let mut messages = Vec::new();
            let mut keep = |head: &Head, body: &[u8]| {
                messages.push((*head, body.to_vec()));
                Ok(true)
            };
            let _ = self.flush(&mut keep, deferred);
            for (head, body) in messages {
                let _ = self.handle(head, &body, deferred);
            }
        }
    }

    pub fn send(&mut self, key: Vec<u8>, payload: Payload, done: Callback<()>) {
        self.next_id += 1;
        let id = self.next_id;
        let len = (*payload).as_ref().len();
        let rest = self.credit.checked_sub(len + key.len() + OVERHEAD);
        self.post([if rest.is_some() { kind::PUSH } else { kind::OFFER }, id, len as u64], &key);
        let transfer = Outgoing { id, key, payload, sent: 0, done: Some(done) };
        if let Some(rest) = rest {
            self.credit = rest;
            self.flowing.push_back(transfer);
        } else {
            self.offered.insert(id, transfer);
        }
    }

    pub fn has_unclaimed(&self, key: &[u8]) -> bool {
        self.queues.get(key).is_some_and(|queue| !queue.unclaimed.is_empty())
    }

    pub fn recv(&mut self, key: Vec<u8>, receiver: Receiver, deferred: &mut Deferred) {
        self.queues.entry(key.clone()).or_default().receivers.push_back(receiver);
        self.pair_up(&key, deferred);
    }

    fn pair_up(&mut self, key: &[u8], deferred: &mut Deferred) {
        while let Some(queue) = self.queues.get_mut(key) {
            if queue.unclaimed.is_empty() || queue.receivers.is_empty() {
                if queue.unclaimed.is_empty() && queue.receivers.is_empty() {
                    self.queues.remove(key);
                }
                return;
            }
            let Some(id) = queue.unclaimed.pop_front() else { return };
            let Some(transfer) = self.incoming.get_mut(&id) else { continue };
            transfer.receiver = queue.receivers.pop_front();
            if transfer.complete {
                self.remove(id, Ok(()), deferred);
            } else if !std::mem::replace(&mut transfer.flowing, true) {
                self.post([kind::ACCEPT, id, 0], &[]);
            }
        }
    }

    fn remove(&mut self, id: u64, result: Result<()>, deferred: &mut Deferred) {
        let Some(Incoming { data, cost, receiver, .. }) = self.incoming.remove(&id) else { return };
        if let Some(receiver) = receiver {
            receiver.finish(result.map(|()| data), deferred);
        }
        self.repay(cost);
    }

    fn repay(&mut self, cost: usize) {
        self.owed += cost;
        if self.owed >= self.window / 4 {
            self.post([kind::CREDIT, self.owed as u64, 0], &[]);
            self.held -= std::mem::take(&mut self.owed);
        }
    }

    /// Handles `OFFER` and `PUSH`. A transfer for a group that has ended is not `wanted`.
    pub fn offered(
        &mut self,
        [kind, id, len]: Head,
        key: &[u8],
        wanted: bool,
        deferred: &mut Deferred,
    ) -> Result<(), Closed> {
        let len = usize::try_from(len).map_err(|_| Closed)?;
        let flowing = kind == kind::PUSH;
        let cost = if flowing { len.saturating_add(key.len() + OVERHEAD) } else { 0 };
        self.held =
            self.held.checked_add(cost).filter(|&held| held <= self.window).ok_or(Closed)?;
        if !wanted {
            self.repay(cost);
            return Ok(());
        }
        let transfer = Incoming {
            key: key.to_vec(),
            len,
            data: Vec::new(),
            cost,
            flowing,
            complete: false,
            receiver: None,
        };
        let std::collections::hash_map::Entry::Vacant(entry) = self.incoming.entry(id) else {
            return Err(Closed);
        };
        entry.insert(transfer);
        self.queues.entry(key.to_vec()).or_default().unclaimed.push_back(id);
        self.pair_up(key, deferred);
        Ok(())
    }

    /// Handles a message. Those about a transfer that has been given up are ignored.
    pub fn handle(
        &mut self,
        head: Head,
        body: &[u8],
        deferred: &mut Deferred,
    ) -> Result<(), Closed> {
        match head {
            [kind::OFFER | kind::PUSH, ..] => self.offered(head, body, true, deferred)?,
            [kind::ACCEPT, id, _] => self.flowing.extend(self.offered.remove(&id)),
            [kind::DATA, id, _] => {
                let Some(transfer) = self.incoming.get_mut(&id) else { return Ok(()) };
                if !transfer.flowing || body.len() > transfer.len - transfer.data.len() {
                    return Err(Closed);
                }
                let coming = transfer.len - transfer.data.len();
                if let Err(status) = reserve(&mut transfer.data, body.len(), coming) {
                    // With no receiver to tell, the transfer would vanish and the next one be taken
                    // for it.
                    transfer.receiver.as_ref().ok_or(Closed)?;
                    self.remove(id, Err(status), deferred);
                    return Ok(());
                }
                transfer.data.extend_from_slice(body);
                transfer.complete = transfer.data.len() == transfer.len;
                if transfer.complete && transfer.receiver.is_some() {
                    self.remove(id, Ok(()), deferred);
                }
            }
            [kind::BULK, group, rest] => {
                self.inlets.piece(group, Lane::Bulk, body, rest, deferred)?;
            }
            [kind::URGENT, group, rest] => {
                self.inlets.piece(group, Lane::Urgent, body, rest, deferred)?;
            }
            [kind::CREDIT, bytes, _] => self.credit = self.credit.saturating_add(bytes as usize),
            [kind::WITHDRAW, ..] => {
                let cause = status!(Aborted, "the sender withdrew the transfer");
                self.drop_incoming(|transfer| transfer.key.starts_with(body), &cause, deferred);
            }
            _ => return Err(Closed),
        }
        Ok(())
    }

    /// Fails the receivers that `select` picks by key and id. What was on its way to them is
    /// unclaimed again.
    pub fn cancel(
        &mut self,
        select: impl Fn(&[u8], u64) -> bool,
        cause: &Status,
        deferred: &mut Deferred,
    ) -> bool {
        let mut cancelled = Vec::new();
        self.queues.retain(|key, queue| {
            let (picked, kept): (VecDeque<_>, _) =
                queue.receivers.drain(..).partition(|receiver| select(key, receiver.id));
            cancelled.extend(picked);
            queue.receivers = kept;
            !queue.receivers.is_empty() || !queue.unclaimed.is_empty()
        });
        let mut freed = Vec::new();
        for (&id, transfer) in &mut self.incoming {
            if let Some(receiver) =
                transfer.receiver.take_if(|receiver| select(&transfer.key, receiver.id))
            {
                cancelled.push(receiver);
                let unclaimed = &mut self.queues.entry(transfer.key.clone()).or_default().unclaimed;
                unclaimed.insert(unclaimed.partition_point(|&earlier| earlier < id), id);
                freed.push(transfer.key.clone());
            }
        }
        for key in &freed {
            self.pair_up(key, deferred);
        }
        let any = !cancelled.is_empty();
        for receiver in cancelled {
            receiver.finish(Err(cause.clone()), deferred);
        }
        any
    }

    /// Fails this side's sends and receives whose keys start with `prefix`.
    pub fn give_up(&mut self, prefix: &[u8], cause: &Status, deferred: &mut Deferred) {
        self.cancel(|key, _| key.starts_with(prefix), cause, deferred);
        let mut failed: Vec<_> = self
            .offered
            .extract_if(|_, transfer| transfer.key.starts_with(prefix))
            .map(|(_, t)| t)
            .collect();
        for (index, mut transfer) in std::mem::take(&mut self.flowing).into_iter().enumerate() {
            if !transfer.key.starts_with(prefix) {
                self.flowing.push_back(transfer);
            } else if index == 0 && self.mid_piece {
                let done = transfer.done.take();
                let cause = cause.clone();
                deferred.push(move || {
                    if let Some(done) = done {
                        done(Err(cause.clone()));
                    }
                });
                self.flowing.push_back(transfer);
            } else {
                failed.push(transfer);
            }
        }
        for transfer in failed {
            transfer.finish(Err(cause.clone()), deferred);
        }
    }

    /// The peer is gone. What has arrived whole can still be received.
    pub fn sever(&mut self, group: u64, cause: &Status, deferred: &mut Deferred) {
        let prefix = &prefix(group);
        self.end_lanes(group, cause, deferred);
        self.give_up(prefix, cause, deferred);
        self.drop_incoming(
            |transfer| transfer.key.starts_with(prefix) && !transfer.complete,
            cause,
            deferred,
        );
    }

    /// The group has ended.
    pub fn forget(&mut self, group: u64, cause: &Status, deferred: &mut Deferred) {
        let prefix = &prefix(group);
        self.end_lanes(group, cause, deferred);
        self.inlets.remove(group);
        self.give_up(prefix, cause, deferred);
        self.drop_incoming(|transfer| transfer.key.starts_with(prefix), cause, deferred);
    }

    fn end_lanes(&mut self, group: u64, cause: &Status, deferred: &mut Deferred) {
        self.inlets.end(group, cause, deferred);
        let mut is_half_written = self.mid_parcel;
        self.parcels.retain(|parcel| std::mem::take(&mut is_half_written) || parcel.group != group);
    }

    fn drop_incoming(
        &mut self,
        select: impl Fn(&Incoming) -> bool,
        cause: &Status,
        deferred: &mut Deferred,
    ) {
        let ids: Vec<_> = self
            .incoming
            .iter()
            .filter(|(_, transfer)| select(transfer))
            .map(|(&id, _)| id)
            .collect();
        for id in ids {
            self.remove(id, Err(cause.clone()), deferred);
        }
        self.queues.retain(|_, queue| {
            queue.unclaimed.retain(|id| self.incoming.contains_key(id));
            !queue.receivers.is_empty() || !queue.unclaimed.is_empty()
        });
    }
}
