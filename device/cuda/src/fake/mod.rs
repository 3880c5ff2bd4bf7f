//! A driver for tests: memory that the host cannot read, and streams that are threads with random
//! delays.
//!
//! Mistakes are found by vector clocks and not by luck. A stream's clock says, for each stream, how
//! much of its work is known to be over; a wait merges an event's clock into it, and an event that
//! the host has seen finish merges into the host's, which all later work inherits. Two uses of the
//! same bytes, one of them a write, must be ordered.

mod interpret;
mod memory;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use memory::{Actor, Clock, HOST, Memory, Region};
use rondel_status::{Result, Status, status};
use rondel_tensor::DType;

use crate::command::Command;
use crate::driver::{Address, Driver, EventId, StreamId};
use crate::gate::Gate;
use crate::{MatMul, Platform, RawStream};

/// Cards that need no hardware. The shipped allocator, streams and events run over them, and a
/// missing copy, a missing event or an early free fails them for good, as a fault fails a real
/// card. Clones share the cards.
#[derive(Clone)]
pub struct Fake(Arc<Shared>);

struct Shared {
    cards: usize,
    seed: u64,
    memory: Mutex<Memory>,
    queues: Mutex<Queues>,
    failure: OnceLock<Status>,
    gate: Arc<Gate>,
    group_launches: AtomicUsize,
}

#[derive(Default)]
struct Queues {
    /// By id, from 1. Id 0 is the host.
    streams: HashMap<usize, Queue>,
    events: HashMap<usize, Option<Mark>>,
    host: Clock,
    next_stream: usize,
    next_event: usize,
    launches: u64,
}

type Job = Box<dyn FnOnce(&Shared, &Actor) -> Result<()> + Send>;

struct Queue {
    card: usize,
    jobs: Sender<(Actor, Job)>,
    clock: Clock,
    finished: Arc<AtomicU64>,
}

/// What an event stands for.
#[derive(Clone)]
struct Mark {
    clock: Clock,
    jobs: u64,
    finished: Arc<AtomicU64>,
}

