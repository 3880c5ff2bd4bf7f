//! The thread that accepts links and serves the control links. It runs no caller's code.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rondel_status::Result;
use rondel_sync::Deadline;

use super::protocol::{CONTROL, CONTROL_MESSAGE, kind};
use super::state::{Departure, Peer, Shared, State};
use crate::acceptor::Acceptor;
use crate::handshake::Verdict;
use crate::link::{Closed, DEPTH, Link, Want};
use crate::sys::{self, Watch};

/// The longest that a goodbye waits for a peer that does not read.
const LINGER: Duration = Duration::from_millis(100);

/// What a look at the control links leaves to wait for.
#[derive(Default)]
struct Round {
    /// The peers whose links are watched, in the order of `watches`.
    ranks: Vec<usize>,
    /// Those links' sockets, and then any others.
    watches: Vec<Watch>,
    /// Whether there may be more to do at once.
    is_busy: bool,
}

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

    fn serve(&self, mut acceptor: Option<Acceptor>) {
        let mut round = Round::default();
        let mut leaving: Option<Deadline> = None;
        loop {
            self.waker.reset();
            if leaving.is_none() && self.stopping.load(Relaxed) {
                leaving = Some(LINGER.into());
                acceptor = None;
                for peer in self.state.lock().peers.values_mut() {
                    self.tell(peer, [kind::GOODBYE, 0, 0], &[]);
                }
            }
            if let Some(acceptor) = &mut acceptor
                && (round.watches[round.ranks.len()..].iter().any(|watch| watch.signalled)
                    || acceptor.next_check().has_passed()
                    || acceptor.accept_error().is_some())
            {
                self.answer(acceptor);
            }

            let mut state = self.state.lock();
            round = self.tend_links(&mut state, &round);
            let mut wake_at = self.ring_alarms(&mut state).min(self.expire(&mut state));
            if let Some(deadline) = leaving {
                if deadline.has_passed() || state.peers.values().all(may_close) {
                    state.peers.clear();
                    state.channels.clear();
                    return;
                }
                wake_at = wake_at.min(deadline);
            }
            drop(state);

            if let Some(acceptor) = &acceptor {
                round.watches.extend(acceptor.watches());
                wake_at = wake_at.min(acceptor.next_check());
            }
            round.watches.push(self.waker.watch());
            sys::poll(
                &mut round.watches,
                if round.is_busy { Duration::ZERO.into() } else { wake_at },
            );
            round.watches.pop();
        }
    }

    fn answer(&self, acceptor: &mut Acceptor) {
        for request in acceptor.accept() {
            let channel = request.hello.channel;
            let peer = request.hello.from as usize;
            if channel == CONTROL && request.hello.max_message != CONTROL_MESSAGE as u64 {
                request.answer(&acceptor.credentials, Verdict::OtherJob);
            } else if let Err(verdict) =
                self.admit(channel, peer, || request.link(&acceptor.credentials))
            {
                request.answer(&acceptor.credentials, verdict);
            }
        }
    }

    /// Moves a bounded amount on every control link, and leaves them armed.
    fn tend_links(&self, state: &mut State, last: &Round) -> Round {
        let mut round = Round::default();
        for rank in Vec::from_iter(state.peers.keys().copied()) {
            let peer = state.peer(rank);
            let Some(mut link) = peer.link.take() else { continue };
            link.disarm(last.ranks.binary_search(&rank).is_ok_and(|at| last.watches[at].signalled));
            let want = Want { message: true, room: !peer.notices.is_empty() };
            let watch = link.arm(want, &self.waker);
            let received = self.receive(state, rank, &mut *link);

            let peer = state.peer(rank);
            round.is_busy |= received != Ok(false);
            if peer.departure.is_some() {
                continue;
            }
            peer.link = Some(link);
            if received.is_err() {
                self.depart(state, rank, Departure::Lost);
                continue;
            }
            round.is_busy |= peer.flush();
            // A blocked write reads ahead, which a poll would not show.
            if let Some(link) = peer.link.as_mut().filter(|_| !peer.notices.is_empty()) {
                round.is_busy |= link.try_recv(0) != Ok(false);
            }
            if let Some(watch) = watch {
                round.ranks.push(rank);
                round.watches.push(watch);
            }
        }
        round
    }

    /// Returns whether any notice came.
    fn receive(&self, state: &mut State, rank: usize, link: &mut dyn Link) -> Result<bool, Closed> {
        for count in 0..2 * DEPTH {
            if state.peer(rank).departure.is_some() || !link.try_recv(1024)? {
                return Ok(count > 0);
            }
            let (head, body) = link.message();
            self.handle(state, rank, head, body)?;
            link.release();
        }
        Ok(true)
    }
}

/// Closing a socket with unread data may lose what we wrote, so there the peer closes first.
fn may_close(peer: &Peer) -> bool {
    peer.link.as_ref().is_none_or(|link| peer.notices.is_empty() && link.as_pipe().is_some())
}
