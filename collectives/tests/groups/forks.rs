//! Children that a rank forks without `exec`, as the workers of a data loader are.

use std::time::Duration;

use rondel_collectives::{Code, Fault, Group, ReduceOp};

use crate::harness::{BOTH, die, expect_error, in_processes};

/// Runs `child` in a forked process, and returns its id. Its exit status says whether it panicked.
fn fork(child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the C library keeps its allocator usable in a child, which ends without returning.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            libc::_exit(outcome.is_err().into());
        }
        id
    }
}

#[test]
fn a_child_that_uses_or_drops_its_group_harms_nobody() {
    in_processes(BOTH, &[3], || {
        let mut group = Group::from_env().unwrap();
        let (rank, size) = (group.rank(), group.size());
        let mut buffer = group.alloc::<f32>(1 << 20).unwrap();
        // All threads that a group can have are running.
        group.newcomers().unwrap();
        group.send_recv(&[1u8], (rank + 1) % size, &mut [0u8], (rank + size - 1) % size).unwrap();
        group.start_barrier().wait().unwrap();

        for is_in_flight in [true, false] {
            let request = is_in_flight.then(|| group.start_barrier());
            let mut slot = Some(group);
            let child = fork(|| {
                let mut group = slot.take().unwrap();
                expect_error(group.barrier(), Code::FailedPrecondition, &["forked"]);
                expect_error(group.start_barrier().wait(), Code::FailedPrecondition, &["forked"]);
                expect_error(group.send(&[0u8], 0), Code::FailedPrecondition, &["forked"]);
                expect_error(group.regroup(), Code::FailedPrecondition, &["forked"]);
                group.abort("from a child");
            });
            let mut status = 0;
            // SAFETY: it waits for a child of this process.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
            group = slot.unwrap();
            if let Some(request) = request {
                request.wait().unwrap();
            }
            buffer.fill(1.0);
            group.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
            assert!(buffer.iter().all(|&sum| sum == 3.0));
        }
    });
}

#[test]
fn a_live_child_does_not_hide_its_parents_death() {
    in_processes(BOTH, &[3], || {
        let mut group = Group::from_env().unwrap();
        let mut child = [0];
        if group.rank() == 0 {
            child[0] = fork(|| {
                // SAFETY: the test waits for the end of this output, which nothing here writes to.
                _ = unsafe { [1, 2].map(|output| libc::close(output)) };
                std::thread::sleep(Duration::from_secs(100));
            });
        }
        group.broadcast(&mut child, 0).unwrap();
        if group.rank() == 0 {
            die();
        }
        let error = group.barrier().unwrap_err();
        let changes = group.regroup();
        if group.rank() == 0 {
            // SAFETY: it signals the child, which sleeps until then.
            assert_eq!(unsafe { libc::kill(child[0], libc::SIGKILL) }, 0);
        }
        assert_eq!(Fault::of(&error), Some(Fault::PeerLost(0)));
        assert_eq!(changes.unwrap().left, [0]);
    });
}
