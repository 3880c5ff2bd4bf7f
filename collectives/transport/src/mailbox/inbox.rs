//! The transfers from one peer. [`frame`](super::frame) has the protocol.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use rondel_status::{Result, Status, status};

use super::address::Key;
use super::frame::{self, Announcement, Frame};
use super::outbox::Outbox;
use super::transfer::{Collector, Completion, Completions, Envelope, Sink};

/// A transfer that has been announced, and not yet handed on whole.
struct Incoming {
    announcement: Announcement,
    received: usize,
    /// Whether its last frame has come. Even an empty transfer has one.
    is_whole: bool,
    place: Place,
}

/// Where the data of a transfer goes.
enum Place {
    /// No receive has come. The data of a pushed transfer waits here.
    Unclaimed(Collector),
    Claimed(Key, Box<dyn Sink>),
}

/// A queue for each key.
struct Queues<T> {
    /// None is empty.
    by_key: HashMap<Key, VecDeque<T>>,
    /// The last to become empty, since a key often has one item at a time.
    spare: VecDeque<T>,
}

impl<T> Queues<T> {
    fn new() -> Self {
        Self { by_key: HashMap::default(), spare: VecDeque::new() }
    }

    fn push(&mut self, key: Key, item: T) {
        self.by_key.entry(key).or_insert_with(|| std::mem::take(&mut self.spare)).push_back(item);
    }

    fn pop(&mut self, key: &[u8]) -> Option<T> {
        let queue = self.by_key.get_mut(key)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.spare = self.by_key.remove(key).unwrap_or_default();
        }
        item
    }
}

pub struct Inbox {
    /// By id.
    transfers: HashMap<u64, Incoming>,
    /// The ids of the unclaimed ones. No key has both one of these and a receive.
    unclaimed: Queues<u64>,
    receives: Queues<Box<dyn Sink>>,
    window: usize,
    /// The peer's credit that is in use here.
    held: usize,
    /// The part of that which is free again, and not yet given back.
    owed: usize,
}

/// What acting on a frame or a receive leads to.
pub struct Effects<'a> {
    pub outbox: &'a mut Outbox,
    pub completions: &'a mut Completions,
}

impl Inbox {
    pub fn new(window: usize) -> Self {
        Self {
            transfers: HashMap::default(),
            unclaimed: Queues::new(),
            receives: Queues::new(),
            window,
            held: 0,
            owed: 0,
        }
    }

    pub fn recv(&mut self, key: Key, sink: Box<dyn Sink>, effects: &mut Effects<'_>) -> Result<()> {
        match self.unclaimed.pop(&key) {
            Some(id) => self.claim(id, key, sink, effects),
            None => {
                self.receives.push(key, sink);
                Ok(())
            }
        }
    }

    /// Whether a receive under the empty key would get the next such transfer to be announced.
    #[inline]
    pub fn is_next_in_order(&self) -> bool {
        let key: &[u8] = &[];
        !self.unclaimed.by_key.contains_key(key) && !self.receives.by_key.contains_key(key)
    }

    /// Accounts for a pushed transfer that went from the link to its receiver in one frame.
    #[inline]
    pub fn pass_through(&mut self, len: usize, outbox: &mut Outbox) {
        let cost = frame::cost(0, len);
        self.held += cost;
        self.repay(cost, outbox);
    }

    /// Acts on a frame. After an error, the inbox must be [failed](Self::fail).
    pub fn handle(&mut self, frame: Frame, body: &[u8], effects: &mut Effects<'_>) -> Result<()> {
        match frame {
            Frame::Announce(announcement) => return self.announce(announcement, body, effects),
            Frame::Data(id) => return self.write(id, body, effects),
            Frame::Accept(id) => effects.outbox.accept(id),
            Frame::Credit(bytes) => effects.outbox.add_credit(bytes),
        }
        Ok(())
    }

