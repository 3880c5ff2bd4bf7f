use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use proptest::prelude::*;
use rondel_graph::GraphBuilder;
use rondel_kernel::{Step, kernel};
use rondel_status::{Code, Result, status};
use rondel_sync::CancelToken;

use crate::test_ops::*;
use crate::{Collector, Executor, Fetched, RunOptions};

fn run(executor: &Executor, feeds: &[i32]) -> Result<Fetched> {
    executor.run(
        Step::builder(1).build(),
        &Vec::from_iter(feeds.iter().map(|&feed| feed.into())),
        RunOptions::default(),
    )
}

#[test]
fn sixty_four_waiting_partitions_share_one_thread() {
    let relay = |index: usize| {
        let mut builder = GraphBuilder::new();
        let one = arg(&mut builder, 0);
        let received =
            if index == 63 { one.clone() } else { get(&mut builder, &(index + 1).to_string()) };
        let sum = builder.apply("Add", &[&received, &one]);
        if index == 0 {
            fetch(&mut builder, 0, &sum);
        } else {
            put(&mut builder, &index.to_string(), &sum);
        }
        builder
    };
    let executor = executor(&ops(), 1, (0..64).map(relay).collect());
    assert_eq!(run(&executor, &[1]), Ok(vec![Some(65.into())]));
    let (sender, outcome) = mpsc::channel();
    executor.start(
        Step::builder(2).build(),
        &[2.into()],
        RunOptions::default(),
        Box::new(move |o| sender.send(o).unwrap()),
    );
    assert_eq!(outcome.recv().unwrap(), Ok(vec![Some(130.into())]));
}

#[test]
fn long_kernels_run_side_by_side_across_and_within_partitions() {
    let mut ops = ops();
    let meeting = Arc::new(Barrier::new(2));
    ops.define("Meet(armed: int32)", move |_| {
        let meeting = meeting.clone();
        kernel(move |context| {
            std::thread::sleep(Duration::from_millis(1)); // Long enough to be offloaded.
            if context.input(0).item::<i32>()? == 1 {
                meeting.wait();
            }
            Ok(())
        })
    });
    let meet = |count: usize| {
        let mut builder = GraphBuilder::new();
        let armed = arg(&mut builder, 0);
        for _ in 0..count {
            builder.apply("Meet", &[&armed]);
        }
        builder
    };
    assert_eq!(run(&executor(&ops, 2, vec![meet(1), meet(1)]), &[1]), Ok(vec![]));
    let alone = executor(&ops, 3, vec![meet(2)]);
    assert_eq!((run(&alone, &[0]), run(&alone, &[1])), (Ok(vec![]), Ok(vec![])));
}

#[test]
fn a_failure_ends_an_endless_loop_and_a_wait_and_the_next_step_is_clean() {
    let mut waiting = GraphBuilder::new();
    let mut failing = GraphBuilder::new();
    get(&mut waiting, "never");
    failing.op("Fail").name("culprit").finish();
    let error = run(&executor(&ops(), 1, vec![counting_loop(), waiting, failing]), &[0, 0, 1]);
    assert_eq!(error, Err(status!(DataLoss, "node 'culprit' (Fail): as asked")));

    let looping = executor(&ops(), 1, vec![counting_loop()]);
    let token = CancelToken::new();
    let step = Step::builder(1).cancelled_by(&token).build();
    let (sender, outcome) = mpsc::channel();
    looping.start(
        step,
        &[0.into(), 0.into(), 1.into()],
        RunOptions::default(),
        Box::new(move |o| sender.send(o).unwrap()),
    );
    token.cancel(status!(Cancelled, "enough"));
    assert_eq!(outcome.recv().unwrap(), Err(status!(Cancelled, "enough")));
    assert_eq!(run(&looping, &[0, 3, 10]), Ok(vec![Some(12.into())]));
}

