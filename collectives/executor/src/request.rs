//! What one member asks for.

use std::fmt;
use std::time::Duration;

use rondel_collective_call::Collective;
use rondel_tensor::{DType, Shape, Tensor};

use crate::signature::{Signature, Subdivisions};

/// Requests with equal keys belong together. Those that one device repeats under a key match the
/// others' in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Key {
    /// Names the set of devices.
    pub group: i64,
    /// Names the collective within the group.
    pub instance: i64,
    /// The step's id.
    pub step: i64,
    /// The instance of the surrounding loop.
    pub frame: u64,
    /// The iteration of that loop.
    pub iteration: u64,
}

impl Key {
    /// A key in step 0, outside loops.
    pub fn new(group: i64, instance: i64) -> Self {
        Self { group, instance, ..Self::default() }
    }

    /// The same collective in another step, frame and iteration.
    #[must_use]
    pub fn in_scope(self, step: i64, frame: u64, iteration: u64) -> Self {
        Self { step, frame, iteration, ..self }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "instance {} of group {}", self.instance, self.group)
    }
}

/// One member's part in a collective.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) key: Key,
    pub(crate) signature: Signature,
    pub(crate) input: Option<Tensor>,
    pub(crate) timeout: Option<Duration>,
}

impl Request {
    /// A request in a group of `size`. If nobody else holds `input`, the result may take its buffer.
    pub fn new(key: Key, size: usize, collective: Collective, input: Tensor) -> Self {
        let mut request = Self::receive(key, size, input.dtype(), input.shape().clone());
        request.signature.collective = collective;
        request.input = Some(input);
        request
    }

    /// The receiving side of a broadcast.
    pub fn receive(key: Key, size: usize, dtype: DType, shape: Shape) -> Self {
        let signature = Signature {
            collective: Collective::Broadcast(None),
            size,
            dtype,
            shape,
            divides: false,
            subdivisions: Subdivisions::One,
        };
        Self { key, signature, input: None, timeout: None }
    }

    /// Sets [`Signature::divides`].
    #[must_use]
    pub fn divides(mut self, divides: bool) -> Self {
        self.signature.divides = divides;
        self
    }

    /// Sets [`Signature::subdivisions`].
    #[must_use]
    pub fn subdivisions(mut self, subdivisions: Subdivisions) -> Self {
        self.signature.subdivisions = subdivisions;
        self
    }

    /// Fails the request if it has not finished in time.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// What the other members' requests must equal.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The input, unless this is the receiving side of a broadcast.
    pub fn input(&self) -> Option<&Tensor> {
        self.input.as_ref()
    }

    /// Takes the input, so that it can be overwritten.
    pub fn take_input(&mut self) -> Option<Tensor> {
        self.input.take()
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.signature.fmt(f)
    }
}
