//! `rondel launch` and `rondel bench all-reduce`.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

fn rondel(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rondel"));
    command.args(words.split(' ')).stdin(Stdio::null());
    command
}

fn launch(options: &str, script: &str) -> Output {
    rondel(&format!("launch {options} -- sh -c")).arg(script).output().unwrap()
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(bytes).unwrap().lines().collect();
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
    let output = launch("-n 2", r#"echo "$RANK of $WORLD_SIZE"; printf unfinished >&2"#);
    assert!(output.status.success());
    assert_eq!(sorted_lines(&output.stdout), ["[0] 0 of 2", "[1] 1 of 2"]);
    assert_eq!(sorted_lines(&output.stderr), ["[0] unfinished", "[1] unfinished"]);
}

#[test]
fn the_first_failure_is_passed_on_and_no_child_is_left() {
    let output =
        launch("-n 3", r#"trap "" TERM; sleep 600 & echo $!; [ $RANK = 1 ] && exit 7; wait"#);
    assert_eq!(
        (output.status.code(), sorted_lines(&output.stderr)),
        (Some(7), vec!["error: rank 1 exited with status 7"])
    );
    sorted_lines(&output.stdout).into_iter().for_each(assert_ends);
}

#[test]
fn survivors_can_be_spared() {
    let output = launch("-n 2 --keep-going", "[ $RANK = 0 ] && kill -9 $$; sleep 2; echo spared");
    assert_eq!(
        (output.status.code(), sorted_lines(&output.stdout)),
        (Some(137), vec!["[1] spared"])
    );
}

#[test]
fn ranks_end_with_the_launcher() {
    for signal in [Signal::INT, Signal::KILL] {
        let mut launcher = rondel("launch -n 2 -- sh -c")
            .arg("echo $$; exec sleep 600")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let ranks: Vec<_> = BufReader::new(launcher.stdout.take().unwrap())
            .lines()
            .take(2)
            .map(Result::unwrap)
            .collect();
        kill_process(Pid::from_child(&launcher), signal).unwrap();
        assert_eq!(launcher.wait().unwrap().code(), (signal == Signal::INT).then_some(130));
        ranks.iter().for_each(|line| assert_ends(line));
    }
}

#[test]
fn wrong_calls_are_explained() {
    for (words, code, part) in [
        ("launch -n 2 -- ./no-such-program", 1, "no-such-program"),
        ("launch -n 0 -- true", 2, "--ranks"),
        ("bench all-reduce --bytes 7", 2, "multiple of 4"),
        ("bench all-reduce --transport thread --bytes 9000000000GiB", 1, "no memory"),
    ] {
        let output = rondel(words).output().unwrap();
        assert!(
            output.status.code() == Some(code)
                && String::from_utf8_lossy(&output.stderr).contains(part),
            "{words}: {output:?}"
        );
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
        let output =
            rondel(&format!("bench all-reduce --json --bytes 8,1KiB {options}")).output().unwrap();
        let records: Vec<serde_json::Value> = output
            .stdout
            .lines()
            .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
            .collect();
        assert_eq!(
            records.iter().map(|record| &record["bytes"]).collect::<Vec<_>>(),
            [8, 1024],
            "{options}: {output:?}"
        );
        assert!(
            output.status.success()
                && records.iter().all(|record| record["median_us"].as_f64() > Some(0.0))
        );
    }
}
