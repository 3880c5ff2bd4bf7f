//! What steps allocate, and what they leave behind.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use rondel_graph::GraphBuilder;
use rondel_graph_mgr::{CancelToken, Client, DType, Runtime, Session, StepOptions, Tensor};
use rondel_kernel::kernel;
use rondel_status::status;

thread_local! {
    /// This thread's allocations so far, and the bytes that it has allocated less those that it has
    /// freed.
    static COUNTS: Cell<(usize, isize)> = const { Cell::new((0, 0)) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

/// The most bytes that this thread has held.
pub fn peak_of_this_thread() -> isize {
    PEAK.get()
}

struct Counting;

#[allow(unsafe_code)]
// SAFETY: it passes each call on to `System`. The counter needs no allocation and has no
// destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNTS.set((COUNTS.get().0 + 1, COUNTS.get().1 + layout.size().cast_signed()));
        PEAK.set(PEAK.get().max(COUNTS.get().1));
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        COUNTS.set((COUNTS.get().0, COUNTS.get().1 - layout.size().cast_signed()));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// With one thread, a step runs wholly on its caller's, so the counts above are exact.
fn on_this_thread(cpus: usize) -> rondel_runtime::RuntimeBuilder {
    Runtime::builder(Client::builder().cpus(cpus).threads(1).build().unwrap())
}

#[test]
fn a_warm_chain_allocates_the_same_however_long_it_is() {
    let allocations = |length: usize| {
        let mut builder = GraphBuilder::new();
        let x = builder.placeholder("x", DType::F32, []);
        let y = builder.constant(0.5f32);
        let end = (0..length).fold(x, |sum, _| builder.apply("AddV2", &[&sum, &y]));
        let session = Session::builder()
            .runtime(on_this_thread(1).build().unwrap())
            .optimize(false)
            .build(builder.finish())
            .unwrap();
        let step = session.prepare(&[("x", DType::F32)], &[&end], &[]).unwrap();
        let measure = |_| {
            let before = COUNTS.get().0;
            assert_eq!(
                step.call(&[1.0f32.into()]).unwrap(),
                [Tensor::scalar(1.0 + length as f32 / 2.0)]
            );
            COUNTS.get().0 - before
        };
        (0..4).map(measure).min().unwrap()
    };
    // A partition that runs for long gives way now and then, for which its step allocates one
    // queue.
    assert!(allocations(10_000) <= allocations(10) + 1);
}

#[test]
fn steps_that_finish_fail_or_are_cancelled_leave_nothing() {
    let token = Arc::new(std::sync::Mutex::new(CancelToken::new()));
    let current = token.clone();
    let runtime = on_this_thread(2).ops(|ops| {
        ops.define("stateful Sabotage(x: float32, how: int32) -> (y: float32)", move |_| {
            let current = current.clone();
            kernel(move |context| {
                match context.input(1).item()? {
                    0 => return Err(status!(DataLoss, "failed")),
                    1 => _ = current.lock().unwrap().cancel(status!(Cancelled, "cancelled")),
                    _ => {}
                }
                let x = context.take_input(0);
                context.set_output(0, x);
                Ok(())
            })
        });
    });
    let mut builder = GraphBuilder::new();
    let how = builder.placeholder("how", DType::I32, []);
    let x = builder.constant([1.0f32; 100]);
    let sent = builder.on("/cpu:0").apply("Neg", &[&x]);
    let passed = builder.on("/cpu:1").apply("Sabotage", &[&sent, &how]);
    let sum = builder.on("/cpu:0").apply("AddV2", &[&passed, &sent]);
    let session = Session::builder()
        .runtime(runtime.build().unwrap())
        .optimize(false)
        .build(builder.finish())
        .unwrap();

    let live_bytes_after = |steps: i32| {
        for how in (0..steps).map(|step| step % 20) {
            *token.lock().unwrap() = CancelToken::new();
            let options = StepOptions::new().cancelled_by(token.lock().unwrap().clone());
            assert_eq!(
                session.run_with(&[("how", how.into())], &[&sum], &[], &options).is_ok(),
                how > 1
            );
            assert!(
                session
                    .runtime()
                    .client()
                    .devices()
                    .iter()
                    .all(|device| device.memory_stats().bytes_in_use == 0)
            );
        }
        COUNTS.get().1
    };
    // Reused lists may still grow a little, but a leak would take at least 8 bytes a step.
    let warm = live_bytes_after(200);
    assert!(live_bytes_after(10_000) - warm < 2_000);
}
