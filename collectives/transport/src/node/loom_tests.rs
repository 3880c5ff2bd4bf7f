use std::sync::Arc;

use rondel_sync::{Mutex, model, thread};

use super::lanes::Outlet;

#[test]
fn two_deliveries_against_a_listener_that_comes() {
    model(|| {
        let outlet = Arc::<Outlet>::default();
        let heard = Arc::new(Mutex::new(Vec::new()));
        let link = Arc::new(Mutex::new(0));
        let deliveries = [(); 2].map(|()| {
            let outlet = outlet.clone();
            let link = link.clone();
            thread::spawn(move || {
                let mut next = link.lock();
                outlet.push(Ok(vec![*next]));
                *next += 1;
                drop(next);
                outlet.drain(None);
            })
        });
        let record = heard.clone();
        outlet.drain(Some(Box::new(move |message| record.lock().extend(message.unwrap()))));
        for delivery in deliveries {
            delivery.join().unwrap();
        }
        assert_eq!(*heard.lock(), [0, 1]);
    });
}
