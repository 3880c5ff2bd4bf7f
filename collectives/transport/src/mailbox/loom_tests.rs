//! A port's threads, over links whose other end has already acted.

use std::sync::Arc;

use rondel_status::{Result, Status, status};
use rondel_sync::atomic::{AtomicBool, Ordering::Relaxed};
use rondel_sync::{Deadline, Mutex, model, thread};

use super::address::Key;
use super::frame::{Announcement, Frame};
use super::port::{Owner, Port, Reason};
use super::transfer::{Envelope, Payload, Repeatedly, VecSink};
use crate::link::{DEPTH, Link, Pipe};
use crate::node::Direction;
use crate::sys::Waker;

#[derive(Default)]
struct Group {
    is_woken: AtomicBool,
}

impl Owner for Group {
    fn wake(&self) {
        self.is_woken.store(true, Relaxed);
    }

    fn fail(&self, cause: Status) -> Status {
        cause
    }
}

type Log = Arc<Mutex<Vec<Result<Vec<u8>>>>>;

/// Pushes the transfers `[0]` and `[1]`.
fn push_transfers(sender: &mut Pipe) {
    for id in 0..2 {
        let envelope = Envelope { len: 1, label: 0 };
        let frame = Frame::Announce(Announcement { id, envelope, key_len: 0, is_pushed: true });
        assert_eq!(sender.try_send(&frame.encode(), &[id as u8]), Ok(true));
    }
}

/// A port to which the peer has pushed those, and the peer's ends.
fn port() -> (Arc<Port>, [Pipe; 2]) {
    let [mut sender, inbound] = Pipe::pair(4096).unwrap();
    let [outbound, receiver] = Pipe::pair(4096).unwrap();
    push_transfers(&mut sender);
    let port = Port::new(2, status!(Unavailable, "lost"));
    port.attach(Direction::Inbound, Box::new(inbound));
    port.attach(Direction::Outbound, Box::new(outbound));
    (Arc::new(port), [sender, receiver])
}

fn listen(port: &Port) -> Log {
    let log = Log::default();
    let heard = log.clone();
    let sink = VecSink::new(Repeatedly(move |message| heard.lock().push(message)));
    port.recv(Key::new(), sink, &Group::default());
    log
}

fn spawn(port: &Arc<Port>, work: fn(&Port, &Group)) -> thread::JoinHandle<()> {
    let port = port.clone();
    thread::spawn(move || work(&port, &Group::default()))
}

#[test]
fn two_pollers_against_a_listener_that_comes() {
    model(|| {
        let (port, _peer) = port();
        let pollers = [(); 2].map(|()| spawn(&port, |port, group| _ = port.poll(group)));
        let log = listen(&port);
        for poller in pollers {
            poller.join().unwrap();
        }
        while port.poll(&Group::default()) {}
        assert_eq!(*log.lock(), [Ok(vec![0]), Ok(vec![1])]);
    });
}

#[test]
fn an_end_against_a_delivery() {
    model(|| {
        let (port, _peer) = port();
        let log = listen(&port);
        let poller = spawn(&port, |port, group| _ = port.poll(group));
        let cause = status!(Aborted, "enough");
        port.end(&cause, &Group::default());
        poller.join().unwrap();
        let log = log.lock();
        assert!(*log == [Err(cause.clone())] || *log == [Ok(vec![0]), Err(cause)], "{log:?}");
    });
}

#[test]
fn a_departure_against_the_end_of_a_dial() {
    model(|| {
        let [mut sender, link] = Pipe::pair(4096).unwrap();
        push_transfers(&mut sender);
        let port = Arc::new(Port::new(2, status!(Unavailable, "lost")));
        let log = listen(&port);
        let dialler = thread::spawn({
            let port = port.clone();
            move || port.attach(Direction::Both, Box::new(link))
        });
        let cause = status!(Unavailable, "it has left");
        let tend = || port.tend(Deadline::NEVER, None, &Group::default()).has_moved;
        port.drain(Reason::Known(cause.clone()), &Group::default());
        tend();
        dialler.join().unwrap();
        while tend() {}
        assert_eq!(*log.lock(), [Ok(vec![0]), Ok(vec![1]), Err(cause)]);
    });
}

#[test]
fn a_send_that_finds_no_room_against_the_progress_threads_sleep() {
    model(|| {
        let (port, [_sender, mut receiver]) = port();
        for _ in 0..DEPTH {
            assert!(port.try_send(0, &[]));
        }
        let sender = thread::spawn({
            let port = port.clone();
            move || {
                let group = Group::default();
                port.send(Key::new(), Box::new(Payload { bytes: [], done: drop }), &group);
                group.is_woken.load(Relaxed)
            }
        });
        let waker = Waker::new().unwrap();
        port.tend(Deadline::NEVER, Some(&waker), &Group::default());
        let has_woken = sender.join().unwrap();

        // Otherwise the thread has seen the send, and asked the peer to wake it.
        assert_eq!(receiver.try_recv(0), Ok(true));
        receiver.release();
        let mut watches = [waker.watch()];
        crate::sys::poll(&mut watches, std::time::Duration::ZERO.into());
        assert!(has_woken || watches[0].signalled);
    });
}
