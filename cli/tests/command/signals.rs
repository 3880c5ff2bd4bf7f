//! What signals do to the commands.

use rondel_graph::{FunctionRef, GraphBuilder};
use rondel_tensor::DType;
use rustix::process::Signal;

use crate::folder::{Ended, Folder, RONDEL, Running, assert_has, start_with};
use crate::graphs::batch_folder;

const TRAIN: &str = "run graph.pb --init init --feed x=x.npy --batch 4 --shuffle 5 --target update";
/// A run that only a signal ends.
const ENDLESS: &str = "--epochs 1000000000 --watch update --save state";

/// A loop that never ends, and starts from the node `start`.
fn endless_loop() -> GraphBuilder {
    let mut cond = GraphBuilder::new();
    let always = cond.constant(true);
    let cond = cond.into_function("cond(i: int32) -> (going: bool)".parse().unwrap(), [always]);
    let body = "body(i: int32) -> (j: int32)".parse().unwrap();

    let mut graph = GraphBuilder::new();
    graph.define(cond);
    graph.define(GraphBuilder::new().into_function(body, ["i"]));
    let one = rondel_tensor::Tensor::scalar(1);
    let start =
        graph.op("Const").name("start").attr("value", one).attr("dtype", DType::I32).finish();
    graph
        .op("While")
        .input(start)
        .attr("cond", FunctionRef::from("cond"))
        .attr("body", FunctionRef::from("body"))
        .finish();
    graph
}

#[test]
fn an_endless_step_ends_at_ctrl_c_or_at_the_timeout() {
    let folder = Folder::new();
    folder.write("endless.pb", endless_loop());
    let error = folder.fails("run endless.pb --fetch While --timeout 0.2", "", 1);
    assert_has(&error, "DeadlineExceeded");
    assert_has(&error, "CPU:0 was still computing");

    let line = "run endless.pb --fetch While --watch start --timeout 100";
    let mut run = Running::start(&mut folder.command(line, ""));
    run.await_line("step 1: start = 1");
    run.signal(Signal::INT);
    let ended = run.finish();
    assert_eq!((ended.status, &*ended.stderr), (Some(130), "Cancelled: interrupted\n"));
}

#[test]
fn a_second_signal_gives_up_the_save_that_waits_for_an_endless_step() {
    let folder = Folder::new();
    folder.write("endless.pb", endless_loop());
    let line = "run endless.pb --fetch While --watch start --save state";
    let mut run = Running::start(&mut folder.command(line, ""));
    run.await_line("step 1: start = 1");
    run.signal(Signal::TERM);
    // Signals that follow each other closely count as one.
    std::thread::sleep(std::time::Duration::from_millis(500));
    while !run.status_field("State").starts_with('Z') {
        run.signal(Signal::TERM);
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    assert_eq!(run.finish().status, Some(143));
    assert!(!folder.path("state.index").exists());
}

/// The step after which a run says that it has stopped and saved.
fn last_step(ended: &Ended) -> u64 {
    assert_has(&ended.stderr, "stopped after step ");
    let (_, rest) = ended.stderr.split_once("stopped after step ").unwrap();
    rest.split(' ').next().unwrap().parse().unwrap()
}

/// `interrupt` starts a run, and stops it once it has made a step. It is called twice, and the two
/// runs must add up to one.
fn assert_resumes(interrupt: impl Fn(&Folder, &str) -> Ended) {
    let folder = batch_folder();
    let line = format!("{TRAIN} {ENDLESS}");
    let first = last_step(&interrupt(&folder, &line));
    let ended = interrupt(&folder, &line);
    assert_has(&ended.stderr, &format!("resuming with step {}", first + 1));

    let steps = last_step(&ended);
    folder.succeeds(&format!("{TRAIN} --steps {steps} --save unbroken"), "");
    let state = |prefix| folder.succeeds("run graph.pb --fetch state --restore GRAPH", prefix);
    assert_eq!(state("state"), state("unbroken"));
}

#[test]
fn the_first_signal_saves_and_the_same_command_resumes() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        assert_resumes(|folder, line| {
            let mut run = Running::start(&mut folder.command(line, ""));
            run.await_line("step ");
            run.signal(signal);
            let ended = run.finish();
            assert_eq!(ended.status, Some(128 + signal.as_raw()), "{}", ended.stderr);
            ended
        });
    }
}

#[test]
fn a_signal_to_any_process_of_a_job_saves_in_all() {
    // The third process has no device.
    for signalled in 0..3 {
        assert_resumes(|folder, line| {
            let mut ranks = folder.start_job(&[line; 3], "");
            ranks[0].await_line("step ");
            ranks[signalled].signal(Signal::TERM);
            let mut ended = Vec::from_iter(ranks.into_iter().map(Running::finish));
            assert_eq!(ended[1..], [Ended::silently(143), Ended::silently(143)]);
            ended.remove(0)
        });
    }
}

#[test]
fn the_launcher_passes_a_signal_on_and_waits_for_the_save() {
    assert_resumes(|folder, line| {
        let mut launcher = folder.command(&format!("launch -n 2 -- GRAPH {line}"), RONDEL);
        let mut launcher = Running::start(&mut launcher);
        launcher.await_line("step ");
        launcher.signal(Signal::TERM);
        launcher.finish()
    });
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let folder = batch_folder();
    let run = format!("{TRAIN} {ENDLESS}");
    let launch = format!("launch -n 2 -- GRAPH {run}");
    let worker = "worker --cluster ps=127.0.0.1:2222 --job ps --listen 127.0.0.1:0";
    for (line, status) in [(&*run, 143), (&*launch, 143), (worker, 0)] {
        let mut command = folder.command(line, RONDEL);
        start_with(&mut command, Signal::HUP, libc::SIG_IGN);
        let mut running = Running::start(&mut command);
        if line == worker {
            running.await_error_line("127.0.0.1");
        } else {
            running.await_line("step ");
        }
        let ignored = u64::from_str_radix(&running.status_field("SigIgn"), 16).unwrap();
        assert_ne!(ignored & 1 << (Signal::HUP.as_raw() - 1), 0, "{line}");
        running.signal(Signal::HUP);
        running.signal(Signal::TERM);
        assert_eq!(running.finish().status, Some(status), "{line}");
    }
}
