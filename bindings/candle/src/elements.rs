//! Between tensors and slices, and between the two libraries' errors.

use candle_core::{Error, Result, Storage, Tensor, WithDType, bail};
use rondel_collectives::Group;

/// Evaluates `$body` with `$T` as the element type of `$dtype`.
macro_rules! typed {
    ($dtype:expr, $T:ident => $body:expr) => {
        typed!($dtype, $T => $body; U8 u8, U32 u32, I16 i16, I32 i32, I64 i64,
            F16 rondel_collectives::f16, BF16 rondel_collectives::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $ty:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $ty;
                $body
            })*
            other => Err(candle_core::Error::msg(format!("{other:?} is not supported; convert it with `to_dtype`"))),
        }
    };
}
pub(crate) use typed;

/// Passes the elements to `read` in row-major order. Only a strided tensor is copied for that.
pub fn with_elements<T: WithDType, R>(tensor: &Tensor, read: impl FnOnce(&[T]) -> R) -> Result<R> {
    if !tensor.device().is_cpu() {
        bail!("the tensor is on {:?}; move it to the CPU", tensor.device().location());
    }
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("the tensor's storage is not on the CPU") };
    let elements = T::cpu_storage_as_slice(storage)?;
    // An empty view may start beyond the end of its storage.
    Ok(read(if tensor.elem_count() == 0 {
        &[]
    } else {
        &elements[layout.start_offset()..][..tensor.elem_count()]
    }))
}

/// Runs `work`. If it fails, the group does too, since the other ranks would wait for this one.
pub fn or_abort<R>(
    group: &mut Group,
    what: &str,
    work: impl FnOnce(&mut Group) -> Result<R>,
) -> Result<R> {
    work(group)
        .inspect_err(|error| group.abort(format_args!("{what}: {}", without_backtrace(error))))
}

fn without_backtrace(error: &Error) -> &Error {
    match error {
        Error::WithBacktrace { inner, .. } => inner,
        _ => error,
    }
}
