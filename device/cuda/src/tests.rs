use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use rondel_device::{Client, Streams};
use rondel_status::Code;
use rondel_sync::{Deadline, oneshot};
use rondel_tensor::{DType, Tensor};

use crate::command::{BATCH, Command, Kind};
use crate::driver::{Driver, StreamId};
use crate::*;

fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(60))
}

/// Three logical devices, of which the first and the last share a card.
fn three(fake: &Fake) -> [Arc<Gpu>; 3] {
    let platform = fake.platform();
    [0, 1, 0].map(|card| platform.gpu(card, &format!("gpu on {card}")).unwrap())
}

fn finish(driver: &dyn Driver, stream: StreamId) -> rondel_status::Result<()> {
    let event = driver.create_event()?;
    driver.record(event, stream)?;
    while !driver.is_done(event)? {}
    Ok(())
}

/// Queues a kernel that writes one byte.
fn write(driver: &dyn Driver, stream: StreamId, address: u64) {
    let command = Command { operands: [address, 0, 0, 0], ..Command::new(Kind::Literal, 1) };
    let _reported_later = driver.launch(stream, DType::F32, &[command]);
}

#[test]
fn the_fake_catches_a_missing_event_whatever_the_timing() {
    for (seed, ordered) in (0..8).flat_map(|seed| [(seed, true), (seed, false)]) {
        let fake = Fake::new(1, seed);
        let driver = &*fake.driver(0);
        let first = driver.create_stream().unwrap();
        let second = driver.create_stream().unwrap();
        let address = driver.allocate(8).unwrap();
        let event = driver.create_event().unwrap();
        write(driver, first, address);
        driver.record(event, first).unwrap();
        if ordered {
            driver.wait(second, event).unwrap();
        }
        write(driver, second, address);
        let outcome = finish(driver, first).and(finish(driver, second));
        assert_eq!(
            outcome.is_err_and(|error| error.message().starts_with("missing event")),
            !ordered
        );
    }
}

#[test]
fn the_fake_catches_an_early_free_whatever_the_timing() {
    for seed in 0..8 {
        let driver = &*Fake::new(1, seed).driver(0);
        let stream = driver.create_stream().unwrap();
        let address = driver.allocate(8).unwrap();
        write(driver, stream, address);
        std::thread::sleep(Duration::from_micros(seed * 100));
        driver.free(address);
        assert!(finish(driver, stream).unwrap_err().message().starts_with("early free"));
    }
}

#[test]
fn a_missing_copy_is_caught() {
    let fake = Fake::new(2, 0);
    let [near, far, _] = three(&fake);
    let host = Tensor::from([1.0f32, 2.0]);
    let there = far.upload(&Tensor::from([1.0f32, 2.0])).unwrap();
    let result = near.allocate(DType::F32, [2].into()).unwrap();
    for input in [&host, &there] {
        assert!(
            near.apply(Function::Neg, &result, &[input])
                .unwrap_err()
                .message()
                .ends_with("without a copy")
        );
    }
    assert_eq!(there.as_slice::<f32>().unwrap_err().code(), Code::FailedPrecondition);

    let driver = &*fake.driver(0);
    let stream = driver.create_stream().unwrap();
    write(driver, stream, fake.driver(1).allocate(8).unwrap());
    assert!(finish(driver, stream).unwrap_err().message().starts_with("missing copy"));
}

#[test]
fn small_operations_share_launches_and_blocks() {
    let fake = Fake::new(1, 0);
    let gpu = fake.platform().gpu(0, "gpu").unwrap();
    let mut x = gpu.upload(&Tensor::from([0.0f32; 16])).unwrap();
    for _ in 0..10 * BATCH - 1 {
        let next = gpu.allocate(DType::F32, [16].into()).unwrap();
        gpu.apply(Function::Add, &next, &[&x, &Tensor::scalar(1.0f32)]).unwrap();
        x = next;
    }
    assert_eq!(gpu.read(&x, soon()).unwrap(), Tensor::from([(10 * BATCH - 1) as f32; 16]));
    assert_eq!((fake.launches(), gpu.stats().peak_bytes, gpu.stats().cached_bytes), (10, 512, 256));
}

#[test]
fn a_full_card_empties_the_caches_and_then_refuses() {
    let fake = Fake::new(2, 0);
    let [first, _, second] = three(&fake);
    let over_half = Fake::CARD_BYTES / 2 + 1;
    drop(first.allocate(DType::U8, [over_half].into()).unwrap());
    let _held = second.allocate(DType::U8, [over_half].into()).unwrap();
    assert_eq!(first.stats().cached_bytes, 0);
    for bytes in [over_half, 1 << 50] {
        assert_eq!(
            first.allocate(DType::U8, [bytes].into()).unwrap_err().code(),
            Code::ResourceExhausted
        );
    }
    let limited = fake.platform().memory_limit(1000).gpu(1, "limited").unwrap();
    assert_eq!(
        limited.allocate(DType::U8, [1001].into()).unwrap_err().code(),
        Code::ResourceExhausted
    );
}

