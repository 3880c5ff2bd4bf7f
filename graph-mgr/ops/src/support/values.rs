//! Between tensors and plain lists, for kernels that compute in one type whatever they are given.

use rondel_tensor::Element;

use super::cast::cast;
use super::prelude::*;

/// The elements of a tensor of any real type, as `T`.
pub fn read<T: Element>(context: &Context, tensor: &Tensor) -> Result<Vec<T>> {
    cast(context, tensor.clone(), T::DTYPE)?.to_vec()
}

/// The one element of a scalar of any real type, as `T`.
pub fn scalar<T: Element>(context: &Context, input: usize, what: &str) -> Result<T> {
    args::expect_shape(context.input(input), what, &[])?;
    cast(context, context.input(input).clone(), T::DTYPE)?.item()
}

/// A tensor in the device's memory that holds `values`, which must fill `shape`.
pub fn tensor<T: Element>(
    context: &Context,
    shape: impl Into<Shape>,
    values: &[T],
) -> Result<Tensor> {
    let bytes = bytemuck::cast_slice(values);
    Tensor::from_bytes_in(context.device().allocator(), T::DTYPE, shape.into(), bytes)
}

/// Like [`tensor`], converted to `dtype`.
pub fn tensor_as<T: Element>(
    context: &Context,
    dtype: DType,
    shape: impl Into<Shape>,
    values: &[T],
) -> Result<Tensor> {
    cast(context, tensor(context, shape, values)?, dtype)
}

/// A [`tensor`] of one dimension.
pub fn vector<T: Element>(context: &Context, values: &[T]) -> Result<Tensor> {
    tensor(context, [values.len()], values)
}

/// Fails unless the device has room for `count` items of `size` bytes. A kernel asks before it
/// builds a list whose length its inputs only declare.
pub fn check_room(context: &Context, count: usize, size: usize) -> Result<()> {
    context.allocate(DType::U8, [count, size]).map(drop)
}

/// A list of zeros for the elements of `dims`, if the device has room for it.
pub fn zeros<T: Clone + Default>(context: &Context, dims: &[usize]) -> Result<Vec<T>> {
    let count = args::joined(&[dims])?.elements();
    check_room(context, count, size_of::<T>())?;
    Ok(vec![T::default(); count])
}

/// The shape that several inputs broadcast to, and the elements of each in that shape.
pub fn broadcast<T: Element>(
    context: &Context,
    inputs: &[&Tensor],
) -> Result<(Shape, Vec<Vec<T>>)> {
    let mut shape = Shape::SCALAR;
    for input in inputs {
        shape = args::broadcast(&shape, input.dims())?;
    }
    let expand = |input: &&Tensor| read(context, &super::copy::expand(context, input, &shape)?);
    let lists = inputs.iter().map(expand).collect::<Result<_>>()?;
    Ok((shape, lists))
}

/// The real and the imaginary part of each element of a tensor of any numeric type.
pub fn read_complex(context: &Context, tensor: &Tensor) -> Result<Vec<[f64; 2]>> {
    let parts = read::<f64>(context, &tensor.parts()?)?;
    Ok(match tensor.dtype().is_complex() {
        true => parts.as_chunks().0.to_vec(),
        false => parts.into_iter().map(|real| [real, 0.0]).collect(),
    })
}

/// The inverse of [`read_complex`]. A real `dtype` drops the imaginary parts.
pub fn complex_tensor(
    context: &Context,
    dtype: DType,
    shape: impl Into<Shape>,
    values: &[[f64; 2]],
) -> Result<Tensor> {
    if !dtype.is_complex() {
        return tensor_as(
            context,
            dtype,
            shape,
            &Vec::from_iter(values.iter().map(|&[real, _]| real)),
        );
    }
    let parts = tensor_as(context, dtype.part(), [2 * values.len()], values.as_flattened())?;
    Tensor::from_bytes_in(context.device().allocator(), dtype, shape.into(), parts.as_bytes()?)
}
