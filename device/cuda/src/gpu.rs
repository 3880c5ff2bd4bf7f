//! A logical device: its memory, and the copies to and from it.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use rondel_device::{Device, Done, Streams};
use rondel_status::{Result, ensure, status};
use rondel_sync::Deadline;
use rondel_tensor::{AllocatorStats, DType, Shape, Tensor};

use crate::allocator::{Allocator, Buffer, Card};
use crate::command::SMALL_ELEMENTS;
use crate::command::{Command, Kind, LITERAL_BYTES};
use crate::driver::Address;
use crate::poller::{Download, Poller};
use crate::staging::Staging;
use crate::stream::{Access, History, Stream};
use crate::{Fence, Function, Hold};

/// An upload of up to this many bytes travels inside commands, which needs no staging, no copy and
/// no event.
const INLINE_UPLOAD_BYTES: usize = 4 * LITERAL_BYTES;

/// A logical GPU. It implements [`Streams`], and adds the array operations that kernels are built
/// from.
///
/// Operations are queued, and write to a result that the caller gives. They do not ask who else
/// holds that tensor: pass a new one, or one that [`is_unique`](Tensor::is_unique). One that fails
/// with `Unimplemented` has queued nothing.
pub struct Gpu {
    allocator: Arc<Allocator>,
    pub(crate) compute: Arc<Stream>,
    incoming: Arc<Stream>,
    outgoing: Arc<Stream>,
    staging: Arc<Staging>,
    poller: Poller,
}

/// Where a tensor's elements are on a card.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub address: Address,
    pub history: &'a History,
    owner: &'a Allocator,
}

/// What another CUDA library needs in order to queue work on a [`Gpu`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawStream {
    /// The `CUstream`.
    pub stream: usize,
    /// The address of the input.
    pub input: u64,
    /// The address of the output.
    pub output: u64,
}

impl Gpu {
    pub(crate) fn open(
        name: String,
        card: &Arc<Card>,
        platform: Arc<()>,
        number: usize,
        limit: usize,
    ) -> Result<Self> {
        let stream = |index: usize| Stream::new(&card.driver, 3 * number + index);
        let compute = stream(0)?;
        let incoming = stream(1)?;
        let outgoing = stream(2)?;
        let staging = Arc::new(Staging::new(card.driver.clone()));
        let allocator = Allocator::new(name, card, platform, compute.clone(), limit);
        Ok(Self {
            allocator,
            compute,
            incoming,
            outgoing,
            poller: Poller::start(staging.clone())?,
            staging,
        })
    }

    /// The GPU behind a device, if it is one.
    #[inline]
    pub fn of(device: &Device) -> Option<&Self> {
        (&**device.streams()? as &dyn Any).downcast_ref()
    }

    /// Like [`of`](Self::of), as a handle that can be kept.
    pub fn shared(device: &Device) -> Option<Arc<Self>> {
        (device.streams()?.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// CUDA's ordinal of the card. Logical devices on one card have the same.
    pub fn card(&self) -> usize {
        self.allocator.card.index
    }

    /// Tells the card from every other, in other processes and hosts too.
    pub fn uuid(&self) -> [u8; 16] {
        self.allocator.card.driver.uuid()
    }

    /// The name of the product, such as `NVIDIA H100 80GB HBM3`.
    pub fn model(&self) -> &str {
        self.allocator.card.driver.name()
    }

    /// Makes the card the calling thread's current one, as other CUDA libraries expect.
    pub fn bind(&self) -> Result<()> {
        self.allocator.card.driver.bind()
    }

    /// The major version of CUDA that the card's driver supports.
    pub fn driver_version(&self) -> u32 {
        self.allocator.card.driver.version()
    }

    /// Holds back the process's allocations and frees, on all cards. A library needs that while it
    /// launches kernels that wait for each other, since those calls wait for every card.
    pub fn hold_allocations(&self) -> Hold {
        self.allocator.card.driver.gate().hold()
    }

    /// Gives cached memory back to the driver, after waiting for the work on it.
    pub fn trim(&self) {
        self.allocator.trim();
    }

    /// A point after all the computation queued so far.
    pub fn fence(&self) -> Result<Fence> {
        self.compute.fence()
    }

    /// Lets another library queue work that reads `input` and writes `output`, in order with this
    /// device's own. All of it must be on the stream when `work` returns. No lock is held
    /// meanwhile.
    pub fn lend(
        &self,
        input: &Tensor,
        output: &Tensor,
        work: impl FnOnce(RawStream) -> Result<()>,
    ) -> Result<()> {
        let input = self.place(input)?;
        let output = self.place(output)?;
        let accesses = [Access::Read(input.history), Access::Write(output.history)];
        let stream = self.compute.lend(&accesses)?.0;
        let queued = work(RawStream { stream, input: input.address, output: output.address });
        self.compute.adopt(&accesses);
        queued
    }

    /// `tensor` itself if kernels here can read it, as they can all of the card's memory, and
    /// otherwise a copy.
    #[inline]
    pub fn reach<'a>(&self, tensor: &'a Tensor) -> Result<Cow<'a, Tensor>> {
        if self.locate(tensor).is_some_and(|place| self.shares_card(place)) {
            return Ok(Cow::Borrowed(tensor));
        }
        self.duplicate(tensor).map(Cow::Owned)
    }

    /// A new tensor in this device's memory with the elements of one that is here, on another GPU
    /// or on the host.
    pub fn duplicate(&self, tensor: &Tensor) -> Result<Tensor> {
        let copy = self.allocate(tensor.dtype(), tensor.shape().clone())?;
        self.copy(&copy, tensor).map(|()| copy)
    }