#[test]
fn an_endless_loop_starves_nothing_in_its_partition() {
    for (endless_first, is_traced) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut builder = GraphBuilder::new();
        let [zero, one, limit] = [0, 1, 2].map(|index| arg(&mut builder, index));
        let mut loops = [("endless", &zero), ("finite", &one)];
        loops.rotate_left(usize::from(!endless_first));
        for (frame, step) in loops {
            let total =
                add_loop(&mut builder, (frame, 4), [&zero, step, &limit], |b, [total, step, _]| {
                    b.apply("Add", &[total, step])
                });
            builder
                .op("Hiccup")
                .name(frame)
                .input(total)
                .attr("every", 7)
                .attr("fails_at", 1000)
                .finish();
        }
        let executor = executor(&ops(), 1, vec![builder]);
        // A kernel counts as long until it has been timed.
        for _ in ["cold", "warm"] {
            let step = Step::builder(1).deadline(Duration::from_secs(30).into()).build();
            let options =
                RunOptions { collector: is_traced.then(Default::default), ..RunOptions::default() };
            let error = executor.run(step, &[0, 1, 1000].map(Into::into), options).unwrap_err();
            assert_eq!(error, status!(DataLoss, "node 'finite' (Hiccup): in iteration 0"));
        }
    }
}

#[test]
fn a_short_step_starts_here_but_neither_waits_nor_loops_here() {
    let start = |executor: &Executor, step: &Arc<Step>, feeds: [i32; 3]| {
        executor.local().starts_quickly.store(true, std::sync::atomic::Ordering::Relaxed);
        let options = RunOptions { start_here_if_short: true, collector: None };
        let (sender, outcome) = mpsc::channel();
        executor.start(
            step.clone(),
            &feeds.map(Into::into),
            options,
            Box::new(move |o| sender.send(o).unwrap()),
        );
        outcome
    };
    let mut short = GraphBuilder::new();
    let mut waiting = GraphBuilder::new();
    let fed = arg(&mut short, 0);
    fetch(&mut short, 0, &fed);
    let outcome = start(&executor(&ops(), 1, vec![short]), &Step::builder(1).build(), [7, 0, 0]);
    assert_eq!(outcome.try_recv(), Ok(Ok(vec![Some(7.into())])));

    get(&mut waiting, "never");
    for endless in [waiting, counting_loop()] {
        let step = Step::builder(1).build();
        let outcome = start(&executor(&ops(), 1, vec![endless]), &step, [0, 0, 1]);
        step.cancel_token().cancel(status!(Cancelled, "enough"));
        assert_eq!(outcome.recv().unwrap(), Err(status!(Cancelled, "enough")));
    }
}

#[test]
fn a_deadline_names_what_waits_and_what_runs() {
    let mut waiting = GraphBuilder::new();
    get(&mut waiting, "never");
    let step = || Step::builder(1).deadline(Duration::from_millis(200).into()).build();
    let stuck = executor(&ops(), 1, vec![waiting]);
    let (sender, outcome) = mpsc::channel();
    stuck.start(step(), &[], RunOptions::default(), Box::new(move |o| sender.send(o).unwrap()));
    let endless = executor(&ops(), 1, vec![counting_loop()]).run(
        step(),
        &[0.into(), 0.into(), 1.into()],
        RunOptions::default(),
    );
    for (outcome, words) in [
        (stuck.run(step(), &[], RunOptions::default()), "node 'Get' (Get) on"),
        (endless, "still computing"),
    ] {
        let error = outcome.unwrap_err();
        assert!(
            error.code() == Code::DeadlineExceeded && error.message().contains(words),
            "{error}"
        );
    }
    assert_eq!(outcome.recv().unwrap().unwrap_err().code(), Code::DeadlineExceeded);
}

#[test]
fn a_collector_sees_every_run_of_every_kernel() {
    let collector = Arc::new(Collector::new());
    let options = RunOptions { collector: Some(collector.clone()), ..RunOptions::default() };
    executor(&ops(), 1, vec![counting_loop()])
        .run(Step::builder(7).build(), &[0.into(), 1.into(), 5.into()], options)
        .unwrap();
    let events = collector.take();
    assert_eq!(
        ["Add", "Less"]
            .map(|op| events.iter().filter(|event| &*event.op == op && event.step == 7).count()),
        [5, 6]
    );
}

