use std::sync::Arc;

use rondel_device::Client;
use rondel_status::status;
use rondel_sync::{CancelToken, Mutex, model, thread};
use rondel_tensor::Tensor;

use crate::{Collective, CollectiveExecutor, Key, ReduceOp, Request};

fn sum(value: i32) -> Request {
    Request::new(Key::new(1, 1), 2, Collective::AllReduce(ReduceOp::Sum), value.into())
}

#[test]
fn two_arrivals_meet_once() {
    model(|| {
        let client = Client::builder().cpus(2).threads(1).build().unwrap();
        let executor = CollectiveExecutor::new();
        let results = Arc::new(Mutex::new(Vec::new()));
        let [first, second] = [0, 1].map(|index| {
            let executor = executor.clone();
            let device = client.devices()[index].clone();
            let results = results.clone();
            move || {
                executor.start(&device, sum(index as i32 + 1), &CancelToken::new(), move |result| {
                    results.lock().push(result)
                })
            }
        });
        let other = thread::spawn(first);
        second();
        other.join().unwrap();
        assert_eq!(*results.lock(), vec![Ok(Tensor::from(3)); 2]);
        assert!(executor.tables.instances.is_empty());
    });
}

#[test]
fn cancellation_against_an_arrival() {
    model(|| {
        let client = Client::builder().threads(1).build().unwrap();
        let executor = CollectiveExecutor::new();
        let token = CancelToken::new();
        let result = Arc::new(Mutex::new(None));
        let other = thread::spawn({
            let token = token.clone();
            move || token.cancel(status!(Cancelled, "stop"))
        });
        let report = result.clone();
        executor.start(&client.devices()[0], sum(1), &token, move |outcome| {
            *report.lock() = Some(outcome)
        });
        other.join().unwrap();
        assert_eq!(*result.lock(), Some(Err(status!(Cancelled, "stop"))));
        assert!(executor.tables.instances.is_empty());
    });
}
