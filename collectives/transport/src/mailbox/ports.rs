//! A group's ports, and the *progress thread* that moves transfers while no caller does. Both come
//! into being with the first transfer, on either side.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rondel_membership::{Departure, Fault};
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{Deadline, Mutex};

use super::port::{Attention, Owner, Port, Reason};
use crate::handshake::Failure;
use crate::link::Pipe;
use crate::node::{Direction, Group, News, Observer, Shared, join_unless_current};
use crate::sys::{self, Waker};

/// The limit on a frame, which bounds how long a port's lock is held.
const MAX_FRAME: usize = 256 << 10;

/// How long the progress thread leaves a port to the callers that poll it.
const NAP: Duration = Duration::from_millis(1);

/// How long it stays awake after something has moved, since more usually follows.
const VIGIL: Duration = Duration::from_micros(20);

/// The longest that a group which is dropped waits for room for what it has posted.
const LINGER: Duration = Duration::from_millis(250);

enum Progress {
    Unstarted,
    Running(JoinHandle<()>),
    Stopped,
}

pub struct Ports {
    this: Weak<Self>,
    node: Arc<Shared>,
    group: Arc<Group>,
    max_frame: usize,
    /// By rank.
    ports: Box<[OnceLock<Box<Port>>]>,
    progress: Mutex<Progress>,
    /// Ends the progress thread's sleep. It is set before that starts.
    waker: OnceLock<Arc<Waker>>,
    /// Whether that thread should ask the node about new links and departures.
    has_news: AtomicBool,
}

