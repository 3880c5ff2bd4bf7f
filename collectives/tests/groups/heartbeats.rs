//! Ranks that stop, and ranks that only seem to.

use std::process::Command;
use std::time::Duration;

use rondel_collectives::{Code, Fault, Group, Join};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::harness::{BOTH, await_failure, expect_error, in_processes};

const TIMEOUT: Duration = Duration::from_secs(1);

/// The group, and each rank's process id.
fn join() -> (Group, Vec<i32>) {
    let mut group = Group::join(Join::from_env().unwrap().heartbeat_timeout(TIMEOUT)).unwrap();
    let (processes, _) = group.all_gather_uneven(&[getpid().as_raw_pid()]).unwrap();
    (group, processes)
}

#[test]
fn a_stopped_rank_is_named_and_the_others_go_on() {
    // Rank 5 has no control link to rank 2.
    in_processes(BOTH, &[10], || {
        let (mut group, processes) = join();
        if group.rank() == 2 {
            kill_process(getpid(), Signal::STOP).unwrap();
            // Another thread may take the signal, and this one runs on until that is scheduled.
            await_failure(&group);
            assert!(group.barrier().is_err());
            return;
        }
        let error = group.barrier().unwrap_err();
        let survivors = Vec::from_iter((0..group.size()).filter(|&rank| rank != 2));
        let smaller = group.subgroup(&survivors);
        kill_process(Pid::from_raw(processes[2]).unwrap(), Signal::CONT).ok();

        smaller.unwrap().barrier().unwrap();
        assert_eq!(Fault::of(&error), Some(Fault::PeerSilent(2)));
        expect_error::<()>(Err(error), Code::Unavailable, &["rank 2 gave no sign of life for 1s"]);
    });
}

#[test]
fn a_rank_that_is_slow_even_in_a_callback_is_not_silent() {
    in_processes(BOTH, &[2], || {
        let (mut group, _) = join();
        let (finish, finished) = std::sync::mpsc::channel();
        if group.rank() == 1 {
            group.mailbox().recv(0, b"work", move |_| {
                std::thread::sleep(2 * TIMEOUT);
                finish.send(()).unwrap();
            });
        }
        group.barrier().unwrap();
        match group.rank() {
            0 => group.mailbox().send(1, b"work", [0], drop),
            _ => finished.recv().unwrap(),
        }
        group.barrier().unwrap();
    });
}

#[test]
fn a_job_that_is_stopped_and_resumed_survives() {
    in_processes(BOTH, &[3], || {
        let (mut group, processes) = join();
        if group.rank() == 0 {
            let all = Vec::from_iter(processes.iter().map(i32::to_string)).join(" ");
            let script = format!("kill -STOP {all}; /bin/sleep 2; kill -CONT {all}");
            assert!(Command::new("/bin/sh").args(["-c", &script]).status().unwrap().success());
            std::thread::sleep(TIMEOUT / 4);
        }
        group.barrier().unwrap();
    });
}
