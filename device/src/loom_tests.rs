use std::sync::Arc;

use rondel_status::status;
use rondel_sync::{CancelToken, Deadline, Pending, model, oneshot, thread};

use crate::*;

#[test]
fn two_creators_of_a_resource() {
    struct Unit;
    impl Resource for Unit {}
    model(|| {
        let resources = Arc::new(Resources::default());
        let create = move || resources.get_or_create("", "v", || Ok(Unit)).unwrap();
        let other = thread::spawn(create.clone());
        assert!(Arc::ptr_eq(&create(), &other.join().unwrap()));
    });
}

fn push(queue: &OutfeedQueue, cancel: &CancelToken) -> Pending<bool> {
    let (promise, admitted) = oneshot();
    queue.push(
        OutfeedItem { consumer: 1, values: vec![] },
        cancel,
        Box::new(|outcome| promise.set(outcome.is_ok())),
    );
    admitted
}

#[test]
fn push_against_close() {
    model(|| {
        let queue = OutfeedQueue::new("cpu");
        let listener = queue.listen(1).unwrap();
        let closing = queue.clone();
        thread::spawn(move || closing.close());
        let pushes = [(); 2].map(|()| push(&queue, &CancelToken::new()));
        let admitted = pushes
            .map(|mut push| push.wait(Deadline::NEVER).unwrap())
            .iter()
            .filter(|ok| **ok)
            .count();
        assert_eq!(
            (0..3).flat_map(|_| listener.next_batch(Deadline::NEVER).unwrap()).count(),
            admitted
        );
    });
}

#[test]
fn a_parking_push_against_cancellation() {
    model(|| {
        let queue = OutfeedQueue::new("cpu");
        let cancel = CancelToken::new();
        let _listener = queue.listen(1).unwrap();
        push(&queue, &cancel);
        let cancelling = cancel.clone();
        thread::spawn(move || cancelling.cancel(status!(Cancelled, "stop")));
        assert_eq!(push(&queue, &cancel).wait(Deadline::NEVER), Ok(false));
    });
}

#[test]
fn a_push_that_parks_behind_a_batch_against_the_batch_ending() {
    model(|| {
        let queue = OutfeedQueue::new("cpu");
        let cancel = CancelToken::new();
        let listener = queue.listen(1000).unwrap();
        for _ in 0..2 {
            drop(push(&queue, &cancel));
        }
        assert_eq!(listener.next_batch(Deadline::NEVER).unwrap().len(), 2);
        let large = OutfeedItem { consumer: 2, values: vec![[0u8; 1000].into()] };
        let pushed = large.clone();
        thread::spawn(move || queue.push(pushed, &cancel, Box::new(Result::unwrap)));
        assert_eq!(listener.next_batch(Deadline::NEVER).unwrap(), [Ok(large)]);
    });
}
