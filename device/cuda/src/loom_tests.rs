use std::sync::Arc;

use rondel_sync::atomic::{AtomicBool, Ordering::SeqCst};
use rondel_sync::{model, thread};

use crate::gate::Gate;

#[test]
fn no_allocation_overlaps_a_launch_and_none_is_held_for_ever() {
    model(|| {
        let gate = Arc::new(Gate::default());
        let is_launching = Arc::new(AtomicBool::new(false));
        let allocation = thread::spawn({
            let gate = gate.clone();
            let is_launching = is_launching.clone();
            move || gate.pass(|| assert!(!is_launching.load(SeqCst)))
        });
        let hold = gate.hold();
        if hold.is_quiet() {
            is_launching.store(true, SeqCst);
            is_launching.store(false, SeqCst);
        }
        drop(hold);
        allocation.join().unwrap();
    });
}