    /// Overwrites `result` with as many elements from this device, another GPU or the host.
    pub fn copy(&self, result: &Tensor, source: &Tensor) -> Result<()> {
        let fits = (result.dtype(), result.len()) == (source.dtype(), source.len());
        let describe = |tensor: &Tensor| format!("{}{}", tensor.dtype(), tensor.shape());
        ensure!(fits, InvalidArgument, "cannot copy {} to {}", describe(source), describe(result));
        let to = self.place(result)?;
        let bytes = result.byte_len();
        let Some(from) = self.locate(source) else {
            return self.copy_from_host(to, source.as_bytes()?);
        };
        let is_near = self.shares_card(from);
        if is_near && source.len() <= SMALL_ELEMENTS {
            return self.apply(
                Function::Copy,
                result,
                &[&source.clone().reshape(result.shape().clone())?],
            );
        }
        let stream = if is_near { &self.compute } else { &self.incoming };
        stream
            .enqueue(&[Access::Read(from.history), Access::Write(to.history)], |driver, stream| {
                driver.copy(stream, to.address, from.address, bytes)
            })
    }

    fn copy_from_host(&self, to: Place<'_>, bytes: &[u8]) -> Result<()> {
        let access = [Access::Write(to.history)];
        if bytes.len() <= INLINE_UPLOAD_BYTES {
            return bytes.chunks(LITERAL_BYTES).enumerate().try_for_each(|(index, chunk)| {
                let mut command = Command::new(Kind::Literal, chunk.len() as u32);
                command.operands[0] = to.address + (index * LITERAL_BYTES) as u64;
                bytemuck::bytes_of_mut(&mut command.strides)[..chunk.len()].copy_from_slice(chunk);
                self.compute.append(&access, None, &command)
            });
        }
        let mut pinned = self.staging.take(bytes.len())?;
        pinned.write(bytes);
        self.incoming.enqueue(&access, |driver, stream| {
            driver.copy(stream, to.address, pinned.address, bytes.len())
        })?;
        pinned.fence = Some(self.incoming.fence()?);
        self.staging.give_back(pinned);
        Ok(())
    }

    fn start_download(&self, tensor: &Tensor) -> Result<Download> {
        let from = self.place(tensor)?;
        let bytes = tensor.byte_len();
        let result = Tensor::zeros(tensor.dtype(), tensor.shape().clone())?;
        let mut pinned = self.staging.take(bytes)?;
        self.outgoing.enqueue(&[Access::Read(from.history)], |driver, stream| {
            driver.copy(stream, pinned.address, from.address, bytes)
        })?;
        pinned.fence = Some(self.outgoing.fence()?);
        Ok(Download { pinned, result })
    }

    /// The place of a tensor that is on any card of this platform.
    #[inline]
    fn locate<'a>(&self, tensor: &'a Tensor) -> Option<Place<'a>> {
        let buffer: &Buffer = (&**tensor.device_buffer()? as &dyn Any).downcast_ref()?;
        let block = buffer.block();
        let offset = tensor.device_offset();
        let is_ours = Arc::ptr_eq(&buffer.owner.platform, &self.allocator.platform);
        let place = Place {
            address: block.address + offset as u64,
            history: &block.history,
            owner: &buffer.owner,
        };
        (is_ours && offset + tensor.byte_len() <= block.bytes).then_some(place)
    }

    #[inline]
    fn shares_card(&self, place: Place<'_>) -> bool {
        Arc::ptr_eq(&place.owner.card, &self.allocator.card)
    }

    /// The place of a tensor that must be on this card.
    #[inline]
    pub(crate) fn place<'a>(&self, tensor: &'a Tensor) -> Result<Place<'a>> {
        self.locate(tensor).filter(|&place| self.shares_card(place)).ok_or_else(|| {
            let holder = tensor.device_buffer().map_or("the host", |buffer| buffer.device());
            status!(
                FailedPrecondition,
                "{self} was given a tensor in the memory of {holder}, without a copy"
            )
        })
    }
}

impl Streams for Gpu {
    fn allocate(&self, dtype: DType, shape: Shape) -> Result<Tensor> {
        let size = dtype
            .size()
            .ok_or_else(|| status!(Unimplemented, "{self} cannot hold a tensor of {dtype}"))?;
        let buffer = self.allocator.allocate(shape.checked_elements()? * size)?;
        Tensor::on_device(dtype, shape, Arc::new(buffer))
    }

    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        self.duplicate(tensor)
    }

    fn download(&self, tensor: &Tensor, done: Done<Tensor>) {
        match self.start_download(tensor) {
            Ok(download) => self.poller.watch(download, done),
            Err(error) => done(Err(error)),
        }
    }

    fn read(&self, tensor: &Tensor, deadline: Deadline) -> Result<Tensor> {
        self.start_download(tensor)?.finish(&self.staging, deadline)
    }

    fn import(&self, tensor: &Tensor) -> Result<Option<Tensor>> {
        self.locate(tensor).map(|_| self.duplicate(tensor)).transpose()
    }

    fn synchronize(&self, deadline: Deadline) -> Result<()> {
        [&self.incoming, &self.compute, &self.outgoing]
            .into_iter()
            .try_for_each(|stream| stream.fence()?.wait(deadline))
    }

    fn stats(&self) -> AllocatorStats {
        self.allocator.stats()
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.allocator.device)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} on card {}", self.card())
    }
}
