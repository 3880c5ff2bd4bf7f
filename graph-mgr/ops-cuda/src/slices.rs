//! Ops that take some of a tensor's elements. A contiguous run shares the buffer, and costs the GPU
//! nothing.

use rondel_cuda::{Strided, Strides};
use rondel_kernel::Memory::{Device, Host};
use rondel_status::Result;
use rondel_tensor::{Shape, Tensor};
use smallvec::SmallVec;

use crate::kernels::{Call, Kernels, around, axis, body, declined, floats, require};

pub fn define(kernels: &mut Kernels<'_>) {
    kernels.define("GatherV2", &[Device, Host], |spec| {
        require(spec.attr::<i64>("batch_dims")? == 0)?;
        floats(spec, "Tparams").and_then(|()| body(gather))
    });
    kernels.define("Split", &[Host, Device], |spec| {
        floats(spec, "T")?;
        body(|call| split(call, 1, call.scalar(0)?, false))
    });
    kernels.define("Unpack", &[Device], |spec| {
        let axis = spec.attr("axis")?;
        floats(spec, "T").and_then(|()| body(move |call| split(call, 0, axis, true)))
    });
    kernels.define("Slice", &[Device, Host], |spec| floats(spec, "T").and_then(|()| body(slice)));
    kernels.define("StridedSlice", &[Device, Host], |spec| {
        let mask = |name: &str| {
            spec.attr::<i64>(name).and_then(|mask| u32::try_from(mask).map_err(|_| declined()))
        };
        let masks = Masks {
            begin: mask("begin_mask")?,
            end: mask("end_mask")?,
            ellipsis: mask("ellipsis_mask")?,
            new_axis: mask("new_axis_mask")?,
            shrink: mask("shrink_axis_mask")?,
        };
        floats(spec, "T").and_then(|()| body(move |call| strided_slice(call, &masks)))
    });
}

/// The elements taken along one axis.
#[derive(Clone, Copy)]
struct Run {
    start: usize,
    count: usize,
    step: isize,
}

impl Run {
    fn new(start: usize, count: usize) -> Self {
        Self { start, count, step: 1 }
    }
}

/// Takes a run along each of `dims`, as which `input` is seen.
fn take(
    call: &Call<'_, '_>,
    input: &Tensor,
    dims: &[usize],
    runs: &[Run],
    shape: Shape,
) -> Result<Tensor> {
    let whole = Strided::strides_of(dims);
    let counts = runs.iter().map(|run| run.count).collect::<Shape>();
    if counts.contains(&0) {
        return call.allocate(input.dtype(), shape);
    }
    let start = runs.iter().zip(&whole).map(|(run, &stride)| run.start * stride as usize).sum();
    let strides: Strides = runs
        .iter()
        .zip(&whole)
        .map(|(run, stride)| if run.count > 1 { run.step * stride } else { 0 })
        .collect();
    let dense = Strided::strides_of(&counts);
    if (0..dims.len()).all(|axis| counts[axis] == 1 || strides[axis] == dense[axis]) {
        return input.view(start, shape);
    }
    call.collect(input.dtype(), shape, &counts, Strided::new(input, start, strides))
}

fn gather(call: &mut Call<'_, '_>) -> Result<()> {
    let input = call.input(0)?;
    let indices = call.ints(1)?;
    let axis = axis(call.scalar(2)?, input.rank())?;
    let shape: Shape = [&input.dims()[..axis], call.raw(1).dims(), &input.dims()[axis + 1..]]
        .into_iter()
        .flatten()
        .copied()
        .collect();
    let dims = around(input.dims(), axis..axis + 1);
    let result = match indices[..] {
        [index] if (0..dims[1] as i64).contains(&index) => take(
            call,
            &input,
            &dims,
            &[Run::new(0, dims[0]), Run::new(index as usize, 1), Run::new(0, dims[2])],
            shape,
        )?,
        _ => {
            let result = call.allocate(input.dtype(), shape)?;
            call.gpu.gather(&result, &input, dims, &indices).map(|()| result)?
        }
    };
    call.finish(result)
}

