//! Conversion between element types, by way of the few that arithmetic is compiled for.

use rondel_kernel::Context;
use rondel_simd::Element as _;
use rondel_status::{Result, bail};
use rondel_tensor::{DType, Element, Tensor, bf16, f16};

/// The type, among those few, that holds every value of a type.
pub fn wide(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::I8 | DType::I16 | DType::U8 | DType::U16 => DType::I32,
        DType::U32 => DType::I64,
        _ => dtype,
    }
}

fn each<A: Element, B: Element>(
    from: &Tensor,
    to: &mut Tensor,
    convert: impl Fn(A) -> B,
) -> Result<()> {
    let from = from.as_slice()?;
    let to = to.as_mut_slice()?;
    for (to, &from) in to.iter_mut().zip(from) {
        *to = convert(from);
    }
    Ok(())
}

type Conversion = fn(&Tensor, &mut Tensor) -> Result<()>;

/// The loop from one type to another, if one is compiled.
fn direct(from: DType, to: DType) -> Option<Conversion> {
    macro_rules! pairs {
        ($($a:ty => $($b:ty)|+),* ; $($c:ty, $d:ty: $convert:expr;)*) => {
            match (from, to) {
                $($((<$a>::DTYPE, <$b>::DTYPE) => Some(|from, to| each(from, to, |value: $a| value as $b)),)+)*
                $((<$c>::DTYPE, <$d>::DTYPE) => Some(|from, to| each::<$c, $d>(from, to, $convert)),)*
                _ => None,
            }
        };
    }
    pairs! {
        f32 => f64 | i32 | i64 | u64,
        f64 => f32 | i32 | i64 | u64,
        i32 => f32 | f64 | i64 | u64 | i8 | i16 | u8 | u16,
        i64 => f32 | f64 | i32 | u64 | u32,
        u64 => f32 | f64 | i32 | i64,
        i8 => i32, i16 => i32, u8 => i32 | f32, u16 => i32, u32 => i64;
        f16, f32: f16::widen;
        bf16, f32: bf16::widen;
        f32, f16: f16::narrow;
        f32, bf16: bf16::narrow;
        bool, i32: i32::from;
        bool, f32: f32::from;
        f32, bool: |value| value != 0.0;
        f64, bool: |value| value != 0.0;
        i32, bool: |value| value != 0;
        i64, bool: |value| value != 0;
        u64, bool: |value| value != 0;
    }
}

/// `tensor` as another type. Floats round to nearest, and saturate on their way to an integer;
/// integers wrap.
pub fn cast(context: &Context, tensor: Tensor, to: DType) -> Result<Tensor> {
    let from = tensor.dtype();
    if from == to {
        return Ok(tensor);
    }
    if let Some(convert) = direct(from, to) {
        let mut output = context.allocate(to, tensor.shape())?;
        convert(&tensor, &mut output)?;
        return Ok(output);
    }
    let is_real = |dtype: DType| dtype.is_float() || dtype.is_integer() || dtype == DType::Bool;
    if to.is_complex() && is_real(from) {
        let real = cast(context, tensor, to.part())?;
        let mut output = context.zeros(to, real.shape())?;
        let size = to.part().size().unwrap_or(1);
        let parts = output.as_bytes_mut()?.chunks_mut(size).step_by(2);
        parts.zip(real.as_bytes()?.chunks(size)).for_each(|(to, from)| to.copy_from_slice(from));
        return Ok(output);
    }
    let via = match from {
        _ if !is_real(from) || !is_real(to) => bail!(Unimplemented, "cannot cast {from} to {to}"),
        DType::Bool => DType::I32,
        _ if wide(from) != from => wide(from),
        _ => wide(to),
    };
    cast(context, cast(context, tensor, via)?, to)
}
