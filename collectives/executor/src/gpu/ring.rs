//! One member's elements on the ring, in a GPU's memory.
//!
//! A chunk is a view of its sender's buffer, which the receiver's kernel reads in place if they
//! share a card. The sender overwrites a field only with its finished value, which cannot exist
//! before that kernel has been queued.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use rondel_cuda::{Function, Gpu};
use rondel_device::Streams;
use rondel_ring::Buffer;
use rondel_simd::Merge;
use rondel_status::{Result, bail};
use rondel_tensor::{DType, Tensor};

use crate::ring::check_chunk;
use crate::signature::element_type;
use crate::{Member, RingBuffer};

/// The most elements in one kernel, which counts them in 31 bits.
const PIECE: usize = 1 << 30;

pub struct GpuBuffer {
    gpu: Arc<Gpu>,
    /// The input, if others hold it too. A field is read from here until it has been written to
    /// `values`.
    original: Option<Tensor>,
    written: HashSet<Range<usize>>,
    values: Tensor,
    merge: Function,
    divisor: u32,
}

fn view(tensor: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    tensor.view(range.start, [range.len()])
}

fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(PIECE).map(move |start| start..len.min(start + PIECE))
}

fn convert(gpu: &Gpu, input: &Tensor, dtype: DType) -> Result<Tensor> {
    let output = gpu.allocate(dtype, input.shape().clone())?;
    for piece in pieces(input.len()) {
        gpu.apply(Function::Cast, &view(&output, &piece)?, &[&view(input, &piece)?])?;
    }
    Ok(output)
}

impl GpuBuffer {
    pub fn open(member: &mut Member, widen: bool) -> Result<Self> {
        let input = member.take_input();
        let request = &member.request;
        let (Some(gpu), Some(mut input), Some(op)) =
            (Gpu::shared(&member.device), input, request.signature.collective.reduce_op())
        else {
            bail!(InvalidArgument, "{request} is no reduction on a GPU");
        };
        if input.device_buffer().is_none() || (request.signature.size == 1 && !input.is_unique()) {
            input = gpu.duplicate(&input)?;
        }
        if widen && element_type(input.dtype())?.is_half() {
            input = convert(&gpu, &input, DType::F32)?;
        }
        let (values, original) = if input.is_unique() {
            (input, None)
        } else {
            (gpu.allocate(input.dtype(), input.shape().clone())?, Some(input))
        };
        let merge = match op.merge() {
            Merge::Sum => Function::Add,
            Merge::Product => Function::Mul,
            Merge::Min => Function::Min,
            Merge::Max => Function::Max,
            other => bail!(Unimplemented, "there is no GPU kernel for {other:?}"),
        };
        let divisor = request.signature.arithmetic(values.dtype())?.divisor;
        let written = HashSet::new();
        Ok(Self { gpu, original, written, values, merge, divisor })
    }

    /// The place for a field's new value, which a `chunk` of its length has come for.
    fn target(&mut self, range: Range<usize>, chunk: &Tensor) -> Result<Tensor> {
        check_chunk(&self.values, range.len(), chunk)?;
        if self.original.is_some() {
            self.written.insert(range.clone());
        }
        view(&self.values, &range)
    }
}

impl Buffer for GpuBuffer {
    type Chunk = Tensor;

    fn slice(&mut self, range: Range<usize>) -> Result<Tensor> {
        view(
            self.original
                .as_ref()
                .filter(|_| !self.written.contains(&range))
                .unwrap_or(&self.values),
            &range,
        )
    }

    fn merge(&mut self, range: Range<usize>, chunk: Tensor) -> Result<()> {
        let mine = self.slice(range.clone())?;
        let target = self.target(range, &chunk)?;
        let theirs = self.gpu.reach(&chunk)?;
        pieces(target.len()).try_for_each(|piece| {
            self.gpu.apply(
                self.merge,
                &view(&target, &piece)?,
                &[&view(&mine, &piece)?, &view(&theirs, &piece)?],
            )
        })
    }

    fn finalize(&mut self, range: Range<usize>) -> Result<()> {
        let field = view(&self.values, &range)?;
        pieces(field.len())
            .try_for_each(|piece| super::divide(&self.gpu, &view(&field, &piece)?, self.divisor))
    }

    fn copy(&mut self, range: Range<usize>, chunk: Tensor) -> Result<()> {
        let target = self.target(range, &chunk)?;
        self.gpu.copy(&target, &chunk)
    }
}

impl RingBuffer for GpuBuffer {
    const READS_IN_PLACE: bool = true;

    fn values(&self) -> &Tensor {
        &self.values
    }

    fn narrow(&self, values: &Tensor, dtype: DType) -> Result<Tensor> {
        convert(&self.gpu, values, dtype)
    }
}
