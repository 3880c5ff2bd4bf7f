use std::any::Any;

use rondel_status::Result;
use rondel_sync::Deadline;
use rondel_tensor::{AllocatorStats, DType, Shape, Tensor};

/// Receives the outcome of asynchronous work, once, on any thread.
pub type Done<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// The memory and the queues of a device that has its own, such as a GPU.
///
/// Only the methods with a deadline wait for the device. Work runs in the order of the calls as far
/// as any tensor can tell, and a buffer lives until the work that uses it is done. A device's
/// kernels downcast this to their own type.
pub trait Streams: Any + Send + Sync {
    /// A tensor in this device's memory, with any contents.
    fn allocate(&self, dtype: DType, shape: Shape) -> Result<Tensor>;

    /// Queues a copy of a host tensor, and returns the copy, which later work may use at once.
    fn upload(&self, tensor: &Tensor) -> Result<Tensor>;

    /// Queues a copy of one of this device's tensors to the host.
    fn download(&self, tensor: &Tensor, done: Done<Tensor>);

    /// Copies one of this device's tensors to the host and waits for it. It may be called from a
    /// [`Done`].
    fn read(&self, tensor: &Tensor, deadline: Deadline) -> Result<Tensor>;

    /// Queues a copy of another device's tensor, if this device can reach it without the host.
    fn import(&self, tensor: &Tensor) -> Result<Option<Tensor>>;

    /// Waits until all the work queued so far has finished, and reports the first failure in it.
    fn synchronize(&self, deadline: Deadline) -> Result<()>;

    /// The counts of this device's memory.
    fn stats(&self) -> AllocatorStats;
}
