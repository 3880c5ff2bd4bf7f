//! What one member asks for.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rondel_simd::{ElementType, Merge, Reducer};
use rondel_status::{Result, bail, ensure};
use rondel_tensor::{DType, Shape, Tensor};

/// The most members that a group may have.
const MAX_GROUP_SIZE: usize = 1 << 16;

/// Calls with equal keys belong together. Those that one device repeats under a key match the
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

/// How the ring is subdivided. See [`rondel_ring::Rings`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subdivisions {
    /// One ring.
    #[default]
    One,
    /// One ring for each offset.
    Offsets(Arc<[i64]>),
    /// As many as TensorFlow would pick, up to this many for each of a host's devices.
    PerDevice(usize),
}

/// The arithmetic of a reduction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reduction {
    /// The merge op.
    pub merge: Merge,
    /// Whether the final op divides by the group's size.
    pub divide: bool,
    /// The subdivisions, if it runs on the ring.
    pub subdivisions: Subdivisions,
}

impl Reduction {
    /// A reduction with no final op.
    pub fn new(merge: Merge) -> Self {
        Self { merge, divide: false, subdivisions: Subdivisions::One }
    }

    /// Sets whether the result is divided by the group's size.
    #[must_use]
    pub fn divide(self, divide: bool) -> Self {
        Self { divide, ..self }
    }

    /// Sets the subdivisions.
    #[must_use]
    pub fn subdivisions(self, subdivisions: Subdivisions) -> Self {
        Self { subdivisions, ..self }
    }

    /// The divisor of the final op in a group of `size`.
    pub(crate) fn divisor(&self, size: usize) -> u32 {
        if self.divide { size as u32 } else { 1 }
    }

    pub(crate) fn reducer(&self, dtype: DType) -> Result<Reducer> {
        let element = match dtype {
            DType::F32 => ElementType::F32,
            DType::F64 => ElementType::F64,
            DType::F16 => ElementType::F16,
            DType::BF16 => ElementType::Bf16,
            DType::I8 => ElementType::I8,
            DType::I16 => ElementType::I16,
            DType::I32 => ElementType::I32,
            DType::I64 => ElementType::I64,
            DType::U8 => ElementType::U8,
            DType::U16 => ElementType::U16,
            DType::U32 => ElementType::U32,
            DType::U64 => ElementType::U64,
            _ => bail!(InvalidArgument, "tensors of {dtype} cannot be reduced"),
        };
        Ok(Reducer::new(element, self.merge))
    }
}

/// A kind of collective. Tensors are joined and split along their first dimension, in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Every member gets the reduction of all inputs.
    AllReduce(Reduction),
    /// Each member gets its part of that reduction.
    ReduceScatter(Reduction),
    /// Every member gets all inputs, joined.
    AllGather,
    /// Each member gets its part of every input, joined.
    AllToAll,
    /// Every member gets the one input. The others make their calls with [`Call::receive`].
    Broadcast,
}

/// One member's call. `Display` shows all that must match.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) key: Key,
    pub(crate) size: usize,
    pub(crate) op: Op,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) input: Option<Tensor>,
    pub(crate) timeout: Option<Duration>,
}

impl Call {
    /// A call in a group of `size`. If nobody else holds `input`, the result may take its buffer.
    pub fn new(key: Key, size: usize, op: Op, input: Tensor) -> Self {
        Self {
            key,
            size,
            op,
            dtype: input.dtype(),
            shape: input.shape().clone(),
            input: Some(input),
            timeout: None,
        }
    }

    /// The receiving side of a broadcast.
    pub fn receive(key: Key, size: usize, dtype: DType, shape: Shape) -> Self {
        Self { key, size, op: Op::Broadcast, dtype, shape, input: None, timeout: None }
    }

    /// Fails the call if it has not finished in time.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The number of members in the group.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The kind of collective.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// The type of the input, or of what a broadcast delivers.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape, likewise.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The input, unless this is the receiving side of a broadcast.
    pub fn input(&self) -> Option<&Tensor> {
        self.input.as_ref()
    }

    /// Takes the input, so that it can be overwritten.
    pub fn take_input(&mut self) -> Option<Tensor> {
        self.input.take()
    }

    pub(crate) fn matches(&self, other: &Self) -> bool {
        (self.size, &self.op, self.dtype, &self.shape)
            == (other.size, &other.op, other.dtype, &other.shape)
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        let size = self.size;
        ensure!(
            (1..=MAX_GROUP_SIZE).contains(&size),
            InvalidArgument,
            "a group has from 1 to {MAX_GROUP_SIZE} members, not {size}"
        );
        Ok(())
    }

    /// Checks what all matching calls have in common.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.dtype.size().is_some(), InvalidArgument, "{self} needs numbers or booleans");
        let rows = self.shape.first();
        match self.op {
            Op::AllGather => {
                ensure!(rows.is_some(), InvalidArgument, "{self} needs at least one dimension")
            }
            Op::ReduceScatter(_) | Op::AllToAll => ensure!(
                rows.is_some_and(|rows| rows % self.size == 0),
                InvalidArgument,
                "{self} needs a first dimension that the group's size divides"
            ),
            Op::AllReduce(_) | Op::Broadcast => {}
        }
        Ok(())
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, reduction) = match &self.op {
            Op::AllReduce(reduction) => ("all-reduce", Some(reduction)),
            Op::ReduceScatter(reduction) => ("reduce-scatter", Some(reduction)),
            Op::AllGather => ("all-gather", None),
            Op::AllToAll => ("all-to-all", None),
            Op::Broadcast => ("broadcast", None),
        };
        write!(f, "{name}({}{}", self.dtype, self.shape)?;
        if let Some(Reduction { merge, divide, subdivisions }) = reduction {
            write!(f, ", {merge:?}{}", if *divide { ", divided" } else { "" })?;
            if *subdivisions != Subdivisions::One {
                write!(f, ", {subdivisions:?}")?;
            }
        }
        write!(f, ") among {}", self.size)
    }
}
