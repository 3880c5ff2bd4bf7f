//! The algorithms, and the choice among them.
//!
//! **Opening.** Ranks whose calls differ must still meet, so every call starts in a pattern that
//! depends on the group's size alone. In a *small* group, each rank sends a message to every other
//! before it receives one from every other. In a larger one, ranks pair up as in recursive
//! doubling. Each message carries its call's signature, so after the opening a rank knows that all
//! calls match. Algorithms that start in this pattern anyway pay nothing for it.
//!
//! **Depth.** An algorithm has at most [`Mesh::DEPTH`] messages unreceived on a link, or sends only
//! along a path without cycles. `simulation.rs` checks that.
//!
//! The thresholds come from `rondel bench all-reduce`, except those for more than eight ranks,
//! which balance a message's latency against the bytes that it saves.

mod copies;
mod direct;
mod doubling;
#[allow(unsafe_code)]
mod in_place;
#[allow(unsafe_code)]
mod lines;
mod ring;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use rondel_status::Result;
use rondel_transport::{Mesh, Topology};

pub use self::copies::{all_gather, broadcast, deal};
pub use self::direct::reduce_scatter;
use crate::Algorithm;
use rondel_collective_call::Arithmetic;

/// The size of the largest small group.
const SMALL_GROUP: usize = 8;
/// Up to this many bytes sent by each rank, one exchange of whole buffers beats two of parts.
const EXCHANGE_BYTES: usize = 64 << 10;
/// Up to this size, doubling beats halving.
const DOUBLING_BYTES: usize = 8 << 10;
/// From this many bytes for each rank, the ring's or the direct algorithm's many messages are worth
/// it.
const BANDWIDTH_BYTES_PER_RANK: usize = 64 << 10;
/// What is widened or copied at a time.
const SEGMENT_BYTES: usize = 1 << 20;

/// What an algorithm needs of a [`Mesh`], whose methods these are. The simulation records them
/// instead.
pub trait Wire {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn topology(&self) -> &Topology;
    fn send(&mut self, to: usize, body: &[u8]) -> Result<()>;
    fn recv(&mut self, from: usize, len: usize) -> Result<()>;
    fn body(&self, from: usize) -> &[u8];
    fn release(&mut self, from: usize);

    /// All-reduces on the peers' own buffers, if that pays and all can be read. Otherwise a message
    /// from each must be received next.
    fn all_reduce_in_place(&mut self, _arithmetic: Arithmetic, _values: &mut [u8]) -> Result<bool> {
        Ok(false)
    }

    /// Receives a message, and passes its body to `read`.
    #[inline]
    fn take(&mut self, from: usize, len: usize, read: impl FnOnce(&[u8])) -> Result<()> {
        self.recv(from, len)?;
        read(self.body(from));
        self.release(from);
        Ok(())
    }

    #[inline]
    fn copy(&mut self, from: usize, target: &mut [u8]) -> Result<()> {
        self.take(from, target.len(), |body| target.copy_from_slice(body))
    }
}

impl Wire for Mesh {
    #[inline]
    fn rank(&self) -> usize {
        self.rank()
    }

    #[inline]
    fn size(&self) -> usize {
        self.size()
    }

    #[inline]
    fn topology(&self) -> &Topology {
        self.topology()
    }

    #[inline]
    fn send(&mut self, to: usize, body: &[u8]) -> Result<()> {
        self.send(to, body)
    }

    #[inline]
    fn recv(&mut self, from: usize, len: usize) -> Result<()> {
        self.recv(from, len)
    }

    #[inline]
    fn body(&self, from: usize) -> &[u8] {
        self.body(from)
    }

    #[inline]
    fn release(&mut self, from: usize) {
        self.release(from);
    }

    #[inline]
    fn all_reduce_in_place(&mut self, arithmetic: Arithmetic, values: &mut [u8]) -> Result<bool> {
        Ok(in_place::pays(self, values.len()) && in_place::all_reduce(self, arithmetic, values)?)
    }
}

/// Reusable memory, aligned for every element type.
#[derive(Default)]
pub struct Area(Vec<u64>);

impl Area {
    fn bytes(&mut self, len: usize) -> &mut [u8] {
        self.0.resize(self.0.len().max(len.div_ceil(8)), 0);
        &mut cast_slice_mut(&mut self.0)[..len]
    }
}

