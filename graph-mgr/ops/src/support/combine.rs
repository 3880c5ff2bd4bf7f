//! Updating runs of one tensor by runs of another, for any type: what assignments, scatters and
//! segments do.

use rondel_simd::{Element, ElementType, Merge, Reducer};
use rondel_status::{Result, bail, ensure};
use rondel_tensor::{DType, Tensor, bf16, f16};

use super::copy::Mover;

/// How an element is updated by another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Combine {
    Update,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

/// A target and a source of one type.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Combiner<'a> {
    Move(Mover<'a>),
    Compute { to: &'a mut [u8], from: &'a [u8], size: usize, how: How },
}

#[doc(hidden)]
#[derive(Debug)]
pub enum How {
    Reduce(Reducer),
    Loop(fn(&mut [u8], &[u8])),
}

impl<'a> Combiner<'a> {
    /// It fails if the type has no such arithmetic.
    pub fn new(combine: Combine, to: &'a mut Tensor, from: &'a Tensor) -> Result<Self> {
        let dtype = to.dtype();
        ensure!(
            dtype == from.dtype(),
            InvalidArgument,
            "cannot update {dtype} by {}",
            from.dtype()
        );
        // Complex numbers are added part by part.
        let is_linear = dtype.is_complex() && matches!(combine, Combine::Add | Combine::Sub);
        let element = || element_type(if is_linear { dtype.part() } else { dtype });
        let reduce = |merge| element().map(|element| How::Reduce(Reducer::new(element, merge)));
        let how = match combine {
            Combine::Update => return Mover::new(to, from).map(Self::Move),
            Combine::Add if dtype == DType::Bool => {
                How::Reduce(Reducer::new(ElementType::U8, Merge::Max))
            }
            Combine::Add => reduce(Merge::Sum)?,
            Combine::Mul => reduce(Merge::Product)?,
            Combine::Min => reduce(Merge::Min)?,
            Combine::Max => reduce(Merge::Max)?,
            Combine::Sub | Combine::Div => How::Loop(inverse(element()?, combine == Combine::Div)),
        };
        let size = dtype.size().unwrap_or(1);
        let from = from.as_bytes()?;
        if combine == Combine::Div && dtype.is_integer() {
            let nonzero =
                from.chunks_exact(size).all(|divisor| divisor.iter().any(|&byte| byte != 0));
            ensure!(nonzero, InvalidArgument, "Integer division by zero");
        }
        Ok(Self::Compute { to: to.as_bytes_mut()?, from, size, how })
    }

    /// Combines `len` elements, which must lie inside both tensors.
    pub fn run(&mut self, to_start: usize, from_start: usize, len: usize) {
        match self {
            Self::Move(mover) => mover.run(to_start, from_start, len),
            Self::Compute { to, from, size, how } => {
                let to = &mut to[to_start * *size..][..len * *size];
                let from = &from[from_start * *size..][..len * *size];
                match how {
                    How::Reduce(reducer) => reducer.merge(to, from),
                    How::Loop(apply) => apply(to, from),
                }
            }
        }
    }
}

/// Combines two whole tensors of one shape.
pub(crate) fn combine_all(combine: Combine, to: &mut Tensor, from: &Tensor) -> Result<()> {
    ensure!(
        to.shape() == from.shape(),
        InvalidArgument,
        "the shapes {} and {} differ",
        to.shape(),
        from.shape()
    );
    Combiner::new(combine, to, from)?.run(0, 0, from.len());
    Ok(())
}

fn element_type(dtype: DType) -> Result<ElementType> {
    Ok(match dtype {
        DType::I8 => ElementType::I8,
        DType::I16 => ElementType::I16,
        DType::I32 => ElementType::I32,
        DType::I64 => ElementType::I64,
        DType::U8 => ElementType::U8,
        DType::U16 => ElementType::U16,
        DType::U32 => ElementType::U32,
        DType::U64 => ElementType::U64,
        DType::F16 => ElementType::F16,
        DType::BF16 => ElementType::Bf16,
        DType::F32 => ElementType::F32,
        DType::F64 => ElementType::F64,
        _ => bail!(Unimplemented, "there is no arithmetic on {dtype}"),
    })
}

/// The loop of a subtraction or a division.
fn inverse(element: ElementType, divide: bool) -> fn(&mut [u8], &[u8]) {
    fn each<T: Element>(to: &mut [u8], from: &[u8], apply: impl Fn(T::Wide, T::Wide) -> T::Wide) {
        let to: &mut [T] = bytemuck::cast_slice_mut(to);
        let from: &[T] = bytemuck::cast_slice(from);
        for (to, from) in to.iter_mut().zip(from) {
            *to = T::narrow(apply(to.widen(), from.widen()));
        }
    }
    macro_rules! loops {
        ($($int:ty),*; $($float:ty),*) => {
            match element {
                $(<$int>::TYPE if divide => |to, from| each::<$int>(to, from, <$int>::wrapping_div),)*
                $(<$int>::TYPE => |to, from| each::<$int>(to, from, <$int>::wrapping_sub),)*
                $(<$float>::TYPE if divide => |to, from| each::<$float>(to, from, |a, b| a / b),)*
                $(<$float>::TYPE => |to, from| each::<$float>(to, from, |a, b| a - b),)*
                _ => unreachable!("`element_type` gives no other"),
            }
        };
    }
    loops!(i8, i16, i32, i64, u8, u16, u32, u64; f16, bf16, f32, f64)
}
