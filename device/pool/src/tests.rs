use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use proptest::prelude::*;

use crate::Pool;

#[test]
fn queued_tasks_outlive_a_panic_and_the_pool() {
    let pool = Pool::new(1);
    let (sender, seen) = mpsc::channel();
    pool.spawn(|| panic!("only this task ends"));
    pool.spawn(move || sender.send(1).unwrap());
    drop(pool);
    assert_eq!(seen.recv(), Ok(1));
}

#[test]
fn a_timer_fires_after_its_moment_unless_dropped() {
    let pool = Pool::new(1);
    let (sender, seen) = mpsc::channel();
    let when = Instant::now() + Duration::from_millis(5);
    let withdrawn = sender.clone();
    let late =
        pool.spawn_at(when + Duration::from_secs(3600), move || withdrawn.send(false).unwrap());
    let _timer = pool.spawn_at(when, move || sender.send(Instant::now() >= when).unwrap());
    assert_eq!(seen.recv(), Ok(true));
    drop(late);
    assert!(seen.recv().is_err());
}

#[test]
fn a_panic_in_a_loop_reaches_the_caller() {
    let outcome =
        catch_unwind(AssertUnwindSafe(|| Pool::new(3).for_each(9, |index| assert_ne!(index, 4))));
    assert!(outcome.is_err());
}

proptest! {
    #[test]
    fn nested_loops_visit_each_element_once(threads in 1..4usize, len in 0..300usize, outer in 0..50usize, inner in 1..9usize) {
        let pool = Pool::new(threads);
        let mut data = vec![0; len];
        pool.for_each_chunk(&mut data, outer, |start, chunk| {
            pool.for_each_chunk(chunk, inner, |offset, piece| (start + offset..).zip(piece).for_each(|(i, x)| *x += i + 1));
        });
        prop_assert_eq!(data, Vec::from_iter(1..=len));
    }
}

#[test]
fn the_first_panic_of_a_loop_is_the_one_that_is_resumed() {
    // Whichever thread claims index 2 has already recorded the panic of its earlier index.
    let pool = Pool::new(2);
    let third_has_begun = std::sync::Barrier::new(2);
    let shared = || {
        pool.share(1, 0..3, &|index| {
            if index > 0 {
                third_has_begun.wait();
            }
            std::panic::resume_unwind(Box::new(index));
        });
    };
    let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(shared)).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&0usize));
}
