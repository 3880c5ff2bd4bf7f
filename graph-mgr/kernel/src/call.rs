//! Running one kernel outside a graph.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rondel_device::Device;
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{Deadline, Mutex, Pending, Promise, oneshot};
use rondel_tensor::Tensor;

use crate::{Completion, Context, Kernel, Outputs, Sink, Site, Step};

/// Runs a kernel on this thread and fills `outputs`. If the kernel defers, this waits for it, and
/// cancels the step at its deadline.
#[inline]
pub fn call_kernel(
    kernel: &dyn Kernel,
    device: &Arc<Device>,
    step: &Arc<Step>,
    inputs: &mut [Option<Tensor>],
    outputs: &mut [Option<Tensor>],
) -> Result<()> {
    let mut site = Blocking { step, deferred: None };
    catch_unwind(AssertUnwindSafe(|| {
        kernel.compute(&mut Context::new(inputs, outputs, device, &mut site))
    }))
    .unwrap_or_else(|payload| Err(Status::from_panic("the kernel", &*payload)))?;
    if let Some(deferred) = site.deferred {
        for (slot, output) in outputs.iter_mut().zip(wait(kernel, step, deferred)?) {
            *slot = output;
        }
    }
    ensure!(
        outputs.iter().all(Option::is_some),
        InvalidArgument,
        "the kernel gave a dead tensor outside a graph"
    );
    Ok(())
}

fn wait(
    kernel: &dyn Kernel,
    step: &Step,
    mut deferred: Pending<Result<Outputs>>,
) -> Result<Outputs> {
    deferred.wait(step.deadline()).unwrap_or_else(|_| {
        let awaited =
            kernel.waits_for(step, FrameIter::default()).unwrap_or_else(|| "its result".into());
        step.cancel_token()
            .cancel(status!(DeadlineExceeded, "the deadline passed while it waited for {awaited}"));
        deferred.wait(Deadline::NEVER).expect("a completion always reports")
    })
}

struct Blocking<'a> {
    step: &'a Arc<Step>,
    deferred: Option<Pending<Result<Outputs>>>,
}

impl Site for Blocking<'_> {
    fn step(&self) -> &Arc<Step> {
        self.step
    }

    fn frame(&self) -> FrameIter {
        FrameIter::default()
    }

    fn defer(&mut self) -> Completion {
        let (promise, deferred) = oneshot();
        self.deferred = Some(deferred);
        Completion::new(Arc::new(Once(Mutex::new(Some(promise)))), 0)
    }
}

struct Once(Mutex<Option<Promise<Result<Outputs>>>>);

impl Sink for Once {
    fn complete(self: Arc<Self>, _: u64, outcome: Result<Outputs>) {
        let promise = self.0.lock().take();
        if let Some(promise) = promise {
            promise.set(outcome);
        }
    }
}