#[test]
fn a_collector_sees_the_order_in_which_an_untraced_step_runs() {
    let order = Arc::new(std::sync::Mutex::new(Vec::new()));
    let mut ops = ops();
    let log = order.clone();
    ops.define("Log(x: int32) -> (y: int32)", move |spec| {
        let log = log.clone();
        let name = spec.node().name.clone();
        kernel(move |context| {
            log.lock().unwrap().push(name.clone());
            context.set_output(0, context.input(0).clone());
            Ok(())
        })
    });
    // Sequential mode takes two chains by turns, and the counters take them one after the other.
    let mut builder = GraphBuilder::new();
    let fed = arg(&mut builder, 0);
    let firsts = [(); 2].map(|()| builder.apply("Log", &[&fed]));
    for first in firsts {
        builder.apply("Log", &[&first]);
    }
    let executor = executor(&ops, 1, vec![builder]);
    let step = |collector: Option<Arc<Collector>>| {
        for node in &executor.shared.plans[0].nodes {
            node.cost.update(Duration::ZERO);
        }
        let options = RunOptions { collector, ..RunOptions::default() };
        executor.run(Step::builder(1).build(), &[0.into()], options).unwrap();
        std::mem::take(&mut *order.lock().unwrap())
    };
    let collector = Arc::new(Collector::new());
    let untraced = step(None);
    assert_eq!(step(Some(collector.clone())), untraced);
    assert!(collector.take().iter().map(|event| &*event.node).eq(&untraced));
}

#[test]
fn nodes_with_slots_run_their_kernels_if_the_rendezvous_has_a_subscriber() {
    let mut sender = GraphBuilder::new();
    let mut receiver = GraphBuilder::new();
    let fed = arg(&mut sender, 0);
    put(&mut sender, "x", &fed);
    let received = get_from_slot(&mut receiver, "x");
    fetch(&mut receiver, 0, &received);
    let executor = executor(&ops(), 1, vec![receiver, sender]);
    let shared = Arc::new(rondel_rendezvous::Rendezvous::new());
    for value in 0..3 {
        let step = Step::builder(1).rendezvous(shared.clone()).build();
        let fetched = executor.run(step, &[value.into()], RunOptions::default());
        assert_eq!(fetched, Ok(vec![Some(value.into())]));
    }
    assert!(shared.is_empty());
}

