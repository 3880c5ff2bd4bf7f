use std::sync::mpsc;

use proptest::prelude::*;
use rondel_status::{Code, bail};
use rondel_sync::CancelToken;
use rondel_tensor::DType;

use super::*;

fn item(consumer: u32, bytes: usize) -> OutfeedItem {
    OutfeedItem { consumer, values: vec![Tensor::zeros(DType::U8, [bytes]).unwrap()] }
}

/// Pushes, and waits until the item is admitted.
fn push(queue: &OutfeedQueue, item: OutfeedItem) -> Result<()> {
    let (sender, admitted) = mpsc::channel();
    queue.push(item, &CancelToken::new(), Box::new(move |outcome| sender.send(outcome).unwrap()));
    admitted.recv().unwrap()
}

fn unheard<T>(_: mpsc::SendError<T>) -> Status {
    Status::new(Code::Internal, "the test has stopped listening")
}

#[test]
fn a_failing_callback_is_reported_and_blocks_no_producer() {
    let queue = OutfeedQueue::new("cpu");
    let callback = |_: &str, consumer, _| {
        if consumer == 1 { bail!(DataLoss, "no disk") } else { panic!("again") }
    };
    let mut receiver = Receiver::on_queues(callback, [&queue], 1).unwrap();
    receiver.start().unwrap();
    for consumer in 1..4 {
        push(&queue, item(consumer, 100)).unwrap();
    }
    assert_eq!(
        receiver.finish().unwrap_err().to_string(),
        "DataLoss: the outfeed callback for consumer 1 of cpu: no disk\n  \
         then Internal: the outfeed callback for consumer 2 of cpu: it panicked: again\n  \
         then Internal: the outfeed callback for consumer 3 of cpu: it panicked: again"
    );
}

#[test]
fn each_failure_can_be_taken_once_and_those_beyond_the_limit_are_counted() {
    let queue = OutfeedQueue::new("cpu");
    let callback = |_: &str, consumer, _| bail!(DataLoss, "{consumer}");
    let mut receiver = Receiver::on_queues(callback, [&queue], 1 << 20).unwrap();
    for consumer in 1..=1030 {
        push(&queue, item(consumer, 0)).unwrap();
    }
    receiver.drain();
    assert!(receiver.status().unwrap_err().message().ends_with("1022 more outfeed items failed"));
    let errors = receiver.take_errors();
    for (error, consumer) in errors.iter().zip(1..=1024) {
        assert!(error.message().ends_with(&format!("cpu: {consumer}")), "{error}");
    }
    assert!(errors[1024].message().starts_with("6 more outfeed items failed"));
    assert_eq!((receiver.take_errors(), receiver.finish()), (vec![], Ok(())));
}

#[test]
fn a_callback_may_drop_the_receiver() {
    let queue = OutfeedQueue::new("cpu");
    let slot = Arc::new(Mutex::new(None::<Receiver>));
    let (sender, seen) = mpsc::channel();
    let own = slot.clone();
    let callback = move |_: &str, consumer, _| {
        drop(own.lock().take());
        sender.send(consumer).unwrap();
        Ok(())
    };
    for consumer in 1..4 {
        push(&queue, item(consumer, 0)).unwrap();
    }
    slot.lock().insert(Receiver::on_queues(callback, [&queue], 1 << 10).unwrap()).start().unwrap();
    assert_eq!(Vec::from_iter(seen), [1, 2, 3]); // It ends when the thread drops the callback.
}

#[test]
fn it_outlives_its_client_and_a_queue_has_one_receiver_at_a_time() {
    let client = Client::builder().cpus(2).build().unwrap();
    let (sender, seen) = mpsc::channel();
    drop(Receiver::new(|_, _, _| Ok(()), [&client], 0).unwrap());
    let receiver = Receiver::new(
        move |device, _, _| sender.send(device.to_owned()).map_err(unheard),
        [&client],
        0,
    )
    .unwrap();
    assert_eq!(
        Receiver::new(|_, _, _| Ok(()), [&client], 0).err().map(|error| error.code()),
        Some(Code::FailedPrecondition)
    );
    push(client.devices()[1].outfeed(), item(1, 0)).unwrap();
    drop(client);
    drop(receiver); // Never started, yet it loses nothing.
    assert_eq!(Vec::from_iter(seen), ["/job:localhost/replica:0/task:0/device:CPU:1"]);
}

#[cfg(feature = "graph")]
#[test]
fn a_consumer_keeps_its_first_shape_and_zero_is_reserved() {
    let receiver = Receiver::on_queues(|_, _, _| Ok(()), [], 0).unwrap();
    let mut builder = rondel_graph::GraphBuilder::new();
    let token = Receiver::create_token(&mut builder);
    let mut add = |consumer, len| {
        receiver.add_outfeed(&mut builder, &token, consumer, &[Value::new("x", DType::F32, [len])])
    };
    assert_eq!(add(0, 2).unwrap_err().message(), "Consumer ID cannot be a reserved value");
    assert!(add(1, 2).is_ok() && add(1, 2).is_ok() && add(2, 3).is_ok());
    assert!(add(1, 3).unwrap_err().message().starts_with(
        "Shape (float32[3]) does not match previous shape element_type: (float32[2])"
    ));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn order_and_the_byte_limit_hold(sizes in prop::collection::vec(0..900usize, 0..40), limit in 0..2000usize) {
        let queue = OutfeedQueue::new("cpu");
        let (sender, seen) = mpsc::channel();
        let mut receiver = Receiver::on_queues(move |_, consumer, _| sender.send(consumer).map_err(unheard), [&queue], limit).unwrap();
        let items = Vec::from_iter((1..).zip(&sizes).map(|(consumer, &bytes)| item(consumer, bytes)));
        let alone: Vec<usize> = items.iter().map(OutfeedItem::bytes).collect();
        for (index, item) in items.into_iter().enumerate() {
            if index == sizes.len() / 2 {
                receiver.start().unwrap(); // By now the queue is often full.
            }
            queue.push(item, &CancelToken::new(), Box::new(|admitted| admitted.unwrap()));
            let queued = queue.queued_bytes();
            prop_assert!(queued <= limit || alone.contains(&queued));
        }
        receiver.finish().unwrap();
        prop_assert_eq!(Vec::from_iter(seen), Vec::from_iter(1..=sizes.len() as u32));
    }
}