impl Ports {
    pub fn new(node: Arc<Shared>, group: Arc<Group>, max_message: usize) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            group.observer.get_or_init(|| this.clone());
            Self {
                this: this.clone(),
                max_frame: max_message.min(MAX_FRAME),
                ports: group.view.members.iter().map(|_| OnceLock::new()).collect(),
                node,
                group,
                progress: Mutex::new(Progress::Unstarted),
                waker: OnceLock::new(),
                has_news: AtomicBool::new(false),
            }
        })
    }

    /// The port to a rank, if it has been opened.
    #[inline]
    pub fn get(&self, rank: usize) -> Option<&Port> {
        self.ports.get(rank)?.get().map(|port| &**port)
    }

    /// The open ports, with their ranks.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Port)> {
        (0..self.ports.len()).filter_map(|rank| Some((rank, self.get(rank)?)))
    }

    /// The port to a rank. A new one starts to make its outbound link.
    pub fn open(&self, rank: usize) -> Result<&Port> {
        if let Some(port) = self.get(rank) {
            return Ok(port);
        }
        let size = self.ports.len();
        ensure!(rank < size, InvalidArgument, "there is no rank {rank} in a group of {size}");

        // Under this lock, `close` finds every port that has been opened.
        let mut progress = self.progress.lock();
        self.start(&mut progress)?;
        let lost = self.group.view.gone(rank, Departure::Lost);
        let is_new = self.ports[rank].set(Box::new(Port::new(size, lost))).is_ok();
        drop(progress);

        let port = self.get(rank).expect("it has just been set");
        if is_new {
            if let Err(error) = self.connect(rank, port) {
                port.end(&self.fail(error), self);
            }
            self.notify(News::Departure);
        }
        Ok(port)
    }

    /// Polls every port. Returns whether anything moved.
    pub fn poll(&self) -> bool {
        self.iter().fold(false, |has_moved, (_, port)| port.poll(self) || has_moved)
    }

    /// Leaves all ports to the progress thread.
    pub fn hand_back(&self) {
        for (_, port) in self.iter() {
            port.hand_back();
        }
        self.wake();
    }

    /// Gives what has been posted a moment to leave.
    pub fn linger(&self) {
        let deadline = Deadline::after(LINGER);
        while !self.iter().all(|(_, port)| port.is_flushed())
            && !self.group.has_failed()
            && !deadline.has_passed()
        {
            if !self.poll() {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    /// Fails every transfer, and ends the progress thread. The group must have failed.
    pub fn close(&self) {
        let progress = std::mem::replace(&mut *self.progress.lock(), Progress::Stopped);
        if let Err(cause) = self.group.check() {
            for (_, port) in self.iter() {
                port.end(&cause, self);
            }
        }
        if let Progress::Running(thread) = progress {
            self.wake();
            join_unless_current(thread);
        }
    }

    fn start(&self, progress: &mut Progress) -> Result<()> {
        match (&progress, self.this.upgrade()) {
            (Progress::Running(_), _) => Ok(()),
            (Progress::Unstarted, Some(this)) => {
                let waker = Waker::new()?;
                let waker = self.waker.get_or_init(|| waker).clone();
                let thread = std::thread::Builder::new().name("rondel-progress".into());
                *progress = Progress::Running(thread.spawn(move || this.serve(&waker))?);
                Ok(())
            }
            _ => self.group.check(),
        }
    }

    fn connect(&self, rank: usize, port: &Port) -> Result<()> {
        if rank == self.group.rank {
            let [outbound, inbound] = Pipe::pair(self.max_frame)?;
            port.attach(Direction::Inbound, Box::new(inbound));
            port.attach(Direction::Outbound, Box::new(outbound));
            return Ok(());
        }
        let this = self.this.upgrade().expect("a mailbox holds it");
        self.node.spawn_dialler(&self.group, rank, move || {
            let port = this.get(rank).expect("it is open");
            let Err(failure) = this.dial(rank) else { return };
            port.give_up_dial(&*this);
            match failure {
                Failure::Refused(_) => this.node.note_refusal(&this.group, rank),
                _ => port.drain(Reason::Broken(this.unreachable(rank, failure)), &*this),
            }
        })
    }

    fn dial(&self, rank: usize) -> Result<(), Failure> {
        // The peer may have answered, sent and died since the dial last read. So it reads once more.
        let is_last_read = Cell::new(false);
        let check = || match self.group.check() {
            Err(failure) if spares_messages(&failure) && !is_last_read.replace(true) => Ok(()),
            state => state,
        };
        self.node.message_link(&self.group, rank, self.max_frame, &check)
    }

    fn unreachable(&self, rank: usize, failure: Failure) -> Status {
        let me = self.group.own_name();
        let peer = self.group.view.name(rank);
        match failure {
            Failure::Fatal(status) => status.context(format_args!("connecting to {peer}")),
            Failure::Io(error) => status!(Unavailable, "{me} cannot connect to {peer}: {error}"),
            Failure::TimedOut | Failure::Refused(_) => self.group.view.gone(rank, Departure::Lost),
        }
    }

    fn serve(&self, waker: &Arc<Waker>) {
        let mut awake_until = Instant::now();
        while !matches!(*self.progress.lock(), Progress::Stopped) {
            if self.has_news.swap(false, Ordering::Acquire) {
                self.follow_news();
            }
            let may_sleep = Instant::now() >= awake_until;
            let nap = Deadline::after(NAP);
            let tend = |(_, port)| (port, Port::tend(port, nap, may_sleep.then_some(waker), self));
            let looks = Vec::from_iter(self.iter().map(tend));
            let has_moved = looks.iter().any(|(_, attention)| attention.has_moved);
            if has_moved {
                awake_until = Instant::now() + VIGIL;
            }
            if may_sleep {
                sleep(looks, waker, has_moved);
            } else if !has_moved {
                std::thread::yield_now();
            }
        }
    }

    fn follow_news(&self) {
        // A link that a rank has dialled is here before it can go. So these come first, and the links
        // then show all that it has sent.
        let failure = self.group.check().err();
        let departure = |(rank, _)| Some((rank, self.node.departure(&self.group, rank)?));
        let departures = Vec::from_iter(self.iter().filter_map(departure));
        for (rank, direction, link) in self.node.take_message_links(&self.group) {
            if link.max_message() == self.max_frame
                && let Ok(port) = self.open(rank)
            {
                port.attach(direction, link);
            }
        }

        if let Some(cause) = failure {
            for (_, port) in self.iter() {
                if spares_messages(&cause) {
                    port.drain(Reason::Known(cause.clone()), self);
                } else {
                    port.end(&cause, self);
                }
            }
        }
        for (rank, departure) in departures {
            let port = self.get(rank).expect("it is open");
            // A rank that fails says why before it goes.
            let cause = self.group.check().err();
            port.drain(Reason::Known(cause.unwrap_or(self.group.view.gone(rank, departure))), self);
        }
    }
}

/// Whether the messages that were sent before this failure of a group can still be received.
pub fn spares_messages(failure: &Status) -> bool {
    matches!(Fault::of(failure), Some(Fault::PeerLost(_) | Fault::PeerLeft(_)))
}

/// Sleeps until a port needs another look, or not at all if there `is_more` to do.
fn sleep(looks: Vec<(&Port, Attention)>, waker: &Waker, is_more: bool) {
    let mut watches = vec![waker.watch()];
    let mut due = if is_more { Duration::ZERO.into() } else { Deadline::NEVER };
    let mut watched = Vec::new();
    for (port, attention) in looks {
        due = due.min(attention.due);
        let indices = attention.watches.map(|watch| {
            watches.push(watch?);
            Some(watches.len() - 1)
        });
        watched.push((port, indices));
    }
    sys::poll(&mut watches, due);
    if watches[0].signalled {
        waker.reset();
    }
    for (port, indices) in watched {
        port.wake_up(indices.map(|index| index.is_some_and(|at| watches[at].signalled)));
    }
}

impl Owner for Ports {
    fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake();
        }
    }

    fn fail(&self, cause: Status) -> Status {
        self.node.abort(&self.group, cause)
    }
}

impl Observer for Ports {
    fn notify(&self, news: News) {
        self.has_news.store(true, Ordering::Release);
        let mut progress = self.progress.lock();
        if news == News::Link {
            // If no thread can be had, the first transfer tries again, and reports that.
            _ = self.start(&mut progress);
        }
        self.wake();
    }
}
