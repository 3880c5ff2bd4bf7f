//! The few calls that a card is driven by.

use std::sync::Arc;

use rondel_status::Result;
use rondel_tensor::DType;

use crate::MatMul;
use crate::command::Command;
use crate::gate::Gate;

/// An address in the one space that all cards and pinned host memory share.
pub(crate) type Address = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EventId(pub usize);

/// One card, real or fake. Any thread may call. Only allocations and frees wait for queued work, so
/// they must pass the [gate](Self::gate).
///
/// Callers pass only live handles and ranges within live allocations, and neither free memory nor
/// touch pinned memory while queued work may use it. The owners of the handles (`Stream`, `Block`,
/// `Pinned`) see to that, and the fake checks them.
pub(crate) trait Driver: Send + Sync + 'static {
    /// The product's name.
    fn name(&self) -> &str;
    fn uuid(&self) -> [u8; 16];
    /// Makes this card the calling thread's current one, for another library's sake.
    fn bind(&self) -> Result<()>;
    /// The major version of CUDA that the driver supports.
    fn version(&self) -> u32;
    /// The one that all cards of the process share.
    fn gate(&self) -> &Arc<Gate>;

    fn allocate(&self, bytes: usize) -> Result<Address>;
    fn free(&self, address: Address);
    fn allocate_pinned(&self, bytes: usize) -> Result<Address>;
    fn free_pinned(&self, address: Address);
    /// # Safety
    /// `address` must start at least as many bytes from [`allocate_pinned`](Self::allocate_pinned),
    /// which no other thread touches meanwhile.
    #[allow(unsafe_code)]
    unsafe fn write_pinned(&self, address: Address, bytes: &[u8]);
    /// # Safety
    /// As for [`write_pinned`](Self::write_pinned), but other threads may read.
    #[allow(unsafe_code)]
    unsafe fn read_pinned(&self, address: Address, bytes: &mut [u8]);

    fn create_stream(&self) -> Result<StreamId>;
    fn destroy_stream(&self, stream: StreamId);
    fn create_event(&self) -> Result<EventId>;
    fn destroy_event(&self, event: EventId);
    /// Makes `event` stand for the work queued on `stream` so far.
    fn record(&self, event: EventId, stream: StreamId) -> Result<()>;
    /// Holds later work on `stream` until the work that `event` stands for now is done.
    fn wait(&self, stream: StreamId, event: EventId) -> Result<()>;
    fn is_done(&self, event: EventId) -> Result<bool>;

    fn copy(&self, stream: StreamId, to: Address, from: Address, bytes: usize) -> Result<()>;
    /// Gets the kernels for one of the `KERNEL_TYPES` ready.
    fn prepare(&self, dtype: DType) -> Result<()>;
    /// Runs one command on the whole card, or several in turn on one multiprocessor.
    fn launch(&self, stream: StreamId, dtype: DType, commands: &[Command]) -> Result<()>;
    /// A large matrix product. The addresses are those of the result, `a` and `b`.
    fn gemm(
        &self,
        stream: StreamId,
        dtype: DType,
        product: &MatMul,
        operands: [Address; 3],
    ) -> Result<()>;
}
