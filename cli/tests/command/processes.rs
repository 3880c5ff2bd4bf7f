//! `rondel run` in several processes.

use rustix::process::Signal;

use crate::folder::{Ended, Folder, assert_has, case};
use crate::graphs::{batch_folder, numbers};

/// `GRAPH` stands for the folder of the conformance cases.
const TRAIN: &str =
    "run GRAPH/models/train-digits/graph.pb --init init --target train --fetch loss";

#[test]
fn rank_0_prints_what_one_process_would_and_a_third_is_idle() {
    let folder = Folder::new();
    let line = format!("{TRAIN} --steps 3 --watch accuracy");
    let stdout = folder.succeeds(&line, &case(""));
    assert_eq!(stdout.lines().count(), 4, "{stdout}");
    let stderr = "warning: rank 2 gets no work, since the graph puts no node on a device there; \
                  `--replicas 3` shares each batch among all 3 processes\n";
    let expected = [
        Ended { stdout, stderr: stderr.into(), status: Some(0) },
        Ended::silently(0),
        Ended::silently(0),
    ];
    assert_eq!(folder.run_job(&[&*line; 3], &case("")), expected);
}

#[test]
fn only_rank_0_reports_an_error_and_all_fail() {
    let line = "run GRAPH --fetch CollectiveReduceV2 --fetch CollectiveReduceV2_2";
    let graph = case("errors/assert-while-ring-waits/graph.pbtxt");
    let ranks = Folder::new().run_job(&[line; 2], &graph);
    assert_eq!(ranks[0].status, Some(1));
    assert!(ranks[0].stderr.starts_with("error: InvalidArgument"), "{ranks:?}");
    assert_has(&ranks[0].stderr, "culprit");
    assert_eq!(ranks[1], Ended::silently(1));
}

#[test]
fn processes_that_differ_are_refused() {
    for (theirs, complaint) in [
        (format!("{TRAIN} --steps 2"), "differ in --steps: rank 0 has none, but rank 1 has 2"),
        (TRAIN.replace("train-digits", "train-digits-4"), "differ in their graph"),
        (TRAIN.replace("GRAPH", "absent"), "NotFound: rank 1: absent/models/train-digits/graph.pb"),
    ] {
        let ranks = Folder::new().run_job(&[TRAIN, &theirs], &case(""));
        assert!(ranks.iter().all(|rank| rank.status == Some(1)), "{ranks:?}");
        assert_has(&ranks[0].stderr, complaint);
    }
}

#[test]
fn feeds_that_differ_in_one_number_in_the_middle_are_refused() {
    const ROWS: usize = 1 << 19;
    let folder = batch_folder();
    let mut values = numbers(ROWS as i64);
    folder.write_array("x.npy", values.clone());
    values.as_mut_slice::<i64>().unwrap()[ROWS / 2] += 1;
    folder.write_array("other.npy", values);
    for batch in ["", " --batch 65536"] {
        let ours = format!("run graph.pb --feed x=x.npy --fetch double{batch}");
        let ranks = folder.run_job(&[&ours, &ours.replace("x.npy", "other.npy")], "");
        assert!(ranks.iter().all(|rank| rank.status == Some(1)), "{ranks:?}");
        assert_has(&ranks[0].stderr, "differ in feed 1");
    }
}

#[test]
fn a_killed_process_is_named_and_the_job_resumes_to_the_same_result() {
    let folder = Folder::new();
    let line = format!("{TRAIN} --steps 1000000000 --watch loss --save model --save-every 1");
    let mut ranks = folder.start_job(&[&*line; 2], &case(""));
    ranks[0].await_line("step 4");
    ranks[1].signal(Signal::KILL);
    let survivor = ranks.remove(0).finish();
    assert_eq!(survivor.status, Some(1));
    assert_has(&survivor.stderr, "Unavailable");
    assert_has(&survivor.stderr, "rank 1 is gone");

    // However far it got, the unbroken run and the resumed one must be asked to end at the same
    // step.
    let done = 4 + survivor.stdout.lines().count();
    let line = format!("{TRAIN} --steps {}", done + 5);
    let unbroken = folder.succeeds(&line, &case(""));
    let resumed = folder.run_job(&[&*format!("{line} --restore model"); 2], &case("")).remove(0);
    assert_has(&resumed.stderr, "resuming with step");
    assert_eq!((resumed.status, resumed.stdout), (Some(0), unbroken));
}

#[test]
fn a_stopped_process_holds_up_neither_a_step_nor_a_save_past_the_timeout() {
    let folder = Folder::new();
    let line = format!("{TRAIN} --steps 1000000000 --watch loss --save model --save-every 1");
    let mut ranks = folder.start_job(&[&*format!("{line} --timeout 3"); 2], &case(""));
    ranks[0].await_line("step 4");
    ranks[1].signal(Signal::STOP);
    let survivor = ranks.remove(0).finish();
    assert_eq!(survivor.status, Some(1));
    assert_has(&survivor.stderr, "DeadlineExceeded");
}

#[test]
fn a_benchmark_runs_equally_many_steps_everywhere() {
    let line = TRAIN.replace("run", "bench step") + " --json";
    let ranks = Folder::new().run_job(&[&*line; 3], &case(""));
    assert!(ranks.iter().all(|rank| rank.status == Some(0)), "{ranks:?}");
    assert_has(&ranks[0].stdout, "median_us");
}
