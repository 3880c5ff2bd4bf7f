use std::sync::Arc;

use rondel_graph::GraphBuilder;
use rondel_kernel::Step;
use rondel_rendezvous::{Exchange, Message, Rendezvous};
use rondel_status::status;
use rondel_sync::{Deadline, model, oneshot, thread};

use crate::RunOptions;
use crate::cost::MODEL_HAS_LONG_KERNELS;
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
            for (name, value) in [("x", 1), ("y", 2)] {
                rendezvous.send(&key(name), Message::live(value.into())).unwrap();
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
fn a_send_to_a_slot_against_its_receiver_parking() {
    let ops = ops();
    model(move || {
        let mut sender = GraphBuilder::new();
        let mut receiver = GraphBuilder::new();
        let fed = arg(&mut sender, 0);
        let received = get_from_slot(&mut receiver, "x");
        let doubled = sender.apply("Add", &[&fed, &fed]);
        put(&mut sender, "x", &doubled);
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
fn a_cancellation_against_parking_for_a_slot() {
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

/// Runs a step, after which every kernel that it ran counts as measured.
fn warm_up(executor: &crate::Executor, feeds: &[i32]) {
    let feeds = Vec::from_iter(feeds.iter().map(|&feed| feed.into()));
    executor.run(Step::builder(0).build(), &feeds, RunOptions::default()).unwrap();
}

#[test]
fn warm_steps_on_two_threads_share_no_partition() {
    let ops = ops();
    model(move || {
        let mut builder = GraphBuilder::new();
        let fed = arg(&mut builder, 0);
        let doubled = builder.apply("Add", &[&fed, &fed]);
        let deferred = builder.op("Hiccup").input(doubled).attr("every", 4).finish();
        fetch(&mut builder, 0, &deferred);
        let executor = Arc::new(executor(&ops, 1, vec![builder]));
        warm_up(&executor, &[1]);

        // One step stays in sequential mode, and the other leaves it when its kernel defers.
        let step = move |fed: i32| {
            executor.run(Step::builder(1).build(), &[fed.into()], RunOptions::default())
        };
        let same_step = step.clone();
        let other = thread::spawn(move || same_step(2));
        assert_eq!(step(3), Ok(vec![Some(6.into())]));
        assert_eq!(other.join().unwrap(), Ok(vec![Some(4.into())]));
    });
}

#[test]
fn a_cancellation_against_a_warm_loop() {
    let ops = ops();
    model(move || {
        let executor = executor(&ops, 1, vec![counting_loop()]);
        warm_up(&executor, &[0, 1, 1]);

        let step = Step::builder(1).build();
        let token = step.cancel_token().clone();
        let canceller = thread::spawn(move || token.cancel(status!(Cancelled, "enough")));
        let feeds = [0, 1, 4].map(Into::into);
        let outcome = executor.run(step, &feeds, RunOptions::default());
        assert!([Ok(vec![Some(4.into())]), Err(status!(Cancelled, "enough"))].contains(&outcome));
        canceller.join().unwrap();

        let next = executor.run(Step::builder(2).build(), &feeds, RunOptions::default());
        assert_eq!(next, Ok(vec![Some(4.into())]));
    });
}

#[test]
fn a_late_input_against_a_loop_that_defers() {
    let ops = ops();
    model(move || {
        let mut builder = GraphBuilder::new();
        let [start, step, limit] = [0, 1, 2].map(|index| arg(&mut builder, index));
        let total =
            add_loop(&mut builder, ("loop", 2), [&start, &step, &limit], |b, [total, step, _]| {
                let total = b.op("Hiccup").input(total).attr("every", 3).finish();
                b.apply("Add", &[&total, step])
            });
        let late = get_from_slot(&mut builder, "late");
        let sum = builder.apply("Add", &[&total, &late]);
        fetch(&mut builder, 0, &sum);
        let executor = executor(&ops, 1, vec![builder]);

        let rendezvous = Arc::new(Rendezvous::new());
        let step = Step::builder(1).rendezvous(rendezvous.clone()).build();
        thread::spawn(move || rendezvous.send(&key("late"), Message::live(10.into())).unwrap());
        let outcome = executor.run(step, &[0, 1, 4].map(Into::into), RunOptions::default());
        assert_eq!(outcome, Ok(vec![Some(14.into())]));
    });
}

#[test]
fn an_offloaded_kernel_against_its_partition_parking() {
    MODEL_HAS_LONG_KERNELS.set(true);
    let ops = ops();
    model(move || {
        let mut builder = GraphBuilder::new();
        let fed = arg(&mut builder, 0);
        for index in 0..2 {
            let doubled = builder.apply("Add", &[&fed, &fed]);
            fetch(&mut builder, index, &doubled);
        }
        let executor = executor(&ops, 2, vec![builder]);
        warm_up(&executor, &[1]);
        let outcome = executor.run(Step::builder(1).build(), &[2.into()], RunOptions::default());
        assert_eq!(outcome, Ok(vec![Some(4.into()); 2]));
    });
}
