//! What the families of ops share, in this crate and in those beside it.

pub mod args;
pub mod cast;
pub mod combine;
pub mod copy;
pub(crate) mod lanes;
pub(crate) mod number;
pub mod philox;
pub mod source;
pub mod strings;
pub mod values;

use std::borrow::Cow;
use std::sync::OnceLock;

use rondel_device::{Device, Pool};
use rondel_kernel::{Context, Kernel, kernel};
use rondel_status::Result;
use rondel_tensor::{Element, Tensor};

/// What nearly every module needs.
pub mod prelude {
    pub use rondel_kernel::{Context, KernelSpec, Registry, kernel};
    pub use rondel_status::{Code, Result, ResultExt, Status, bail, ensure, status};
    pub use rondel_tensor::{DType, Shape, Tensor};

    pub use super::{Made, args, several, single, values};
}

/// What a factory returns.
pub type Made = Result<Box<dyn Kernel>>;

/// A kernel with one output.
pub fn single(
    compute: impl Fn(&mut Context<'_>) -> Result<Tensor> + Send + Sync + 'static,
) -> Made {
    kernel(move |context| compute(context).map(|output| context.set_output(0, output)))
}

/// A kernel that returns its outputs in order. Any beyond those of its op are dropped, so that one
/// function can serve an op's versions.
pub fn several<I: IntoIterator<Item = Tensor>>(
    compute: impl Fn(&Context<'_>) -> Result<I> + Send + Sync + 'static,
) -> Made {
    kernel(move |context| {
        for (index, output) in (0..context.output_count()).zip(compute(context)?) {
            context.set_output(index, output);
        }
        Ok(())
    })
}

/// The elements of a simple loop that are worth a task of their own: ten microseconds or so, from
/// the second cache.
pub(crate) const GRAIN: usize = 1 << 16;

/// Runs `body` over pieces of `data` of `piece` elements, with each one's first index, in parallel
/// if there are several.
#[inline]
pub(crate) fn pieces<T: Send>(
    pool: &Pool,
    data: &mut [T],
    piece: usize,
    body: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    match data.len() {
        0 => {}
        len if len <= piece => body(0, data),
        _ => pool.for_each_chunk(data, piece, body),
    }
}

/// Takes the first index of a piece, the piece, and scratch memory.
type ScratchTask<'a, T> = dyn Fn(usize, &mut [T], &mut [T]) + Sync + 'a;

/// Like [`pieces`], but each also gets `scratch` elements of its own, with any contents.
pub(crate) fn pieces_with_scratch<T: Element>(
    device: &Device,
    data: &mut [T],
    piece: usize,
    scratch: usize,
    body: &ScratchTask<T>,
) -> Result<()> {
    const ON_STACK: usize = 512;
    try_pieces(device.pool(), data, piece, &|start, piece| {
        if scratch <= ON_STACK {
            body(start, piece, &mut [T::default(); ON_STACK][..scratch]);
        } else {
            body(start, piece, device.allocate(T::DTYPE, [scratch].into())?.as_mut_slice()?);
        }
        Ok(())
    })
}

/// Takes the first index of a piece, and the piece.
type FallibleTask<'a, T> = dyn Fn(usize, &mut [T]) -> Result<()> + Sync + 'a;

/// Like [`pieces`], and returns the first failure.
pub(crate) fn try_pieces<T: Send>(
    pool: &Pool,
    data: &mut [T],
    piece: usize,
    body: &FallibleTask<T>,
) -> Result<()> {
    let failure = OnceLock::new();
    pieces(pool, data, piece, &|start, piece| {
        if let Err(error) = body(start, piece) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Whether two tensors share their elements, or are tiny and have the same bits.
pub(crate) fn is_same(a: &Tensor, b: &Tensor) -> bool {
    /// A tensor of up to this size holds its elements in itself.
    const TINY_BYTES: usize = 64;
    let (Ok(first), Ok(second)) = (a.as_bytes(), b.as_bytes()) else { return false };
    let are_equal = std::ptr::eq(first, second) || first.len() <= TINY_BYTES && first == second;
    are_equal && a.dtype() == b.dtype() && a.shape() == b.shape()
}

/// A number for each channel, repeated if there are so few that a loop along them would not fill
/// its vectors, and if the `len` elements that they apply to pay for that.
pub(crate) fn repeated<T: Copy>(channels: &[T], len: usize) -> Cow<'_, [T]> {
    const PERIOD: usize = 256;
    if channels.is_empty() || channels.len() >= PERIOD / 2 || len < 2 * PERIOD {
        return channels.into();
    }
    let whole_vectors = 16 >> channels.len().trailing_zeros().min(4);
    channels.repeat((PERIOD / channels.len()).next_multiple_of(whole_vectors)).into()
}

/// The length of a piece of whole rows, where an element costs `cost` simple operations.
pub(crate) fn rows_piece(row: usize, cost: usize) -> usize {
    (GRAIN / cost.max(1)).max(1).next_multiple_of(row.max(1))
}

/// Like [`rows_piece`], but such that the threads get equal shares of `len` elements. Each then
/// finds in its own cache what the op before has left there, which pays for smaller pieces.
pub(crate) fn even_piece(pool: &Pool, len: usize, row: usize, cost: usize) -> usize {
    let work = len.saturating_mul(cost.max(1));
    if work <= GRAIN / 2 {
        return len;
    }
    let count = (work / GRAIN).max(1).next_multiple_of(pool.threads());
    len.div_ceil(row).div_ceil(count.min(work / (GRAIN / 4))) * row
}

/// Runs one op of a family on a device with 64 MiB of memory.
#[cfg(feature = "test-util")]
pub fn evaluate(
    define: fn(&mut rondel_kernel::Registry),
    op: &str,
    attrs: rondel_graph::Attrs,
    inputs: impl Into<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let mut ops = crate::registry();
    define(&mut ops);
    let client = rondel_device::Client::builder().threads(1).memory_limit(64 << 20).build()?;
    ops.evaluate(&client.devices()[0], op, attrs, inputs.into())
}