#[test]
fn a_download_may_read_from_its_callback_and_outlive_its_device() {
    let fake = Fake::new(1, 0);
    let client = fake.platform().add_gpus(Client::builder(), 1).build().unwrap();
    let gpu = Gpu::shared(&client.devices()[1]).unwrap();
    let values = Tensor::from([7i64; 100]);
    let there = gpu.upload(&values).unwrap();
    let (promise, mut both) = oneshot();
    client.devices()[1].to_host(
        there.clone(),
        Box::new(move |first| promise.set((first, gpu.read(&there, soon())))),
    );
    drop(client);
    let (first, second) = both.wait(soon()).unwrap();
    assert_eq!([first.unwrap(), second.unwrap()], [values.clone(), values]);
    let deadline = soon();
    while fake.allocated_bytes() > 0 {
        assert!(!deadline.has_passed(), "memory is left: {:?}", fake.check());
        std::thread::yield_now();
    }
    fake.check().unwrap();
}

#[test]
fn a_stuck_stream_fails_a_read_at_its_deadline() {
    let fake = Fake::new(1, 0);
    let gpu = fake.platform().gpu(0, "gpu").unwrap();
    let x = gpu.upload(&Tensor::scalar(1u8)).unwrap();
    let (release, mut released) = oneshot();
    gpu.lend(&x, &x, |raw| fake.enqueue(raw, 1, move |_| vec![released.wait(soon()).unwrap()]))
        .unwrap();
    assert_eq!(
        gpu.read(&x, Duration::from_millis(5).into()).unwrap_err().code(),
        Code::DeadlineExceeded
    );
    release.set(9);
    assert_eq!(gpu.read(&x, soon()).unwrap(), Tensor::scalar(9u8));
}

#[test]
fn walks_and_indices_cannot_leave_their_tensors() {
    let gpu = Fake::new(1, 0).platform().gpu(0, "gpu").unwrap();
    let x = gpu.upload(&Tensor::from([1.0f32; 4])).unwrap();
    for (start, stride) in [(1, 1), (0, 2), (2, -1), (0, isize::MAX)] {
        let walk = Strided::new(&x, start, Strides::from_slice(&[stride]));
        assert_eq!(
            gpu.map(Function::Copy, &[4], &Strided::dense(&x, &[4]), &[walk]).unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    assert!(
        gpu.gather(&x, &x, [1, 4, 1], &[0, 1, 2, 4]).is_err()
            && gpu.gather(&x, &x, [1, 4, 1], &[0, 1, 2, -1]).is_err()
    );
    assert!(gpu.segment_sum(&x, &x, &[0, 1, 2, 4], 4).is_err());
    assert!(gpu.matmul(&x, &x, &x, &MatMul::new(1, 2, 2, 3)).is_err());
}

#[test]
fn libraries_are_sought_in_wheels() {
    let root = tempfile::tempdir().unwrap();
    let wheel = root.path().join("lib/python3.12/site-packages/nvidia/cu13/lib");
    std::fs::create_dir_all(&wheel).unwrap();
    for (variable, value) in
        [("VIRTUAL_ENV", root.path().into()), ("PATH", root.path().join("bin"))]
    {
        assert!(
            library::folders(&|name| (name == variable).then(|| value.clone().into()))
                .1
                .contains(&wheel)
        );
    }
    // SAFETY: there is no such library.
    #[allow(unsafe_code)]
    let error =
        unsafe { Library::find(&["libnothing-of-the-kind.so.1"], "its-wheel", Ok) }.unwrap_err();
    assert!(error.message().contains("pip install its-wheel"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    /// Whatever is uploaded, moved, overwritten, downloaded and dropped, the fake sees no race and
    /// the values hold.
    #[test]
    fn any_program_keeps_its_order(
        seed: u64,
        len in prop::sample::select(vec![3usize, 200, 9000]),
        program in prop::collection::vec((0..5u8, 0..3usize, 0..4usize, 0..4usize), 1..40),
    ) {
        let fake = Fake::new(2, seed);
        let gpus = three(&fake);
        let filled = |value: i32| Tensor::vector(&vec![value; len]);
        let mut slots = [1, 2, 3, 4].map(|value| (0, gpus[0].upload(&filled(value)).unwrap(), value));
        let mut downloads = Vec::new();
        for (step, (action, device, from, to)) in (0..).zip(program) {
            let (owner, source, value) = slots[from].clone();
            match action {
                0 => slots[to] = (device, gpus[device].upload(&filled(step)).unwrap(), step),
                1 => slots[to] = (device, gpus[device].import(&source).unwrap().unwrap(), value),
                2 => {
                    let (owner, target, total) = &mut slots[to];
                    gpus[*owner].apply(Function::Add, target, &[target, &gpus[*owner].reach(&source).unwrap()]).unwrap();
                    *total = total.wrapping_add(value);
                }
                3 => gpus[device].trim(),
                _ => {
                    let (promise, pending) = oneshot();
                    gpus[owner].download(&source, Box::new(move |copy| promise.set(copy)));
                    downloads.push((pending, value));
                }
            }
        }
        for (mut pending, value) in downloads {
            prop_assert_eq!(pending.wait(soon()).unwrap().unwrap(), filled(value));
        }
        for (owner, tensor, value) in slots {
            prop_assert_eq!(gpus[owner].read(&tensor, soon()).unwrap(), filled(value));
        }
        drop(gpus);
        fake.check().unwrap();
    }
}
