use std::sync::{Arc, Weak};

use rondel_device::Client;
use rondel_rendezvous::{GLOBAL_STEP, Key};
use rondel_status::{Code, status};
use rondel_sync::{Deadline, model, oneshot, thread};
use rondel_tensor::DType;

use crate::handle::{Handle, Home};
use crate::steps::Steps;

#[test]
fn reset_against_lookup_of_the_global_rendezvous() {
    model(|| {
        let steps = Arc::new(Steps::new(None, None));
        let old = steps.table.find_or_create(GLOBAL_STEP);
        let resetting = steps.clone();
        let reset = thread::spawn(move || resetting.reset_global());
        let found = steps.table.find_or_create(GLOBAL_STEP);
        reset.join().unwrap();
        assert!(old.status().is_err());
        assert_eq!(
            found.status().is_ok(),
            Arc::ptr_eq(&found, &steps.table.find_or_create(GLOBAL_STEP))
        );
    });
}

#[test]
fn drop_against_a_running_step() {
    model(|| {
        let steps = Arc::new(Steps::new(None, None));
        let dropping = steps.clone();
        thread::spawn(move || dropping.shut_down());
        let outcome = steps.run(steps.local_scope(), |step| {
            let (promise, mut received) = oneshot();
            step.rendezvous().recv_then(
                &Key::new("a", 1, "b", "never"),
                Box::new(|message| promise.set(message)),
            );
            received.wait(Deadline::NEVER).unwrap()
        });
        assert!(matches!(outcome.unwrap_err().code(), Code::Cancelled | Code::Aborted));
        assert!(steps.table.is_empty());
    });
}

#[test]
fn a_pending_handle_against_its_failure() {
    model(|| {
        let client = Client::builder().threads(1).build().unwrap();
        let device = client.devices()[0].clone();
        let home = Arc::new(Home { device, engine: Weak::new(), timeout: None });
        let (handle, filler) = Handle::pending(DType::F32, &home);
        let reader = thread::spawn({
            let handle = handle.clone();
            move || handle.tensor()
        });
        thread::spawn(move || filler.fill(Err(status!(DataLoss, "failed"))));
        assert_eq!(
            [handle.tensor(), reader.join().unwrap()],
            [(); 2].map(|()| Err(status!(DataLoss, "failed")))
        );
    });
}
