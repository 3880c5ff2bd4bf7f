use std::sync::{Arc, mpsc};

use proptest::option::of;
use proptest::prelude::*;
use rondel_status::{Code, Result, status};
use rondel_sync::{CancelToken, Deadline, Mutex};
use rondel_tensor::{AllocatorStats, DType, DeviceBuffer, Shape, Tensor};

use crate::*;

#[test]
fn names_parse_in_full_partial_and_legacy_forms() {
    for (text, canonical) in [
        ("/job:w/replica:0/task:1/device:GPU:0", "/job:w/replica:0/task:1/device:GPU:0"),
        ("/cpu:1", "/device:CPU:1"),
        (" GPU:2\r\n", "/device:GPU:2"),
        ("/task:3/job:ps/device:cpu", "/job:ps/task:3/device:CPU:*"),
        ("/job:*/device:*:*", ""),
    ] {
        assert_eq!(text.parse::<DeviceName>().unwrap().to_string(), canonical);
    }
    for text in
        ["cpu", "/cpu:-1", "/job:", "/tpu:0", "/task:x", "/device:CPU:0:0", "/task:99999999999"]
    {
        assert_eq!(text.parse::<DeviceName>().unwrap_err().code(), Code::InvalidArgument, "{text}");
    }
}

#[test]
fn each_start_has_new_incarnations() {
    let [first, second] =
        [(); 2].map(|()| Client::builder().build().unwrap().devices()[0].incarnation());
    assert_ne!(first, second);
}

/// A device whose memory is a host tensor in disguise.
struct Disguised(String, Tensor);

impl DeviceBuffer for Disguised {
    fn device(&self) -> &str {
        &self.0
    }
}

struct DisguisingStreams(String);

impl Streams for DisguisingStreams {
    fn allocate(&self, dtype: DType, shape: Shape) -> Result<Tensor> {
        self.upload(&Tensor::zeros(dtype, shape)?)
    }
    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        Tensor::on_device(
            tensor.dtype(),
            tensor.shape().clone(),
            Arc::new(Disguised(self.0.clone(), tensor.clone())),
        )
    }
    fn download(&self, tensor: &Tensor, done: Done<Tensor>) {
        done(self.read(tensor, rondel_sync::Deadline::NEVER));
    }
    fn read(&self, tensor: &Tensor, _: rondel_sync::Deadline) -> Result<Tensor> {
        let buffer: &dyn std::any::Any = &**tensor.device_buffer().unwrap();
        Ok(buffer.downcast_ref::<Disguised>().unwrap().1.clone())
    }
    fn import(&self, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }
    fn synchronize(&self, _: rondel_sync::Deadline) -> Result<()> {
        Ok(())
    }
    fn stats(&self) -> AllocatorStats {
        AllocatorStats::default()
    }
}

#[test]
fn a_transfer_shares_host_memory_and_copies_other_memory() {
    let builder = Client::builder()
        .cpus(2)
        .accelerator("GPU", |name| Ok(Arc::new(DisguisingStreams(name.to_string()))));
    let client = builder.build().unwrap();
    let transfer = |from: usize, tensor, to: usize| {
        let (sender, seen) = mpsc::channel();
        client.devices()[from].transfer(
            tensor,
            &client.devices()[to],
            Box::new(move |copy| sender.send(copy).unwrap()),
        );
        seen.recv().unwrap()
    };
    let host = Tensor::vector(&[1u64; 8]);
    assert_eq!(
        transfer(0, host.clone(), 1).unwrap().as_bytes().unwrap().as_ptr(),
        host.as_bytes().unwrap().as_ptr()
    );
    let uploaded = client.devices()[2].streams().unwrap().upload(&host).unwrap();
    assert!(uploaded.as_bytes().is_err() && transfer(0, uploaded.clone(), 1).is_err());
    assert_eq!(transfer(2, uploaded, 0).unwrap(), host);
}

#[derive(Default)]
struct Counter(Mutex<u32>);

impl Resource for Counter {
    fn reset(&self) {
        *self.0.lock() = 0;
    }
}

#[test]
fn clearing_a_container_resets_what_is_held_and_drops_the_rest() {
    let resources = Resources::default();
    let make = |container, name| {
        resources.get_or_create(container, name, || Ok(Counter(Mutex::new(5)))).unwrap()
    };
    let held = make("a", "held");
    let elsewhere = make("b", "held");
    make("a", "unused");
    resources.clear("a");
    assert_eq!((*held.0.lock(), *elsewhere.0.lock(), resources.all::<Counter>().len()), (0, 5, 2));
}

fn item(consumer: u32) -> OutfeedItem {
    OutfeedItem { consumer, values: vec![] }
}

