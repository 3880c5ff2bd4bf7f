use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_sync::{Deadline, model, oneshot};

use crate::Pool;

#[test]
fn a_task_against_a_worker_that_falls_asleep() {
    model(|| {
        let pool = Pool::new(1);
        for value in 0..2 {
            let (promise, mut pending) = oneshot();
            pool.spawn(move || promise.set(value));
            assert_eq!(pending.wait(Deadline::NEVER), Ok(value));
        }
    });
}

#[test]
fn a_loop_returns_only_after_its_helper() {
    model(|| {
        let visits = [AtomicUsize::new(0), AtomicUsize::new(0)];
        Pool::new(2).for_each(2, |index| visits[index].store(1, Relaxed));
        assert_eq!(visits.each_ref().map(|visit| visit.load(Relaxed)), [1, 1]);
    });
}
