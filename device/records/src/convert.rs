//! Arrays of one numeric type as another.

use rondel_status::{Result, bail};
use rondel_tensor::{DType, Tensor, bf16, f16};

use crate::number::Number;

/// Whether an array of `from` may feed an input of `to`. No fraction or imaginary part is dropped.
pub(crate) fn is_allowed(from: DType, to: DType) -> bool {
    if to.is_complex() {
        from.is_complex()
    } else if to.is_float() {
        // NumPy gives whole numbers this type unasked. Any other was chosen, so it is a mistake.
        from.is_float() || from == DType::I64
    } else {
        to.part().is_integer() && from.is_integer()
    }
}

/// Fails for a value that does not fit.
pub(crate) fn convert(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor);
    }
    let parts = tensor.parts()?;
    let mut bytes = Vec::with_capacity(tensor.len() * dtype.size().unwrap_or(0));
    macro_rules! append {
        ($type:ty, $kind:ident) => {
            for &value in parts.as_slice::<$type>()? {
                Number::$kind(value.into()).append_to(&mut bytes, dtype.part())?;
            }
        };
    }
    match parts.dtype() {
        DType::I8 => append!(i8, Integer),
        DType::I16 => append!(i16, Integer),
        DType::I32 => append!(i32, Integer),
        DType::I64 => append!(i64, Integer),
        DType::U8 => append!(u8, Integer),
        DType::U16 => append!(u16, Integer),
        DType::U32 => append!(u32, Integer),
        DType::U64 => append!(u64, Integer),
        DType::F16 => append!(f16, Float),
        DType::BF16 => append!(bf16, Float),
        DType::F32 => append!(f32, Float),
        DType::F64 => append!(f64, Float),
        other => bail!(InvalidArgument, "{other} cannot be converted to {dtype}"),
    }
    Tensor::from_bytes(dtype, tensor.shape(), &bytes)
}
