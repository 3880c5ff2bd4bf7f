//! Ops that combine the elements along axes.

use rondel_cuda::Reduction;
use rondel_kernel::Memory::{Device, Host};
use rondel_status::Result;
use rondel_tensor::{DType, Shape, Tensor};
use smallvec::SmallVec;

use crate::elementwise::channel_axis;
use crate::kernels::{Call, Kernels, around, axis, body, declined, floats, require};

pub fn define(kernels: &mut Kernels<'_>) {
    use Reduction::*;
    for (name, reduction) in
        [("Sum", Sum), ("Mean", Mean), ("Prod", Product), ("Min", Min), ("Max", Max)]
    {
        kernels.define(name, &[Device, Host], move |spec| {
            let keep_dims = spec.attr("keep_dims")?;
            floats(spec, "T")
                .and_then(|()| body(move |call| reduce_axes(call, reduction, keep_dims)))
        });
    }
    for (name, reduction) in [("ArgMin", ArgMin), ("ArgMax", ArgMax)] {
        kernels.define(name, &[Device, Host], move |spec| {
            let dtype = spec.attr("output_type")?;
            require(matches!(dtype, DType::I32 | DType::I64))?;
            floats(spec, "T").and_then(|()| body(move |call| find(call, reduction, dtype)))
        });
    }
    kernels.define("BiasAddGrad", &[Device], |spec| {
        let channels_first = spec.attr::<&str>("data_format")? == "NCHW";
        floats(spec, "T")?;
        body(move |call| {
            let rank = call.raw(0).rank();
            let channels = channel_axis(rank, channels_first)?;
            let reduced: SmallVec<[_; 8]> = (0..rank).map(|axis| axis != channels).collect();
            let result = reduce(call, Sum, &reduced)?.reshape([call.raw(0).dims()[channels]])?;
            call.finish(result)
        })
    });
    kernels.define("Softmax LogSoftmax", &[Device], |spec| {
        let log = spec.node().op() == "LogSoftmax";
        floats(spec, "T")?;
        body(move |call| {
            let result = call.reuse(0..1, call.raw(0).dtype(), call.raw(0).shape())?;
            call.gpu.softmax(&result, &*call.input(0)?, log)?;
            call.finish(result)
        })
    });
    kernels.define("SparseSoftmaxCrossEntropyWithLogits", &[Device, Host], |spec| {
        floats(spec, "T").and_then(|()| body(cross_entropy))
    });
    kernels.define("UnsortedSegmentSum", &[Device, Host], |spec| {
        floats(spec, "T").and_then(|()| body(segment_sum))
    });
}

/// Reduces the first input along the axes marked in `reduced`, a run of neighbours at a time, and
/// keeps its rank.
fn reduce(call: &Call<'_, '_>, reduction: Reduction, reduced: &[bool]) -> Result<Tensor> {
    let mut value = call.input(0)?.into_owned();
    let mut end = reduced.len();
    while let Some(last) = (0..end).rfind(|&axis| reduced[axis] && value.dims()[axis] != 1) {
        let mut shape = value.shape().clone();
        end =
            (0..last).rfind(|&axis| !reduced[axis] && shape[axis] != 1).map_or(0, |kept| kept + 1);
        shape[end..=last].fill(1);
        let result = call.allocate(value.dtype(), shape)?;
        call.gpu.reduce(reduction, &result, &value, around(value.dims(), end..last + 1))?;
        value = result;
    }
    Ok(value)
}

fn reduce_axes(call: &mut Call<'_, '_>, reduction: Reduction, keep_dims: bool) -> Result<()> {
    let dims = call.raw(0).dims();
    let mut reduced = SmallVec::<[_; 8]>::from_elem(false, dims.len());
    require(call.raw(1).rank() <= 1)?;
    for given in call.ints(1)? {
        require(!std::mem::replace(&mut reduced[axis(given, dims.len())?], true))?;
    }
    let kept: Shape = dims
        .iter()
        .zip(&reduced)
        .filter(|(_, reduced)| !**reduced)
        .map(|(&size, _)| size)
        .collect();
    let result = reduce(call, reduction, &reduced)?;
    call.finish(if keep_dims { result } else { result.reshape(kept)? })
}

fn find(call: &mut Call<'_, '_>, reduction: Reduction, dtype: DType) -> Result<()> {
    let mut shape = call.raw(0).shape().clone();
    let axis = axis(call.scalar(1)?, shape.rank())?;
    let dims = around(&shape, axis..axis + 1);
    require(shape.remove(axis) > 0)?;
    let result = call.allocate(dtype, shape)?;
    call.gpu.reduce(reduction, &result, &*call.input(0)?, dims)?;
    call.finish(result)
}

fn cross_entropy(call: &mut Call<'_, '_>) -> Result<()> {
    let logits = call.raw(0);
    let labels = call.vector(1)?;
    require(matches!(*logits.dims(), [rows, classes] if rows == labels.len() && classes > 0))?;
    let losses = call.allocate(logits.dtype(), [labels.len()])?;
    let gradient = call.reuse(0..1, logits.dtype(), logits.shape())?;
    call.gpu.cross_entropy(&losses, &gradient, &*call.input(0)?, &labels)?;
    call.context.set_output(1, gradient);
    call.finish(losses)
}

fn segment_sum(call: &mut Call<'_, '_>) -> Result<()> {
    let data = call.raw(0);
    let segments = usize::try_from(call.scalar(2)?).map_err(|_| declined())?;
    let inner = data.dims().strip_prefix(call.raw(1).dims()).ok_or_else(declined)?;
    let result =
        call.allocate(data.dtype(), [segments].iter().chain(inner).copied().collect::<Shape>())?;
    call.gpu.segment_sum(&result, &*call.input(0)?, &call.ints(1)?, segments)?;
    call.finish(result)
}
