//! What happens when something goes wrong, with a real process for each rank.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rondel_collectives::{Algorithm, Code, Fault, Group, Join, Outcome, ReduceOp, Result};

use crate::harness::{BOTH, PATIENCE, await_failure, die, expect_error, in_processes};

/// The record shows the failure, and the other ranks can go on without `lost`.
fn recover(mut group: Group, lost: usize, failed_call: &str) {
    let last = group.recent_calls().pop().unwrap();
    assert!(
        last.call.starts_with(failed_call) && matches!(last.outcome, Outcome::Failed(_)),
        "{last}"
    );
    assert!(group.barrier().is_err());
    let survivors: Vec<_> = (0..group.size()).filter(|&rank| rank != lost).collect();
    group.set_timeout(PATIENCE);
    if group.rank() != lost {
        let mut smaller = group.subgroup(&survivors).unwrap();
        assert_eq!(smaller.all_gather_uneven(&[group.rank()]).unwrap().0, survivors);
    }
}

/// Returns how long the failed call took.
fn kill_mid_call(victim: usize, shared: bool, algorithm: Algorithm) -> Duration {
    let mut group = Group::from_env().unwrap();
    group.set_algorithm(algorithm);
    let mut plain = vec![0f32; 1 << 20];
    let mut buffer = group.alloc::<f32>(1 << 20).unwrap();
    if group.rank() == victim {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            die();
        });
    }
    loop {
        let start = Instant::now();
        let result = group.all_reduce(if shared { &mut buffer } else { &mut plain }, ReduceOp::Sum);
        if result.is_err() {
            let took = start.elapsed();
            expect_error(result, Code::Unavailable, &[&format!("rank {victim} is gone")]);
            assert_eq!(group.handle().culprit(), Some(victim));
            assert_eq!(
                Fault::of(&group.handle().failure().unwrap()),
                Some(Fault::PeerLost(victim))
            );
            recover(group, victim, "all_reduce(f32[1048576], Sum");
            return took;
        }
    }
}

#[test]
fn what_was_sent_arrives_although_its_sender_is_killed_at_once() {
    in_processes(BOTH, &[2, 7], || {
        let mut group = Group::from_env().unwrap();
        // In a group of seven, these two have no control link at first.
        let receiver = group.size() / 2;
        let large = Vec::from_iter(0..2_000_000u32);
        if group.rank() == 0 {
            group.send(&large, receiver).unwrap();
            (0..20u32).try_for_each(|index| group.send(&[index; 1000], receiver)).unwrap();
            die();
        }
        if group.rank() == receiver {
            // The sender dies with this unread.
            _ = group.send(&[0u8], 0);
            let mut received = vec![0; large.len()];
            group.recv(&mut received, 0).unwrap();
            assert!(received == large);
            await_failure(&group);
            for index in 0..20u32 {
                group.recv(&mut received[..1000], 0).unwrap();
                assert_eq!(received[..1000], [index; 1000]);
            }
            expect_error(group.recv(&mut [0u8], 0), Code::Unavailable, &["rank 0 is gone"]);
        }
        await_failure(&group);
    });
}

#[test]
fn a_killed_rank_is_named() {
    in_processes(BOTH, &[3, 10], || _ = kill_mid_call(2, false, Algorithm::Auto));
}

#[test]
fn a_killed_rank_is_named_on_the_ring() {
    in_processes(BOTH, &[5], || _ = kill_mid_call(2, false, Algorithm::Ring));
}

#[test]
#[ignore = "depends on the clock; `cargo xtask jobs` runs it"]
fn timed_survivors_fail_within_a_second() {
    in_processes(BOTH, &[3, 10], || {
        let took = kill_mid_call(2, true, Algorithm::Auto);
        assert!(took < Duration::from_secs(1), "it took {took:?}");
    });
}

#[test]
fn survivors_go_on_without_rank_0() {
    in_processes(BOTH, &[2, 4], || _ = kill_mid_call(0, true, Algorithm::Auto));
}

#[test]
fn a_death_is_noticed_while_waiting_for_another_rank() {
    in_processes(BOTH, &[10], || {
        let mut group = Group::from_env().unwrap();
        match group.rank() {
            2 => die(),
            1 | 3 | 6 => await_failure(&group),
            _ => expect_error(group.barrier(), Code::Unavailable, &["rank 2 is gone"]),
        }
    });
}

fn never_call(algorithm: Algorithm) {
    let mut group = Group::from_env().unwrap();
    group.set_algorithm(algorithm);
    let mut everyone = group.split(0).unwrap();
    // The deadline must not pass while a slow rank is still making its links.
    group.all_reduce(&mut [1.0f64; 3], ReduceOp::Max).unwrap();
    group.set_timeout(Duration::from_millis(700));
    if group.rank() == 2 {
        await_failure(&group);
    }
    expect_error(
        group.all_reduce(&mut [1.0f64; 3], ReduceOp::Max),
        Code::DeadlineExceeded,
        &["rank 2, which is alive but has not made this call", "all_reduce(f64[3], Max"],
    );
    assert_eq!(group.handle().culprit(), Some(2));
    // If rank 2 exited now, a rank that is still looking for the cause would rightly find it gone.
    everyone.barrier().unwrap();
    recover(group, 2, "all_reduce");
}

#[test]
fn a_rank_that_never_calls_is_named() {
    in_processes(BOTH, &[3, 10], || never_call(Algorithm::Auto));
}

#[test]
fn a_rank_that_never_calls_is_named_on_the_ring() {
    in_processes(BOTH, &[4], || never_call(Algorithm::Ring));
}

