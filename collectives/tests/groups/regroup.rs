//! Going on after deaths and silences, and taking newcomers in.

use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rondel_collectives::{Code, Group, Join, ReduceOp, Result, Status, Transport};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::harness::{BOTH, PATIENCE, await_failure, die, everywhere, expect_error, in_processes};

/// The ranks that the members were launched as. All must hold the same.
fn agreed_members(group: &mut Group) -> Result<Vec<usize>> {
    let ids = Vec::from_iter(group.members().iter().map(|member| member.0));
    let (all, _) = group.all_gather_uneven(&ids)?;
    assert_eq!(all, ids.repeat(group.size()));
    Ok(group.members().iter().map(|member| member.rank_in_job()).collect())
}

/// Regroups until a call succeeds.
fn recover(group: &mut Group) -> Vec<usize> {
    loop {
        match agreed_members(group) {
            Ok(members) => return members,
            Err(_) => _ = group.regroup().unwrap(),
        }
    }
}

/// Returns how long the regroup took.
fn lose(victims: &[usize]) -> Duration {
    let mut group = Group::from_env().unwrap();
    let survivors = Vec::from_iter((0..group.size()).filter(|rank| !victims.contains(rank)));
    if victims.contains(&group.rank()) {
        die();
    }
    assert!(group.all_reduce(&mut [1.0f32; 100_000], ReduceOp::Sum).is_err());
    let start = Instant::now();
    let changes = group.regroup().unwrap();
    let took = start.elapsed();
    assert!(changes.left == victims && changes.came.is_empty(), "{changes:?}");
    assert_eq!(agreed_members(&mut group).unwrap(), survivors);
    took
}

#[test]
fn survivors_agree_after_several_deaths() {
    in_processes(BOTH, &[4, 9], || _ = lose(&[0, 2]));
}

#[test]
fn the_last_survivor_goes_on_alone() {
    in_processes(BOTH, &[6], || _ = lose(&[0, 1, 2, 4, 5]));
}

#[test]
#[ignore = "depends on the clock; `cargo xtask jobs` runs it"]
fn timed_a_regroup_after_deaths_takes_under_a_second() {
    in_processes(BOTH, &[8], || {
        let took = lose(&[0, 1, 5]);
        assert!(took < Duration::from_secs(1), "it took {took:?}");
    });
}

#[test]
fn leaders_may_die_during_a_regroup() {
    in_processes(BOTH, &[7], || {
        let mut group = Group::from_env().unwrap();
        let rank = group.rank();
        if rank == 6 {
            die();
        }
        await_failure(&group);
        if rank < 3 {
            // Each dies while it waits for the last rank, which is late.
            group.set_interrupt(Some(Arc::new(|| die())));
        } else if rank == 5 {
            thread::sleep(Duration::from_secs(1));
        }
        assert_eq!(recover(&mut group), [3, 4, 5]);
    });
}

#[test]
fn a_healthy_group_regroups_without_failing_a_call() {
    everywhere(&[1, 5], |mut group| {
        let (rank, size) = (group.rank(), group.size());
        for _ in 0..3 {
            let sent = group.start_send([rank], (rank + 1) % size);
            let sum = group.start_all_reduce([1], ReduceOp::Sum);
            group.recv(&mut [0usize], (rank + size - 1) % size).unwrap();
            sent.wait().unwrap();
            assert_eq!(group.regroup().unwrap(), Default::default());
            assert_eq!((sum.wait().unwrap(), group.rank()), ([size], rank));
        }
        expect_error(group.start(Group::regroup).wait(), Code::FailedPrecondition, &["started"]);
    });
}

