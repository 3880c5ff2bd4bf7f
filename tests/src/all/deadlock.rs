//! A step that nothing can wake fails at once, in one process or in several. One that is only slow
//! does not.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rondel_collective_executor::CollectiveExecutor;
use rondel_collectives::Group;
use rondel_graph::{GraphBuilder, Output};
use rondel_graph_mgr::{Client, CompileOptions, GraphMgr, Runtime, Session, StepOptions};
use rondel_kernel::{Registry, kernel};
use rondel_remote::Job;
use rondel_status::{Code, Result, Status};
use rondel_tensor::{DType, Tensor};

fn cpu(index: usize) -> String {
    format!("/job:localhost/replica:0/task:0/device:CPU:{index}")
}

fn all_reduce(graph: &mut GraphBuilder, name: &str, instance: i32, input: &str) -> Output {
    let keys = [2, 1, instance].map(|key| graph.constant(key));
    let node = graph.op("CollectiveReduceV2").name(name).input(input).inputs(keys);
    node.attr("merge_op", "Add").attr("final_op", "Id").finish()
}

/// On each device `d`: `sum_d`, one member of an all-reduce; `late_d`, a member whose input is slow
/// on the second device; and `second_d`, the end of two all-reduces in crossed order. Also `lost`,
/// a Recv that has no Send.
fn graph() -> GraphBuilder {
    let mut graph = GraphBuilder::new();
    for device in 0..2 {
        let x = graph.on(&cpu(device)).constant([1.0f32, 2.0]);
        all_reduce(&mut graph, &format!("sum_{device}"), 1, &x);
        let first = all_reduce(&mut graph, &format!("first_{device}"), 2 + device as i32, &x);
        all_reduce(&mut graph, &format!("second_{device}"), 3 - device as i32, &first);
        let slow = if device == 1 { graph.apply("Slow", &[&x]) } else { x };
        all_reduce(&mut graph, &format!("late_{device}"), 4, &slow);
    }
    let lost = graph.op("_Recv").name("lost").attr("tensor_type", DType::F32);
    let lost = lost.attr("tensor_name", "unsent").attr("send_device_incarnation", 1);
    lost.attr("send_device", &*cpu(0)).attr("recv_device", &*cpu(1)).finish();
    graph
}

/// `Slow` finishes on another thread, after several of the rounds in which a job looks for a
/// deadlock.
fn define_slow(ops: &mut Registry) {
    ops.define("stateful Slow(x: float32) -> (y: float32)", |_| {
        kernel(|context| {
            let x = context.take_input(0);
            let done = context.defer();
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(300));
                done.finish_with(Ok(x));
            });
            Ok(())
        })
    });
}

fn assert_deadlock(outcome: Result<Vec<Tensor>>, words: &[&str]) {
    let error: Status = outcome.unwrap_err();
    assert_eq!(error.code(), Code::FailedPrecondition, "{error}");
    for words in ["can never finish"].iter().chain(words) {
        assert!(error.message().contains(words), "{error}");
    }
}

fn check(session: &Session, gets_fetches: bool) {
    let run = |fetches: &[&str]| session.run(&[], fetches, &[]);
    let sums = vec![Tensor::from([2.0f32, 4.0]); if gets_fetches { 2 } else { 0 }];
    // In the second round, the processes know the members of the group.
    for _ in 0..2 {
        assert_deadlock(run(&["sum_0"]), &["'sum_0'", "instance 1 of group 1"]);
        assert_deadlock(run(&["sum_1"]), &["'sum_1'", "instance 1 of group 1"]);
        assert_deadlock(run(&["second_0", "second_1"]), &["'first_0'", "'first_1'"]);
        assert_deadlock(run(&["lost", "sum_0", "sum_1"]), &["'lost'", "'unsent' from"]);
        assert_eq!(run(&["late_0", "late_1"]).unwrap(), sums);
    }
    let patient = StepOptions::new().timeout(Duration::from_secs(1 << 20));
    let error = session.run_with(&[], &["sum_0"], &[], &patient).unwrap_err();
    assert_eq!(error.code(), Code::DeadlineExceeded, "{error}");
}

#[test]
fn in_one_process() {
    for threads in [1, 2] {
        let client = Client::builder().cpus(2).threads(threads).build().unwrap();
        let runtime = Runtime::builder(client).ops(define_slow).build().unwrap();
        check(&Session::builder().runtime(runtime).build(graph().finish()).unwrap(), true);
    }
}

#[test]
fn in_a_job() {
    let process = |job: Job| {
        let client = job.cpus(3).unwrap().build().unwrap();
        let runtime = job.runtime(client).unwrap().ops(define_slow).build().unwrap();
        let session = Session::builder().runtime(runtime).build(graph().finish()).unwrap();
        check(&session, job.rank() == 0);
        job.finish(Ok(()), |_| {}).unwrap();
    };
    thread::scope(|scope| {
        for group in Group::threads(3).unwrap() {
            scope.spawn(|| process(Job::new(group)));
        }
    });
}

#[test]
fn the_members_of_a_collective_may_be_in_separate_calls_with_one_step_id() {
    let manager = GraphMgr::new(Runtime::with_cpus(2).unwrap());
    let (sender, outcomes) = mpsc::channel();
    let start = |device: usize, step: i64, options: &StepOptions| {
        let mut graph = GraphBuilder::new();
        let x = graph.on(&cpu(device)).constant(1.0f32);
        all_reduce(&mut graph, "sum", 1, &x);
        let handle = manager.register("s", graph.finish(), &CompileOptions::default()).unwrap();
        let sender = sender.clone();
        let done = Box::new(move |outcome| sender.send(outcome).unwrap());
        manager.execute_async(&handle, step, vec![], vec![], options, done);
    };
    start(0, 1, &StepOptions::new());
    start(0, 2, &StepOptions::new().alone(true));
    assert_deadlock(outcomes.recv().unwrap(), &["'sum'"]);
    start(1, 1, &StepOptions::new());
    assert_eq!(Vec::from_iter(outcomes.iter().take(2)), [Ok(vec![]), Ok(vec![])]);
}

#[test]
fn the_members_of_a_collective_may_be_in_runtimes_that_share_an_executor() {
    let executor = Arc::new(CollectiveExecutor::new());
    let member = |device: usize| {
        let client = Client::builder().cpu_range(device..device + 1).build()?;
        let runtime = Runtime::builder(client).collectives(|_| (*executor).clone()).build()?;
        let mut graph = GraphBuilder::new();
        let x = graph.constant(1.0f32);
        all_reduce(&mut graph, "sum", 1, &x);
        Session::builder().runtime(runtime).build(graph.finish())?.run(&[], &["sum"], &[])
    };
    thread::scope(|scope| {
        let first = scope.spawn(|| member(0));
        while executor.stuck(|_| true).is_empty() && !first.is_finished() {
            thread::yield_now();
        }
        assert_eq!(member(1), Ok(vec![2.0f32.into()]));
        assert_eq!(first.join().unwrap(), Ok(vec![2.0f32.into()]));
    });
}
