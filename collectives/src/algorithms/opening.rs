//! How every call starts.
//!
//! Ranks whose calls differ must still meet, so a call starts in a pattern that depends on the group
//! alone. In a *small* group, each rank sends a message to every other before it receives one from
//! every other. In a larger one, ranks pair up as in [doubling](super::doubling). Each message carries
//! its call's signature, so after the opening a rank knows that all calls match. Algorithms that
//! start in this pattern anyway pay nothing for it. A message to every rank serves as an opening in any
//! group, since it includes those that a rank in another call waits for.

use rondel_status::Result;

use super::doubling;
use super::wire::{Wire, others};

/// The size of the largest small group.
pub const SMALL_GROUP: usize = 8;

/// The opening, with nothing else.
pub fn barrier(wire: &mut impl Wire) -> Result<()> {
    if wire.size() > SMALL_GROUP {
        return doubling::overlay(wire, &mut []);
    }
    for peer in others(wire) {
        wire.send(peer, &[])?;
    }
    others(wire).rev().try_for_each(|peer| wire.copy(peer, &mut []))
}

/// The opening, for an algorithm that starts with a message to and from every rank.
#[inline]
pub fn open_if_large(wire: &mut impl Wire) -> Result<()> {
    if wire.size() > SMALL_GROUP { barrier(wire) } else { Ok(()) }
}
