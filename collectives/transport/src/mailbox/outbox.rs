//! The transfers to one peer. [`frame`](super::frame) has the protocol.
//!
//! Replies go first, then announcements, and then the data of all flowing transfers in turn. So a
//! short transfer overtakes a long one.

use std::collections::VecDeque;

use foldhash::HashMap;
use rondel_status::Status;

use super::address::{Address, Key, Lane};
use super::frame::{self, Announcement, Frame};
use super::transfer::{Completion, Completions, Envelope, Source};
use crate::link::{Closed, DEPTH, Link};

/// Up to this much data is copied behind a key, to save it a frame of its own.
const JOINED_BYTES: usize = 2 << 10;

struct Outgoing {
    announcement: Announcement,
    key: Key,
    source: Box<dyn Source>,
    sent: usize,
}

impl Outgoing {
    fn next_piece(&self, link: &dyn Link) -> &[u8] {
        let len = self.announcement.envelope.len;
        let bytes = self.source.bytes_from(self.sent);
        &bytes[..bytes.len().min(len - self.sent).min(link.piece_len(len))]
    }
}

#[derive(Clone, Copy)]
enum Queue {
    Replies,
    Unannounced,
    Flowing,
}

pub struct Outbox {
    replies: VecDeque<Frame>,
    unannounced: VecDeque<Outgoing>,
    /// Those that wait to be accepted, by id.
    offered: HashMap<u64, Outgoing>,
    flowing: VecDeque<Outgoing>,
    /// The queue whose first frame found no room. A link may hold part of it, so it must go next.
    stalled: Option<Queue>,
    credit: usize,
    last_id: u64,
    /// Space for a key with data behind it.
    joined: Vec<u8>,
}

impl Outbox {
    pub fn new(credit: usize) -> Self {
        Self {
            replies: VecDeque::new(),
            unannounced: VecDeque::new(),
            offered: HashMap::default(),
            flowing: VecDeque::new(),
            stalled: None,
            credit,
            last_id: 0,
            joined: Vec::new(),
        }
    }

    pub fn send(&mut self, key: Key, source: Box<dyn Source>) {
        let announcement = self.next_announcement(key.len(), source.envelope());
        self.commit(announcement);
        self.unannounced.push_back(Outgoing { announcement, key, source, sent: 0 });
    }

    /// Pushes a transfer with the empty key in one frame, if nothing stands in its way.
    #[inline]
    pub fn try_send_whole(&mut self, link: &mut dyn Link, label: u32, bytes: &[u8]) -> bool {
        let len = bytes.len();
        let announcement = self.next_announcement(0, Envelope { len, label });
        // A pipe takes a frame whole or not at all.
        let is_sent = announcement.is_pushed
            && self.unannounced.is_empty()
            && link.as_pipe().is_some()
            && len <= link.piece_len(len)
            && link.try_send(&Frame::Announce(announcement).encode(), bytes) == Ok(true);
        if is_sent {
            self.commit(announcement);
        }
        is_sent
    }

    /// Queues a frame of the receiving side.
    pub fn reply(&mut self, frame: Frame) {
        self.replies.push_back(frame);
    }

    pub fn accept(&mut self, id: u64) {
        self.flowing.extend(self.offered.remove(&id));
    }

    pub fn add_credit(&mut self, bytes: usize) {
        self.credit = self.credit.saturating_add(bytes);
    }

