//! Slices, with and without strides.

use crate::support::copy::{Layout, Mover, expand, extract, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "Slice(input: T, begin: Index, size: Index) -> (output: T) { T: type, Index: type }",
        |_| single(slice),
    );
    let bounds = Masks::BOUNDS;
    let attrs = Masks::ATTRS;
    ops.define(&format!("StridedSlice(input: T, {bounds}) -> (output: T) {attrs}"), |spec| {
        let masks = Masks::new(spec)?;
        single(move |context| {
            let (layout, shape) = masks.locate(context, context.input(0).dims())?;
            extract(context, context.input(0), &layout, shape)
        })
    });
    ops.define(
        &format!("StridedSliceGrad(shape: Index, {bounds}, dy: T) -> (output: T) {attrs}"),
        |spec| {
            let masks = Masks::new(spec)?;
            single(move |context| {
                let mut output =
                    zeros(context, context.input(4).dtype(), args::shape(context.input(0))?)?;
                let (layout, shape) = masks.locate(context, output.dims())?;
                args::expect_shape(context.input(4), "dy", &shape)?;
                Mover::new(&mut output, context.input(4))?.copy(
                    &layout,
                    &Layout::dense(&shape),
                    &shape,
                );
                Ok(output)
            })
        },
    );
    ops.define(
        &format!("TensorStridedSliceUpdate(input: T, {bounds}, value: T) -> (output: T) {attrs}"),
        |spec| {
            let masks = Masks::new(spec)?;
            single(move |context| {
                let mut output = context.take_input(0);
                masks.assign(context, &mut output).map(|()| output)
            })
        },
    );
}

fn slice(context: &mut Context) -> Result<Tensor> {
    let x = context.input(0);
    let begins = args::per_axis(context.input(1), "begin", x.rank())?;
    let sizes = args::per_axis(context.input(2), "size", x.rank())?;
    let mut layout = Layout::dense(x.dims());
    let mut shape = x.shape().clone();
    for axis in 0..x.rank() {
        let begin = begins[axis];
        let room = (shape[axis] as i64).saturating_sub(begins[axis]);
        let size = if sizes[axis] == -1 { room } else { sizes[axis] };
        let fits = begin >= 0 && (0..=room).contains(&size);
        ensure!(
            fits,
            InvalidArgument,
            "a slice of {sizes:?} from {begins:?} does not fit the shape {}",
            x.shape()
        );
        layout.skip(axis, begin as usize);
        shape[axis] = size as usize;
    }
    extract(context, x, &layout, shape)
}

/// The attributes that say, a bit for each entry of a strided slice, how to read that entry.
pub(crate) struct Masks {
    begin: i64,
    end: i64,
    ellipsis: i64,
    new_axis: i64,
    shrink: i64,
}

impl Masks {
    /// Inputs 1 to 3 of every strided op.
    pub const BOUNDS: &str = "begin: Index, end: Index, strides: Index";
    pub const ATTRS: &str = "{ T: type, Index: type, begin_mask: int = 0, end_mask: int = 0, ellipsis_mask: int = 0, \
                             new_axis_mask: int = 0, shrink_axis_mask: int = 0 }";

    pub fn new(spec: &KernelSpec) -> Result<Self> {
        let ellipsis: i64 = spec.attr("ellipsis_mask")?;
        ensure!(ellipsis.count_ones() <= 1, InvalidArgument, "a slice may have only one ellipsis");
        let begin = spec.attr("begin_mask")?;
        let end = spec.attr("end_mask")?;
        Ok(Self {
            begin,
            end,
            ellipsis,
            new_axis: spec.attr("new_axis_mask")?,
            shrink: spec.attr("shrink_axis_mask")?,
        })
    }

    /// Where the slice lies in a tensor of `dims`, and its shape.
    fn locate(&self, context: &Context, dims: &[usize]) -> Result<(Layout, Shape)> {
        let begins = args::ints(context.input(1), "begin")?;
        let count = begins.len();
        let ends = args::per_axis(context.input(2), "end", count)?;
        let steps = args::per_axis(context.input(3), "strides", count)?;
        ensure!(count < 64, InvalidArgument, "a slice may have at most 63 entries");
        let has = |mask: i64, entry: usize| mask >> entry & 1 == 1;
        let indexed =
            (0..count).filter(|&entry| !has(self.ellipsis | self.new_axis, entry)).count();
        ensure!(
            indexed <= dims.len(),
            InvalidArgument,
            "{indexed} indices are too many for {}",
            Shape::from(dims)
        );

        let mut axes = dims.iter().copied().zip(Layout::dense(dims).strides);
        let mut start = 0;
        let mut kept = args::List::new();
        for entry in 0..count {
            if has(self.ellipsis, entry) {
                kept.extend(axes.by_ref().take(dims.len() - indexed));
            } else if has(self.new_axis, entry) {
                kept.push((1, 0));
            } else if let Some((size, stride)) = axes.next() {
                let size = size as i64;
                let step = steps[entry];
                let given = begins[entry];
                ensure!(step != 0, InvalidArgument, "strides[{entry}] must not be zero");
                let from_end = |index: i64| if index < 0 { index + size } else { index };
                if has(self.shrink, entry) {
                    ensure!(
                        step > 0,
                        InvalidArgument,
                        "strides[{entry}] belongs to an index, so it must be positive"
                    );
                    ensure!(
                        (-size..size).contains(&given),
                        InvalidArgument,
                        "the index {given} is not in [-{size}, {size})"
                    );
                    start += from_end(given) as isize * stride;
                    continue;
                }
                let (first, last) = if step > 0 { (0, size) } else { (size - 1, -1) };
                let bound = |index| from_end(index).clamp(first.min(last), first.max(last));
                let begin = if has(self.begin, entry) { first } else { bound(given) };
                let end = if has(self.end, entry) { last } else { bound(ends[entry]) };
                let len = (((end - begin) * step.signum()).max(0) as u64)
                    .div_ceil(step.unsigned_abs()) as usize;
                start += begin as isize * stride;
                kept.push((len, if len > 1 { step as isize * stride } else { 0 }));
            }
        }
        let (shape, strides) = kept.into_iter().chain(axes).unzip();
        Ok((Layout { start: start as usize, strides }, shape))
    }

    /// Writes input 4, broadcast, into the slice of `target`.
    pub fn assign(&self, context: &Context, target: &mut Tensor) -> Result<()> {
        let (layout, shape) = self.locate(context, target.dims())?;
        // As in TensorFlow, an empty slice takes a value of any shape.
        if shape.contains(&0) {
            return Ok(());
        }
        let value = expand(context, context.input(4), &shape)?;
        Mover::new(target, &value)?.copy(&layout, &Layout::dense(&shape), &shape);
        Ok(())
    }
}