/// Cuts an input into one equal part for each output. With `unpacks`, the axis goes away.
fn split(call: &mut Call<'_, '_>, index: usize, given: i64, unpacks: bool) -> Result<()> {
    let input = call.input(index)?.into_owned();
    let parts = call.context.output_count();
    let axis = axis(given, input.rank())?;
    let mut shape = input.shape().clone();
    let dims = around(&shape, axis..axis + 1);
    require(parts > 0 && if unpacks { dims[1] == parts } else { dims[1].is_multiple_of(parts) })?;
    let size = dims[1] / parts;
    shape[axis] = size;
    if unpacks {
        shape.remove(axis);
    }
    for part in 0..parts {
        let runs = [Run::new(0, dims[0]), Run::new(part * size, size), Run::new(0, dims[2])];
        call.context.set_output(part, take(call, &input, &dims, &runs, shape.clone())?);
    }
    Ok(())
}

fn slice(call: &mut Call<'_, '_>) -> Result<()> {
    let input = call.input(0)?;
    let begin = call.vector(1)?;
    let sizes = call.vector(2)?;
    require(begin.len() == input.rank() && sizes.len() == input.rank())?;
    let run = |axis: usize| {
        let left = (input.dims()[axis] as i64).saturating_sub(begin[axis]);
        let count = if sizes[axis] == -1 { left } else { sizes[axis] };
        require(begin[axis] >= 0 && (0..=left).contains(&count))
            .map(|()| Run::new(begin[axis] as usize, count as usize))
    };
    let runs = (0..input.rank()).map(run).collect::<Result<SmallVec<[_; 6]>>>()?;
    let result =
        take(call, &input, input.dims(), &runs, runs.iter().map(|run| run.count).collect())?;
    call.finish(result)
}

/// Bit `i` of each speaks of entry `i` of the slice.
struct Masks {
    begin: u32,
    end: u32,
    ellipsis: u32,
    new_axis: u32,
    shrink: u32,
}

/// Python's `begin:end:step` on an axis of `size`.
fn range(size: usize, begin: Option<i64>, end: Option<i64>, step: i64) -> Run {
    let size = size as i64;
    let backwards = i64::from(step < 0);
    let low = -backwards;
    let high = size - backwards;
    let bound = |index: i64| if index < 0 { index + size } else { index }.clamp(low, high);
    let (first, last) = if step < 0 { (high, low) } else { (low, high) };
    let begin = begin.map_or(first, bound);
    let end = end.map_or(last, bound);
    let count = (((end - begin) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs());
    Run { start: begin.max(0) as usize, count: count as usize, step: step as isize }
}

fn strided_slice(call: &mut Call<'_, '_>, masks: &Masks) -> Result<()> {
    let input = call.input(0)?;
    let begin = call.vector(1)?;
    let end = call.vector(2)?;
    let steps = call.vector(3)?;
    let dims = input.dims();
    let entries = begin.len();
    require(entries < 32 && end.len() == entries && steps.len() == entries && !steps.contains(&0))?;
    require(masks.ellipsis.count_ones() <= 1 && masks.ellipsis >> entries == 0)?;
    let has = |mask: u32, entry: usize| mask >> entry & 1 == 1;
    let consuming =
        (0..entries).filter(|&entry| !has(masks.ellipsis | masks.new_axis, entry)).count();
    let skipped = dims.len().checked_sub(consuming).ok_or_else(declined)?;

    let mut runs = SmallVec::<[Run; 6]>::new();
    let mut shape = Shape::SCALAR;
    // Without an ellipsis, one is implied at the end.
    let ellipsis = (masks.ellipsis.trailing_zeros() as usize).min(entries);
    for entry in 0..entries.max(ellipsis + 1) {
        if entry == ellipsis {
            for &size in &dims[runs.len()..][..skipped] {
                runs.push(Run::new(0, size));
                shape.push(size);
            }
        } else if has(masks.new_axis, entry) {
            shape.push(1);
        } else if has(masks.shrink, entry) {
            require(steps[entry] > 0)?;
            runs.push(Run::new(axis(begin[entry], dims[runs.len()])?, 1));
        } else {
            let given = |mask: u32, bounds: &[i64]| (!has(mask, entry)).then_some(bounds[entry]);
            let run = range(
                dims[runs.len()],
                given(masks.begin, &begin),
                given(masks.end, &end),
                steps[entry],
            );
            runs.push(run);
            shape.push(run.count);
        }
    }
    let result = take(call, &input, dims, &runs, shape)?;
    call.finish(result)
}
