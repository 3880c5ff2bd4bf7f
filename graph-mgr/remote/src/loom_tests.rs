use std::sync::Arc;

use rondel_collective_executor::Key;
use rondel_status::status;
use rondel_sync::{model, oneshot, thread};

use crate::table::Table;

#[test]
fn a_late_message_against_the_clean_up() {
    model(|| {
        let table = Arc::<Table>::default();
        table.find(1);
        let table_too = table.clone();
        let message = thread::spawn(move || drop(table_too.find(1)));
        table.remove(1);
        message.join().unwrap();
        assert!(table.steps().is_empty());
    });
}

#[test]
fn the_jobs_failure_against_a_new_collective() {
    model(|| {
        let table = Arc::<Table>::default();
        let (promise, pending) = oneshot();
        let table_too = table.clone();
        let failure = thread::spawn(move || table_too.fail(&status!(Unavailable, "gone")));
        let entry = table.find(1).unwrap();
        let done = Box::new(|_| promise.set(()));
        entry.parts.receive(Key::new(1, 1), (1, String::new()), done);
        failure.join().unwrap();
        assert!(pending.is_ready(), "a receive outlived the job");
    });
}
