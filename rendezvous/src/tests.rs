use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use proptest::prelude::*;
use rondel_status::{Code, status};
use rondel_sync::Deadline;

use crate::test_subscriber::Log;
use crate::*;

fn key(name: &str) -> Key {
    Key::new("/cpu:0", 1, "/cpu:1", name)
}

#[test]
fn frame_ids_are_tensorflows() {
    assert_eq!(
        FrameIter::default().enter(FrameName::new("while/while_context")).frame,
        18186195969791715286
    );
}

#[test]
fn malformed_keys_are_refused() {
    for text in ["", "a;1;b;c", "a;x;b;c;0:0", ";1;b;c;0:0", "a;1;b;c;0", "a;1;b;c;-1:0"] {
        assert_eq!(text.parse::<Key>().unwrap_err().code(), Code::InvalidArgument, "{text}");
    }
}

#[test]
fn a_recv_that_times_out_names_the_edge_and_leaves_nothing() {
    let rendezvous = Rendezvous::<u8>::new();
    let error = rendezvous.recv(&key("loss"), Duration::ZERO.into()).unwrap_err();
    assert_eq!(error.code(), Code::DeadlineExceeded);
    assert!(error.message().starts_with("'loss' did not come from /cpu:0"));
    assert!(rendezvous.is_empty());
}

#[test]
fn a_recv_can_be_awaited_or_dropped() {
    let rendezvous = Rendezvous::new();
    let key = key("x");
    let dropped = rendezvous.recv_async(&key);
    let mut kept = pin!(rendezvous.recv_async(&key));
    let mut context = Context::from_waker(Waker::noop());
    assert!(kept.as_mut().poll(&mut context).is_pending());
    drop(dropped);
    rendezvous.send(&key, Message::live(1)).unwrap();
    assert_eq!(kept.poll(&mut context), Poll::Ready(Ok(Message::live(1))));
}

#[test]
fn the_first_abort_fails_waiting_and_later_calls_and_callbacks_may_re_enter() {
    let rendezvous = Arc::new(Rendezvous::new());
    let (sender, seen) = mpsc::channel();
    let again = rendezvous.clone();
    let done =
        move |outcome| sender.send((outcome, again.send(&key("y"), Message::live(0)))).unwrap();
    rendezvous.recv_with(&key("x"), Box::new(done));
    let first = status!(Unavailable, "first");
    rendezvous.abort(first.clone());
    rendezvous.abort(status!(Aborted, "second"));
    assert_eq!(seen.try_recv().unwrap(), (Err(first.clone()), Err(first.clone())));
    assert_eq!(rendezvous.recv(&key("z"), Deadline::NEVER), Err(first));
}

#[test]
fn the_table_keeps_one_reference_and_removal_aborts() {
    let table = StepTable::<Rendezvous<u8>>::new();
    let first = table.find_or_create(5);
    let second = table.find_or_create(5);
    assert!(Arc::ptr_eq(&first, &second));
    let weak = Arc::downgrade(&first);
    assert_eq!(weak.strong_count(), 3);
    drop(first);
    assert_eq!(weak.strong_count(), 2);
    drop(second);
    assert_eq!(weak.strong_count(), 1);

    let step = table.find_or_create(5);
    let global = table.find_or_create(GLOBAL_STEP);
    table.clear();
    assert_eq!((step.status(), global.status()), (Err(status!(Aborted, "Cleanup 5")), Ok(())));
    assert_eq!((table.len(), Arc::strong_count(&step)), (1, 1));
}

#[test]
fn a_step_that_only_a_recv_made_goes_with_its_last_waiter() {
    let table = StepTable::<Rendezvous<u8>>::new();
    let ticket = table.find_or_create(1).recv_with(&key("x"), Box::new(|_| {}));
    assert!(!table.remove_if_unused(1));
    assert!(table.find_or_create(1).cancel(&key("x"), ticket, status!(Cancelled, "gone")));
    assert!(table.remove_if_unused(1) && table.is_empty());
}

#[test]
fn a_late_message_is_refused_until_its_step_is_begun_again() {
    let table = StepTable::new();
    table.find_unless_ended(1).send(&key("early"), Message::live(0)).unwrap();
    assert!(table.find_or_create(1).try_recv(&key("early")).unwrap().is_some());
    table.remove(1);
    let late = table.find_unless_ended(1).send(&key("late"), Message::live(0));
    assert_eq!(late, Err(status!(Aborted, "Cleanup 1")));
    assert!(table.is_empty());

    let again = table.find_or_create(1);
    assert!(Arc::ptr_eq(&again, &table.find_unless_ended(1)));
}

