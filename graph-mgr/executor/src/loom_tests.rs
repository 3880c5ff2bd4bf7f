use std::sync::Arc;

use rondel_graph::GraphBuilder;
use rondel_kernel::Step;
use rondel_rendezvous::{Exchange, Key, Message, Rendezvous};
use rondel_status::status;
use rondel_sync::{Deadline, model, oneshot, thread};

use crate::RunOptions;
use crate::test_ops::*;

#[test]
fn pending_counts_against_two_late_inputs() {
    let ops = ops();
    model(move || {
        let mut builder = GraphBuilder::new();
        let [x, y] = ["x", "y"].map(|key| get(&mut builder, key));
        let sum = builder.apply("Add", &[&x, &y]);
        fetch(&mut builder, 0, &sum);
        let executor = executor(&ops, 1, vec![builder]);
        let rendezvous = Arc::new(Rendezvous::new());
        let step = Step::builder(1).rendezvous(rendezvous.clone()).build();
        thread::spawn(move || {
            for (key, value) in [("x", 1), ("y", 2)] {
                rendezvous.send(&Key::new("a", 1, "b", key), Message::live(value.into())).unwrap();
            }
        });
        assert_eq!(executor.run(step, &[], RunOptions::default()), Ok(vec![Some(3.into())]));
    });
}

#[test]
fn the_barrier_waits_for_a_partition_on_another_thread() {
    let ops = ops();
    model(move || {
        let mut sender = GraphBuilder::new();
        let mut receiver = GraphBuilder::new();
        let fed = arg(&mut sender, 0);
        let received = get(&mut receiver, "x");
        put(&mut sender, "x", &fed);
        fetch(&mut receiver, 0, &received);
        let executor = executor(&ops, 2, vec![receiver, sender]);
        assert_eq!(
            executor.run(Step::builder(1).build(), &[5.into()], RunOptions::default()),
            Ok(vec![Some(5.into())])
        );
    });
}

#[test]
fn the_barrier_reports_the_first_error_once() {
    let ops = ops();
    model(move || {
        let mut waiting = GraphBuilder::new();
        let mut failing = GraphBuilder::new();
        get(&mut waiting, "never");
        failing.op("Fail").finish();
        let (promise, mut outcome) = oneshot();
        let executor = executor(&ops, 2, vec![waiting, failing]);
        executor.start(
            Step::builder(1).build(),
            &[],
            RunOptions::default(),
            Box::new(|outcome| promise.set(outcome)),
        );
        assert_eq!(
            outcome.wait(Deadline::NEVER),
            Ok(Err(status!(DataLoss, "node 'Fail' (Fail): as asked")))
        );
    });
}

#[test]
fn a_linked_send_against_its_receiver_parking() {
    let ops = ops();
    model(move || {
        let mut sender = GraphBuilder::new();
        let mut receiver = GraphBuilder::new();
        let fed = arg(&mut sender, 0);
        let received = recv(&mut receiver, "x");
        let doubled = sender.apply("Add", &[&fed, &fed]);
        send(&mut sender, "x", &doubled);
        fetch(&mut receiver, 0, &received);
        let fed = arg(&mut receiver, 0);
        receiver.apply("Add", &[&fed, &fed]);
        let outcome = executor(&ops, 2, vec![receiver, sender]).run(
            Step::builder(1).build(),
            &[5.into()],
            RunOptions::default(),
        );
        assert_eq!(outcome, Ok(vec![Some(10.into())]));
    });
}

#[test]
fn a_cancellation_against_parking_for_a_link() {
    let ops = ops();
    model(move || {
        let executor = executor(&ops, 1, deadlock());
        let step = Step::builder(1).build();
        let token = step.cancel_token().clone();
        thread::spawn(move || token.cancel(status!(Cancelled, "enough")));
        assert_eq!(
            executor.run(step, &[], RunOptions::default()),
            Err(status!(Cancelled, "enough"))
        );
    });
}
