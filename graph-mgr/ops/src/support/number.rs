//! The types that arithmetic is compiled for, and the choice among them when a kernel is made.

use std::ops::{AddAssign, MulAssign, SubAssign};

use rondel_graph::ArgType;
use rondel_kernel::{Kernel, KernelSpec, kernel};
use rondel_simd::Accumulator;
use rondel_tensor::{DType, Element};

use super::Made;
use super::cast::cast;
pub(crate) use super::cast::wide;

/// Runs a loop with the widest vectors if it is on `f32`. Other types are not worth three copies of
/// the code.
#[inline(always)]
pub(crate) fn vectorize<T: Element>(work: impl FnOnce()) {
    if const { matches!(T::DTYPE, DType::F32) } { rondel_simd::vectorize(work) } else { work() }
}

/// A type that kernels compute in. Integers wrap around.
pub(crate) trait Number: Element + Accumulator {
    const ONE: Self;

    fn from_f64(value: f64) -> Self;
}

macro_rules! number {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const ONE: Self = 1 as Self;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
        }
    )*};
}

number!(f32, f64, i32, i64, u64);

/// A floating-point [`Number`].
pub(crate) trait Real:
    Number + num_traits::Float + rondel_gemm::Float + AddAssign + SubAssign + MulAssign
{
    fn exp_in_place(values: &mut [Self]);

    /// The maximum, for a caller who does not care whether a NaN counts.
    #[inline(always)]
    fn peak(values: &[Self]) -> Self {
        values.iter().fold(Self::LEAST, |max, &x| if x > max { x } else { max })
    }

    fn from_count(count: usize) -> Self {
        Self::from_f64(count as f64)
    }
}

impl Real for f32 {
    /// It compares integers of the same order, since the compiler vectorises a maximum of those.
    #[inline(always)]
    fn peak(values: &[Self]) -> Self {
        let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
        let keys = values.iter().map(|x| ordered(x.to_bits().cast_signed()));
        Self::from_bits(ordered(keys.fold(i32::MIN, i32::max)).cast_unsigned())
    }

    fn exp_in_place(values: &mut [Self]) {
        rondel_simd::Simd::best().map_in_place(rondel_simd::Function::Exp, values);
    }
}

impl Real for f64 {
    fn exp_in_place(values: &mut [Self]) {
        for value in values.iter_mut() {
            *value = value.exp();
        }
    }
}

/// The [`Number`] that a mean sums in. Integers take 64 bits, since a sum may overflow where the
/// mean does not.
pub(crate) fn summed_in(dtype: DType) -> DType {
    if wide(dtype) == DType::I32 { DType::I64 } else { wide(dtype) }
}

/// Adapts a kernel for `wide(dtype)` to a node of `dtype`.
pub(crate) fn widened(spec: &KernelSpec, dtype: DType, inner: Made) -> Made {
    computed_in(spec, dtype, wide(dtype), inner)
}

/// Adapts a kernel for `wider` to a node of `dtype`.
pub(crate) fn computed_in(spec: &KernelSpec, dtype: DType, wider: DType, inner: Made) -> Made {
    if wider == dtype {
        return inner;
    }
    let inner: Box<dyn Kernel> = inner?;
    let outputs = spec.node().output_types().to_vec();
    kernel(move |context| {
        for index in 0..context.input_count() {
            if context.input(index).dtype() == dtype {
                let narrow = context.take_input(index);
                context.set_input(index, cast(context, narrow, wider)?);
            }
        }
        inner.compute(context)?;
        for (index, &declared) in outputs.iter().enumerate() {
            if let Some(output) = context.take_output(index) {
                context.set_output(index, cast(context, output, declared)?);
            }
        }
        Ok(())
    })
}

/// Adapts a kernel for `f64` to a node whose `T` is an integer type, for ops that are too large to
/// compile for those. It is exact below 2^53. The node must have one output and no list of inputs.
pub(crate) fn as_doubles(spec: &KernelSpec, inner: Made) -> Made {
    let inner: Box<dyn Kernel> = inner?;
    let dtype: DType = spec.attr("T")?;
    let inputs = spec.node().signature().inputs.iter();
    let converted = Vec::from_iter(
        inputs.map(|input| matches!(&input.dtype, ArgType::Attr(name) if **name == *"T")),
    );
    kernel(move |context| {
        for index in (0..converted.len()).filter(|&index| converted[index]) {
            let integers = context.take_input(index);
            context.set_input(index, cast(context, integers, DType::F64)?);
        }
        inner.compute(context)?;
        if let Some(output) = context.take_output(0) {
            context.set_output(0, cast(context, cast(context, output, DType::I64)?, dtype)?);
        }
        Ok(())
    })
}

/// Makes a kernel with `$T` bound to the one of the listed types that computes `$dtype`. Each group
/// has its own body.
macro_rules! typed {
    ($spec:expr, $dtype:expr, $T:ident: $($($type:ty)|+ => $body:expr),+ $(,)?) => {{
        let dtype: rondel_tensor::DType = $dtype;
        let made: $crate::support::Made = match $crate::support::number::wide(dtype) {
            $($(<$type as rondel_tensor::Element>::DTYPE => {
                type $T = $type;
                $body
            })+)+
            _ => Err($spec.unsupported(dtype)),
        };
        $crate::support::number::widened($spec, dtype, made)
    }};
}

/// [`typed`] by the attribute `T`, for floating-point types.
macro_rules! floats {
    ($spec:expr, $T:ident => $body:expr) => {
        $crate::support::number::typed!($spec, $spec.attr("T")?, $T: f32 | f64 => $body)
    };
}

/// [`typed`] by the attribute `T`, for all numbers.
macro_rules! numbers {
    ($spec:expr, $T:ident => $body:expr) => {
        $crate::support::number::typed!($spec, $spec.attr("T")?, $T: f32 | f64 | i32 | i64 | u64 => $body)
    };
}

pub(crate) use {floats, numbers, typed};
