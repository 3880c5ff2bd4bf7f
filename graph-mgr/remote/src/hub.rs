//! Sending frames, and acting on those that arrive.
//!
//! Two *lanes* lead to each other process, and each keeps its order. Tensors take one; control
//! takes the other, so that an abort overtakes a large tensor. Control runs through rank 0, which
//! passes it on. So all processes learn of events in one order, and only rank 0 has to decide what
//! another's departure means.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_collective_executor::Key as CollectiveKey;
use rondel_collectives::transport::Address;
use rondel_collectives::{Group, Lane, Mailbox};
use rondel_device::Done;
use rondel_rendezvous::{Exchange, Message, StepState, StepTable};
use rondel_status::{Code, Result, Status, status};
use rondel_sync::{Deadline, Mutex, oneshot};
use rondel_tensor::{Allocator, HostAllocator, Tensor};

use crate::deadlock::Counts;
use crate::groups::Groups;
use crate::parts::{self, Part};
use crate::state::{JobStep, Signals, signal_key};
use crate::transfer::{FrameSink, FrameSource, Listener};
use crate::wire::Frame;

/// Stands for a step in the signals of a job's end, which its failure must not abort.
pub const FAREWELL: i64 = i64::MIN;

/// How long a waiting thread polls the links before it sleeps. It outlasts the skew in a step of
/// `train-digits`.
pub const SPIN: Duration = Duration::from_micros(1000);

/// How often a process that waits at a barrier looks for a deadlock.
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The [barriers](Hub::barrier) that rank 0 is releasing, and a failure of the job that came
/// meanwhile.
#[derive(Default)]
struct Releases {
    under_way: usize,
    held_back: Option<Status>,
}

pub struct Hub {
    pub mailbox: Mailbox,
    pub table: StepTable<JobStep>,
    pub groups: Groups,
    pub farewells: Signals,
    /// The frames that [may wake a node](Frame::may_wake_a_node), counted before they are posted.
    pub sent: Counts,
    /// Likewise, counted once they have been acted on.
    pub received: Counts,
    /// For the tensors that arrive.
    allocator: Arc<HostAllocator>,
    releases: Mutex<Releases>,
    pub group: Mutex<Group>,
}

impl Hub {
    pub fn start(group: Group) -> Arc<Self> {
        let mailbox = group.mailbox().clone();
        let hub = Arc::new(Self {
            sent: Counts::new(mailbox.size()),
            received: Counts::new(mailbox.size()),
            mailbox,
            table: StepTable::default(),
            groups: Groups::default(),
            farewells: Signals::new(),
            allocator: Arc::default(),
            releases: Mutex::default(),
            group: Mutex::new(group),
        });
        for peer in hub.others() {
            hub.listen(peer, Lane::Bulk);
            if hub.is_first() || peer == 0 {
                hub.listen(peer, Lane::Urgent);
            }
        }
        hub
    }

    pub fn rank(&self) -> usize {
        self.mailbox.rank()
    }

    pub fn is_first(&self) -> bool {
        self.rank() == 0
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank();
        (0..self.mailbox.size()).filter(move |&other| other != rank)
    }

    /// Sends on the bulk lane.
    pub fn send(&self, to: usize, frame: &Frame) -> Result<()> {
        self.post(to, Lane::Bulk, frame)
    }

    /// Sends on the urgent lane, which joins rank 0 to each other rank.
    pub fn tell(&self, to: usize, frame: &Frame) {
        self.post(to, Lane::Urgent, frame).expect("control holds only numbers and text");
    }

    fn post(&self, to: usize, lane: Lane, frame: &Frame) -> Result<()> {
        let source = FrameSource::new(frame)?;
        if frame.may_wake_a_node() {
            self.sent.add(to, lane);
        }
        self.mailbox.send_from(to, Address::Lane(lane), source);
        Ok(())
    }

    /// Tells rank 0, or from there everyone.
    pub fn announce(&self, frame: &Frame) {
        for to in self.others().filter(|&to| self.is_first() || to == 0) {
            self.tell(to, frame);
        }
    }

