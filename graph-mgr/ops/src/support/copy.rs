//! Moving elements without looking at them, so that one copy of the code serves all types of a
//! size.

use std::ops::Range;

use rondel_device::Pool;
use rondel_kernel::Context;
use rondel_status::{Result, ensure};
use rondel_tensor::{ByteString, DType, Shape, Tensor};

use super::args::{List, joined};
use super::{pieces, rows_piece};

/// The most strings in a tensor that an op makes. They live outside the device's allocator and its
/// limit.
pub(super) const MAX_STRINGS: usize = 1 << 26;

/// A copy of fewer elements is not worth sharing.
const PARALLEL_ABOVE: usize = 1 << 15;

/// A tensor of numbers, booleans or strings, all of which the caller writes.
pub fn blank(context: &Context, dtype: DType, shape: Shape) -> Result<Tensor> {
    if dtype == DType::String {
        zeros(context, dtype, shape)
    } else {
        context.allocate(dtype, shape)
    }
}

/// A tensor of zeros or empty strings.
pub fn zeros(context: &Context, dtype: DType, shape: Shape) -> Result<Tensor> {
    let fits = dtype != DType::String || shape.elements() <= MAX_STRINGS;
    ensure!(
        fits,
        ResourceExhausted,
        "the shape {shape} exceeds the limit of {MAX_STRINGS} strings"
    );
    context.zeros(dtype, shape)
}

/// A target and a source of one type.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Mover<'a> {
    One(&'a mut [u8], &'a [u8]),
    Two(&'a mut [u16], &'a [u16]),
    Four(&'a mut [u32], &'a [u32]),
    Eight(&'a mut [u64], &'a [u64]),
    Sixteen(&'a mut [[u64; 2]], &'a [[u64; 2]]),
    Strings(&'a mut [ByteString], &'a [ByteString]),
}

macro_rules! on_slices {
    ($mover:expr, $to:ident, $from:ident => $body:expr) => {
        match $mover {
            Mover::One($to, $from) => $body,
            Mover::Two($to, $from) => $body,
            Mover::Four($to, $from) => $body,
            Mover::Eight($to, $from) => $body,
            Mover::Sixteen($to, $from) => $body,
            Mover::Strings($to, $from) => $body,
        }
    };
}

impl<'a> Mover<'a> {
    /// It fails unless both have one type.
    pub fn new(to: &'a mut Tensor, from: &'a Tensor) -> Result<Self> {
        use bytemuck::{cast_slice, cast_slice_mut};
        let dtype = to.dtype();
        ensure!(
            dtype == from.dtype(),
            InvalidArgument,
            "expected a tensor of {dtype}, but got {}",
            from.dtype()
        );
        if dtype == DType::String {
            return Ok(Self::Strings(to.as_mut_strings()?, from.as_strings()?));
        }
        let to = to.as_bytes_mut()?;
        let from = from.as_bytes()?;
        Ok(match dtype.size() {
            Some(2) => Self::Two(cast_slice_mut(to), cast_slice(from)),
            Some(4) => Self::Four(cast_slice_mut(to), cast_slice(from)),
            Some(8) => Self::Eight(cast_slice_mut(to), cast_slice(from)),
            Some(16) => Self::Sixteen(cast_slice_mut(to), cast_slice(from)),
            _ => Self::One(to, from),
        })
    }

    /// Cuts the target into slabs of `slab` elements, and runs `body` on ranges of those, in
    /// parallel if there are many. The mover that it gets has just that range as its target.
    pub(crate) fn by_slabs(
        self,
        pool: &Pool,
        slab: usize,
        body: &(dyn Fn(Range<usize>, &mut Mover) + Sync),
    ) {
        /// A copy costs about this many additions for each element.
        const COST: usize = 4;
        macro_rules! each {
            ($($size:ident)*) => {
                match self {$(
                    Self::$size(to, from) => pieces(pool, to, rows_piece(slab, COST), &|start, to| {
                        body(start / slab..(start + to.len()) / slab, &mut Mover::$size(to, from));
                    }),
                )*}
            };
        }
        each!(One Two Four Eight Sixteen Strings);
    }

