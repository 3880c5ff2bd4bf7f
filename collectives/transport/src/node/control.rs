//! Notices on a control link. Each is serialised, and cut into pieces that the link can carry. The
//! first word of a piece's head says whether more follow.

use std::collections::VecDeque;

use rondel_membership::Notice;

use crate::link::{Closed, DEPTH, Head, Link};

/// The limit on a piece.
pub const CONTROL_MESSAGE: usize = 4 << 10;

/// The limit on a notice: enough for two lists of the largest group.
const MAX_NOTICE: usize = 16 << 20;

pub struct ControlLink {
    pub link: Box<dyn Link>,
    /// The pieces that the link has not taken yet.
    unsent: VecDeque<(Head, Vec<u8>)>,
    /// The pieces so far of the notice that is coming.
    coming: Vec<u8>,
}

impl ControlLink {
    pub fn new(link: Box<dyn Link>) -> Self {
        Self { link, unsent: VecDeque::new(), coming: Vec::new() }
    }

    /// Sends what fits of a notice, and keeps the rest.
    pub fn send(&mut self, notice: &Notice) {
        let bytes = postcard::to_allocvec(notice).expect("a notice has no part that can fail");
        let mut pieces = bytes.chunks(CONTROL_MESSAGE).peekable();
        while let Some(piece) = pieces.next() {
            self.unsent.push_back(([pieces.peek().is_some().into(), 0, 0], piece.to_vec()));
        }
        self.flush();
    }

    /// Sends the pieces that fit. Returns whether any did. A failed write shows later, as the end of
    /// the link's input.
    pub fn flush(&mut self) -> bool {
        let before = self.unsent.len();
        while self
            .unsent
            .pop_front_if(|(head, body)| self.link.try_send(head, body) == Ok(true))
            .is_some()
        {}
        self.unsent.len() < before
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Reads a bounded amount, and adds the notices that it completes. Returns whether anything came.
    pub fn receive(&mut self, notices: &mut Vec<Notice>) -> Result<bool, Closed> {
        for count in 0..8 * DEPTH {
            if !self.link.try_recv(1024)? {
                return Ok(count > 0);
            }
            let ([more, ..], piece) = self.link.message();
            if self.coming.len() + piece.len() > MAX_NOTICE {
                return Err(Closed);
            }
            self.coming.extend(piece);
            self.link.release();
            if more == 0 {
                let bytes = std::mem::take(&mut self.coming);
                notices.push(postcard::from_bytes(&bytes).map_err(|_| Closed)?);
            }
        }
        Ok(true)
    }
}