    /// Fails a step in every process. The others hear first, since failing it here may let this
    /// process exit.
    pub fn abort_step(&self, step: i64, cause: &Status, is_ours: bool) {
        let state = self.table.find_unless_ended(step);
        if state.failure.is_cancelled() {
            return;
        }
        if is_ours || self.is_first() {
            self.announce(&Frame::AbortStep(step, cause.clone()));
        }
        state.fail(cause.clone());
    }

    /// Fails a collective here. Within a step that is enough, since its kernel then fails the step.
    pub fn abort_collective(&self, key: CollectiveKey, cause: &Status, announce: bool) {
        let state = self.table.find_unless_ended(key.step);
        state.parts.abort(key, cause, || {
            if announce {
                self.announce(&Frame::AbortCollective(key, cause.clone()));
            }
        });
        state.calls.abort(key, cause, || ());
        state.outputs.abort(key, cause, || ());
    }

    /// Fails the job in every process.
    pub fn fail(&self, cause: &Status, is_ours: bool) {
        if let releases @ Releases { under_way: 1.., .. } = &mut *self.releases.lock() {
            releases.held_back.get_or_insert_with(|| cause.clone());
            return;
        }
        if self.table.status().is_ok() && (is_ours || self.is_first()) {
            self.announce(&Frame::Fail(cause.clone()));
        }
        if self.table.fail_all(cause) {
            self.groups.fail(cause);
        }
    }

    /// Blocks for a signal from a rank. `None` means that the deadline has passed.
    pub fn wait(
        &self,
        signals: &Signals,
        from: usize,
        name: &str,
        deadline: Deadline,
    ) -> Result<Option<Vec<Tensor>>> {
        self.wait_after(|| (), &|| (), signals, from, name, deadline)
    }

    /// Ends a step, or an exchange at the start, together with rank 0 and `others`. `late` names
    /// one that has not come, and `idle` runs now and then during a long wait.
    ///
    /// Whoever passes may leave the job, which fails it. That news must not overtake the release of
    /// the others: so they wait before they ask, and rank 0 holds it back until it has released
    /// them all.
    pub fn barrier(
        &self,
        (step, state): (i64, &JobStep),
        others: &[usize],
        deadline: Deadline,
        late: impl Fn(usize) -> Status,
        idle: &dyn Fn(),
    ) -> Result<()> {
        let signal = Frame::Signal(step, "done".into(), Vec::new());
        if !self.is_first() {
            let release = self.wait_after(
                || self.tell(0, &signal),
                idle,
                &state.signals,
                0,
                "done",
                deadline,
            )?;
            return release.map(drop).ok_or_else(|| late(0));
        }
        state.failure.check()?;
        for &rank in others {
            self.wait_after(|| (), idle, &state.signals, rank, "done", deadline)?
                .ok_or_else(|| late(rank))?;
        }
        self.releases.lock().under_way += 1;
        for &rank in others {
            self.tell(rank, &signal);
        }
        let mut releases = self.releases.lock();
        releases.under_way -= 1;
        let failure = if releases.under_way == 0 { releases.held_back.take() } else { None };
        drop(releases);
        if let Some(cause) = failure {
            self.fail(&cause, true);
        }
        Ok(())
    }

    fn wait_after(
        &self,
        ask: impl FnOnce(),
        idle: &dyn Fn(),
        signals: &Signals,
        from: usize,
        name: &str,
        deadline: Deadline,
    ) -> Result<Option<Vec<Tensor>>> {
        let key = signal_key(from, name);
        let (promise, mut pending) = oneshot();
        let ticket = signals.recv_with(&key, Box::new(|signal| promise.set(signal)));
        ask();
        if !std::ptr::eq(signals, &self.farewells) {
            self.mailbox.spin_until(SPIN, &mut || pending.is_ready());
        }
        let signal = loop {
            match pending.wait(deadline.min(LOOK_EVERY.into())) {
                Err(_) if !deadline.has_passed() => idle(),
                signal => break signal,
            }
        };
        let signal = match signal {
            Ok(signal) => signal,
            Err(_) if signals.cancel(&key, ticket, status!(DeadlineExceeded, "{name}")) => {
                return Ok(None);
            }
            Err(_) => pending.wait(Deadline::NEVER).expect("a rendezvous runs each callback"),
        };
        signal.and_then(|signal| {
            if signal.is_dead { self.table.status().map(|()| None) } else { Ok(Some(signal.value)) }
        })
    }

