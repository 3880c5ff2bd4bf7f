//! Threads, descriptors, memory and processor time, and doing without them.

use std::time::Duration;

use rondel_collectives::{Algorithm, Group, Join, ReduceOp};
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::harness::{BOTH, in_processes};

fn count(folder: &str) -> usize {
    std::fs::read_dir(format!("/proc/self/{folder}")).unwrap().count()
}

fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

fn check_sum(group: &mut Group, values: &mut [u8]) {
    values.fill(group.rank() as u8 + 1);
    group.all_reduce(values, ReduceOp::Sum).unwrap();
    let expected = [(1..=group.size() as u8).sum::<u8>(); 4096];
    assert!(values.chunks(4096).all(|chunk| chunk == &expected[..chunk.len()]));
}

#[test]
fn a_thousand_groups_leak_nothing() {
    in_processes(BOTH, &[3], || {
        let before = (count("task"), count("fd"));
        for _ in 0..1000 {
            Group::from_env().unwrap().barrier().unwrap();
        }
        // A joined thread stays listed for a moment.
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!((count("task"), count("fd")), before);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:rondel"));
    });
}

#[test]
fn a_thousand_requests_need_one_thread() {
    in_processes(BOTH, &[2], || {
        let mut group = Group::from_env().unwrap();
        group.start_barrier().wait().unwrap();
        let threads = count("task");
        let requests: Vec<_> =
            (0..1000).map(|i| group.start_all_reduce(vec![i], ReduceOp::Sum)).collect();
        assert_eq!(count("task"), threads);
        assert!((0..).zip(requests).all(|(i, request)| request.wait() == Ok(vec![2 * i])));
    });
}

/// Checks that a rank uses under 2% of a core while it waits this long.
fn wait_for(seconds: u64) {
    let nanoseconds_run = || -> u64 {
        let read = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        };
        std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(read).sum()
    };
    let mut group = Group::from_env().unwrap();
    let before = nanoseconds_run();
    std::thread::sleep(Duration::from_secs(seconds * group.rank() as u64));
    group.barrier().unwrap();
    let ran = nanoseconds_run() - before;
    assert!(ran < seconds * 20_000_000, "it ran for {ran} ns of {seconds} s");
}

#[test]
fn a_waiting_rank_sleeps() {
    in_processes(BOTH, &[2], || wait_for(1));
}

#[test]
#[ignore = "takes ten seconds; `cargo xtask jobs` runs it"]
fn timed_a_wait_of_five_seconds_uses_under_two_percent_of_a_core() {
    in_processes(BOTH, &[2], || wait_for(5));
}

#[test]
fn a_rank_without_shared_memory_falls_back() {
    in_processes(&["auto"], &[3], || {
        let denied = Join::from_env().unwrap().rank() == 1;
        if denied {
            rustix::process::setrlimit(
                Resource::Fsize,
                Rlimit { current: Some(0), maximum: Some(0) },
            )
            .unwrap();
        }
        let mut group = Group::from_env().unwrap();
        let mut values = group.alloc(4 << 20).unwrap();
        assert_eq!(values.is_shared(), !denied);
        check_sum(&mut group, &mut values);
    });
}

#[test]
fn ranks_fall_back_when_one_may_not_be_read() {
    in_processes(&["shm"], &[3], || {
        let none = CapabilitySet::empty();
        rustix::thread::set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )
        .unwrap();
        let mut group = Group::from_env().unwrap();
        if group.rank() == 1 {
            rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        }
        let mut values = group.alloc(4 << 20).unwrap();
        assert!(values.is_shared());
        for _ in 0..2 {
            check_sum(&mut group, &mut values);
        }
    });
}

#[test]
fn peers_map_a_shared_buffer_for_reading_only_and_it_has_no_name() {
    in_processes(&["shm"], &[2], || {
        let mut group = Group::from_env().unwrap();
        let mut values = group.alloc(1 << 20).unwrap();
        check_sum(&mut group, &mut values);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(
            maps.lines()
                .filter(|line| line.contains(" r--s ") && line.ends_with("/memfd:rondel (deleted)"))
                .count(),
            1
        );
        assert!(
            maps.lines()
                .filter(|line| line.contains(" rw-s "))
                .all(|line| line.ends_with("(deleted)"))
        );
        drop(group);
        assert_eq!(values[0], 3);
    });
}

fn check_scratch(len: usize) {
    let mut values = vec![1u8; len];
    let mut group = Group::from_env().unwrap();
    let resident = || memory("RssAnon") + memory("RssShmem");
    for algorithm in [Algorithm::Auto, Algorithm::Ring] {
        group.set_algorithm(algorithm);
        check_sum(&mut group, &mut values);
        assert!(resident() - len < 8 << 20, "{} bytes of scratch", resident() - len);
    }
}

#[test]
fn scratch_memory_stays_under_8_mib() {
    in_processes(BOTH, &[2, 8], || check_scratch(16 << 20));
}

#[test]
#[ignore = "needs 2 GiB; `cargo xtask jobs` runs it"]
fn large_eight_ranks_reduce_256_mib_in_64_mb_of_shared_memory() {
    in_processes(&["shm"], &[8], || check_scratch(256 << 20));
}

#[test]
#[ignore = "needs 4 GiB; `cargo xtask jobs` runs it"]
fn large_more_than_2_to_the_31_elements() {
    in_processes(BOTH, &[2], || check_scratch((1 << 31) + 5));
}