#[test]
fn a_subgroup_regroups_after_an_abort_and_a_departure() {
    everywhere(&[4], |mut world| {
        let mut group = world.subgroup(&[3, 2, 1, 0]).unwrap();
        if group.rank() == 1 {
            group.abort("the loss is NaN");
            drop(group);
        } else {
            assert_eq!(recover(&mut group), [3, 1, 0]);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_does_not_come_is_left_out_at_the_time_limit() {
    everywhere(&[3], |mut world| {
        let mut group = world.subgroup(&[0, 1, 2]).unwrap();
        group.abort("a test");
        group.set_timeout(Duration::from_secs(1));
        if world.rank() != 0 {
            assert_eq!(group.regroup().unwrap().left, [0]);
        }
        world.barrier().unwrap();
        if world.rank() == 0 {
            for _ in 0..2 {
                expect_error(group.regroup(), Code::Aborted, &["rank 0 was left out"]);
            }
        }
    });
}

/// Stops the `stopped` ranks, and returns the group and their process ids in the others.
fn stop(stopped: &[usize]) -> (Group, Vec<i32>) {
    let join = Join::from_env().unwrap().heartbeat_timeout(Duration::from_secs(1));
    let mut group = Group::join(join).unwrap();
    let (processes, _) = group.all_gather_uneven(&[getpid().as_raw_pid()]).unwrap();
    if stopped.contains(&group.rank()) {
        kill_process(getpid(), Signal::STOP).unwrap();
    }
    await_failure(&group);
    (group, stopped.iter().map(|&rank| processes[rank]).collect())
}

#[test]
fn a_stopped_rank_is_told_that_it_was_left_out_even_after_the_others_have_ended() {
    in_processes(BOTH, &[3, 8], || {
        let (mut group, stopped) = stop(&[0]);
        if group.rank() == 0 {
            return expect_error(group.regroup(), Code::Aborted, &["rank 0 was left out"]);
        }
        assert_eq!(group.regroup().unwrap().left, [0]);
        group.barrier().unwrap();
        if group.rank() == 0 {
            let script = format!("(/bin/sleep 0.5; kill -CONT {}) >/dev/null 2>&1 &", stopped[0]);
            assert!(Command::new("/bin/sh").args(["-c", &script]).status().unwrap().success());
        }
    });
}

#[test]
fn half_of_a_group_does_not_go_on_while_the_other_may_live() {
    in_processes(BOTH, &[2], || {
        let (mut group, stopped) = stop(&[1]);
        if group.rank() == 0 {
            let outcome = group.regroup();
            kill_process(Pid::from_raw(stopped[0]).unwrap(), Signal::CONT).unwrap();
            expect_error(outcome, Code::Unavailable, &["1 of 2 ranks are no majority", "rank 1"]);
        }
    });
}

/// A job of threads that join as processes do, at an address that a test may use again.
struct Job {
    address: String,
    transport: Transport,
}

impl Job {
    fn form(size: usize, transport: Transport) -> (Self, Vec<Group>) {
        let mut first = Join::new(0, size, "127.0.0.1:0").token("secret").transport(transport);
        let job = Self { address: first.listen().unwrap().to_string(), transport };
        let others = (1..size).map(|rank| job.join(rank, size));
        let ranks = Vec::from_iter([first].into_iter().chain(others).map(start));
        (job, ranks.into_iter().map(|rank| rank.join().unwrap().unwrap()).collect())
    }

    fn join(&self, rank: usize, size: usize) -> Join {
        Join::new(rank, size, &self.address)
            .token("secret")
            .transport(self.transport)
            .timeout(PATIENCE)
    }
}

fn start(join: Join) -> thread::JoinHandle<Result<Group, Status>> {
    thread::spawn(|| Group::join(join))
}

/// Runs `work` on every rank at once, and returns what all agree on.
fn on_all<T: PartialEq + Send>(groups: &mut [Group], work: impl Fn(&mut Group) -> T + Sync) -> T {
    thread::scope(|scope| {
        let ranks = Vec::from_iter(groups.iter_mut().map(|group| scope.spawn(|| work(group))));
        let mut results = Vec::from_iter(ranks.into_iter().map(|rank| rank.join().unwrap()));
        results.dedup();
        assert!(results.len() == 1, "the ranks differ");
        results.remove(0)
    })
}

fn admit(groups: &mut Vec<Group>, joins: Vec<Join>) {
    let newcomers = Vec::from_iter(joins.into_iter().map(start));
    while on_all(groups, |group| group.newcomers().unwrap()) < newcomers.len() {
        thread::sleep(Duration::from_millis(10));
    }
    let changes = on_all(groups, |group| group.regroup().unwrap());
    assert_eq!(changes.came, Vec::from_iter((groups.len()..).take(newcomers.len())));
    groups.extend(newcomers.into_iter().map(|newcomer| newcomer.join().unwrap().unwrap()));
}

#[test]
fn a_group_grows_and_outlives_all_its_founders() {
    for transport in [Transport::Auto, Transport::Tcp] {
        let (job, mut groups) = Job::form(2, transport);
        admit(&mut groups, vec![job.join(2, 4), job.join(3, 4).transport(Transport::Tcp)]);
        assert_eq!(on_all(&mut groups, recover), [0, 1, 2, 3]);

        // The first finds the address free, and the second finds a member there.
        groups.drain(..2);
        let restarted = job.join(0, 2);
        assert_eq!(on_all(&mut groups, recover), [2, 3]);
        admit(&mut groups, vec![restarted, job.join(1, 2)]);
        assert_eq!(on_all(&mut groups, recover), [2, 3, 0, 1]);
        let sum =
            |group: &mut Group| group.start_all_reduce(vec![1; 100_000], ReduceOp::Sum).wait();
        assert_eq!(on_all(&mut groups, |group| sum(group).unwrap()), [4; 100_000]);
    }
}

#[test]
fn a_restarted_rank_0_is_found_where_it_waits_with_others() {
    let (job, mut groups) = Job::form(3, Transport::Auto);
    groups.drain(..2);
    let (report, reports) = std::sync::mpsc::channel();
    let first = start(job.join(0, 3).on_wait(move |text| _ = report.send(text.to_owned())));
    let second = start(job.join(1, 3));
    assert!(reports.recv().unwrap().ends_with("waiting for rank 2"));

    groups[0].regroup().unwrap();
    while groups[0].size() < 3 {
        if groups[0].newcomers().unwrap() == 3 - groups[0].size() {
            groups[0].regroup().unwrap();
        }
    }
    groups.extend([first, second].map(|rank| rank.join().unwrap().unwrap()));
    assert_eq!(on_all(&mut groups, recover), [2, 0, 1]);
}

#[test]
fn a_newcomer_must_prove_the_token_and_does_not_go_on_without_state() {
    let (job, mut groups) = Job::form(2, Transport::Auto);
    assert_eq!(on_all(&mut groups, |group| group.newcomers().unwrap()), 0);
    expect_error(Group::join(job.join(2, 3).token("guess")), Code::Unauthenticated, &["TOKEN"]);
    expect_error(
        Group::join(job.join(2, 3).job("other")),
        Code::FailedPrecondition,
        &["another job"],
    );

    admit(&mut groups, vec![job.join(2, 3)]);
    groups.drain(..2);
    expect_error(groups[0].regroup(), Code::Unavailable, &["all earlier members have gone"]);
}

#[test]
fn a_process_that_waited_for_a_job_that_ends_forms_the_next() {
    let (job, mut groups) = Job::form(2, Transport::Auto);
    let second = start(job.join(1, 2));
    while on_all(&mut groups, |group| group.newcomers().unwrap()) == 0 {}
    drop(groups);
    let mut groups = [start(job.join(0, 2)), second].map(|rank| rank.join().unwrap().unwrap());
    assert_eq!(on_all(&mut groups, recover), [0, 1]);
}
