//! `rondel launch` and `rondel bench all-reduce`.

use std::time::Duration;

use rustix::process::Signal;

use crate::folder::{Ended, Folder, RONDEL, Running, assert_has};

fn launch(options: &str, script: &str) -> Ended {
    let folder = Folder::new();
    let mut command = folder.command(&format!("launch {options} -- sh -c GRAPH"), script);
    command.output().unwrap().into()
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

/// Waits for the process whose id ends `line`. The scripts' own would last ten minutes.
fn assert_ends(line: &str) {
    let stat = format!("/proc/{}/stat", line.trim().rsplit(' ').next().unwrap());
    let has_ended = |_| {
        std::thread::sleep(Duration::from_millis(10));
        std::fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z "))
    };
    assert!((0..3000).any(has_ended), "{line} was left behind");
}

#[test]
fn each_ranks_lines_are_labelled() {
    let ended = launch("-n 2", r#"echo "$RANK of $WORLD_SIZE"; printf unfinished >&2"#);
    assert_eq!(ended.status, Some(0));
    assert_eq!(sorted_lines(&ended.stdout), ["[0] 0 of 2", "[1] 1 of 2"]);
    assert_eq!(sorted_lines(&ended.stderr), ["[0] unfinished", "[1] unfinished"]);
}

#[test]
fn the_first_failure_is_passed_on_and_no_child_is_left() {
    let script = r#"trap "" TERM; sleep 600 & echo $!; [ $RANK = 1 ] && exit 7; wait"#;
    let ended = launch("-n 3", script);
    assert_eq!(ended.status, Some(7));
    assert_eq!(ended.stderr, "error: rank 1 exited with status 7\n");
    for line in ended.stdout.lines() {
        assert_ends(line);
    }
}

#[test]
fn survivors_can_be_spared() {
    let ended = launch("-n 2 --keep-going", "[ $RANK = 0 ] && kill -9 $$; sleep 2; echo spared");
    assert_eq!(ended.status, Some(137));
    assert_eq!(ended.stdout, "[1] spared\n");
}

#[test]
fn a_rank_is_restarted_up_to_a_limit_and_leaves_no_child() {
    let script = r#"if [ $RANK = 0 ]; then until [ -e done ]; do sleep 0.01; done; exit; fi
        sleep 600 & echo "${RONDEL_RESTART_COUNT:-0} $!"
        [ "$RONDEL_RESTART_COUNT" = 2 ] || kill -9 $$; touch done"#;
    let ended = launch("-n 2 --restarts 2", script);
    assert_eq!(ended.status, Some(0));
    assert_has(&ended.stderr, "rank 1 was ended by signal 9: restart 2 of 2");
    assert_eq!(ended.stdout.lines().inspect(|line| assert_ends(line)).count(), 3);
    assert_eq!(launch("-n 2 --restarts 1", script).status, Some(137));
}

#[test]
fn a_restarted_rank_does_not_wait_for_a_job_that_has_finished() {
    let script = format!(
        r#"if [ $RANK = 0 ]; then until [ -e restarted ]; do sleep 0.01; done; exit; fi
        [ -n "$RONDEL_RESTART_COUNT" ] || exit 3
        touch restarted; exec {RONDEL} bench all-reduce --bytes 8"#
    );
    let ended = launch("-n 2 --restarts 1", &script);
    assert_eq!(ended.status, Some(0));
    assert_has(&ended.stderr, "the job has finished without this rank");
}

#[test]
fn a_wrong_variable_on_one_rank_is_told_to_the_others() {
    for odd in [0, 1] {
        let script = format!(
            "[ $RANK = {odd} ] && export RONDEL_TRANSPORT=pigeon; exec {RONDEL} bench all-reduce --bytes 8"
        );
        let ended = launch("-n 2 --keep-going", &script);
        assert_has(
            &ended.stderr,
            &format!("rank {odd} failed: RONDEL_TRANSPORT: \"pigeon\" is not"),
        );
    }
}

#[test]
fn ranks_end_with_the_launcher() {
    let folder = Folder::new();
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut command = folder.command("launch -n 2 -- sh -c GRAPH", "echo $$; exec sleep 600");
        let mut launcher = Running::start(&mut command);
        let ranks = [launcher.await_line("] "), launcher.await_line("] ")];
        launcher.signal(signal);
        assert_eq!(launcher.finish().status, status);
        for line in ranks {
            assert_ends(&line);
        }
    }
}

#[test]
fn wrong_calls_are_explained() {
    for (line, status, part) in [
        ("launch -n 2 -- ./no-such-program", 1, "no-such-program"),
        ("launch -n 0 -- true", 2, "--ranks"),
        ("bench all-reduce --bytes 7", 2, "multiple of 4"),
        ("bench all-reduce --transport thread --bytes 9000000000GiB", 1, "no memory"),
    ] {
        assert_has(&Folder::new().fails(line, "", status), part);
    }
}

#[test]
fn the_benchmark_prints_a_line_for_each_size() {
    for options in [
        "--transport thread --ranks 3",
        "--transport shm --group-buffers",
        "--transport tcp --algorithm ring",
        "--ranks 1",
    ] {
        let line = format!("bench all-reduce --json --bytes 8,1KiB {options}");
        let mut sizes = Vec::new();
        for line in Folder::new().succeeds(&line, "").lines() {
            let record: serde_json::Value = serde_json::from_str(line).unwrap();
            assert!(record["median_us"].as_f64() > Some(0.0), "{options}: {record}");
            sizes.push(record["bytes"].clone());
        }
        assert_eq!(sizes, [8, 1024], "{options}");
    }
}

#[test]
fn every_call_is_timed_and_checked() {
    let calls = "broadcast reduce all-gather reduce-scatter all-to-all gather scatter barrier";
    for call in calls.split(' ').chain(["ping-pong", "send-recv"]) {
        let line = format!("bench {call} --ranks 3 --group-buffers --calls 2 --bytes 8,100KiB");
        assert_eq!(Folder::new().succeeds(&line, "").lines().count(), 2, "{call}");
    }
}

#[test]
fn ranks_get_the_highest_limit_on_descriptors() {
    let script =
        format!("ulimit -Sn 256; ulimit -Hn; '{RONDEL}' launch -n 1 -- sh -c 'ulimit -Sn'");
    let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let (hard, soft) = printed.trim().split_once('\n').unwrap();
    assert!(soft.ends_with(hard), "{printed}");
}