    /// Sets the target to zeros or empty strings.
    pub(crate) fn clear(&mut self) {
        on_slices!(self, to, _from => to.fill(Default::default()));
    }

    /// Copies `len` elements, which must lie inside both tensors.
    pub fn run(&mut self, to_start: usize, from_start: usize, len: usize) {
        on_slices!(self, to, from => match len {
            1 => to[to_start].clone_from(&from[from_start]),
            _ => to[to_start..][..len].clone_from_slice(&from[from_start..][..len]),
        });
    }

    /// Copies a box of `dims` elements, which both layouts must keep inside their tensors.
    pub fn copy(&mut self, to_layout: &Layout, from_layout: &Layout, dims: &[usize]) {
        if dims.contains(&0) {
            return;
        }
        let mut axes = List::<Axis>::new();
        for (axis, &len) in dims.iter().enumerate().filter(|(_, len)| **len > 1) {
            let to = to_layout.strides[axis];
            let from = from_layout.strides[axis];
            match axes.last_mut() {
                Some(outer)
                    if (outer.to, outer.from) == (to * len as isize, from * len as isize) =>
                {
                    *outer = Axis { len: outer.len * len, to, from };
                }
                _ => axes.push(Axis { len, to, from }),
            }
        }
        while axes.len() < 2 {
            axes.insert(0, Axis { len: 1, to: 1, from: 1 });
        }
        on_slices!(self, to, from => copy_axes(to, to_layout.start, from, from_layout.start, &axes));
    }
}

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    to: isize,
    from: isize,
}

fn copy_axes<T: Clone>(
    to: &mut [T],
    to_start: usize,
    from: &[T],
    from_start: usize,
    axes: &[Axis],
) {
    /// A strided source is read in bands this wide, so that its cache lines serve the next rows
    /// too.
    const BAND: usize = 32;
    let step = |start: usize, stride: isize, count: usize| {
        start.wrapping_add_signed(stride * count as isize)
    };
    let outer = axes[0];
    let rows = (0..outer.len)
        .map(|row| (step(to_start, outer.to, row), step(from_start, outer.from, row)));
    match axes[1..] {
        [Axis { len, to: 1, from: 1 }] => {
            for (a, b) in rows {
                to[a..][..len].clone_from_slice(&from[b..][..len]);
            }
        }
        [Axis { len, to: 1, from: 0 }] => {
            for (a, b) in rows {
                to[a..][..len].fill(from[b].clone());
            }
        }
        [inner] => {
            for band in (0..inner.len).step_by(BAND) {
                for (a, b) in rows.clone() {
                    for column in band..inner.len.min(band + BAND) {
                        to[step(a, inner.to, column)]
                            .clone_from(&from[step(b, inner.from, column)]);
                    }
                }
            }
        }
        _ => rows.for_each(|(a, b)| copy_axes(to, a, from, b, &axes[1..])),
    }
}

/// Where the elements of a box lie in a tensor: the first, and the step along each axis.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The first element.
    pub start: usize,
    /// By axis.
    pub strides: List<isize>,
}

impl Layout {
    /// That of a whole tensor.
    pub fn dense(dims: &[usize]) -> Self {
        let mut strides = List::from_elem(0, dims.len());
        let mut stride = 1;
        for (slot, &size) in strides.iter_mut().zip(dims).rev() {
            *slot = stride as isize;
            stride *= size;
        }
        Self { start: 0, strides }
    }

    /// That of a tensor which repeats along the axes that it lacks or has only one of, to `rank`
    /// axes.
    pub fn broadcast(dims: &[usize], rank: usize) -> Self {
        let mut strides = List::from_elem(0, rank);
        let mut stride = 1;
        for (slot, &size) in strides.iter_mut().rev().zip(dims.iter().rev()) {
            *slot = if size == 1 { 0 } else { stride as isize };
            stride *= size;
        }
        Self { start: 0, strides }
    }

    /// Starts `count` further along an axis.
    pub fn skip(&mut self, axis: usize, count: usize) {
        self.start = self.start.wrapping_add_signed(self.strides[axis] * count as isize);
    }

