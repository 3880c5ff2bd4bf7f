//! Kernels: the code behind ops. An op's signature, defaults and kernel are declared together in a
//! [`Registry`].
//!
//! ```
//! use rondel_device::Client;
//! use rondel_graph::Attrs;
//! use rondel_kernel::{Registry, kernel};
//! use rondel_tensor::Tensor;
//!
//! let mut ops = Registry::new();
//! ops.define("Scale(x: float32) -> (y: float32) { by: float = 2 }", |spec| {
//!     let by: f32 = spec.attr("by")?; // Once for each node.
//!     kernel(move |context| {
//!         let mut x = context.take_input(0); // Overwritten in place if nobody else holds it.
//!         x.as_mut_slice::<f32>()?.iter_mut().for_each(|x| *x *= by);
//!         context.set_output(0, x);
//!         Ok(())
//!     })
//! });
//!
//! let client = Client::builder().build()?;
//! let outputs = ops.evaluate(&client.devices()[0], "Scale", Attrs::new(), vec![[1.0f32, 4.0].into()])?;
//! assert_eq!(outputs, [Tensor::from([2.0f32, 8.0])]);
//! # Ok::<(), rondel_status::Status>(())
//! ```
#![forbid(unsafe_code)]

mod cache;
mod call;
mod completion;
mod context;
mod files;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod random;
mod registry;
mod spec;
mod step;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod variable;

pub use cache::{KernelCache, SharedKernel};
pub use call::call_kernel;
pub use completion::{Completion, Outputs, Sink};
pub use context::{Context, Site};
pub use files::{FileAccess, Permit};
pub use random::RandomState;
pub use registry::{Registry, Rewrite};
use rondel_device::Device;
use rondel_rendezvous::FrameIter;
use rondel_status::Result;
use rondel_tensor::Tensor;
pub use spec::{KernelSpec, Services};
pub use step::{Blocked, Step, StepBuilder};
pub use variable::{Variable, VariableGuard};

/// Runs one node. It is made once, and may then run on many threads at once.
///
/// A kernel never waits. If its result depends on others, it takes a [`Completion`] with
/// [`Context::defer`] and returns. Its errors need not name the node, since the caller adds that.
pub trait Kernel: Send + Sync + 'static {
    /// Sets every output, or defers.
    fn compute(&self, context: &mut Context<'_>) -> Result<()>;

    /// The only output, from inputs that the caller keeps and that are in host memory. An eager op
    /// asks this first, which spares it their reference counts. `None` leaves the work to
    /// [`compute`](Self::compute).
    fn compute_borrowed(&self, _device: &Device, _inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        None
    }

    /// The only output, if it is the same in every run and there are no inputs. An executor then
    /// skips the call.
    fn constant(&self) -> Option<&Tensor> {
        None
    }

    /// Whether it passes a tensor to or from another device. Deadness must cross too, so such a
    /// kernel runs even if its inputs are dead, and may leave its output dead. It also runs ahead
    /// of other ready kernels, since that device waits.
    fn is_transfer(&self) -> bool {
        false
    }

    /// Its place among its executor's [`Slots`](rondel_rendezvous::Slots), if all that it does is
    /// to give the message under that key as its only output. An executor that can subscribe to
    /// its slots then skips the call.
    fn slot(&self) -> Option<usize> {
        None
    }

    /// Where an input must be. On a device with its own memory, copies are added to make it so.
    fn input_memory(&self, _index: usize) -> Memory {
        Memory::Host
    }

    /// Where an output will be.
    fn output_memory(&self, _index: usize) -> Memory {
        Memory::Host
    }

    /// What a deferred run still waits for, to explain a time-out: "'loss' from /device:CPU:1".
    fn waits_for(&self, _step: &Step, _frame: FrameIter) -> Option<String> {
        None
    }
}

/// Where a tensor's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// In host memory.
    Host,
    /// In the device's own memory.
    Device,
    /// In either: the kernel only passes the tensor on, or reads its shape.
    Any,
}

/// Makes a kernel of a closure that works in host memory. It returns what a factory returns.
pub fn kernel(
    compute: impl Fn(&mut Context<'_>) -> Result<()> + Send + Sync + 'static,
) -> Result<Box<dyn Kernel>> {
    struct Closure<F>(F);

    impl<F: Fn(&mut Context<'_>) -> Result<()> + Send + Sync + 'static> Kernel for Closure<F> {
        fn compute(&self, context: &mut Context<'_>) -> Result<()> {
            self.0(context)
        }
    }

    Ok(Box::new(Closure(compute)))
}
