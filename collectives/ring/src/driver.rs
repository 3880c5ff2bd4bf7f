//! Drives a [`Machine`] from callbacks, holding no thread while it waits.
//!
//! Completions go into an inbox. Whoever posts one and finds the machine parked takes it out of the
//! lock and drives it until the inbox is empty, so the buffer, the link and the final callback
//! never run under the lock, and a link that completes at once causes no recursion.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rondel_status::{Result, Status};
use rondel_sync::Mutex;

use crate::{Action, Machine, Pass, Transfer};

/// Receives the result of an asynchronous operation.
pub type Callback<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// One rank's elements. The ring never reads them, so they may be in a device's memory, with each
/// method only enqueuing work on one stream. The merge op and the final op are whatever these
/// methods do.
pub trait Buffer: Send + 'static {
    /// A field on its way between ranks.
    type Chunk: Send + 'static;

    /// The elements in `range`, to be sent.
    fn slice(&mut self, range: Range<usize>) -> Result<Self::Chunk>;

    /// Merges a neighbour's partial result into `range`.
    fn merge(&mut self, range: Range<usize>, chunk: Self::Chunk) -> Result<()>;

    /// Applies the final op to `range`. It runs once for each field, at one rank.
    fn finalize(&mut self, range: Range<usize>) -> Result<()>;

    /// Overwrites `range` with a finished field.
    fn copy(&mut self, range: Range<usize>, chunk: Self::Chunk) -> Result<()>;
}

/// Carries chunks to and from a rank's neighbours, local or remote. No method blocks, and each
/// callback is called exactly once, on any thread. A transfer that nobody has received yet must
/// block no other.
pub trait Link<Chunk>: Send + 'static {
    /// Sends a chunk to `transfer.to`.
    fn send(&self, transfer: &Transfer, chunk: Chunk, done: Callback<()>);

    /// Receives a chunk from `transfer.from`.
    fn recv(&self, transfer: &Transfer, done: Callback<Chunk>);

    /// Fails the waiting and later transfers of every rank with `cause`.
    fn abort(&self, cause: &Status);
}

/// Starts one rank's part. `done` gets the buffer, or the first failure once all transfers in
/// flight have ended.
pub fn run<B: Buffer>(
    machine: Machine,
    buffer: B,
    link: impl Link<B::Chunk>,
    done: impl FnOnce(Result<B>) + Send + 'static,
) -> Run {
    let received = (0..machine.schedule().fields()).map(|_| None).collect();
    let core = Core {
        machine,
        buffer,
        link: Box::new(link),
        received,
        aborted: false,
        done: Box::new(done),
    };
    let shared = Arc::new(Shared(Mutex::new(Inbox {
        events: VecDeque::new(),
        parked: None,
        finished: false,
    })));
    shared.drive(Box::new(core));
    Run(shared)
}

/// A handle to a started ring. `Display` prints the state of each field. Dropping it does not stop
/// the ring.
#[derive(Clone)]
pub struct Run(Arc<dyn Control>);

impl Run {
    /// Fails this rank, and through the link the others, unless it has finished.
    pub fn abort(&self, cause: Status) {
        self.0.clone().abort(cause);
    }

    /// Whether the result has been decided.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.describe())
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

trait Control: Send + Sync {
    fn abort(self: Arc<Self>, cause: Status);
    fn is_finished(&self) -> bool;
    fn describe(&self) -> String;
}

enum Event<Chunk> {
    Sent(usize, Result<()>),
    Received(usize, Pass, Result<Chunk>),
    Abort(Status),
}

struct Core<B: Buffer> {
    machine: Machine,
    buffer: B,
    link: Box<dyn Link<B::Chunk>>,
    /// For each field, a chunk between its Recv and its Reduce.
    received: Vec<Option<B::Chunk>>,
    aborted: bool,
    done: Callback<B>,
}

/// While the core is parked, `events` is empty.
struct Inbox<B: Buffer> {
    events: VecDeque<Event<B::Chunk>>,
    parked: Option<Box<Core<B>>>,
    finished: bool,
}

struct Shared<B: Buffer>(Mutex<Inbox<B>>);

impl<B: Buffer> Control for Shared<B> {
    fn abort(self: Arc<Self>, cause: Status) {
        self.post(Event::Abort(cause));
    }

    fn is_finished(&self) -> bool {
        self.0.lock().finished
    }

    fn describe(&self) -> String {
        let inbox = self.0.lock();
        let busy = if inbox.finished { "finished" } else { "computing" };
        inbox.parked.as_ref().map_or_else(|| busy.into(), |core| core.machine.to_string())
    }
}

impl<B: Buffer> Shared<B> {
    fn post(self: &Arc<Self>, event: Event<B::Chunk>) {
        let mut inbox = self.0.lock();
        inbox.events.push_back(event);
        let parked = inbox.parked.take();
        drop(inbox);
        if let Some(core) = parked {
            self.drive(core);
        }
    }

    fn drive(self: &Arc<Self>, mut core: Box<Core<B>>) {
        loop {
            while let Some(action) = core.machine.poll() {
                self.start(&mut core, action);
            }
            if let Some(cause) = core.machine.failure()
                && !std::mem::replace(&mut core.aborted, true)
            {
                core.link.abort(cause);
            }
            if let Some(outcome) = core.machine.outcome() {
                self.0.lock().finished = true;
                let Core { buffer, link, done, .. } = *core;
                drop(link);
                return done(outcome.map(|()| buffer));
            }
            let mut inbox = self.0.lock();
            let Some(event) = inbox.events.pop_front() else {
                inbox.parked = Some(core);
                return;
            };
            drop(inbox);
            core.handle(event);
        }
    }

    fn start(self: &Arc<Self>, core: &mut Core<B>, action: Action) {
        let field = action.field();
        let range = core.machine.schedule().range(field);
        let result = match action {
            Action::Recv(transfer) => {
                let shared = self.clone();
                let pass = transfer.pass;
                let done = move |chunk| shared.post(Event::Received(field, pass, chunk));
                return core.link.recv(&transfer, Box::new(done));
            }
            Action::Send(transfer) => match contain(|| core.buffer.slice(range)) {
                Ok(chunk) => {
                    let shared = self.clone();
                    return core.link.send(
                        &transfer,
                        chunk,
                        Box::new(move |sent| shared.post(Event::Sent(field, sent))),
                    );
                }
                Err(status) => Err(status),
            },
            Action::Reduce(_) => {
                let chunk = core.received[field].take().expect("Reduce follows Recv");
                contain(|| core.buffer.merge(range, chunk))
            }
            Action::Finalize(_) => contain(|| core.buffer.finalize(range)),
        };
        core.machine.complete(field, result);
    }
}

impl<B: Buffer> Core<B> {
    fn handle(&mut self, event: Event<B::Chunk>) {
        match event {
            Event::Abort(cause) => self.machine.fail(cause),
            Event::Sent(field, result) => self.machine.complete(field, result),
            Event::Received(field, Pass::Reduce, chunk) => {
                self.machine.complete(field, chunk.map(|chunk| self.received[field] = Some(chunk)));
            }
            Event::Received(field, Pass::Distribute, chunk) => {
                let range = self.machine.schedule().range(field);
                self.machine.complete(
                    field,
                    chunk.and_then(|chunk| contain(|| self.buffer.copy(range, chunk))),
                );
            }
        }
    }
}

/// A panic in the caller's own op must fail the ring, not leave the other ranks waiting.
fn contain<T>(op: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(op))
        .unwrap_or_else(|panic| Err(Status::from_panic("the ring's buffer", &*panic)))
}
