//! What the members of a collective must agree on.

use std::fmt;
use std::sync::Arc;

use rondel_collective_call::{Arithmetic, Collective};
use rondel_simd::ElementType;
use rondel_status::{Result, bail, ensure};
use rondel_tensor::{DType, Shape};

/// The most members that a group may have.
const MAX_GROUP_SIZE: usize = 1 << 16;

/// How the ring is subdivided. See [`rondel_ring::Rings`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Subdivisions {
    /// One ring.
    #[default]
    One,
    /// One ring for each offset.
    Offsets(Arc<[i64]>),
    /// As many as TensorFlow would pick, up to this many for each of a host's devices.
    PerDevice(usize),
}

/// All that must be equal in the requests of a collective's members. It prints as errors show it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// The kind of collective.
    pub collective: Collective,
    /// The number of members in the group.
    pub size: usize,
    /// The type of the input, or of what a broadcast delivers.
    pub dtype: DType,
    /// The shape, likewise.
    pub shape: Shape,
    /// Whether a reduction's result is divided by `size` whatever its op, as TensorFlow allows.
    pub divides: bool,
    /// The subdivisions of a reduction, if it runs on the ring.
    pub subdivisions: Subdivisions,
}

impl Signature {
    /// The arithmetic of a reduction on values of `dtype`, which may be wider than the input's.
    pub(crate) fn arithmetic(&self, dtype: DType) -> Result<Arithmetic> {
        let Some(op) = self.collective.reduce_op() else {
            bail!(InvalidArgument, "{self} is no reduction");
        };
        let mut arithmetic = Arithmetic::new(element_type(dtype)?, op, self.size);
        if self.divides {
            arithmetic.divisor = self.size as u32;
        }
        Ok(arithmetic)
    }

    pub(crate) fn reduces(&self) -> bool {
        self.collective.reduce_op().is_some()
    }

    pub(crate) fn is_broadcast(&self) -> bool {
        matches!(self.collective, Collective::Broadcast(_))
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

    /// Checks that the collective can be done.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.dtype.size().is_some(), InvalidArgument, "{self} needs numbers or booleans");
        let rows = self.shape.first();
        match self.collective {
            Collective::AllGather => {
                ensure!(rows.is_some(), InvalidArgument, "{self} needs at least one dimension");
            }
            Collective::ReduceScatter(_) | Collective::AllToAll => ensure!(
                rows.is_some_and(|rows| rows % self.size == 0),
                InvalidArgument,
                "{self} needs a first dimension that the group's size divides"
            ),
            Collective::Broadcast(Some(_)) => {
                bail!(InvalidArgument, "the sender of {self} is whoever has an input")
            }
            _ => {}
        }
        Ok(())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.collective {
            Collective::AllReduce(_) => "all-reduce",
            Collective::ReduceScatter(_) => "reduce-scatter",
            Collective::AllGather => "all-gather",
            Collective::AllToAll => "all-to-all",
            _ => "broadcast",
        };
        write!(f, "{name}({}{}", self.dtype, self.shape)?;
        if let Some(op) = self.collective.reduce_op() {
            write!(f, ", {op:?}")?;
        }
        if self.divides {
            f.write_str(", divided")?;
        }
        if self.subdivisions != Subdivisions::One {
            write!(f, ", {:?}", self.subdivisions)?;
        }
        write!(f, ") among {}", self.size)
    }
}

pub(crate) fn element_type(dtype: DType) -> Result<ElementType> {
    Ok(match dtype {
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
    })
}
