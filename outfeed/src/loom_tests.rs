use rondel_sync::{CancelToken, model, oneshot};

use super::*;

#[test]
fn a_full_queue_against_shutdown() {
    model(|| {
        let queue = OutfeedQueue::new("cpu");
        let seen = Arc::new(Mutex::new(Vec::new()));
        let record = seen.clone();
        let note = move |_: &str, consumer, _| {
            record.lock().push(consumer);
            Ok(())
        };
        let mut receiver = Receiver::on_queues(note, [&queue], 1).unwrap();
        let push = move |consumer| {
            let (promise, admitted) = oneshot();
            queue.push(
                OutfeedItem { consumer, values: vec![] },
                &CancelToken::new(),
                Box::new(|outcome| promise.set(outcome)),
            );
            admitted
        };
        let sent = [push(1), push(2)];
        receiver.start().unwrap();
        let late = thread::spawn(move || push(3).wait(Deadline::NEVER));
        drop(receiver);
        assert!(seen.lock().starts_with(&[1, 2]));
        assert!(sent.into_iter().all(|mut admitted| admitted.wait(Deadline::NEVER) == Ok(Ok(()))));
        assert!(
            late.join().unwrap().is_ok(),
            "a late producer is admitted or refused, never left waiting"
        );
    });
}