    /// Calls `done` with a part of a collective.
    pub fn recv_part(&self, key: CollectiveKey, address: parts::Address, done: Done<Part>) {
        self.table.find_unless_ended(key.step).parts.receive(key, address, done);
    }

    fn listen(self: &Arc<Self>, from: usize, lane: Lane) {
        let listener = LaneListener {
            hub: Arc::downgrade(self),
            allocator: self.allocator.clone(),
            from,
            lane,
        };
        self.mailbox.recv_into(from, Address::Lane(lane), FrameSink::new(listener));
    }

    fn receive(self: &Arc<Self>, from: usize, lane: Lane, frame: Result<Frame>) {
        match frame {
            Ok(frame) => {
                let counts = frame.may_wake_a_node();
                self.deliver(from, frame);
                if counts {
                    self.received.add(from, lane);
                }
            }
            Err(error) => {
                self.fail(&error.context(format_args!("receiving from rank {from}")), true)
            }
        }
    }

    fn end_lane(&self, from: usize, lane: Lane, cause: &Status) {
        if lane == Lane::Urgent {
            self.fail(cause, false);
            if from == 0 {
                // It queues behind rank 0's farewell, if there was one.
                let dead = Message { value: Vec::new(), is_dead: true };
                _ = self.farewells.send(&signal_key(0, "end"), dead);
            }
        } else if cause.code() != Code::Unavailable {
            // Rank 0 reports a departure. Any other cause is this process's own.
            self.fail(cause, true);
        }
    }

    fn deliver(self: &Arc<Self>, from: usize, frame: Frame) {
        // A rendezvous refuses a message only after an abort, which its receiver gets instead.
        let state = |step| self.table.find_unless_ended(step);
        match frame {
            Frame::Tensor(step, key, message) => _ = state(step).tensors.send(&key, message),
            Frame::Part(key, name, part) => state(key.step).parts.deliver(key, (from, name), part),
            Frame::Signal(FAREWELL, name, tensors) => {
                _ = self.farewells.send(&signal_key(from, &name), Message::live(tensors));
            }
            Frame::Signal(step, name, tensors) => {
                _ = state(step).signals.send(&signal_key(from, &name), Message::live(tensors));
            }
            Frame::AbortStep(step, cause) => self.abort_step(step, &cause, false),
            Frame::AbortCollective(key, cause) => {
                self.abort_collective(key, &cause, self.is_first());
            }
            Frame::Join(group, size, device) => self.join(group, size, device),
            Frame::Turn(key) if from == 0 => self.queue_turn(&mut self.group.lock(), key),
            Frame::Turn(_) => self.fail(&status!(DataLoss, "rank {from} announced a turn"), true),
            Frame::Fail(cause) => self.fail(&cause, false),
            Frame::Passive(step, report) => _ = state(step).reports.note(from, &report),
        }
    }

    /// Notes that a device is in a group. Rank 0 tells the others first, since they may be asked
    /// next.
    pub fn join(&self, group: i64, size: u64, device: String) {
        if self.is_first() {
            self.announce(&Frame::Join(group, size, device.clone()));
        }
        self.groups.add(group, size, device);
    }
}

struct LaneListener {
    hub: Weak<Hub>,
    allocator: Arc<HostAllocator>,
    from: usize,
    lane: Lane,
}

impl Listener for LaneListener {
    fn allocator(&self) -> &Arc<dyn Allocator> {
        self.allocator.for_this_thread()
    }

    fn receive(&mut self, frame: Result<Frame>) {
        if let Some(hub) = self.hub.upgrade() {
            hub.receive(self.from, self.lane, frame);
        }
    }

    fn end(self, cause: Status) {
        if let Some(hub) = self.hub.upgrade() {
            hub.end_lane(self.from, self.lane, &cause);
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.groups.fail(&status!(Cancelled, "the job was dropped"));
    }
}