    /// Whether a frame is ready to go.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.next_queue().is_some()
    }

    /// Whether all has gone but the transfers that wait for a receive, and are not urgent.
    pub fn is_flushed(&self) -> bool {
        let urgent = Address::Lane(Lane::Urgent).encode().ok();
        self.unannounced.is_empty()
            && self.flowing.is_empty()
            && self.offered.values().all(|transfer| Some(&transfer.key) != urgent.as_ref())
    }

    /// Writes a bounded number of frames. Returns whether any went out.
    pub fn flush(
        &mut self,
        link: &mut dyn Link,
        completions: &mut Completions,
    ) -> Result<bool, Closed> {
        for count in 0..2 * DEPTH {
            let Some(queue) = self.stalled.take().or(self.next_queue()) else {
                return Ok(count > 0);
            };
            let is_written = match queue {
                Queue::Replies => self.write_reply(link)?,
                Queue::Unannounced => self.write_announcement(link, completions)?,
                Queue::Flowing => self.write_data(link, completions)?,
            };
            if !is_written {
                self.stalled = Some(queue);
                return Ok(count > 0);
            }
        }
        Ok(true)
    }

    /// Fails every transfer. Its link must not be used again.
    pub fn fail(&mut self, cause: &Status, completions: &mut Completions) {
        let Self { unannounced, offered, flowing, .. } = std::mem::replace(self, Self::new(0));
        for transfer in flowing.into_iter().chain(offered.into_values()).chain(unannounced) {
            completions.push(Completion::Sent(transfer.source, Err(cause.clone())));
        }
    }

    #[inline]
    fn next_announcement(&self, key_len: usize, envelope: Envelope) -> Announcement {
        let is_pushed = frame::cost(key_len, envelope.len) <= self.credit;
        Announcement { id: self.last_id + 1, envelope, key_len: key_len as u16, is_pushed }
    }

    #[inline]
    fn commit(&mut self, announcement: Announcement) {
        self.last_id = announcement.id;
        if announcement.is_pushed {
            self.credit -= frame::cost(announcement.key_len.into(), announcement.envelope.len);
        }
    }

    #[inline]
    fn next_queue(&self) -> Option<Queue> {
        if !self.replies.is_empty() {
            Some(Queue::Replies)
        } else if !self.unannounced.is_empty() {
            Some(Queue::Unannounced)
        } else {
            (!self.flowing.is_empty()).then_some(Queue::Flowing)
        }
    }

    fn write_reply(&mut self, link: &mut dyn Link) -> Result<bool, Closed> {
        let is_written = link.try_send(&self.replies[0].encode(), &[])?;
        Ok(self.replies.pop_front_if(|_| is_written).is_some())
    }

    fn write_announcement(
        &mut self,
        link: &mut dyn Link,
        completions: &mut Completions,
    ) -> Result<bool, Closed> {
        let transfer = &self.unannounced[0];
        let Outgoing { announcement, key, .. } = transfer;
        let data = if announcement.is_pushed { transfer.next_piece(link) } else { &[] };
        let body = if key.is_empty() {
            data
        } else if key.len() + data.len() <= JOINED_BYTES {
            self.joined.clear();
            self.joined.extend_from_slice(key);
            self.joined.extend_from_slice(data);
            &self.joined
        } else {
            &key[..]
        };
        let sent = body.len() - key.len();
        let is_written = link.try_send(&Frame::Announce(*announcement).encode(), body)?;
        let Some(transfer) = self.unannounced.pop_front_if(|_| is_written) else {
            return Ok(false);
        };
        if transfer.announcement.is_pushed {
            self.advance(transfer, sent, completions);
        } else {
            self.offered.insert(transfer.announcement.id, transfer);
        }
        Ok(true)
    }

    fn write_data(
        &mut self,
        link: &mut dyn Link,
        completions: &mut Completions,
    ) -> Result<bool, Closed> {
        let transfer = &self.flowing[0];
        let piece = transfer.next_piece(link);
        let sent = piece.len();
        // The source is shorter than it said, and the transfer could never end.
        if sent == 0 && transfer.announcement.envelope.len > 0 {
            return Err(Closed);
        }
        let is_written = link.try_send(&Frame::Data(transfer.announcement.id).encode(), piece)?;
        if let Some(transfer) = self.flowing.pop_front_if(|_| is_written) {
            self.advance(transfer, sent, completions);
        }
        Ok(is_written)
    }

    fn advance(&mut self, mut transfer: Outgoing, sent: usize, completions: &mut Completions) {
        transfer.sent += sent;
        if transfer.sent == transfer.announcement.envelope.len {
            completions.push(Completion::Sent(transfer.source, Ok(())));
        } else {
            self.flowing.push_back(transfer);
        }
    }
}
