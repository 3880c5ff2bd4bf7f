//! Reductions on the ring.

use std::ops::Range;
use std::sync::Arc;

use rondel_collective_call::Arithmetic;
use rondel_device::Device;
use rondel_ring::{Buffer, Cut, Machine, Rings, Schedule};
use rondel_status::{Result, ensure, status};
use rondel_tensor::{DType, Tensor};

use crate::routes::{RingLink, Routes};
use crate::signature::element_type;
use crate::{Collective, Meeting, Member, Subdivisions, direct};

/// One member's elements on the ring. Its chunks are tensors of one dimension, in host memory or on
/// its own device.
pub trait RingBuffer: Buffer<Chunk = Tensor> {
    /// Whether it reads the chunks of this process's other members where they are, so that they
    /// need no transfer.
    const READS_IN_PLACE: bool = false;

    /// All the elements, in the type of the chunks, which may be wider than the call's.
    fn values(&self) -> &Tensor;

    /// Converts widened values back to the call's type.
    fn narrow(&self, values: &Tensor, dtype: DType) -> Result<Tensor>;
}

/// The member's result, which for a reduce-scatter is its part.
fn result_of(buffer: impl RingBuffer, member: &Member) -> Result<Tensor> {
    let values = match member.request.signature.collective {
        Collective::ReduceScatter(_) => {
            direct::part(buffer.values(), member.rank, member.request.signature.size)?
        }
        _ => buffer.values().clone(),
    };
    if values.dtype() == member.request.signature.dtype {
        Ok(values)
    } else {
        buffer.narrow(&values, member.request.signature.dtype)
    }
}

/// Checks a chunk that came for `len` of the `values`.
pub(crate) fn check_chunk(values: &Tensor, len: usize, chunk: &Tensor) -> Result<()> {
    let dtype = values.dtype();
    let fits = (chunk.dtype(), chunk.len()) == (dtype, len);
    ensure!(
        fits,
        DataLoss,
        "expected {dtype}[{len}] on the ring, not {}{}",
        chunk.dtype(),
        chunk.shape()
    );
    Ok(())
}

impl Meeting {
    /// Runs an all-reduce or a reduce-scatter on the ring, with the buffer that `open` makes of
    /// each member's input.
    pub fn run_ring<B: RingBuffer>(mut self, open: impl FnMut(&mut Member) -> Result<B>) {
        let prepared = self.schedule().and_then(|schedule| {
            Ok((schedule, self.members.iter_mut().map(open).collect::<Result<Vec<_>>>()?))
        });
        let (schedule, buffers) = match prepared {
            Ok(prepared) => prepared,
            Err(status) => return self.fail(&status),
        };
        let (routes, members) = Routes::open(self);
        for (member, buffer) in members.into_iter().zip(buffers) {
            let machine = Machine::new(schedule.clone(), member.rank);
            let link = RingLink(routes.clone(), buffer.values().dtype(), B::READS_IN_PLACE);
            routes.turn.record(rondel_ring::run(machine, buffer, link, |buffer| {
                let result = buffer.and_then(|buffer| result_of(buffer, &member));
                member.finish(result);
            }));
        }
    }

    fn schedule(&self) -> Result<Schedule> {
        let request = self.request();
        ensure!(request.signature.reduces(), InvalidArgument, "{request} does not run on the ring");
        let hosts = match &self.peers {
            Some(peers) => peers.chunk_by(|a, b| a.process == b.process).map(<[_]>::len).collect(),
            None => vec![request.signature.size],
        };
        let len = request.signature.shape.elements();
        let element_size = request.signature.dtype.size().unwrap_or(1);
        let rings = match &request.signature.subdivisions {
            Subdivisions::Offsets(offsets) if !offsets.is_empty() => Rings::new(&hosts, offsets),
            Subdivisions::PerDevice(limit) => {
                Rings::new(&hosts, &Rings::tensorflow_offsets(&hosts, len * element_size, *limit))
            }
            _ => Rings::new(&hosts, &[0]),
        };
        Ok(Schedule::new(
            rings?,
            len,
            if self.includes_tensorflow() { Cut::TensorFlow { element_size } } else { Cut::Even },
        ))
    }
}

/// Elements in host memory.
pub struct HostBuffer {
    device: Arc<Device>,
    values: Tensor,
    arithmetic: Arithmetic,
}

impl HostBuffer {
    pub fn open(member: &mut Member, widen: bool) -> Result<Self> {
        let mut values = member
            .take_input()
            .ok_or_else(|| status!(InvalidArgument, "a reduction needs an input"))?;
        let request = &member.request;
        let device = member.device.clone();
        let element = element_type(values.dtype())?;
        if widen && element.is_half() {
            let mut wide = device.allocate(DType::F32, values.shape().clone())?;
            element.widen(values.as_bytes()?, wide.as_bytes_mut()?);
            values = wide;
        }
        let arithmetic = request.signature.arithmetic(values.dtype())?;
        Ok(Self { device, values, arithmetic })
    }

    fn bytes(&self, range: Range<usize>) -> Range<usize> {
        let size = self.arithmetic.element().size();
        range.start * size..range.end * size
    }

    /// The bytes in `range` and those of a chunk that came for it.
    fn pair<'a>(
        &'a mut self,
        range: Range<usize>,
        chunk: &'a Tensor,
    ) -> Result<(&'a mut [u8], &'a [u8])> {
        check_chunk(&self.values, range.len(), chunk)?;
        let range = self.bytes(range);
        Ok((&mut self.values.as_bytes_mut()?[range], chunk.as_bytes()?))
    }
}

impl Buffer for HostBuffer {
    type Chunk = Tensor;

    /// Copies, since a view would make the next write copy the whole tensor.
    fn slice(&mut self, range: Range<usize>) -> Result<Tensor> {
        let mut chunk = self.device.allocate(self.values.dtype(), [range.len()].into())?;
        chunk.as_bytes_mut()?.copy_from_slice(&self.values.as_bytes()?[self.bytes(range)]);
        Ok(chunk)
    }

    fn merge(&mut self, range: Range<usize>, chunk: Tensor) -> Result<()> {
        let reducer = self.arithmetic.merge;
        self.pair(range, &chunk).map(|(mine, theirs)| reducer.merge(mine, theirs))
    }

    fn finalize(&mut self, range: Range<usize>) -> Result<()> {
        let range = self.bytes(range);
        if self.arithmetic.divisor > 1 {
            self.arithmetic.complete().finalize(&mut self.values.as_bytes_mut()?[range]);
        }
        Ok(())
    }

    fn copy(&mut self, range: Range<usize>, chunk: Tensor) -> Result<()> {
        self.pair(range, &chunk).map(|(mine, theirs)| mine.copy_from_slice(theirs))
    }
}

impl RingBuffer for HostBuffer {
    fn values(&self) -> &Tensor {
        &self.values
    }

    fn narrow(&self, values: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut halves = self.device.allocate(dtype, values.shape().clone())?;
        element_type(dtype)?.narrow(values.as_bytes()?, halves.as_bytes_mut()?);
        Ok(halves)
    }
}