#[test]
fn a_parked_producer_ends_by_cancellation_or_with_the_client() {
    let client = Client::builder().build().unwrap();
    let cancel = CancelToken::new();
    let (sender, seen) = mpsc::channel();
    let queue = client.devices()[0].outfeed().clone();
    let listener = queue.listen(1).unwrap();
    for (consumer, cancel) in [(1, &cancel), (2, &cancel), (3, &CancelToken::new())] {
        let sender = sender.clone();
        queue.push(
            item(consumer),
            cancel,
            Box::new(move |outcome| sender.send(outcome.map_err(|e| e.code())).unwrap()),
        );
    }
    cancel.cancel(status!(Cancelled, "stop"));
    drop(client);
    assert_eq!(
        Vec::from_iter(seen.try_iter()),
        [Ok(()), Err(Code::Cancelled), Err(Code::FailedPrecondition)]
    );
    assert_eq!(
        [(); 2].map(|()| listener.next_batch(Deadline::NEVER).unwrap()),
        [vec![Ok(item(1))], vec![]]
    );
}

#[test]
fn a_full_queue_without_a_listener_is_an_error() {
    let queue = OutfeedQueue::new("cpu");
    let values = vec![Tensor::zeros(DType::U8, [OutfeedQueue::LIMIT_WITHOUT_LISTENER]).unwrap()];
    assert_eq!(queue.try_push(OutfeedItem { consumer: 1, values }), Ok(None));
    assert!(queue.try_push(item(1)).unwrap_err().message().contains("no receiver"));
}

fn tensors() -> impl Strategy<Value = Tensor> {
    let filled = |(number, dims): (i32, Vec<usize>)| {
        let mut tensor = Tensor::zeros(DType::from_number(number), dims).unwrap();
        for (byte, count) in tensor.as_bytes_mut().into_iter().flatten().zip(1u8..=255) {
            *byte = count;
        }
        tensor
    };
    (1..=9, prop::collection::vec(0..4usize, 0..4)).prop_map(filled)
}

proptest! {
    #[test]
    fn batches_hold_the_items_that_were_pushed(
        tuples in prop::collection::vec(prop::collection::vec(tensors(), 0..3), 0..20),
        limit in 0..20_000usize,
    ) {
        let queue = OutfeedQueue::new("cpu");
        let mut taken = Vec::new();
        let listener = queue.listen(limit).unwrap();
        let items = Vec::from_iter((1..).zip(tuples).map(|(consumer, values)| OutfeedItem { consumer, values }));
        for item in &items {
            queue.push(item.clone(), &CancelToken::new(), Box::new(Result::unwrap));
        }
        listener.stop();
        while let batch = listener.next_batch(Deadline::NEVER).unwrap() && !batch.is_empty() {
            let batch = Vec::from_iter(batch.into_iter().map(Result::unwrap));
            prop_assert!(batch[1..].iter().map(OutfeedItem::bytes).sum::<usize>() <= limit / 8);
            taken.extend(batch);
        }
        prop_assert_eq!((taken, queue.queued_bytes()), (items, 0));
    }

    #[test]
    fn names_round_trip_and_match_their_completions(
        job in of("[a-z][a-z0-9_]{0,5}"), replica: Option<u32>, task: Option<u32>, kind in of("[A-Z]{1,4}"), index: Option<u32>,
    ) {
        let name = DeviceName { job, replica, task, kind, index };
        prop_assert_eq!(&name.to_string().parse::<DeviceName>().unwrap(), &name);
        let full = name.or(&DeviceName::task("w", 0).with_device("CPU", 0));
        prop_assert!(full.is_full() && name.matches(&full));
        prop_assert_eq!(full.matches(&name), name.is_full());
    }

    #[test]
    fn an_assignment_finds_each_device_in_exactly_one_client(ids in Just(Vec::from_iter(10..16)).prop_shuffle(), cut in 0..=6usize) {
        let ids: Vec<_> = ids.into_iter().map(GlobalDeviceId).collect();
        let clients = [&ids[..cut], &ids[cut..]].map(|ids| Client::builder().cpus(ids.len()).global_ids(ids.to_vec()).build().unwrap());
        let assignment = DeviceAssignment::new(2, 3, ids.clone()).unwrap();
        for (index, &id) in ids.iter().enumerate() {
            prop_assert_eq!((assignment.get(index / 3, index % 3), assignment.position(id)), (Some(id), Some((index / 3, index % 3))));
            prop_assert_eq!(clients.each_ref().map(|client| client.by_global_id(id).is_some()), [index < cut, index >= cut]);
        }
        prop_assert!(DeviceAssignment::new(1, 2, [ids[0], ids[0]]).is_err());
        let unmapped = Client::builder().cpus(cut).build().unwrap();
        prop_assert!(unmapped.devices().iter().map(|device| device.global_id().0).eq(0..cut as u32));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_as_large_as_the_machine_is_refused() {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let kibibytes: usize = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    let client = Client::builder().build().unwrap();
    let refused = client.devices()[0].allocator().allocate(kibibytes << 10).err().unwrap();
    assert!(refused.message().contains("exceed the memory limit"), "{refused}");
}
