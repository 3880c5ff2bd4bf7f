use std::sync::Arc;

use rondel_status::{Code, status};
use rondel_sync::{Deadline, model, oneshot, thread};

use crate::test_subscriber::Log;
use crate::*;

fn key() -> Key {
    Key::new("a", 1, "b", "x")
}

fn spawn<S: Send + Sync + 'static, R: Send + 'static>(
    shared: &Arc<S>,
    run: fn(&S) -> R,
) -> thread::JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || run(&shared))
}

#[test]
fn send_against_recv() {
    model(|| {
        let rendezvous = Arc::new(Rendezvous::new());
        spawn(&rendezvous, |r| {
            for value in 0..2 {
                r.send(&key(), Message::live(value)).unwrap();
            }
        });
        for value in 0..2 {
            assert_eq!(rendezvous.recv(&key(), Deadline::NEVER), Ok(Message::live(value)));
        }
        assert!(rendezvous.is_empty());
    });
}

#[test]
fn send_against_cancel_loses_no_message() {
    model(|| {
        let rendezvous = Arc::new(Rendezvous::new());
        let (promise, mut outcome) = oneshot();
        let sender = spawn(&rendezvous, |r| r.send(&key(), Message::live(1)).unwrap());
        let ticket = rendezvous.recv_with(&key(), Box::new(move |message| promise.set(message)));
        let cancelled = rendezvous.cancel(&key(), ticket, status!(Cancelled, "no"));
        sender.join().unwrap();
        assert_eq!(outcome.wait(Deadline::NEVER).unwrap().is_err(), cancelled);
        assert_eq!(rendezvous.try_recv(&key()).unwrap().is_some(), cancelled);
    });
}

#[test]
fn send_recv_cancel_and_abort_in_every_order() {
    model(|| {
        let rendezvous = Arc::new(Rendezvous::new());
        let (promise, mut outcome) = oneshot();
        let sender = spawn(&rendezvous, |r| r.send(&key(), Message::live(1)));
        let aborter = spawn(&rendezvous, |r| r.abort(status!(Aborted, "stop")));
        let ticket = rendezvous.recv_with(&key(), Box::new(move |message| promise.set(message)));
        let cancelled = rendezvous.cancel(&key(), ticket, status!(Cancelled, "no"));
        let sent = sender.join().unwrap();
        aborter.join().unwrap();
        match outcome.wait(Deadline::NEVER).unwrap() {
            Ok(_) => assert!(sent.is_ok() && !cancelled),
            Err(error) => {
                assert_eq!(error.code(), if cancelled { Code::Cancelled } else { Code::Aborted })
            }
        }
        assert!(rendezvous.is_empty());
    });
}

#[test]
fn abort_against_recv() {
    model(|| {
        let rendezvous = Arc::new(Rendezvous::<u8>::new());
        spawn(&rendezvous, |r| r.abort(status!(Aborted, "stop")));
        assert_eq!(rendezvous.recv(&key(), Deadline::NEVER), Err(status!(Aborted, "stop")));
    });
}

#[test]
fn step_removal_against_lookup() {
    model(|| {
        let table = Arc::new(StepTable::<Rendezvous<u8>>::new());
        table.find_or_create(1);
        let remover = spawn(&table, |table| table.remove(1));
        let found = table.find_or_create(1);
        remover.join().unwrap();
        let current = table.find(1).is_some_and(|listed| Arc::ptr_eq(&listed, &found));
        assert_eq!(found.status().is_ok(), current);
    });
}

#[test]
fn a_late_message_against_the_clean_up() {
    model(|| {
        let table = Arc::new(StepTable::<Rendezvous<u8>>::new());
        table.find_or_create(1);
        let message = spawn(&table, |table| drop(table.find_unless_ended(1)));
        table.remove(1);
        message.join().unwrap();
        assert!(table.is_empty());
    });
}

#[test]
fn a_send_against_a_subscription_and_an_abort() {
    model(|| {
        let mut slots = Slots::new();
        slots.add(&key());
        let rendezvous = Arc::new(Rendezvous::new());
        let log = Arc::new(Log::default());
        let sender = spawn(&rendezvous, |r| r.send(&key(), Message::live(1)));
        let is_subscribed = log.subscribe(&rendezvous, &Arc::new(slots));
        rendezvous.abort(status!(Aborted, "stop"));
        let sent = sender.join().unwrap();
        let expected = is_subscribed.then(|| sent.map(|()| (0, 1)));
        assert_eq!(log.take(), Vec::from_iter(expected));
    });
}
