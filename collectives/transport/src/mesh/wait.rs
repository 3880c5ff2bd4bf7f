//! How a call waits: it spins, then yields its core, then sleeps. If the wait fails, it finds out
//! who is to blame.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rondel_status::{Result, Status, status};
use rondel_sync::Deadline;

use super::Mesh;
use crate::fault::Fault;
use crate::handshake::{CHECK_INTERVAL, Failure, WaitLimit};
use crate::limits::YIELDING;
use crate::link::{Closed, Link, Want};
use crate::node::{Departure, Shared, Whereabouts};
use crate::sys;

/// How long a closed link waits for the control link to say why.
const EXPLANATION: Duration = Duration::from_millis(400);
/// How long a call may go on after a failure that began in a later call.
const GRACE: Duration = Duration::from_millis(500);
/// How long the search for an absent rank may take.
const INQUIRY: Duration = Duration::from_millis(250);

type Attempt<'a> = &'a mut dyn FnMut(&mut dyn Link) -> Result<bool, Closed>;

impl Mesh {
    /// Fails if the group has, unless the failure began after some rank had completed this call.
    /// The other ranks then have all that they need to complete it too, and may try until the
    /// returned deadline.
    #[inline]
    pub(super) fn check(&self) -> Result<Deadline> {
        let Err(failure) = self.mailbox.check() else { return Ok(Deadline::NEVER) };
        let group = &self.mailbox.group;
        let grace_end = *self.grace_end.get_or_init(|| GRACE.into());
        let spared =
            (1..=group.calls_spared.load(Relaxed)).contains(&group.calls_entered.load(Relaxed));
        if spared && !grace_end.has_passed() { Ok(grace_end) } else { Err(failure) }
    }

    /// Repeats `attempt` on the link to `peer` until it succeeds.
    #[inline]
    pub(super) fn wait(
        &mut self,
        peer: usize,
        want: Want,
        mut attempt: impl FnMut(&mut dyn Link) -> Result<bool, Closed>,
    ) -> Result<()> {
        if let Some(link) = &mut self.links[peer] {
            for _ in 0..self.pace.spins(peer) {
                match attempt(&mut **link) {
                    Ok(true) => return Ok(()),
                    Ok(false) => std::hint::spin_loop(),
                    Err(Closed) => break,
                }
            }
        }
        self.wait_slowly(peer, want, &mut attempt)
    }

    #[inline(never)]
    fn wait_slowly(&mut self, peer: usize, want: Want, attempt: Attempt<'_>) -> Result<()> {
        if self.links[peer].is_none() {
            let group = self.mailbox.group.id;
            let max_message = self.topology.max_message();
            self.links[peer] =
                Some(self.dial(peer, |node, peer, limit| {
                    node.data_link(group, peer, max_message, limit)
                })?);
            if self.try_once(peer, attempt)? {
                return Ok(());
            }
        }
        let start = Instant::now();
        let deadline = *self.deadline.get_or_insert_with(|| {
            start.checked_add(self.timeout).map_or(Deadline::NEVER, Deadline::at)
        });
        if self.yield_until(start, peer, attempt)? {
            return Ok(());
        }
        self.mailbox.group.waiting_on.store(peer, Relaxed);
        let result = self.sleep_until(deadline, peer, want, attempt);
        self.mailbox.group.waiting_on.store(usize::MAX, Relaxed);
        result
    }

    fn try_once(&mut self, peer: usize, attempt: Attempt<'_>) -> Result<bool> {
        let result = self.links[peer].as_mut().map_or(Err(Closed), |link| attempt(&mut **link));
        result.map_err(|Closed| self.closed(peer, None))
    }

    fn yield_until(&mut self, start: Instant, peer: usize, attempt: Attempt<'_>) -> Result<bool> {
        if !self.pace.should_yield(peer) {
            return Ok(false);
        }
        let mut before = start;
        loop {
            std::thread::yield_now();
            let done = self.try_once(peer, attempt)?;
            let now = Instant::now();
            self.pace.yielded(now - before, done);
            if done || now - start > YIELDING {
                return Ok(done);
            }
            before = now;
        }
    }

