//! The thread that reports a device's finished downloads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use rondel_device::Done;
use rondel_status::{Result, status};
use rondel_sync::{Deadline, spin_until};
use rondel_tensor::Tensor;

use crate::staging::{Pinned, Staging};
use crate::stream::SPIN;

/// A copy on its way to the host.
pub(crate) struct Download {
    pub pinned: Pinned,
    pub result: Tensor,
}

impl Download {
    pub fn finish(mut self, staging: &Staging, deadline: Deadline) -> Result<Tensor> {
        let copied = self.pinned.wait_until_idle(deadline).and_then(|()| {
            self.pinned.read(self.result.as_bytes_mut()?);
            Ok(self.result)
        });
        staging.give_back(self.pinned);
        copied
    }
}

type Job = (Download, Done<Tensor>);

/// Downloads share a stream, so they finish in order. The thread ends after the last, once this is
/// dropped.
pub(crate) struct Poller(Sender<Job>);

impl Poller {
    pub fn start(staging: Arc<Staging>) -> Result<Self> {
        let (sender, jobs) = channel();
        let thread = std::thread::Builder::new().name("rondel-cuda".into()).spawn(move || {
            while let Some((download, done)) = next(&jobs) {
                // The wait ends with the stream's work, which fails, or is aborted by whoever
                // queued it.
                let outcome = download.finish(&staging, Deadline::NEVER);
                let _later_downloads_go_on = catch_unwind(AssertUnwindSafe(|| done(outcome)));
            }
        });
        thread.map_err(|error| {
            status!(ResourceExhausted, "cannot start a thread for the GPU: {error}")
        })?;
        Ok(Self(sender))
    }

    pub fn watch(&self, download: Download, done: Done<Tensor>) {
        if let Err(unsent) = self.0.send((download, done)) {
            unsent.0.1(Err(status!(Internal, "the GPU's thread has ended")));
        }
    }
}

fn next(jobs: &Receiver<Job>) -> Option<Job> {
    let mut job = None;
    spin_until(SPIN / 4, || {
        job = jobs.try_recv().ok();
        job.is_some()
    });
    job.or_else(|| jobs.recv().ok())
}