#[derive(Default)]
pub struct Scratch {
    /// Halves as `f32`.
    pub wide: Area,
    /// The values of a rank that must keep its own.
    copy: Area,
}

/// The other ranks, starting after this one, so that not all turn to the same one first.
#[inline]
fn others<W: Wire>(wire: &W) -> impl DoubleEndedIterator<Item = usize> + Clone + use<W> {
    (wire.rank() + 1..wire.size()).chain(0..wire.rank())
}

/// Piece `index` of `range`; empty past its end.
#[inline]
fn piece(range: Range<usize>, piece_len: usize, index: usize) -> Range<usize> {
    let at = |index: usize| range.end.min(range.start + index * piece_len);
    at(index)..at(index + 1)
}

/// The pieces of `len` bytes. There is one even if that is zero, since ranks must meet all the
/// same.
#[inline]
fn pieces(len: usize, piece_len: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    (0..len.div_ceil(piece_len).max(1)).map(move |index| piece(0..len, piece_len, index))
}

/// The opening, with nothing else.
pub fn barrier(wire: &mut impl Wire) -> Result<()> {
    if wire.size() > SMALL_GROUP {
        return doubling::barrier(wire);
    }
    others(wire).try_for_each(|peer| wire.send(peer, &[]))?;
    others(wire).rev().try_for_each(|peer| wire.copy(peer, &mut []))
}

/// The opening, for an algorithm that starts with a message to and from every rank.
fn open_if_large(wire: &mut impl Wire) -> Result<()> {
    if wire.size() > SMALL_GROUP { barrier(wire) } else { Ok(()) }
}

/// An algorithm for all-reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Exchange,
    Direct,
    Doubling,
    Halving,
    Ring,
}

#[inline]
pub fn choose(topology: &Topology, algorithm: Algorithm, bytes: usize) -> Method {
    let size = topology.ranks_by_host().len();
    let hosts = topology.host_sizes().len();
    let small = size <= SMALL_GROUP;
    let large = bytes / size >= BANDWIDTH_BYTES_PER_RANK;
    match algorithm {
        Algorithm::Ring => Method::Ring,
        // Between two ranks, an exchange moves no more than any other algorithm.
        _ if size <= 2 || small && bytes.saturating_mul(size - 1) <= EXCHANGE_BYTES => {
            Method::Exchange
        }
        Algorithm::Reproducible => Method::Direct,
        // The ring crosses each host's network link once, however many ranks share it.
        _ if large && hosts > 1 && (hosts < size || !small) => Method::Ring,
        _ if small || large => Method::Direct,
        _ if bytes <= DOUBLING_BYTES => Method::Doubling,
        _ => Method::Halving,
    }
}

pub fn all_reduce(
    wire: &mut impl Wire,
    wide: &mut Area,
    algorithm: Algorithm,
    arithmetic: Arithmetic,
    values: &mut [u8],
) -> Result<()> {
    if wire.size() == 1 {
        return Ok(());
    }
    match choose(wire.topology(), algorithm, values.len()) {
        Method::Ring => {
            barrier(wire).and_then(|()| ring::all_reduce(wire, wide, arithmetic, values))
        }
        Method::Doubling => doubling::all_reduce(wire, wide, arithmetic, values, false),
        Method::Halving => doubling::all_reduce(wire, wide, arithmetic, values, true),
        method => {
            open_if_large(wire)?;
            match method {
                _ if wire.all_reduce_in_place(arithmetic, values)? => Ok(()),
                Method::Exchange => direct::exchange(wire, arithmetic, values),
                _ => direct::all_reduce(wire, arithmetic, values),
            }
        }
    }
}

/// An all-reduce, segment by segment, in which all ranks but the root work on a copy.
pub fn reduce(
    wire: &mut impl Wire,
    scratch: &mut Scratch,
    algorithm: Algorithm,
    arithmetic: Arithmetic,
    values: &mut [u8],
    root: usize,
) -> Result<()> {
    pieces(values.len(), SEGMENT_BYTES).try_for_each(|range| {
        let mut segment = &mut values[range];
        if wire.rank() != root {
            let copy = scratch.copy.bytes(segment.len());
            copy.copy_from_slice(segment);
            segment = copy;
        }
        all_reduce(wire, &mut scratch.wide, algorithm, arithmetic, segment)
    })
}
