//! The thread that accepts links, serves the control links and fires the timers. It runs no caller's
//! code, so a rank gives signs of life however long its calls and callbacks take.

use std::time::Duration;

use rondel_membership::{Machine, NodeId};
use rondel_status::Result;
use rondel_sync::Deadline;

use super::control::{CONTROL_MESSAGE, ControlLink};
use super::protocol::CONTROL;
use super::state::{Shared, State};
use crate::acceptor::Acceptor;
use crate::handshake::Verdict;
use crate::link::Want;
use crate::sys::{self, Watch};

/// The longest that a goodbye waits for a peer that does not read.
const LINGER: Duration = Duration::from_millis(100);

/// What a look at the control links leaves to wait for.
#[derive(Default)]
struct Round {
    /// The peers whose links are watched, in the order of `watches`.
    peers: Vec<NodeId>,
    /// Those links' sockets, and then any others.
    watches: Vec<Watch>,
    /// Whether there may be more to do at once.
    is_busy: bool,
}

impl Shared {
    pub(super) fn spawn_service(
        &self,
        state: &mut State,
        acceptor: Option<Acceptor>,
    ) -> Result<()> {
        if let Some(shared) = self.this.upgrade().filter(|_| state.service.is_none()) {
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
            if leaving.is_none() && self.is_stopping() {
                leaving = Some(LINGER.into());
                acceptor = None;
                self.drive(&mut self.state.lock(), Machine::say_goodbye);
            }
            if let Some(acceptor) = &mut acceptor
                && (round.watches[round.peers.len()..].iter().any(|watch| watch.signalled)
                    || acceptor.next_check().has_passed()
                    || acceptor.accept_error().is_some())
            {
                self.answer(acceptor);
            }

            let mut state = self.state.lock();
            // This thread needs no waking for the timers that it sets itself.
            state.timers_due = Deadline::at(self.started);
            round = self.tend_links(&mut state, &round);
            if self.timers_due(&state).has_passed() {
                self.drive(&mut state, Machine::fire_timers);
            }
            let alarms_due = self.ring_alarms(&mut state);
            state.timers_due = self.timers_due(&state);
            let mut wake_at = alarms_due.min(state.timers_due);
            if let Some(deadline) = leaving {
                if deadline.has_passed() || state.control_links.values().all(may_close) {
                    state.control_links.clear();
                    state.channels.clear();
                    return;
                }
                wake_at = wake_at.min(deadline);
            }
            let new_listener = state.new_listener.take();
            drop(state);

            if let Some(acceptor) = &mut acceptor {
                // Without it, peers on other hosts find this rank dead, and go on without it.
                _ = new_listener.map(|listener| acceptor.add_listener(listener));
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
            let peer = NodeId(request.hello.from);
            let is_odd = channel == CONTROL && request.hello.max_message != CONTROL_MESSAGE as u64;
            if is_odd || peer == self.id() {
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
        let mut notices = Vec::new();
        for peer in Vec::from_iter(state.control_links.keys().copied()) {
            let Some(control) = state.control_links.get_mut(&peer) else { continue };
            let was_signalled =
                last.peers.binary_search(&peer).is_ok_and(|at| last.watches[at].signalled);
            control.link.disarm(was_signalled);
            let want = Want { message: true, room: !control.is_flushed() };
            if let Some(watch) = control.link.arm(want, &self.waker) {
                round.peers.push(peer);
                round.watches.push(watch);
            }
            // A blocked write reads ahead, which a poll would not show. So the read comes second.
            round.is_busy |= control.flush();
            let received = control.receive(&mut notices);
            round.is_busy |= received != Ok(false);

            for notice in notices.drain(..) {
                self.drive(state, |machine| machine.receive(peer, notice));
            }
            if received.is_err() && state.control_links.contains_key(&peer) {
                self.close_control_link(state, peer);
                self.drive(state, |machine| machine.unlinked(peer));
            }
        }
        round
    }
}

/// Closing a socket with unread data may lose what we wrote, so there the peer closes first.
fn may_close(control: &ControlLink) -> bool {
    control.is_flushed() && control.link.as_pipe().is_some()
}
