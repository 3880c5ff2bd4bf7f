//! Ops that make, repeat, reorder or join elements, and those that only pass them on.

use rondel_cuda::{Function, Strided, Strides};
use rondel_kernel::Memory::{Any, Device, Host};
use rondel_status::Result;
use rondel_tensor::{DType, Shape, Tensor, bf16, f16};
use smallvec::SmallVec;

use crate::kernels::{Call, Kernels, around, axis, body, declined, floats, require};

pub fn define(kernels: &mut Kernels<'_>) {
    let unchanged = "Identity IdentityN Snapshot StopGradient PreventGradient PlaceholderWithDefault EnsureShape Squeeze";
    kernels.pass(unchanged, &[Any], Any);
    kernels.pass("Reshape ExpandDims _SplitBucket _OwnRows", &[Any, Host], Any);
    kernels.pass("Shape ShapeN Size Rank", &[Any], Host);

    kernels.define("Fill", &[Host, Device], |spec| {
        floats(spec, "T")?;
        body(|call| {
            require(call.raw(1).rank() == 0)?;
            repeat(call, Shape::from_signed(&call.vector(0)?)?, &call.raw(1).clone())
        })
    });
    kernels.define("ZerosLike OnesLike", &[Any], |spec| {
        let value = f32::from(spec.node().op() == "OnesLike");
        let value = match spec.attr("T")? {
            DType::F16 => Tensor::scalar(f16::from_f32(value)),
            DType::BF16 => Tensor::scalar(bf16::from_f32(value)),
            DType::F32 => Tensor::scalar(value),
            DType::F64 => Tensor::scalar(f64::from(value)),
            _ => return Err(declined()),
        };
        body(move |call| repeat(call, call.raw(0).shape().clone(), &value))
    });
    kernels.define("BroadcastTo", &[Device, Host], |spec| {
        floats(spec, "T")?;
        body(|call| {
            let shape = Shape::from_signed(&call.vector(1)?)?;
            let x = call.operand(0)?.into_owned();
            repeat(call, shape, &x)
        })
    });
    kernels.define("Tile", &[Device, Host], |spec| floats(spec, "T").and_then(|()| body(tile)));
    kernels.define("Transpose", &[Device, Host], |spec| {
        floats(spec, "T").and_then(|()| body(transpose))
    });
    kernels
        .define("ConcatV2", &[Device, Host], |spec| floats(spec, "T").and_then(|()| body(concat)));
    kernels.define("Pack", &[Device], |spec| {
        let axis = spec.attr("axis")?;
        floats(spec, "T").and_then(|()| body(move |call| pack(call, axis)))
    });
}

fn repeat(call: &mut Call<'_, '_>, shape: Shape, value: &Tensor) -> Result<()> {
    let result = call.allocate(value.dtype(), shape)?;
    call.gpu.apply(Function::Copy, &result, &[value])?;
    call.finish(result)
}

fn tile(call: &mut Call<'_, '_>) -> Result<()> {
    let input = call.operand(0)?;
    let multiples = Shape::from_signed(&call.vector(1)?)?;
    require(multiples.rank() == input.rank())?;
    let pairs = || multiples.iter().zip(input.dims());
    let shape: Shape = pairs().map(|(&times, &size)| times.saturating_mul(size)).collect();
    let dims: SmallVec<[_; 8]> = pairs().flat_map(|(&times, &size)| [times, size]).collect();
    let strides: Strides =
        Strided::strides_of(input.dims()).into_iter().flat_map(|stride| [0, stride]).collect();
    let result = call.collect(input.dtype(), shape, &dims, Strided::new(&input, 0, strides))?;
    call.finish(result)
}

fn transpose(call: &mut Call<'_, '_>) -> Result<()> {
    let given = call.vector(1)?;
    let rank = call.raw(0).rank();
    require(given.len() == rank && (0..rank as i64).all(|axis| given.contains(&axis)))?;
    let permutation: SmallVec<[_; 8]> = given.iter().map(|&axis| axis as usize).collect();
    let result = call.transpose(&*call.input(0)?, &permutation)?;
    call.finish(result)
}

/// Joins the first `count` inputs along `axis` of the result.
fn join(call: &mut Call<'_, '_>, count: usize, shape: Shape, axis: usize) -> Result<()> {
    let result = call.allocate(call.raw(0).dtype(), shape)?;
    let [outer, size, inner] = around(result.dims(), axis..axis + 1);
    let mut start = 0;
    for index in 0..count {
        let part = call.operand(index)?;
        let dims = [outer, part.len().checked_div(outer).unwrap_or(0)];
        let target =
            Strided::new(&result, start, Strides::from_slice(&[(size * inner) as isize, 1]));
        call.gpu.map(Function::Copy, &dims, &target, &[Strided::dense(&part, &dims)])?;
        start += dims[1];
    }
    call.finish(result)
}

fn concat(call: &mut Call<'_, '_>) -> Result<()> {
    let count = call.context.input_count() - 1;
    let mut shape = call.raw(0).shape().clone();
    let axis = axis(call.scalar(count)?, shape.rank())?;
    for dims in (1..count).map(|index| call.raw(index).dims()) {
        require(
            dims.len() == shape.rank()
                && (0..dims.len()).all(|other| other == axis || dims[other] == shape[other]),
        )?;
        shape[axis] = shape[axis].saturating_add(dims[axis]);
    }
    join(call, count, shape, axis)
}

fn pack(call: &mut Call<'_, '_>, given: i64) -> Result<()> {
    let count = call.context.input_count();
    let mut shape = call.raw(0).shape().clone();
    require(call.context.inputs().all(|input| *input.shape() == shape))?;
    let axis = axis(given, shape.rank() + 1)?;
    shape.insert(axis, count);
    join(call, count, shape, axis)
}
