//! MPI's types and ops, as rondel's.

use std::ops::{Add, Mul, Sub};

use bytemuck::{cast_slice, cast_slice_mut};
use rondel_collectives::{Element, Group, ReduceOp};
use rondel_status::{Result, bail, status};

/// The types that XLA sends. Their handles are their values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Datatype {
    I8 = 1,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
    Complex64,
    Complex128,
}

/// Evaluates `$call` with `$T` as a datatype's element: for a complex number, one of its parts.
macro_rules! with_element {
    ($datatype:expr, $T:ident => $call:expr) => {
        with_element!($datatype, $T => $call; I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64,
            U64 u64, F32 f32, F64 f64, Complex64 f32, Complex128 f64)
    };
    ($datatype:expr, $T:ident => $call:expr; $($name:ident $element:ty),*) => {
        match $datatype {
            $(Datatype::$name => {
                type $T = $element;
                $call
            })*
        }
    };
}

impl Datatype {
    pub fn from_handle(handle: usize) -> Result<Self> {
        use Datatype::*;
        let all = [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, Complex64, Complex128];
        let unknown = || status!(Unimplemented, "rondel does not support this MPI datatype");
        all.into_iter().find(|&it| it as usize == handle).ok_or_else(unknown)
    }

    fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>()) << usize::from(self.is_complex())
    }
}

/// The ops that XLA reduces with. Each one's handle is one more than its place.
pub const OPS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

#[derive(Clone, Copy)]
pub struct Reduction {
    pub datatype: Datatype,
    op: ReduceOp,
}

impl Reduction {
    pub fn from_handles(datatype: usize, op: usize) -> Result<Self> {
        let datatype = Datatype::from_handle(datatype)?;
        match OPS.get(op.wrapping_sub(1)) {
            Some(ReduceOp::Min | ReduceOp::Max) if datatype.is_complex() => {
                bail!(InvalidArgument, "complex numbers have no order")
            }
            Some(&op) => Ok(Self { datatype, op }),
            None => bail!(Unimplemented, "rondel does not support this MPI op"),
        }
    }

    /// Whether the parts of an element cannot be reduced each by itself.
    fn is_complex_product(self) -> bool {
        self.datatype.is_complex() && self.op == ReduceOp::Product
    }

    pub fn all_reduce(self, group: &mut Group, values: &mut [u8]) -> Result<()> {
        match self.datatype {
            Datatype::Complex64 if self.is_complex_product() => multiply::<f32>(group, values),
            Datatype::Complex128 if self.is_complex_product() => multiply::<f64>(group, values),
            datatype => {
                with_element!(datatype, T => group.all_reduce::<T>(cast_slice_mut(values), self.op))
            }
        }
    }

    pub fn reduce_scatter(self, group: &mut Group, all: &[u8], mine: &mut [u8]) -> Result<()> {
        if self.is_complex_product() {
            let mut words = bytemuck::pod_collect_to_vec::<u8, u64>(all);
            let products = cast_slice_mut(&mut words);
            self.all_reduce(group, products)?;
            mine.copy_from_slice(&products[group.rank() * mine.len()..][..mine.len()]);
            return Ok(());
        }
        with_element!(self.datatype, T => group.reduce_scatter::<T>(cast_slice(all), cast_slice_mut(mine), self.op))
    }
}

/// The product of complex numbers is rare, so each rank takes all ranks' values, in rank order.
fn multiply<T>(group: &mut Group, values: &mut [u8]) -> Result<()>
where
    T: Element + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    let (all, _) = group.all_gather_uneven::<T>(cast_slice(values))?;
    let products: &mut [[T; 2]] = cast_slice_mut(values);
    let factors: &[[T; 2]] = cast_slice(&all);
    let times = |[a, b]: [T; 2], [c, d]: [T; 2]| [a * c - b * d, a * d + b * c];
    let count = products.len();
    for (index, product) in products.iter_mut().enumerate() {
        let others = factors.iter().skip(index + count).step_by(count);
        *product = others.copied().fold(factors[index], times);
    }
    Ok(())
}