    /// Runs backwards along an axis of `size` elements.
    pub fn flip(&mut self, axis: usize, size: usize) {
        self.skip(axis, size.saturating_sub(1));
        self.strides[axis] = -self.strides[axis];
    }
}

/// A box of `from` as a tensor. If it is one run, it shares the buffer.
pub fn extract(context: &Context, from: &Tensor, layout: &Layout, shape: Shape) -> Result<Tensor> {
    let count = shape.checked_elements()?;
    let dense = Layout::dense(&shape);
    if count > 0
        && (0..shape.rank())
            .all(|axis| shape[axis] == 1 || layout.strides[axis] == dense.strides[axis])
    {
        return if count == from.len() {
            from.clone().reshape(shape)
        } else {
            from.view(layout.start, shape)
        };
    }
    let mut to = blank(context, from.dtype(), shape.clone())?;
    let mut mover = Mover::new(&mut to, from)?;
    // Slabs that shared cache lines of the source would each read all of those.
    let outermost = shape.iter().position(|&size| size > 1);
    match outermost
        .filter(|&axis| count > PARALLEL_ABOVE && layout.strides[axis].unsigned_abs() >= 16)
    {
        Some(axis) => mover.by_slabs(context.pool(), count / shape[axis], &|slabs, mover| {
            let mut layout = layout.clone();
            let mut shape = shape.clone();
            layout.skip(axis, slabs.start);
            shape[axis] = slabs.len();
            mover.copy(&dense, &layout, &shape);
        }),
        None => mover.copy(&dense, layout, &shape),
    }
    Ok(to)
}

/// `tensor` repeated to `shape`, to which it must broadcast.
pub fn expand(context: &Context, tensor: &Tensor, shape: &Shape) -> Result<Tensor> {
    let fits = tensor
        .dims()
        .iter()
        .rev()
        .zip(shape.iter().rev())
        .all(|(&from, &to)| from == to || from == 1);
    ensure!(
        fits && tensor.rank() <= shape.rank(),
        InvalidArgument,
        "cannot broadcast {} to {shape}",
        tensor.shape()
    );
    extract(context, tensor, &Layout::broadcast(tensor.dims(), shape.rank()), shape.clone())
}

/// `tensor` with its axes in another order, which must be a permutation.
pub fn transpose(context: &Context, tensor: &Tensor, order: &[usize]) -> Result<Tensor> {
    let dense = Layout::dense(tensor.dims());
    let (shape, strides) =
        order.iter().map(|&axis| (tensor.dims()[axis], dense.strides[axis])).unzip();
    extract(context, tensor, &Layout { start: 0, strides }, shape)
}

/// A tensor of `shape` that repeats the one element of `value`.
pub fn filled(context: &Context, shape: Shape, value: &Tensor) -> Result<Tensor> {
    ensure!(
        value.len() == 1,
        InvalidArgument,
        "the value must be a scalar, but has the shape {}",
        value.shape()
    );
    extract(context, value, &Layout::broadcast(&[], shape.rank()), shape)
}

/// The part `start..start + len` of an axis.
pub fn narrow(
    context: &Context,
    tensor: &Tensor,
    axis: usize,
    start: usize,
    len: usize,
) -> Result<Tensor> {
    let mut layout = Layout::dense(tensor.dims());
    let mut shape = tensor.shape().clone();
    layout.skip(axis, start);
    shape[axis] = len;
    extract(context, tensor, &layout, shape)
}

/// Element `index` of the first axis, which must have it.
pub fn row(tensor: &Tensor, index: usize) -> Result<Tensor> {
    let shape = Shape::from(&tensor.dims()[1..]);
    tensor.view(index * shape.elements(), shape)
}

/// Some elements of the first axis, which must have them.
pub fn take_rows(context: &Context, x: &Tensor, rows: &[usize]) -> Result<Tensor> {
    let mut output = blank(context, x.dtype(), joined(&[&[rows.len()], &x.dims()[1..]])?)?;
    let mut mover = Mover::new(&mut output, x)?;
    let width = x.dims()[1..].iter().product();
    for (at, row) in rows.iter().enumerate() {
        mover.run(at * width, row * width, width);
    }
    Ok(output)
}
