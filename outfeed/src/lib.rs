//! Streams tensors from devices to a callback on the host, while their steps go on.
//!
//! ```
//! use rondel_outfeed::{Client, OutfeedItem, Receiver};
//!
//! let client = Client::builder().build()?;
//! let (sender, seen) = std::sync::mpsc::channel();
//! let report = move |_device: &str, consumer, values| {
//!     sender.send((consumer, values)).unwrap();
//!     Ok(())
//! };
//! let mut receiver = Receiver::new(report, [&client], 1 << 20)?;
//! receiver.start()?;
//!
//! // In a graph, the op that `add_outfeed` adds does this.
//! client.devices()[0].outfeed().try_push(OutfeedItem { consumer: 7, values: vec![0.5f32.into()] })?;
//!
//! receiver.finish()?; // Delivers all that was sent.
//! assert_eq!(seen.recv(), Ok((7, vec![0.5f32.into()])));
//! # Ok::<(), rondel_outfeed::Status>(())
//! ```
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

#[cfg(feature = "graph")]
mod declare;
mod failures;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

#[cfg(feature = "graph")]
pub use declare::Value;
pub use rondel_device as device;
use rondel_device::Listener;
pub use rondel_device::{Client, OutfeedItem, OutfeedQueue};
#[cfg(feature = "graph")]
pub use rondel_graph as graph;
#[cfg(feature = "graph")]
pub use rondel_graph::{GraphBuilder, Output};
use rondel_status::ResultExt;
pub use rondel_status::{Code, Result, Status};
use rondel_sync::{Deadline, Mutex, thread};
pub use rondel_tensor::{DType, PartialShape, Tensor};

use crate::failures::Failures;

type Callback = dyn Fn(&str, u32, Vec<Tensor>) -> Result<()> + Send + Sync;

/// Calls a function with each item that devices put in their outfeed queues.
///
/// Each device has a thread of its own, so its items arrive in order, and different devices' may
/// arrive at once. Dropping the receiver delivers all that was sent, then returns.
pub struct Receiver {
    shared: Arc<Shared>,
    listeners: Vec<Arc<Listener>>,
    threads: Vec<thread::JoinHandle<()>>,
    #[cfg(feature = "graph")]
    consumers: declare::Consumers,
}

struct Shared {
    callback: Box<Callback>,
    failures: Mutex<Failures>,
}

impl Receiver {
    /// Listens to every device of `clients`, which are borrowed for this call alone.
    ///
    /// `callback` gets the device's name, the consumer's id and the tuple. If it fails or panics,
    /// delivery goes on. The error is logged through the `log` crate, and is kept for
    /// [`status`](Self::status) and [`take_errors`](Self::take_errors).
    /// `max_queued_bytes` bounds each device's queue: beyond it, producers wait.
    pub fn new<'a>(
        callback: impl Fn(&str, u32, Vec<Tensor>) -> Result<()> + Send + Sync + 'static,
        clients: impl IntoIterator<Item = &'a Client>,
        max_queued_bytes: usize,
    ) -> Result<Self> {
        Self::on_queues(
            callback,
            clients.into_iter().flat_map(Client::devices).map(|device| device.outfeed()),
            max_queued_bytes,
        )
    }

    /// Like [`new`](Self::new), for queues that need not belong to devices.
    pub fn on_queues<'a>(
        callback: impl Fn(&str, u32, Vec<Tensor>) -> Result<()> + Send + Sync + 'static,
        queues: impl IntoIterator<Item = &'a OutfeedQueue>,
        max_queued_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            shared: Arc::new(Shared { callback: Box::new(callback), failures: Mutex::default() }),
            listeners: queues
                .into_iter()
                .map(|queue| queue.listen(max_queued_bytes).map(Arc::new))
                .collect::<Result<_>>()?,
            threads: Vec::new(),
            #[cfg(feature = "graph")]
            consumers: declare::Consumers::default(),
        })
    }

    /// Starts delivery. Until then, items gather in the queues.
    pub fn start(&mut self) -> Result<()> {
        for listener in &self.listeners[self.threads.len()..] {
            let shared = self.shared.clone();
            let listener = listener.clone();
            self.threads.push(
                thread::Builder::new()
                    .name("rondel-outfeed".into())
                    .spawn(move || shared.deliver(&listener))?,
            );
        }
        Ok(())
    }

    /// Fails if an item could not be delivered or its callback failed. The error has the code of
    /// the first such failure, lists the next few, and counts the rest.
    pub fn status(&self) -> Result<()> {
        self.shared.failures.lock().summary()
    }

    /// Removes the failures so far, and returns them in order. Beyond 1,024 since the last call,
    /// one last error counts the rest.
    pub fn take_errors(&self) -> Vec<Status> {
        std::mem::take(&mut *self.shared.failures.lock()).into_vec()
    }

    /// Like dropping the receiver, but also returns its [`status`](Self::status).
    pub fn finish(mut self) -> Result<()> {
        self.drain();
        self.status()
    }

    fn drain(&mut self) {
        let listeners = std::mem::take(&mut self.listeners);
        for listener in &listeners {
            listener.stop();
        }
        for never_started in &listeners[self.threads.len()..] {
            self.shared.deliver(never_started);
        }
        // A callback that drops the receiver cannot wait for itself, nor for a device that may be
        // waiting for its own.
        let threads = std::mem::take(&mut self.threads);
        if threads.iter().all(|handle| handle.thread().id() != thread::current().id()) {
            for handle in threads {
                _ = handle.join();
            }
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.drain();
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("listeners", &self.listeners).finish_non_exhaustive()
    }
}

impl Shared {
    /// Delivers a queue's items until its listener is stopped. No failure ends this early, since
    /// the queue's producers would then stay parked.
    fn deliver(&self, listener: &Listener) {
        let device = listener.queue().device();
        loop {
            let batch = listener.next_batch(Deadline::NEVER).expect("it has no deadline");
            if batch.is_empty() {
                return;
            }
            for item in batch {
                let outcome = match item {
                    Ok(item) => self.call_back(device, item),
                    Err(error) => Err(error.context(format_args!("the outfeed of {device}"))),
                };
                if let Err(error) = outcome {
                    self.failures.lock().push(&error);
                    log::error!("{error}");
                }
            }
        }
    }

    fn call_back(&self, device: &str, OutfeedItem { consumer, values }: OutfeedItem) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| (self.callback)(device, consumer, values)))
            .unwrap_or_else(|payload| Err(Status::from_panic("it", &*payload)))
            .context(|| format!("the outfeed callback for consumer {consumer} of {device}"))
    }
}
