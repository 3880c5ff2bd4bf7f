use rondel_status::status;
use rondel_sync::{model, thread};

use crate::testing::start;
use crate::{Cut, Rings, Schedule};

fn two_ranks(len: usize) -> Schedule {
    Schedule::new(Rings::new(&[2], &[0]).unwrap(), len, Cut::Even)
}

#[test]
fn completions_on_two_threads_all_reach_the_ready_queue() {
    model(|| {
        let (network, _runs, reports) = start(&two_ranks(2), vec![vec![1, 2], vec![10, 20]]);
        let other = thread::spawn({
            let network = network.clone();
            move || network.deliver(0, None)
        });
        network.deliver(0, None);
        other.join().unwrap();
        while network.deliver(0, None) {}
        assert_eq!(*reports.lock(), [Ok(vec![-11, -22]), Ok(vec![-11, -22])]);
    });
}

#[test]
fn abort_against_a_transfer() {
    model(|| {
        let (network, runs, reports) = start(&two_ranks(1), vec![vec![1], vec![10]]);
        let other = thread::spawn(move || runs[0].abort(status!(Aborted, "stop")));
        network.deliver(0, None);
        other.join().unwrap();
        assert_eq!(*reports.lock(), vec![Err(status!(Aborted, "stop")); 2]);
    });
}
