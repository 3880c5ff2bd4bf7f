use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use foldhash::quality::FixedState;
use rondel_status::{Result, Status, status};

use crate::frame::FrameIter;

/// Names one edge between two devices in one iteration.
///
/// As text it is TensorFlow's: `source device;incarnation in hex;destination device;edge
/// name;frame:iteration`. The names are shared and hashed once, so cloning and looking up a key
/// touch no string.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    frame: FrameIter,
    edge: Arc<Edge>,
}

#[derive(Clone)]
struct Edge {
    hash: u64,
    /// Where the key is in the [`Slots`](crate::Slots) that resolved it, if any did. It is no part
    /// of the key's identity.
    slot: usize,
    incarnation: u64,
    source: Box<str>,
    destination: Box<str>,
    name: Box<str>,
}

impl PartialEq for Edge {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
            && self.incarnation == other.incarnation
            && self.source == other.source
            && self.destination == other.destination
            && self.name == other.name
    }
}

impl Eq for Edge {}

impl Key {
    /// The key of an edge outside all loops. `incarnation` is the source device's.
    pub fn new(source: &str, incarnation: u64, destination: &str, edge_name: &str) -> Self {
        let edge = Edge {
            hash: FixedState::default().hash_one((source, incarnation, destination, edge_name)),
            slot: usize::MAX,
            incarnation,
            source: source.into(),
            destination: destination.into(),
            name: edge_name.into(),
        };
        Self { edge: Arc::new(edge), frame: FrameIter::default() }
    }

    pub(crate) fn with_slot(&self, slot: usize) -> Self {
        Self { edge: Arc::new(Edge { slot, ..Edge::clone(&self.edge) }), frame: self.frame }
    }

    #[inline]
    pub(crate) fn slot_hint(&self) -> usize {
        self.edge.slot
    }

    #[inline]
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.edge, &other.edge) && self.frame == other.frame
    }

    /// The same edge in another iteration.
    #[must_use]
    pub fn at(&self, frame: FrameIter) -> Self {
        Self { edge: self.edge.clone(), frame }
    }

    /// The name of the device that sends.
    pub fn source(&self) -> &str {
        &self.edge.source
    }

    /// The incarnation of the device that sends.
    pub fn incarnation(&self) -> u64 {
        self.edge.incarnation
    }

    /// The name of the device that receives.
    pub fn destination(&self) -> &str {
        &self.edge.destination
    }

    /// The name of the edge.
    pub fn edge_name(&self) -> &str {
        &self.edge.name
    }

    /// The iteration.
    #[inline]
    pub fn frame(&self) -> FrameIter {
        self.frame
    }
}

impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.edge.hash ^ self.frame.frame);
        state.write_u64(self.frame.iteration);
    }
}

impl FromStr for Key {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let mut parts = text.splitn(4, ';');
            let source = parts.next()?;
            let incarnation = parts.next()?;
            let destination = parts.next()?;
            let (name, position) = parts.next()?.rsplit_once(';')?;
            let (frame, iteration) = position.split_once(':')?;
            let frame =
                FrameIter { frame: frame.parse().ok()?, iteration: iteration.parse().ok()? };
            let key =
                Self::new(source, u64::from_str_radix(incarnation, 16).ok()?, destination, name);
            [source, destination, name]
                .iter()
                .all(|part| !part.is_empty())
                .then_some(Self { frame, ..key })
        };
        parse().ok_or_else(|| {
            let form = "source;incarnation in hex;destination;edge;frame:iteration";
            status!(InvalidArgument, "Invalid rendezvous key: {text:?} is not of the form {form}")
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Edge { source, incarnation, destination, name, .. } = &*self.edge;
        write!(f, "{source};{incarnation:016x};{destination};{name};{}", self.frame)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