impl Mark {
    fn is_reached(&self) -> bool {
        self.finished.load(SeqCst) >= self.jobs
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Fake {
    /// The memory of each card.
    pub const CARD_BYTES: usize = 1 << 30;

    /// The major version of CUDA that the driver claims.
    pub const DRIVER_VERSION: u32 = 12;

    /// At least one card. `seed` draws the delays.
    pub fn new(cards: usize, seed: u64) -> Self {
        Self(Arc::new(Shared {
            cards: cards.max(1),
            seed,
            memory: Mutex::default(),
            queues: Mutex::default(),
            failure: OnceLock::new(),
            gate: Arc::default(),
            group_launches: 0.into(),
        }))
    }

    /// A platform of these cards.
    pub fn platform(&self) -> Platform {
        let fake = self.clone();
        Platform::new(self.0.cards, Box::new(move |card| Ok(fake.driver(card))))
    }

    pub(crate) fn driver(&self, card: usize) -> Arc<dyn Driver> {
        Arc::new(FakeCard { shared: self.0.clone(), card })
    }

    /// The first mistake that it has seen.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// The bytes that are allocated, pinned ones included.
    pub fn allocated_bytes(&self) -> usize {
        lock(&self.0.memory).bytes(|_| true)
    }

    /// The kernels that have been launched.
    pub fn launches(&self) -> u64 {
        lock(&self.0.queues).launches
    }

    /// Fails the cards, for a double of a CUDA library that has seen a mistake.
    pub fn report(&self, mistake: Status) {
        self.0.note(Err(mistake));
    }

    /// Begins the launch of kernels that wait for each other.
    pub fn launch_group(&self) -> GroupLaunch {
        self.0.group_launches.fetch_add(1, SeqCst);
        GroupLaunch(self.clone())
    }

    /// Queues a function from the first bytes of the input to those of the output, for a double of
    /// a CUDA library. It may block, which holds up the stream as a kernel would.
    pub fn enqueue(
        &self,
        raw: RawStream,
        input_bytes: usize,
        function: impl FnOnce(Vec<u8>) -> Vec<u8> + Send + 'static,
    ) -> Result<()> {
        self.0.submit(StreamId(raw.stream), None, move |shared, actor| {
            let input = lock(&shared.memory).read(actor, raw.input, input_bytes)?;
            let output = function(input);
            lock(&shared.memory).write(actor, raw.output, &output)
        })
    }
}

/// While it lives, an allocation or a free is a mistake, since real cards could deadlock on it.
#[derive(Debug)]
pub struct GroupLaunch(Fake);

impl Drop for GroupLaunch {
    fn drop(&mut self) {
        self.0.0.group_launches.fetch_sub(1, SeqCst);
    }
}

impl Shared {
    fn wait_for_all_cards(&self, call: &str) {
        if self.group_launches.load(SeqCst) > 0 {
            self.note(Err(status!(Internal, "{call} came amid the launches of a collective")));
        }
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn note(&self, outcome: Result<()>) {
        if let Err(mistake) = outcome {
            let _first_wins = self.failure.set(mistake);
        }
    }

    fn as_host(&self, action: impl FnOnce(&mut Memory, &Actor) -> Result<()>) {
        let actor = Actor { stream: HOST, card: None, clock: lock(&self.queues).host.clone() };
        self.note(action(&mut lock(&self.memory), &actor));
    }

    fn submit(
        &self,
        stream: StreamId,
        after: Option<&Clock>,
        job: impl FnOnce(&Self, &Actor) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let queues = &mut *lock(&self.queues);
        let queue = queues
            .streams
            .get_mut(&stream.0)
            .ok_or_else(|| status!(Internal, "{stream:?} is not live"))?;
        for clock in after.into_iter().chain([&queues.host]) {
            queue.clock.merge(clock);
        }
        queue.clock.tick(stream.0);
        let actor = Actor { stream: stream.0, card: Some(queue.card), clock: queue.clock.clone() };
        queue
            .jobs
            .send((actor, Box::new(job)))
            .map_err(|_| status!(Internal, "{stream:?} has crashed"))?;
        self.check()
    }

    fn mark(&self, event: EventId) -> Result<Option<Mark>> {
        lock(&self.queues)
            .events
            .get(&event.0)
            .cloned()
            .ok_or_else(|| status!(Internal, "{event:?} is not live"))
    }
}

struct FakeCard {
    shared: Arc<Shared>,
    card: usize,
}

impl Driver for FakeCard {
    fn name(&self) -> &str {
        "fake GPU"
    }

    fn uuid(&self) -> [u8; 16] {
        (self.card as u128).to_le_bytes()
    }

    fn bind(&self) -> Result<()> {
        Ok(())
    }

    fn version(&self) -> u32 {
        Fake::DRIVER_VERSION
    }

    fn gate(&self) -> &Arc<Gate> {
        &self.shared.gate
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.shared.wait_for_all_cards("an allocation");
        lock(&self.shared.memory).allocate(Region::Card(self.card), bytes, Fake::CARD_BYTES)
    }

    fn free(&self, address: Address) {
        self.shared.wait_for_all_cards("a free");
        self.shared.as_host(|memory, host| memory.free(host, address));
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        self.shared.wait_for_all_cards("pinning");
        lock(&self.shared.memory).allocate(Region::Pinned, bytes, 2 * Fake::CARD_BYTES)
    }

    fn free_pinned(&self, address: Address) {
        self.free(address);
    }

    #[allow(unsafe_code)]
    unsafe fn write_pinned(&self, address: Address, bytes: &[u8]) {
        self.shared.as_host(|memory, host| memory.write(host, address, bytes));
    }

    #[allow(unsafe_code)]
    unsafe fn read_pinned(&self, address: Address, bytes: &mut [u8]) {
        self.shared.as_host(|memory, host| {
            memory.read(host, address, bytes.len()).map(|read| bytes.copy_from_slice(&read))
        });
    }

    fn create_stream(&self) -> Result<StreamId> {
        let mut queues = lock(&self.shared.queues);
        let (jobs, queued) = channel::<(Actor, Job)>();
        queues.next_stream += 1;
        let id = queues.next_stream;
        let finished = Arc::new(AtomicU64::new(0));
        queues.streams.insert(
            id,
            Queue { card: self.card, jobs, clock: Clock::default(), finished: finished.clone() },
        );
        let shared = self.shared.clone();
        let mut random = self.shared.seed ^ (id as u64) << 32;
        thread::spawn(move || {
            for (actor, job) in queued {
                random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                if random >> 61 == 0 {
                    thread::sleep(Duration::from_micros((random >> 32) % 200));
                }
                let run = std::panic::AssertUnwindSafe(|| job(&shared, &actor));
                shared.note(
                    std::panic::catch_unwind(run)
                        .unwrap_or_else(|why| Err(Status::from_panic("a kernel", &*why))),
                );
                finished.fetch_add(1, SeqCst);
            }
        });
        Ok(StreamId(id))
    }

    fn destroy_stream(&self, stream: StreamId) {
        lock(&self.shared.queues).streams.remove(&stream.0);
    }

    fn create_event(&self) -> Result<EventId> {
        let queues = &mut *lock(&self.shared.queues);
        queues.next_event += 1;
        queues.events.insert(queues.next_event, None);
        Ok(EventId(queues.next_event))
    }

    fn destroy_event(&self, event: EventId) {
        lock(&self.shared.queues).events.remove(&event.0);
    }

    fn record(&self, event: EventId, stream: StreamId) -> Result<()> {
        let queues = &mut *lock(&self.shared.queues);
        let queue = queues.streams.get(&stream.0);
        let slot = queues.events.get_mut(&event.0);
        let (queue, slot) = queue
            .zip(slot)
            .ok_or_else(|| status!(Internal, "{event:?} or {stream:?} is not live"))?;
        *slot = Some(Mark {
            clock: queue.clock.clone(),
            jobs: queue.clock.of(stream.0),
            finished: queue.finished.clone(),
        });
        self.shared.check()
    }

    fn wait(&self, stream: StreamId, event: EventId) -> Result<()> {
        let Some(mark) = self.shared.mark(event)? else { return Ok(()) };
        self.shared.submit(stream, Some(&mark.clock.clone()), move |_, _| {
            while !mark.is_reached() {
                thread::sleep(Duration::from_micros(10));
            }
            Ok(())
        })
    }

    fn is_done(&self, event: EventId) -> Result<bool> {
        let Some(mark) = self.shared.mark(event)? else { return Ok(true) };
        let is_reached = mark.is_reached();
        if is_reached {
            lock(&self.shared.queues).host.merge(&mark.clock);
        } else {
            thread::yield_now(); // The stream may need this core.
        }
        self.shared.check().map(|()| is_reached)
    }

    fn copy(&self, stream: StreamId, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.shared.submit(stream, None, move |shared, actor| {
            let mut memory = lock(&shared.memory);
            let copied = memory.read(actor, from, bytes)?;
            memory.write(actor, to, &copied)
        })
    }

    fn prepare(&self, _: DType) -> Result<()> {
        Ok(())
    }

    fn launch(&self, stream: StreamId, dtype: DType, commands: &[Command]) -> Result<()> {
        let commands = commands.to_vec();
        lock(&self.shared.queues).launches += 1;
        self.shared.submit(stream, None, move |shared, actor| {
            commands.iter().try_for_each(|command| {
                interpret::run(&mut lock(&shared.memory), actor, dtype, command)
            })
        })
    }

    fn gemm(
        &self,
        stream: StreamId,
        dtype: DType,
        product: &MatMul,
        operands: [Address; 3],
    ) -> Result<()> {
        let mut command = product.command();
        command.operands[..3].copy_from_slice(&operands);
        self.launch(stream, dtype, &[command])
    }
}

impl fmt::Debug for Fake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fake").field("cards", &self.0.cards).finish_non_exhaustive()
    }
}