#[test]
fn calls_that_differ_fail_on_every_rank_and_show_both() {
    type Case = (fn(&mut Group, bool) -> Result<()>, [&'static str; 2]);
    const CASES: [Case; 9] = [
        (
            |g, odd| if odd { g.barrier() } else { g.broadcast(&mut [0u8], 0) },
            ["barrier", "broadcast(u8[1], root 0)"],
        ),
        (
            |g, odd| g.all_reduce(&mut vec![0f32; 4 + usize::from(odd)], ReduceOp::Sum),
            ["f32[4]", "f32[5]"],
        ),
        (
            |g, odd| g.all_reduce(&mut vec![0f32; if odd { 0 } else { 1 << 20 }], ReduceOp::Sum),
            ["f32[0]", "f32[1048576]"],
        ),
        (
            |g, odd| {
                g.all_reduce(
                    &mut g.alloc::<u8>(if odd { 1 << 20 } else { 1 << 18 })?,
                    ReduceOp::Sum,
                )
            },
            ["u8[262144]", "u8[1048576]"],
        ),
        (
            |g, odd| {
                if odd {
                    g.all_reduce(&mut [0i32], ReduceOp::Sum)
                } else {
                    g.all_reduce(&mut [0f32], ReduceOp::Sum)
                }
            },
            ["i32", "f32"],
        ),
        (
            |g, odd| g.all_reduce(&mut [0f32], if odd { ReduceOp::Mean } else { ReduceOp::Sum }),
            ["Mean", "Sum"],
        ),
        (|g, odd| g.broadcast(&mut vec![0u8; 1 << 20], odd.into()), ["root 0", "root 1"]),
        (
            |g, odd| g.all_gather(&[0u8], &mut vec![0; g.size() + usize::from(odd)]),
            ["all_gather(u8[1])", "bad argument"],
        ),
        (
            |g, odd| {
                g.set_algorithm(if odd { Algorithm::Ring } else { Algorithm::Auto });
                g.all_reduce(&mut [0u8], ReduceOp::Min)
            },
            ["Min)", "Min, on the ring)"],
        ),
    ];
    in_processes(BOTH, &[2, 9], || {
        let mut world = Group::from_env().unwrap();
        let everyone: Vec<_> = (0..world.size()).collect();
        let odd = world.rank() == world.size() - 1;
        for (call, both) in CASES {
            let result = call(&mut world.subgroup(&everyone).unwrap(), odd);
            let fault = result.as_ref().err().and_then(Fault::of);
            let last = world.size() - 1;
            assert!(
                matches!(fault, Some(Fault::CallsDiffer(_, rank)) if rank == last),
                "{fault:?}"
            );
            expect_error(result, Code::InvalidArgument, &both);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn an_abort_carries_its_cause() {
    in_processes(BOTH, &[3, 10], || {
        let mut group = Group::from_env().unwrap();
        if group.rank() == 1 {
            let handle = group.handle();
            std::thread::spawn(move || {
                ["the loss is NaN", "again"].map(|cause| handle.abort(cause))
            })
            .join()
            .unwrap();
        }
        expect_error(
            group.barrier(),
            Code::Aborted,
            &["rank 1 aborted the group: the loss is NaN"],
        );
        recover(group, 1, "barrier");
    });
}

#[test]
fn a_cause_survives_an_exit_without_a_drop() {
    in_processes(BOTH, &[4], || {
        let mut group = Group::from_env().unwrap();
        if group.rank() == 3 {
            group.abort("out of data");
            die();
        }
        expect_error(group.barrier(), Code::Aborted, &["out of data"]);
    });
}

/// Works and then times out under signals at 1 kHz. The deadline may pass late by `slack`, but
/// never early.
fn under_signals(slack: Duration) {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    static DONE: AtomicBool = AtomicBool::new(false);
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    // SAFETY: zeros are a valid action with no flags, so calls are not restarted. The handler only
    // counts.
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
    }
    std::thread::spawn(|| {
        while !DONE.load(Relaxed) {
            for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                let thread: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                // SAFETY: it signals a thread of this process, which has a handler.
                unsafe {
                    libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGUSR1)
                };
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    if Join::from_env().unwrap().rank() == 0 {
        std::thread::sleep(Duration::from_millis(30));
    }
    let mut group = Group::from_env().unwrap();
    let mut values = group.alloc::<u8>(32 << 20).unwrap();
    assert!(values.is_shared() || group.hosts() == 2);
    values[..251].fill(1);
    for _ in 0..5 {
        group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
    }
    assert_eq!(values[250..252], [32, 0]);

    let timeout = Duration::from_millis(400);
    let start = Instant::now();
    group.set_timeout(timeout);
    if group.rank() == 0 {
        expect_error(group.barrier(), Code::DeadlineExceeded, &["rank 1"]);
        assert!(
            (timeout..timeout + slack).contains(&start.elapsed()),
            "it took {:?}",
            start.elapsed()
        );
    }
    await_failure(&group);
    DONE.store(true, Relaxed);
    assert!(SIGNALS.load(Relaxed) > 50);
}

#[test]
fn signals_fail_nothing_and_shorten_no_deadline() {
    in_processes(BOTH, &[2], || under_signals(PATIENCE));
}

#[test]
#[ignore = "depends on the clock; `cargo xtask jobs` runs it"]
fn timed_deadlines_keep_their_length_under_signals() {
    in_processes(BOTH, &[2], || under_signals(Duration::from_millis(400)));
}
