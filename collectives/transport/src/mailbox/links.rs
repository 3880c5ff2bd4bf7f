//! The links of a port.
//!
//! On one host, a single link goes both ways. Over TCP there is one for each direction, and a rank
//! only writes to its outbound one. So that socket never holds unread data when its writer exits,
//! which would make the kernel reset it and discard what was still to be sent.

use std::sync::Arc;

use crate::link::{Link, Want};
use crate::node::Direction;
use crate::sys::{Waker, Watch};

#[derive(Default)]
pub struct Links {
    /// `None` before it has been made, and after its end.
    inbound: Option<Box<dyn Link>>,
    outbound: Option<Box<dyn Link>>,
    /// Whether `inbound` goes both ways.
    is_two_way: bool,
    has_stopped_writing: bool,
    /// Whether this rank's dial has brought its link, or has failed. Until then the peer may have the
    /// other end, and have written to it.
    has_dialled: bool,
}

impl Links {
    pub fn attach(&mut self, direction: Direction, link: Box<dyn Link>) {
        self.is_two_way = direction == Direction::Both;
        self.has_dialled |= direction != Direction::Inbound;
        match direction {
            Direction::Inbound | Direction::Both => self.inbound = Some(link),
            Direction::Outbound if self.has_stopped_writing => {}
            Direction::Outbound => self.outbound = Some(link),
        }
    }

    pub fn give_up_dial(&mut self) {
        self.has_dialled = true;
    }

    #[inline]
    pub fn reader(&mut self) -> Option<&mut (dyn Link + 'static)> {
        self.inbound.as_deref_mut()
    }

    #[inline]
    pub fn writer(&mut self) -> Option<&mut (dyn Link + 'static)> {
        let link = if self.is_two_way { &mut self.inbound } else { &mut self.outbound };
        link.as_deref_mut().filter(|_| !self.has_stopped_writing)
    }

    /// Whether something that the peer has sent may not have reached this rank yet.
    pub fn may_be_in_transit(&self) -> bool {
        !self.has_dialled || (self.inbound.is_some() && !self.is_two_way)
    }

    pub fn stop_reading(&mut self) {
        self.inbound = None;
    }

    pub fn stop_writing(&mut self) {
        self.outbound = None;
        self.has_stopped_writing = true;
    }

    /// Prepares for a sleep until a frame comes, or until there is room if that is wanted.
    pub fn arm(&mut self, wants_room: bool, waker: &Arc<Waker>) -> [Option<Watch>; 2] {
        let room = wants_room && !self.has_stopped_writing;
        let inbound = Want { message: true, room: room && self.is_two_way };
        let outbound = Want { message: false, room };
        [(&mut self.inbound, inbound), (&mut self.outbound, outbound)]
            .map(|(link, want)| link.as_mut()?.arm(want, waker))
    }

    /// Ends that sleep, given which of its watches were signalled.
    pub fn disarm(&mut self, signalled: [bool; 2]) {
        for (link, signalled) in [&mut self.inbound, &mut self.outbound].into_iter().zip(signalled)
        {
            if let Some(link) = link {
                link.disarm(signalled);
            }
        }
    }
}
