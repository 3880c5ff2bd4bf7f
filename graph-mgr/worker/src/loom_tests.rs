use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use rondel_rendezvous::{Exchange, Key, Message};
use rondel_sync::{model, thread};

use crate::steps::Steps;

fn key() -> Key {
    Key::new("a", 1, "b", "edge")
}

/// A `RecvTensor` that waits, and is then cancelled.
fn give_up(steps: &Steps) {
    _ = pin!(steps.recv(1, &key())).poll(&mut Context::from_waker(Waker::noop()));
}

#[test]
fn the_clean_up_against_a_step_that_is_starting() {
    model(|| {
        let steps = Arc::<Steps>::default();
        let (step, _) = steps.start(1, "session").unwrap();
        let steps_too = steps.clone();
        let clean_up = thread::spawn(move || steps_too.table.remove(1));
        _ = steps.table.find_unless_ended(1).tensors.send(&key(), Message::live(1.into()));
        clean_up.join().unwrap();
        assert!(step.cancel.is_cancelled());
        assert_eq!(steps.table.len(), 0, "a tensor outlived its step");
    });
}

#[test]
fn two_callers_give_up_on_a_step_that_never_starts() {
    model(|| {
        let steps = Arc::<Steps>::default();
        let steps_too = steps.clone();
        let other = thread::spawn(move || give_up(&steps_too));
        give_up(&steps);
        other.join().unwrap();
        assert_eq!(steps.table.len(), 0);
    });
}

#[test]
fn a_caller_gives_up_while_the_step_sends_another_tensor() {
    model(|| {
        let steps = Arc::<Steps>::default();
        let sent = Key::new("a", 1, "b", "other");
        let steps_too = steps.clone();
        let caller = thread::spawn(move || give_up(&steps_too));
        steps.start(1, "session").unwrap();
        steps.table.find_unless_ended(1).tensors.send(&sent, Message::live(1.into())).unwrap();
        caller.join().unwrap();
        assert!(
            steps.table.find_unless_ended(1).tensors.try_recv(&sent).unwrap().is_some(),
            "the tensor was lost"
        );
    });
}

#[test]
fn a_caller_gives_up_while_another_begins_to_wait() {
    model(|| {
        let steps = Arc::<Steps>::default();
        let wanted = Key::new("a", 1, "b", "other");
        let steps_too = steps.clone();
        let caller = thread::spawn(move || give_up(&steps_too));
        let context = &mut Context::from_waker(Waker::noop());
        let mut waiting = pin!(steps.recv(1, &wanted));
        assert!(waiting.as_mut().poll(context).is_pending());
        caller.join().unwrap();
        let (step, _) = steps.start(1, "session").unwrap();
        step.tensors.send(&wanted, Message::live(1.into())).unwrap();
        assert!(waiting.poll(context).is_ready(), "it waits in a step that was forgotten");
    });
}
