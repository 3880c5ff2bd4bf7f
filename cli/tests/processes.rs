//! `rondel run` in several processes.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/conformance/cases");
const TRAIN: &str = "run models/train-digits/graph.pb --init init --target train --fetch loss";

fn rondel(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rondel"));
    command
        .args(words.split(' '))
        .current_dir(CASES)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Starts a process for each command, as Open MPI would, which names a job and gives no address.
fn start(commands: &[&str]) -> Vec<Child> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let name = format!("test-{}-{}", std::process::id(), JOBS.fetch_add(1, Relaxed));
    let size = commands.len().to_string();
    let start = |(rank, words): (usize, &&str)| {
        let mut command = rondel(words);
        command.env("OMPI_COMM_WORLD_RANK", rank.to_string()).env("PMIX_NAMESPACE", &name);
        command
            .envs([("OMPI_COMM_WORLD_SIZE", &size), ("OMPI_COMM_WORLD_LOCAL_SIZE", &size)])
            .spawn()
            .unwrap()
    };
    commands.iter().enumerate().map(start).collect()
}

/// The exit code, the output and the errors.
fn said(output: Output) -> (i32, String, String) {
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn finish(ranks: Vec<Child>) -> Vec<(i32, String, String)> {
    ranks.into_iter().map(|rank| said(rank.wait_with_output().unwrap())).collect()
}

#[test]
fn rank_0_prints_what_one_process_would_and_a_third_is_idle() {
    let words = format!("{TRAIN} --steps 3 --watch accuracy");
    let alone = said(rondel(&words).output().unwrap());
    assert_eq!((alone.0, alone.1.lines().count()), (0, 4), "{alone:?}");
    assert_eq!(finish(start(&[&*words; 3])), [alone, Default::default(), Default::default()]);
}

#[test]
fn only_rank_0_reports_an_error_and_all_fail() {
    let ranks = finish(start(
        &["run errors/assert-while-ring-waits/graph.pbtxt --fetch CollectiveReduceV2 --fetch CollectiveReduceV2_2";
            2],
    ));
    assert!(
        ranks[0].0 == 1
            && ranks[0].2.starts_with("error: InvalidArgument")
            && ranks[0].2.contains("culprit"),
        "{ranks:?}"
    );
    assert_eq!(ranks[1], (1, String::new(), String::new()));
}

#[test]
fn processes_that_differ_are_refused() {
    let other_graph = TRAIN.replace("train-digits", "train-digits-4");
    for (theirs, complaint) in [
        (format!("{TRAIN} --steps 2"), "differ in --steps: rank 0 has none, but rank 1 has 2"),
        (other_graph, "differ in their graph"),
        (TRAIN.replace("graph.pb", "absent.pb"), "NotFound: rank 1: models/train-digits/absent.pb"),
    ] {
        let ranks = finish(start(&[TRAIN, &theirs]));
        assert!(
            ranks.iter().all(|rank| rank.0 == 1) && ranks[0].2.contains(complaint),
            "{ranks:?}"
        );
    }
}

#[test]
fn a_killed_process_is_named_and_the_job_resumes_to_the_same_result() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model").display().to_string();
    let mut ranks = start(
        &[&*format!("{TRAIN} --steps 1000000000 --watch loss --save {prefix} --save-every 1"); 2],
    );
    let mut lines = BufReader::new(ranks[0].stdout.take().unwrap()).lines();
    assert!(lines.nth(3).unwrap().unwrap().starts_with("step 4"));
    ranks[1].kill().unwrap();
    ranks.pop().unwrap().wait().unwrap();
    let done = 4 + lines.count();
    let (code, _, error) = finish(ranks).remove(0);
    assert!(
        code == 1 && error.contains("Unavailable") && error.contains("rank 1 is gone"),
        "{error}"
    );

    // However far it got, the unbroken run and the resumed one must be asked to end at the same
    // step.
    let steps = format!("--steps {}", done + 5);
    let unbroken = said(rondel(&format!("{TRAIN} {steps}")).output().unwrap());
    let resumed = finish(start(&[&*format!("{TRAIN} {steps} --restore {prefix}"); 2])).remove(0);
    assert!(resumed.2.contains("resuming with step"), "{resumed:?}");
    assert_eq!((resumed.0, resumed.1), (0, unbroken.1));
}

#[test]
fn a_benchmark_runs_equally_many_steps_everywhere() {
    let ranks = finish(start(&[&*(TRAIN.replace("run", "bench step") + " --json"); 3]));
    assert!(ranks[0].1.contains("median_us") && ranks.iter().all(|rank| rank.0 == 0), "{ranks:?}");
}
