use std::sync::Arc;

use rondel_collective_executor::Key;
use rondel_rendezvous::StepTable;
use rondel_status::status;
use rondel_sync::{model, oneshot, thread};

use crate::state::JobStep;

#[test]
fn the_jobs_failure_against_a_new_collective() {
    model(|| {
        let table = Arc::<StepTable<JobStep>>::default();
        let (promise, pending) = oneshot();
        let table_too = table.clone();
        let failure = thread::spawn(move || table_too.fail_all(&status!(Unavailable, "gone")));
        let entry = table.find_unless_ended(1);
        let done = Box::new(|_| promise.set(()));
        entry.parts.receive(Key::new(1, 1), (1, String::new()), done);
        failure.join().unwrap();
        assert!(pending.is_ready(), "a receive outlived the job");
    });
}
