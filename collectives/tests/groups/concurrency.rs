//! Non-blocking calls, messages between pairs, subgroups and interrupts.

use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rondel_collectives::{Code, Group, Outcome, ReduceOp, Status};

use crate::harness::{Links, await_failure, everywhere, expect_error, on_threads};

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(std::thread::Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let mut future = std::pin::pin!(future);
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn started_and_blocking_calls_keep_their_order() {
    everywhere(&[3], |mut group| {
        let rank = group.rank() as i32;
        let sums: Vec<_> =
            (0..20).map(|i| group.start_all_reduce(vec![i + rank], ReduceOp::Sum)).collect();
        let mut between = [rank];
        // The same call may block on one rank and not on another.
        match rank {
            0 => group.all_reduce(&mut between, ReduceOp::Max).unwrap(),
            _ => between = group.start_all_reduce(between, ReduceOp::Max).wait().unwrap(),
        }
        assert_eq!(between, [2]);
        let copied = group.start_broadcast([rank], 1);
        let reduced = group.start_reduce([rank], ReduceOp::Sum, 0);
        let gathered = group.start_all_gather([rank]);
        let dealt = group.start_all_to_all([rank; 3]);
        let part = group.start_reduce_scatter([1, 2, 3], ReduceOp::Sum);
        let barrier = group.start_barrier();
        let collected = group.start_gather([rank], 1);
        let share = group.start_scatter([4, 5, 6], [0], 2);
        let uneven = group.start_all_gather_uneven(vec![rank; group.rank()]);
        block_on(async {
            assert_eq!(
                (collected.await, share.await),
                (Ok([0, 1, 2].repeat(rank as usize % 2)), Ok([4 + rank]))
            );
            assert_eq!(uneven.await, Ok((vec![1, 2, 2], vec![0, 1, 2])));
            assert_eq!((barrier.await, part.await), (Ok(()), Ok(vec![3 * rank + 3])));
            assert_eq!([gathered.await.unwrap(), dealt.await.unwrap()], [[0, 1, 2]; 2]);
            assert_eq!(
                (copied.await, reduced.await),
                (Ok([1]), Ok([if rank == 0 { 3 } else { rank }]))
            );
            for (i, sum) in (0..).zip(sums) {
                assert_eq!(sum.await, Ok(vec![3 * i + 3]));
            }
        });
    });
}

#[test]
fn messages_pass_in_order_beside_collectives() {
    everywhere(&[1, 2, 7], |mut group| {
        let rank = group.rank();
        let size = group.size();
        // In a group of seven, these two have no control link yet.
        let next = (rank + 3) % size;
        let previous = (rank + 3 * size - 3) % size;
        let large = |rank: usize| [rank as u32, 1, 2].repeat(200_000);
        group.send(&[rank], next).unwrap();
        group.send::<f32>(&[], next).unwrap();
        let sent = group.start_send(large(rank), next);
        group.barrier().unwrap();
        let first = group.start_recv([usize::MAX], previous);
        group.recv::<f32>(&mut [], previous).unwrap();
        let mut values = vec![0; 600_000];
        group.recv(&mut values, previous).unwrap();
        assert!(
            first.wait() == Ok([previous])
                && values == large(previous)
                && sent.wait() == Ok(large(rank))
        );

        let received = group.start_recv(values, next);
        group.send(&large(rank), previous).unwrap();
        assert!(received.wait() == Ok(large(next)));
    });
}

#[test]
fn every_rank_can_send_and_receive_at_once() {
    everywhere(&[1, 2, 3], |mut group| {
        let rank = group.rank();
        let next = (rank + 1) % group.size();
        let previous = (rank + group.size() - 1) % group.size();
        // The short ones use up the credit many times over.
        for len in [0, 1, 1023, 1025, 70_001, 600_000].into_iter().chain([900; 400]) {
            let mut received = vec![0; len];
            group
                .send_recv(&vec![(rank + len) as u32; len], next, &mut received, previous)
                .unwrap();
            assert!(received == vec![(previous + len) as u32; len], "{len}");
        }
    });
}

#[test]
fn small_messages_are_buffered_for_a_rank_that_makes_no_call() {
    let all_are_sent = std::sync::Barrier::new(2);
    everywhere(&[2], |mut group| {
        if group.rank() == 0 {
            (0..100u32).try_for_each(|index| group.send(&[index; 1000], 1)).unwrap();
        }
        all_are_sent.wait();
        for index in (0..100).filter(|_| group.rank() == 1).collect::<Vec<u32>>() {
            let mut received = [0; 1000];
            group.recv(&mut received, 0).unwrap();
            assert_eq!(received, [index; 1000]);
        }
    });
}

#[test]
fn a_message_of_another_type_or_none_at_all_fails_the_group() {
    everywhere(&[2], |mut group| {
        let mut other = group.subgroup(&[0, 1]).unwrap();
        if group.rank() == 0 {
            group.send(&[1f32, 2.0], 1).unwrap();
            await_failure(&group);
            await_failure(&other);
        } else {
            expect_error(
                group.recv(&mut [0i32; 2], 0),
                Code::InvalidArgument,
                &["send(f32[2], to 1)", "recv(i32[2], from 0)"],
            );
            other.set_timeout(Duration::from_millis(20));
            expect_error(
                block_on(other.start_recv([0u8], 0)),
                Code::DeadlineExceeded,
                &["recv(u8[1]", "rank 0"],
            );
        }
    });
}

#[test]
fn subgroups_are_independent() {
    everywhere(&[5], |mut group| {
        let rank = group.rank();
        let mut value = [group.rank()];
        let mut half = group.split(rank as u64 % 2).unwrap();
        let mut reversed = group.subgroup(&[4, 3, 2, 1, 0]).unwrap();
        assert_eq!((half.rank(), half.size(), reversed.rank()), (rank / 2, 3 - rank % 2, 4 - rank));
        group.barrier().unwrap();
        drop(group);
        if rank % 2 == 0 {
            half.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        } else {
            half.abort("odd");
        }
        assert_eq!(reversed.all_gather_uneven(&value).unwrap().0, [6, 3, 6, 1, 6]);
    });
}

#[test]
fn an_interrupt_ends_a_wait_and_reaches_the_others() {
    everywhere(&[2], |mut group| {
        if group.rank() == 0 {
            group.set_interrupt(Some(Arc::new(|| Err(Status::new(Code::Cancelled, "Ctrl-C")))));
        } else {
            await_failure(&group);
        }
        expect_error(group.barrier(), Code::Cancelled, &["rank 0", "Ctrl-C"]);
    });
}

#[test]
fn dropping_a_group_ends_its_requests() {
    let both = Barrier::new(2);
    everywhere(&[2], |mut group| {
        if group.rank() == 0 {
            let mut sum = group.start_all_reduce([1], ReduceOp::Sum);
            let message = group.start_recv([0u8], 1);
            assert!(sum.wait_timeout(Duration::from_millis(1)).is_none());
            drop(group);
            expect_error(sum.wait(), Code::Aborted, &["dropped"]);
            expect_error(message.wait(), Code::Aborted, &["dropped"]);
        }
        both.wait();
    });
}

#[test]
fn a_failure_spares_the_call_that_its_rank_had_completed() {
    everywhere(&[3, 9], |mut world| {
        let everyone: Vec<_> = (0..world.size()).collect();
        for quitter in 0..3 {
            let mut group = world.subgroup(&everyone).unwrap();
            group.all_reduce(&mut vec![0u8; 1 << 20], ReduceOp::Sum).unwrap();
            if group.rank() == quitter {
                group.abort("enough");
            }
            expect_error(group.barrier(), Code::Aborted, &["enough"]);
        }
    });
}

#[test]
fn no_thread_writes_to_a_buffer_whose_call_has_failed() {
    for delay in 0..20 {
        on_threads(Links::Threads, 3, |mut group| {
            let handle = group.handle();
            let mut values = vec![0u8; 4 << 20];
            if group.rank() == 0 {
                std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_micros(500 * delay));
                    handle.abort("enough");
                });
            }
            let failure = std::iter::repeat_with(|| group.all_reduce(&mut values, ReduceOp::Sum))
                .find(Result::is_err);
            values.fill(1);
            expect_error(failure.unwrap(), Code::Aborted, &["enough"]);
            std::thread::sleep(Duration::from_millis(2));
            assert!(values == vec![1; values.len()]);
        });
    }
}

#[test]
fn a_rank_that_has_left_is_named() {
    everywhere(&[3, 10], |mut group| {
        group.barrier().unwrap();
        if group.rank() != 2 {
            expect_error(group.barrier(), Code::Unavailable, &["rank 2 has left"]);
        }
    });
}

#[test]
fn a_panic_in_a_started_call_fails_the_group_and_is_recorded() {
    let [mut first, mut second]: [Group; 2] = Group::threads(2).unwrap().try_into().unwrap();
    let request = first.start::<()>(|_| std::panic::resume_unwind(Box::new("boom")));
    expect_error(second.barrier(), Code::Internal, &["rank 0", "boom"]);
    expect_error(request.wait(), Code::Internal, &["boom"]);
    assert!(
        matches!(&second.recent_calls()[..], [call] if call.call == "barrier" && matches!(call.outcome, Outcome::Failed(_)))
    );
}