#[test]
fn slots_carry_live_and_dead_tensors_and_end_at_the_deadline() {
    let mut sender = GraphBuilder::new();
    let mut receiver = GraphBuilder::new();
    let [x, y] = [0, 1].map(|index| arg(&mut sender, index));
    let is_less = sender.apply("Less", &[&x, &y]);
    let branches = sender.apply("Switch", &[&x, &is_less]);
    for (index, key) in ["no", "yes"].into_iter().enumerate() {
        put(&mut sender, key, &branches.output(index));
        let received = get_from_slot(&mut receiver, key);
        fetch(&mut receiver, index, &received);
    }
    let linked = executor(&ops(), 2, vec![receiver, sender]);
    assert_eq!(run(&linked, &[1, 2]), Ok(vec![None, Some(1.into())]));
    assert_eq!(run(&linked, &[3]).unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(run(&linked, &[3, 2]), Ok(vec![Some(3.into()), None]));

    let step = Step::builder(1).deadline(Duration::from_millis(100).into()).build();
    let error = executor(&ops(), 1, deadlock()).run(step, &[], RunOptions::default()).unwrap_err();
    assert_eq!(
        (error.code(), error.message().matches("(Get) on").count()),
        (Code::DeadlineExceeded, 2),
        "{error}"
    );
}

#[test]
fn a_failure_deep_in_a_plain_loop_knows_its_iteration() {
    let mut builder = GraphBuilder::new();
    let [start, step, limit] = [0, 1, 2].map(|index| arg(&mut builder, index));
    let total =
        add_loop(&mut builder, ("loop", 4), [&start, &step, &limit], |b, [total, step, _]| {
            let total =
                b.op("Hiccup").input(total).attr("every", 50).attr("fails_at", 777).finish();
            b.apply("Add", &[&total, step])
        });
    fetch(&mut builder, 0, &total);
    let executor = executor(&ops(), 1, vec![builder]);
    assert!(executor.shared.plans[0].frames[1].is_sequential);
    assert_eq!(
        run(&executor, &[0, 1, 1000]),
        Err(status!(DataLoss, "node 'Hiccup' (Hiccup): in iteration 777"))
    );
    assert_eq!(run(&executor, &[0, 2, 1000]), Ok(vec![Some(1000.into())]));
}

proptest! {
    /// Kernels defer at any point of a partition or a loop in sequential mode.
    #[test]
    fn the_counters_catch_up_anywhere(
        nodes in prop::collection::vec((any::<[prop::sample::Index; 2]>(), 2..9i32), 1..8), limit in 0..200i32,
    ) {
        // Sums of earlier nodes. The value of each is a multiple of `x`.
        let mut factors = vec![1];
        for (picks, _) in &nodes {
            factors.push(picks.iter().map(|pick| pick.get(&factors)).sum::<i32>());
        }
        let sums = |b: &mut GraphBuilder, x: &str| {
            let mut values = vec![x.to_owned()];
            for (picks, every) in &nodes {
                let sum = b.apply("Add", &picks.map(|pick| &**pick.get(&values)));
                values.push(b.op("Hiccup").input(sum).attr("every", *every).finish().to_string());
            }
            values.pop().unwrap()
        };
        let mut looping = GraphBuilder::new();
        let mut flat = GraphBuilder::new();
        let [start, step, end] = [0, 1, 2].map(|index| arg(&mut looping, index));
        let total = add_loop(&mut looping, ("loop", 3), [&start, &step, &end], |b, [total, step, _]| {
            let unused = sums(b, total);
            b.op("Add").inputs([total, step, &format!("^{unused}")]).finish()
        });
        fetch(&mut looping, 0, &total);
        let x = arg(&mut flat, 2);
        let last = sums(&mut flat, &x);
        fetch(&mut flat, 1, &last);

        let executor = executor(&ops(), 1, vec![looping, flat]);
        for limit in limit..limit + 4 {
            let expected = [limit, limit * factors[nodes.len()]].map(|value| Some(value.into()));
            prop_assert_eq!(run(&executor, &[0, 1, limit]).unwrap(), expected);
        }
    }

    #[test]
    fn nested_loops_in_a_branch_equal_plain_rust(
        cases in prop::collection::vec((-5..30i32, 1..5i32, 0..30i32), 3), widths: [u8; 2],
    ) {
        let mut builder = GraphBuilder::new();
        let [start, step, limit] = [0, 1, 2].map(|index| arg(&mut builder, index));
        let is_taken = builder.apply("Less", &[&step, &limit]);
        let branch = builder.apply("Switch", &[&start, &is_taken]);
        let width = |level: usize| usize::from(widths[level] % 4) + 1;
        let total = add_loop(&mut builder, ("outer", width(0)), [&branch.output(1), &step, &limit], |b, [total, step, _]| {
            let stop = b.apply("Add", &[total, step]);
            let stop = b.apply("Add", &[&stop, step]);
            add_loop(b, ("inner", width(1)), [total, step, &stop], |b, [total, step, _]| b.apply("Add", &[total, step]))
        });
        let merged = builder.apply("Merge", &[&branch, &total]);
        for (index, tensor) in [&total, &merged, &merged.output(1)].into_iter().enumerate() {
            fetch(&mut builder, index, tensor);
        }

        let executor = executor(&ops(), 1, vec![builder]);
        for (start, step, limit) in cases {
            let total = (step < limit).then(|| (start..).step_by(2 * step as usize).find(|&total| total >= limit).unwrap());
            let expected = [total, total.or(Some(start)), Some(total.is_some().into())];
            prop_assert_eq!(run(&executor, &[start, step, limit]).unwrap(), expected.map(|value| value.map(Into::into)));
        }
    }
}
