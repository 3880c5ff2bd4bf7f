//! The thread that accepts links and serves the control links.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rondel_status::Result;
use rondel_sync::Deadline;

use super::callbacks::Deferred;
use super::protocol::{CONTROL, kind};
use super::state::{Departure, Peer, Shared, State};
use crate::acceptor::Acceptor;
use crate::handshake::Verdict;
use crate::link::{Closed, DEPTH, Link, Want};
use crate::sys::{self, Watch};

/// The longest that a goodbye waits for a peer that does not read.
const LINGER: Duration = Duration::from_millis(100);

/// How long the links are left to a caller that polls them. Meanwhile no message costs its sender a
/// wake-up.
const RELIEF: Duration = Duration::from_millis(2);

impl Shared {
    pub(super) fn spawn_service(
        self: &Arc<Self>,
        state: &mut State,
        acceptor: Option<Acceptor>,
    ) -> Result<()> {
        if state.service.is_none() {
            let shared = self.clone();
            let builder = std::thread::Builder::new().name("rondel-control".into());
            state.service = Some(builder.spawn(move || shared.serve(acceptor))?);
        }
        Ok(())
    }

    /// Moves a bounded amount on every control link, on a caller's thread.
    pub(super) fn poll_links(&self) {
        self.update(|state, deferred| {
            self.polled.store(true, Relaxed);
            if !self.relieved.swap(true, Relaxed) {
                self.waker.wake();
            }
            let mut next = 0;
            while let Some((&rank, peer)) = state.peers.range_mut(next..).next() {
                next = rank + 1;
                let Some(mut link) = peer.link.take() else { continue };
                let received = self.receive(state, rank, &mut *link, deferred);
                let peer = self.peer(state, rank);
                if peer.departure.is_none() {
                    peer.link = Some(link);
                    match received {
                        Ok(_) => self.flush(rank, peer, deferred),
                        Err(Closed) => self.depart(state, rank, Departure::Lost, deferred),
                    }
                }
            }
        });
    }

    /// Hands the links back to the service thread at once.
    pub(super) fn stop_polling(&self) {
        let _state = self.state.lock();
        self.polled.store(false, Relaxed);
        self.waker.wake();
    }

    fn serve(&self, mut acceptor: Option<Acceptor>) {
        let mut watches = Vec::new();
        let mut watched = Vec::new();
        let mut leaving: Option<Deadline> = None;
        loop {
            self.waker.reset();
            if leaving.is_none() && self.stopping.load(Relaxed) {
                leaving = Some(LINGER.into());
                acceptor = None;
                for peer in self.state.lock().peers.values_mut() {
                    peer.exchange.post([kind::GOODBYE, 0, 0], &[]);
                }
            }
            if let Some(acceptor) = &mut acceptor
                && (watches.iter().skip(watched.len()).any(|watch: &Watch| watch.signalled)
                    || acceptor.next_check().has_passed()
                    || acceptor.accept_error().is_some())
            {
                self.answer(acceptor);
            }
            let signalled: Vec<_> = watched
                .drain(..)
                .zip(watches.drain(..))
                .filter(|(_, watch)| watch.signalled)
                .collect();
            let mut wake_at = self.update(|state, deferred| {
                let mut busy = false;
                let relieved = self.polled.swap(false, Relaxed) && leaving.is_none();
                self.relieved.store(relieved, Relaxed);
                let linked: Vec<_> = state
                    .peers
                    .iter()
                    .filter(|(_, peer)| peer.link.is_some())
                    .map(|(&rank, _)| rank)
                    .collect();
                for rank in linked {
                    let signalled = signalled.iter().any(|&(watched, _)| watched == rank);
                    let watch = self.tend(state, rank, signalled, &mut busy, deferred);
                    watched.extend(watch.as_ref().map(|_| rank));
                    watches.extend(watch);
                }
                let due = self.expire(state, deferred);
                match (relieved, busy) {
                    (true, _) => due.min(RELIEF.into()),
                    (false, true) => Duration::ZERO.into(),
                    (false, false) => due,
                }
            });
            drop(signalled);
            if let Some(deadline) = leaving {
                // Closing a socket with unread data may lose what we wrote, so there the peer
                // closes first.
                let mut state = self.state.lock();
                let unsettled = |peer: &Peer| {
                    peer.link
                        .as_ref()
                        .is_some_and(|link| peer.exchange.has_output() || link.as_pipe().is_none())
                };
                if deadline.has_passed() || !state.peers.values().any(unsettled) {
                    let peers = std::mem::take(&mut state.peers);
                    state.channels.clear();
                    drop(state);
                    return drop(peers);
                }
                wake_at = wake_at.min(deadline);
            }
            if let Some(acceptor) = &acceptor {
                watches.extend(acceptor.watches());
                wake_at = wake_at.min(acceptor.next_check());
            }
            watches.push(self.waker.watch());
            sys::poll(&mut watches, wake_at);
            watches.pop();
        }
    }