#[test]
fn a_guard_aborts_on_a_failure_and_cleans_up_however_it_ends() {
    let table = Arc::new(StepTable::<Rendezvous<u8>>::new());
    let failure = status!(DataLoss, "damaged");
    let guard = StepGuard::begin(table.clone(), 1, CancelToken::new());
    let held = table.find_or_create(1);
    assert_eq!(guard.finish::<()>(Err(failure.clone()), Deadline::NEVER), Err(failure.clone()));
    assert_eq!(held.status(), Err(failure));

    drop(StepGuard::begin(table.clone(), 2, CancelToken::new()));
    assert!(table.is_empty());
}

#[test]
fn a_subscription_stands_for_one_recv_of_each_key() {
    let mut slots = Slots::new();
    let resolved = ["x", "y", "z"].map(|name| slots.add(&key(name)));
    let slots = Arc::new(slots);
    let rendezvous = Rendezvous::new();
    let log = Arc::new(Log::default());

    rendezvous.send(&key("x"), Message::live(0)).unwrap();
    assert!(!log.subscribe(&rendezvous, &slots), "a key is in use");
    rendezvous.try_recv(&resolved[0]).unwrap().unwrap();
    assert!(log.subscribe(&rendezvous, &slots));
    assert!(!log.subscribe(&rendezvous, &slots), "it has a subscriber");

    let in_a_loop = resolved[2].at(FrameIter { frame: 1, iteration: 0 });
    for (key, value) in [(&resolved[1], 1), (&key("x"), 2), (&resolved[1], 3), (&in_a_loop, 4)] {
        rendezvous.send(key, Message::live(value)).unwrap();
    }
    assert_eq!(log.take(), [Ok((1, 1)), Ok((0, 2))]);
    assert_eq!(rendezvous.try_recv(&key("y")), Ok(Some(Message::live(3))));

    let cause = status!(Cancelled, "enough");
    rendezvous.abort(cause.clone());
    assert_eq!(rendezvous.send(&resolved[2], Message::live(5)), Err(cause.clone()));
    drop(rendezvous);
    assert_eq!(log.take(), [Err(cause)]);
}

proptest! {
    #[test]
    fn keys_round_trip(source in "[^;]+", destination in "[^;]+", name in ".+", incarnation: u64, frame: u64, iteration: u64) {
        let key = Key::new(&source, incarnation, &destination, &name).at(FrameIter { frame, iteration });
        prop_assert_eq!(key.to_string().parse::<Key>().unwrap(), key);
    }

    #[test]
    fn messages_arrive_exactly_once_and_in_order(calls in prop::collection::vec((0..3usize, any::<bool>(), any::<bool>()), 0..80)) {
        let rendezvous = Rendezvous::new();
        let (sender, seen) = mpsc::channel();
        let mut sent = [vec![], vec![], vec![]];
        let mut asked = [0usize; 3];
        for (value, (lane, is_send, is_dead)) in calls.into_iter().enumerate() {
            let key = key(&lane.to_string());
            if is_send {
                sent[lane].push(Message { value, is_dead });
                rendezvous.send(&key, Message { value, is_dead }).unwrap();
            } else {
                let sender = sender.clone();
                let turn = asked[lane];
                asked[lane] += 1;
                rendezvous.recv_with(&key, Box::new(move |message| sender.send((lane, turn, message)).unwrap()));
            }
        }
        let mut received: Vec<_> = seen.try_iter().collect();
        received.sort_by_key(|&(lane, turn, _)| (lane, turn));
        let lanes = sent.iter().zip(asked).enumerate();
        let expected = lanes.flat_map(|(lane, (sent, asked))| (0..asked).zip(sent).map(move |(turn, m)| (lane, turn, Ok(m.clone()))));
        prop_assert_eq!(received, expected.collect::<Vec<_>>());
        drop(rendezvous);
        prop_assert_eq!(seen.try_iter().count(), (0..3).map(|lane| asked[lane].saturating_sub(sent[lane].len())).sum::<usize>());
    }
}
