use std::sync::Arc;

use rondel_sync::{Mutex, model, thread};

use super::lanes::Outlet;

#[test]
fn two_deliveries_against_a_listener_that_comes() {
    model(|| {
        let (outlet, heard, link) =
            (Arc::<Outlet>::default(), Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(0)));
        let deliveries = [(); 2].map(|()| {
            let (outlet, link) = (outlet.clone(), link.clone());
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
        deliveries.into_iter().for_each(|delivery| delivery.join().unwrap());
        assert_eq!(*heard.lock(), [0, 1]);
    });
}
