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

#[cfg(feature = "graph")]
mod graph;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

#[cfg(feature = "graph")]
pub use graph::Value;
pub use rondel_device::{Client, OutfeedItem};
use rondel_device::{Listener, OutfeedQueue};
pub use rondel_status::{Code, Result, Status};
use rondel_sync::{Deadline, Mutex, thread};
pub use rondel_tensor::{DType, Tensor};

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
    consumers: graph::Consumers,
}

struct Shared {
    callback: Box<Callback>,
    first_error: Mutex<Option<Status>>,
}

impl Receiver {
    /// Listens to every device of `clients`, which are borrowed for this call alone.
    ///
    /// `callback` gets the device's name, the consumer's id and the tuple. If it fails or panics,
    /// the first error is kept for [`status`](Self::status), and delivery goes on.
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
            shared: Arc::new(Shared {
                callback: Box::new(callback),
                first_error: Mutex::new(None),
            }),
            listeners: queues
                .into_iter()
                .map(|queue| queue.listen(max_queued_bytes).map(Arc::new))
                .collect::<Result<_>>()?,
            threads: Vec::new(),
            #[cfg(feature = "graph")]
            consumers: graph::Consumers::default(),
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

    /// Fails with the callback's first error so far.
    pub fn status(&self) -> Result<()> {
        self.shared.first_error.lock().clone().map_or(Ok(()), Err)
    }

    /// Like dropping the receiver, but also returns the callback's first error.
    pub fn finish(mut self) -> Result<()> {
        self.drain();
        self.status()
    }

    fn drain(&mut self) {
        let listeners = std::mem::take(&mut self.listeners);
        listeners.iter().for_each(|listener| listener.stop());
        listeners[self.threads.len()..]
            .iter()
            .for_each(|never_started| self.shared.deliver(never_started));
        // A callback that drops the receiver cannot wait for itself, nor for a device that may be
        // waiting for its own.
        let threads = std::mem::take(&mut self.threads);
        if threads.iter().all(|handle| handle.thread().id() != thread::current().id()) {
            threads.into_iter().for_each(|handle| _ = handle.join());
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.drain();
    }
}

impl Shared {
    fn deliver(&self, listener: &Listener) {
        let batches = std::iter::from_fn(|| {
            listener.next_batch(Deadline::NEVER).ok().filter(|batch| !batch.is_empty())
        });
        let device = listener.queue().device();
        for OutfeedItem { consumer, values } in batches.flatten() {
            let outcome =
                catch_unwind(AssertUnwindSafe(|| (self.callback)(device, consumer, values)));
            if let Err(error) =
                outcome.unwrap_or_else(|payload| Err(Status::from_panic("it", &*payload)))
            {
                let error = error.context(format_args!(
                    "the outfeed callback for consumer {consumer} of {device}"
                ));
                self.first_error.lock().get_or_insert_with(|| error.clone());
            }
        }
    }
}
