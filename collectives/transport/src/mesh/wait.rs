//! How a call waits: it spins, then yields its core, then sleeps.

use std::time::Instant;

use rondel_membership::Departure;
use rondel_status::{Result, Status, status};
use rondel_sync::Deadline;

use super::Mesh;
use crate::handshake::{CHECK_INTERVAL, Failure, WaitLimit};
use crate::limits::YIELDING;
use crate::link::{Closed, Link, Want};
use crate::node::{Group, Shared};
use crate::sys;

type Attempt<'a> = &'a mut dyn FnMut(&mut dyn Link) -> Result<bool, Closed>;

impl Mesh {
    /// Fails if the group has, unless this call is [spared](rondel_membership::Progress::is_call_spared).
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        match self.mailbox.check() {
            Err(_) if self.progress.is_call_spared() => Ok(()),
            state => state,
        }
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
            let max_message = self.topology.max_message();
            self.links[peer] = Some(self.dial(peer, |node, group, limit| {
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
        self.progress.set_awaited(Some(peer));
        let result = self.sleep_until(deadline, peer, want, attempt);
        self.progress.set_awaited(None);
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
                self.check()?;
                if deadline.has_passed() {
                    return Err(self.timed_out(peer));
                }
                watches.push(waker.watch());
                sys::poll(&mut watches, deadline.min(next_check));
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

    /// Makes a link within the call's deadline.
    pub(super) fn dial<T>(
        &mut self,
        peer: usize,
        connect: impl FnOnce(&Shared, &Group, WaitLimit<'_>) -> Result<T, Failure>,
    ) -> Result<T> {
        if peer == self.rank() {
            return Err(self.fail(status!(InvalidArgument, "a rank has no link to itself")));
        }
        let deadline = *self.deadline.get_or_insert_with(|| self.timeout.into());
        let check = || self.check().and_then(|()| self.check_interrupt());
        self.progress.set_awaited(Some(peer));
        let limit = WaitLimit { deadline, check: &check };
        let result = connect(&self.mailbox.node, &self.mailbox.group, limit)
            .map_err(|failure| self.dial_failed(peer, failure));
        self.progress.set_awaited(None);
        result
    }

    #[cold]
    fn dial_failed(&self, peer: usize, failure: Failure) -> Status {
        let name = self.name(peer);
        match failure {
            Failure::TimedOut => self.timed_out(peer),
            Failure::Fatal(status) => {
                self.fail(status.context(format_args!("connecting to {name}")))
            }
            Failure::Refused(_) => self.closed(peer, None),
            Failure::Io(error) => {
                let group = &self.mailbox.group;
                let me = group.own_name();
                let address = group.view.members[peer].tcp.map(|address| format!(" at {address}"));
                let address = address.unwrap_or_default();
                let cause = status!(Unavailable, "{me} cannot connect to {name}{address}: {error}");
                self.closed(peer, Some(cause))
            }
        }
    }

    /// Fails the group, because of whatever has made the peer close its link.
    #[cold]
    pub(super) fn closed(&self, peer: usize, otherwise: Option<Status>) -> Status {
        let group = &self.mailbox.group;
        let otherwise = otherwise.unwrap_or_else(|| group.view.gone(peer, Departure::Lost));
        self.give_up(self.mailbox.node.link_broke(group, peer, otherwise))
    }

    /// Fails the group, because of whichever rank holds up the peer.
    #[cold]
    fn timed_out(&self, peer: usize) -> Status {
        self.give_up(self.mailbox.node.timed_out(&self.mailbox.group, peer, self.timeout))
    }
}