    /// Fails every receive. What has arrived whole, after nothing that has not, stays to be claimed.
    pub fn fail(&mut self, cause: &Status, completions: &mut Completions) {
        let mut fail = |key, sink| {
            completions.push(Completion::Received(key, sink, Err(cause.clone())));
        };
        for (_, transfer) in self.transfers.extract_if(|_, transfer| {
            !transfer.is_whole || matches!(transfer.place, Place::Claimed(..))
        }) {
            if let Place::Claimed(key, sink) = transfer.place {
                self.unclaimed.by_key.remove(&key);
                fail(key, sink);
            }
        }
        for (key, sinks) in self.receives.by_key.drain() {
            for sink in sinks {
                fail(key.clone(), sink);
            }
        }
        self.unclaimed.by_key.retain(|_, ids| {
            ids.truncate(ids.iter().take_while(|id| self.transfers.contains_key(id)).count());
            !ids.is_empty()
        });
    }

    fn announce(
        &mut self,
        announcement: Announcement,
        body: &[u8],
        effects: &mut Effects<'_>,
    ) -> Result<()> {
        let Announcement { id, envelope: Envelope { len, .. }, key_len, is_pushed } = announcement;
        let (key, data) = body.split_at_checked(key_len.into()).ok_or_else(damaged)?;
        if is_pushed {
            self.held = self.held.saturating_add(frame::cost(key.len(), len));
        }
        let Entry::Vacant(entry) = self.transfers.entry(id) else { return Err(damaged()) };
        if self.held > self.window {
            return Err(damaged());
        }
        let place = Place::Unclaimed(Collector::new(len));
        entry.insert(Incoming { announcement, received: 0, is_whole: false, place });
        match self.receives.pop(key) {
            Some(sink) => self.claim(id, key.into(), sink, effects)?,
            None => self.unclaimed.push(key.into(), id),
        }
        if is_pushed { self.write(id, data, effects) } else { Ok(()) }
    }

    fn claim(
        &mut self,
        id: u64,
        key: Key,
        sink: Box<dyn Sink>,
        effects: &mut Effects<'_>,
    ) -> Result<()> {
        let transfer = self.transfers.get_mut(&id).expect("an unclaimed id has its transfer");
        let before = std::mem::replace(&mut transfer.place, Place::Claimed(key, sink));
        if let (Place::Unclaimed(mut early), Place::Claimed(_, sink)) =
            (before, &mut transfer.place)
        {
            sink.begin(transfer.announcement.envelope)?;
            if transfer.received > 0 || transfer.is_whole {
                sink.write(&early.take())?;
            }
        }
        if transfer.is_whole {
            self.complete(id, effects);
        } else if !transfer.announcement.is_pushed {
            effects.outbox.reply(Frame::Accept(id));
        }
        Ok(())
    }

    fn write(&mut self, id: u64, data: &[u8], effects: &mut Effects<'_>) -> Result<()> {
        let transfer = self.transfers.get_mut(&id).ok_or_else(damaged)?;
        let missing = transfer.announcement.envelope.len - transfer.received;
        if transfer.is_whole || data.len() > missing {
            return Err(damaged());
        }
        transfer.received += data.len();
        transfer.is_whole = data.len() == missing;
        match &mut transfer.place {
            Place::Unclaimed(early) if transfer.announcement.is_pushed => early.write(data)?,
            Place::Unclaimed(_) => return Err(damaged()),
            Place::Claimed(_, sink) => {
                sink.write(data)?;
                if transfer.is_whole {
                    self.complete(id, effects);
                }
            }
        }
        Ok(())
    }

    fn complete(&mut self, id: u64, effects: &mut Effects<'_>) {
        let Some(Incoming { announcement, place: Place::Claimed(key, sink), .. }) =
            self.transfers.remove(&id)
        else {
            unreachable!("only a claimed transfer completes")
        };
        if announcement.is_pushed {
            self.repay(frame::cost(key.len(), announcement.envelope.len), effects.outbox);
        }
        effects.completions.push(Completion::Received(key, sink, Ok(())));
    }

    #[inline]
    fn repay(&mut self, cost: usize, outbox: &mut Outbox) {
        self.owed += cost;
        if self.owed >= self.window / 4 {
            outbox.reply(Frame::Credit(self.owed));
            self.held -= std::mem::take(&mut self.owed);
        }
    }
}

pub fn damaged() -> Status {
    status!(DataLoss, "a message link carried a damaged frame")
}
