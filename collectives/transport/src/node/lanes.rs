//! The receiving ends of the lanes from one peer, with no I/O.
//!
//! A lane's messages need no matching, so each costs the link one piece or more, and nothing else.
//! They are put together under the node's lock, which orders them, and handed to the listener after
//! it.

use std::collections::VecDeque;
use std::sync::Arc;

use rondel_status::{Result, Status};
use rondel_sync::Mutex;

use super::callbacks::Deferred;
use super::reserve::reserve;
use crate::link::Closed;

/// One of a group's two ordered channels from one rank to another. See
/// [`Mailbox::post`](super::Mailbox::post).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lane {
    /// For messages of any size.
    Bulk,
    /// For short messages, which overtake those.
    Urgent,
}

pub type Listener = Box<dyn FnMut(Result<Vec<u8>>) + Send>;

/// Hands messages to a listener in order, one at a time, on whichever thread finds it free.
#[derive(Default)]
pub struct Outlet(Mutex<Backlog>);

#[derive(Default)]
struct Backlog {
    messages: VecDeque<Result<Vec<u8>>>,
    /// `None` before it has come, while it runs, and after an error.
    listener: Option<Listener>,
}

impl Outlet {
    pub fn push(&self, message: Result<Vec<u8>>) {
        self.0.lock().messages.push_back(message);
    }

    /// Delivers the backlog, unless another thread is doing so. `listener` is given once.
    pub fn drain(&self, listener: Option<Listener>) {
        let mut backlog = self.0.lock();
        let Some(mut listener) = listener.or_else(|| backlog.listener.take()) else { return };
        while let Some(message) = backlog.messages.pop_front() {
            drop(backlog);
            let is_last = message.is_err();
            listener(message);
            if is_last {
                return;
            }
            backlog = self.0.lock();
        }
        backlog.listener = Some(listener);
    }
}

struct Inlet {
    group: u64,
    lane: Lane,
    /// The pieces so far of the next message.
    partial: Vec<u8>,
    has_listener: bool,
    outlet: Arc<Outlet>,
}

impl Inlet {
    fn deliver(&self, message: Result<Vec<u8>>, deferred: &mut Deferred) {
        let outlet = self.outlet.clone();
        outlet.push(message);
        deferred.push(move || outlet.drain(None));
    }
}

#[derive(Default)]
pub struct Inlets(Vec<Inlet>);

impl Inlets {
    fn find(&mut self, group: u64, lane: Lane) -> &mut Inlet {
        let index = self
            .0
            .iter()
            .position(|inlet| (inlet.group, inlet.lane) == (group, lane))
            .unwrap_or_else(|| {
                self.0.push(Inlet {
                    group,
                    lane,
                    partial: Vec::new(),
                    has_listener: false,
                    outlet: Arc::default(),
                });
                self.0.len() - 1
            });
        &mut self.0[index]
    }

    /// The outlet for a lane's listener, unless it has one.
    pub fn claim(&mut self, group: u64, lane: Lane) -> Option<Arc<Outlet>> {
        let inlet = self.find(group, lane);
        (!std::mem::replace(&mut inlet.has_listener, true)).then(|| inlet.outlet.clone())
    }

    /// Takes a piece of a message, of which `rest` bytes are still to come.
    pub fn piece(
        &mut self,
        group: u64,
        lane: Lane,
        piece: &[u8],
        rest: u64,
        deferred: &mut Deferred,
    ) -> Result<(), Closed> {
        let inlet = self.find(group, lane);
        let coming = usize::try_from(rest)
            .ok()
            .and_then(|rest| rest.checked_add(piece.len()))
            .ok_or(Closed)?;
        match reserve(&mut inlet.partial, piece.len(), coming) {
            Ok(()) => inlet.partial.extend_from_slice(piece),
            Err(error) => inlet.deliver(Err(error), deferred),
        }
        if rest == 0 {
            let message = std::mem::take(&mut inlet.partial);
            inlet.deliver(Ok(message), deferred);
        }
        Ok(())
    }

    /// Ends a group's lanes after the messages that have arrived whole.
    pub fn end(&mut self, group: u64, cause: &Status, deferred: &mut Deferred) {
        for inlet in self.0.iter().filter(|inlet| inlet.group == group) {
            inlet.deliver(Err(cause.clone()), deferred);
        }
    }

    pub fn remove(&mut self, group: u64) {
        self.0.retain(|inlet| inlet.group != group);
    }
}