    fn sleep_until(
        &mut self,
        deadline: Deadline,
        peer: usize,
        want: Want,
        attempt: Attempt<'_>,
    ) -> Result<()> {
        let waker = self.mailbox.group.waker.clone();
        let mut next_check = Deadline::NEVER;
        if self.interrupt.is_some() {
            next_check = CHECK_INTERVAL.into();
        }
        loop {
            // The other links are watched too, since streams must read ahead to keep their promised
            // depth.
            let arm = |(rank, link): (usize, &mut Option<Box<dyn Link>>)| {
                Some((
                    rank,
                    link.as_mut()?
                        .arm(if rank == peer { want } else { Want::default() }, &waker)?,
                ))
            };
            let (ranks, mut watches): (Vec<_>, Vec<_>) =
                self.links.iter_mut().enumerate().filter_map(arm).unzip();
            let done = self.try_once(peer, attempt)?;
            if !done {
                let grace_end = self.check()?;
                if deadline.has_passed() {
                    return Err(self.timed_out(peer));
                }
                watches.push(waker.watch());
                sys::poll(&mut watches, deadline.min(next_check).min(grace_end));
                if watches.pop().is_some_and(|watch| watch.signalled) {
                    waker.reset();
                }
            }
            let signalled = ranks
                .into_iter()
                .zip(watches)
                .filter(|(_, watch)| watch.signalled)
                .map(|(rank, _)| (rank, true));
            for (rank, signalled) in signalled.chain([(peer, false)]) {
                if let Some(link) = &mut self.links[rank] {
                    link.disarm(signalled);
                }
            }
            if done || self.try_once(peer, attempt)? {
                return Ok(());
            }
            if next_check.has_passed() {
                next_check = CHECK_INTERVAL.into();
                self.check_interrupt()?;
            }
        }
    }

    fn check_interrupt(&self) -> Result<()> {
        self.interrupt
            .as_ref()
            .map_or(Ok(()), |interrupt| interrupt())
            .map_err(|cause| self.mailbox.abort(cause))
    }

    /// Makes a link within the call's deadline. `connect` gets the peer's rank in the job.
    pub(super) fn dial<T>(
        &mut self,
        peer: usize,
        connect: impl FnOnce(&Shared, usize, WaitLimit<'_>) -> Result<T, Failure>,
    ) -> Result<T> {
        if peer == self.rank() {
            return Err(self.fail(status!(InvalidArgument, "a rank has no link to itself")));
        }
        let deadline = *self.deadline.get_or_insert_with(|| self.timeout.into());
        let check = || self.check().and_then(|_| self.check_interrupt());
        let node = &self.mailbox.node;
        let group = &self.mailbox.group;
        group.waiting_on.store(peer, Relaxed);
        let result = connect(node, group.members[peer], WaitLimit { deadline, check: &check })
            .map_err(|failure| match failure {
                Failure::TimedOut => self.timed_out(peer),
                Failure::Fatal(status) => {
                    self.fail(status.context(format_args!("connecting to {}", self.name(peer))))
                }
                Failure::Refused(_) => self.closed(peer, None),
                Failure::Io(error) => {
                    let address = node.members[group.members[peer]]
                        .tcp
                        .map_or_else(String::new, |address| format!(" at {address}"));
                    let me = self.name(self.rank());
                    let peer_name = self.name(peer);
                    self.closed(
                        peer,
                        Some(status!(
                            Unavailable,
                            "{me} cannot connect to {peer_name}{address}: {error}"
                        )),
                    )
                }
            });
        group.waiting_on.store(usize::MAX, Relaxed);
        result
    }

    /// The peer may have closed its link because of an earlier failure, whose notice is then on its
    /// way.
    #[cold]
    pub(super) fn closed(&self, peer: usize, otherwise: Option<Status>) -> Status {
        let node = &self.mailbox.node;
        let group = &self.mailbox.group;
        let limit = Deadline::after(EXPLANATION);
        loop {
            let departure = node.departure(group, peer);
            if let Err(first) = self.mailbox.check() {
                return first;
            }
            if let Some(departure) = departure {
                return self.fail(group.gone(peer, departure));
            }
            if limit.has_passed() {
                return self.fail(otherwise.unwrap_or_else(|| group.gone(peer, Departure::Lost)));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Follows the chain of ranks that wait for each other, to the one that holds them all up.
    #[cold]
    fn timed_out(&self, mut suspect: usize) -> Status {
        let node = &self.mailbox.node;
        let group = &self.mailbox.group;
        let inquiry = Deadline::after(INQUIRY);
        let mut asked = vec![self.rank()];
        let finding = loop {
            asked.push(suspect);
            let Ok(Whereabouts { calls_entered, waiting_on }) =
                node.ask(group, suspect).wait(inquiry)
            else {
                break "which does not answer: it is stopped, or its link is cut";
            };
            // A rank that waits is not to blame, even if it is still in the call before.
            match usize::try_from(waiting_on).ok().filter(|&rank| rank < self.size()) {
                Some(next) if asked.contains(&next) => {
                    break "which is waiting too: a link between the ranks is cut";
                }
                Some(next) => suspect = next,
                None if calls_entered < group.calls_entered.load(Relaxed) => {
                    break "which is alive but has not made this call";
                }
                None => break "which is slow in this call",
            }
        };
        let status = status!(
            DeadlineExceeded,
            "timed out after {:?} waiting for {}, {finding}",
            self.timeout,
            self.name(suspect)
        );
        self.fail(status.with_cause(Fault::PeerLate(suspect)))
    }
}