    fn answer(&self, acceptor: &mut Acceptor) {
        for request in acceptor.accept() {
            let channel = request.hello.channel;
            let peer = request.hello.from as usize;
            if channel == CONTROL && request.hello.max_message != self.control_message as u64 {
                request.answer(&acceptor.credentials, Verdict::OtherJob);
            } else if let Err(verdict) =
                self.admit(channel, peer, || request.link(&acceptor.credentials))
            {
                request.answer(&acceptor.credentials, verdict);
            }
        }
    }

    /// Moves a bounded amount on one link, and leaves it armed. Sets `busy` if there may be more to
    /// do.
    fn tend(
        &self,
        state: &mut State,
        rank: usize,
        signalled: bool,
        busy: &mut bool,
        deferred: &mut Deferred,
    ) -> Option<Watch> {
        let peer = self.peer(state, rank);
        let mut link = peer.link.take()?;
        link.disarm(signalled);
        let mut watch =
            link.arm(Want { message: true, room: peer.exchange.has_output() }, &self.waker);
        if self.relieved.load(Relaxed) {
            // A pipe's socket is then silent, unless the peer dies.
            link.disarm(false);
            watch = watch.filter(|_| link.as_pipe().is_some());
        }
        let received = self.receive(state, rank, &mut *link, deferred);
        let peer = self.peer(state, rank);
        if peer.departure.is_some() {
            *busy = true;
            return None;
        }
        // A failed write shows as the end of the input.
        let sent = peer
            .exchange
            .flush(&mut |head, body| link.try_send(head, body), deferred)
            .unwrap_or(false);
        // A blocked write reads ahead, which a poll would not show.
        *busy |= sent
            || received != Ok(false)
            || peer.exchange.has_output() && link.try_recv(0) != Ok(false);
        peer.link = Some(link);
        if received.is_err() {
            self.depart(state, rank, Departure::Lost, deferred);
        }
        watch.filter(|_| received.is_ok())
    }

    /// Does the service thread's work on one link, from a thread that would otherwise wait for it
    /// to wake.
    pub(super) fn assist(&self, rank: usize) {
        self.update(|state, deferred| {
            let Some(mut link) = state.peers.get_mut(&rank).and_then(|peer| peer.link.take())
            else {
                return;
            };
            let received = self.receive(state, rank, &mut *link, deferred);
            let peer = self.peer(state, rank);
            // That thread deals with the end of a link, and with messages that were read ahead.
            if peer.departure.is_some() || link.try_recv(0) != Ok(false) || received.is_err() {
                self.waker.wake();
            }
            peer.link = peer.departure.is_none().then_some(link);
            self.flush(rank, peer, deferred);
        });
    }

    fn receive(
        &self,
        state: &mut State,
        rank: usize,
        link: &mut dyn Link,
        deferred: &mut Deferred,
    ) -> Result<bool, Closed> {
        for count in 0..2 * DEPTH {
            if self.peer(state, rank).departure.is_some() || !link.try_recv(1024)? {
                return Ok(count > 0);
            }
            let (head, body) = link.message();
            self.handle(state, rank, head, body, deferred)?;
            link.release();
        }
        Ok(true)
    }
}
