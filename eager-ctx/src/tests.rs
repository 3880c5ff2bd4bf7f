use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use rondel_device::{Client, DeviceName};
use rondel_graph::{FunctionDef, GraphBuilder};
use rondel_kernel::kernel;
use rondel_partition::Target;
use rondel_rendezvous::RendezvousMgr;
use rondel_rendezvous::{Exchange, Rendezvous};
use rondel_status::status;

use crate::*;

/// `f(x, y)`: `x / y` on the second device, squared on the first. It fails if `y` is zero.
fn across_devices(builder: ContextBuilder) -> Context {
    let mut body = GraphBuilder::new();
    let quotient = body.op("FloorDiv").name("culprit").inputs(["x", "y"]).device("/cpu:1").finish();
    let square = body.on("/cpu:0").apply("Square", &[&quotient]);
    let ctx = builder.cpus(2).build().unwrap();
    ctx.register(
        body.into_function("f(x: int32, y: int32) -> (z: int32)".parse().unwrap(), [square]),
    )
    .unwrap();
    ctx
}

fn f(ctx: &Context, x: i32, y: i32) -> Result<i32> {
    ctx.call("f", &[&ctx.constant(x), &ctx.constant(y)])?[0].item()
}

#[test]
fn kernels_are_cached_by_type_and_wrong_calls_explain_themselves() {
    let ctx = Context::new().unwrap();
    let int = ctx.constant(2);
    let float = ctx.constant(2.0f32);
    for x in [&int, &float, &int] {
        assert_eq!(ctx.add(x, x).unwrap().dtype(), x.dtype());
    }
    assert_eq!(ctx.cached_kernels(), 2);
    assert_eq!(
        ctx.add(&int, &float).unwrap_err().message(),
        "AddV2 takes (int32, int32), but was given (int32, float32)"
    );
    assert!(ctx.call("Matmul", &[]).unwrap_err().message().ends_with("did you mean 'MatMul'?"));
    assert!(Context::new().unwrap().neg(&int).unwrap_err().message().contains("another context"));
    ctx.register(FunctionDef::new("f()".parse().unwrap())).unwrap();
    assert_eq!(
        ctx.register(FunctionDef::new("f(x: bool)".parse().unwrap())).unwrap_err().code(),
        Code::AlreadyExists
    );
}

#[test]
fn an_unknown_attribute_is_an_error_that_suggests_the_right_one() {
    for ops_as_functions in [false, true] {
        let ctx = across_devices(Context::builder().ops_as_functions(ops_as_functions));
        let x = ctx.tensor([1, 1], &[1]).unwrap();
        let with = |op, name| ctx.op(op).inputs([&x, &x]).attr(name, true).output();
        let error = |op, name| with(op, name).unwrap_err().to_string();
        assert_eq!(
            error("MatMul", "transpos_b"),
            "InvalidArgument: MatMul has no attribute 'transpos_b'; did you mean 'transpose_b'?"
        );
        assert!(error("AddV2", "saturate").ends_with("no attribute 'saturate'; it takes T"));
        assert!(error("f", "fast").ends_with("f has no attribute 'fast'; it takes none"));
        assert!(with("MatMul", "transpose_b").is_ok() && with("MatMul", "_hint").is_ok());
    }
}

#[test]
fn random_ops_and_functions_keep_their_place_when_the_cache_overflows() {
    let draws = |flood: usize| {
        let ctx = Context::new().unwrap();
        let mut body = GraphBuilder::new();
        let noise = body.op("RandomUniform").input("shape").attr("dtype", DType::F32);
        let noise = noise.attr("seed", 7).finish();
        let signature = "noise(shape: int32) -> (y: float32)".parse().unwrap();
        ctx.register(body.into_function(signature, [noise])).unwrap();
        let shape = ctx.constant([4]);
        let x = ctx.constant(1.0f32);
        let leaky = |alpha: usize| ctx.op("LeakyRelu").input(&x).attr("alpha", alpha as f32);

        let mut drawn = Vec::new();
        for round in 0..2 {
            for alpha in round * flood..(round + 1) * flood {
                leaky(alpha).run().unwrap();
            }
            let op = ctx.op("RandomUniform").input(&shape).attr("dtype", DType::F32);
            drawn.push(op.attr("seed", 8).output().unwrap().tensor().unwrap());
            drawn.push(ctx.call("noise", &[&shape]).unwrap()[0].tensor().unwrap());
        }
        assert!(ctx.cached_kernels() < 10_000, "the stateless kernels were all kept");
        drawn
    };
    let undisturbed = draws(0);
    assert_ne!(undisturbed[..2], undisturbed[2..]);
    assert_eq!(draws(10_000), undisturbed);
}

#[test]
fn each_placement_policy_decides_about_foreign_inputs() {
    struct Warnings(Mutex<Vec<String>>);
    impl log::Log for Warnings {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).ok().unwrap();
    log::set_max_level(log::LevelFilter::Warn);

    use PlacementPolicy::*;
    for (policy, copies, warnings) in [
        (Explicit, [false; 2], 0),
        (Silent, [true; 2], 0),
        (SilentForInt32, [true, false], 0),
        (Warn, [true; 2], 2),
    ] {
        let ctx = Context::builder().cpus(2).placement_policy(policy).build().unwrap();
        let negate = |x: &Handle| ctx.op("Neg").input(x).device("/cpu:1").output();
        assert_eq!(
            [ctx.constant(1), ctx.constant(1.0)].map(|x| negate(&x).is_ok()),
            copies,
            "{policy:?}"
        );
        assert_eq!(
            negate(&ctx.copy_to(&ctx.constant(1.0), "/cpu:1").unwrap())
                .unwrap()
                .device()
                .name()
                .index,
            Some(1)
        );
        assert_eq!(WARNINGS.0.lock().unwrap().len(), warnings);
    }
}

#[test]
fn async_calls_return_while_a_kernel_is_blocked_and_an_error_poisons_its_dependents() {
    let gate = Arc::new(Barrier::new(2));
    let client = Client::builder().build().unwrap();
    let held = gate.clone();
    let runtime = Runtime::builder(client).ops(|ops| {
        ops.define("Hold() -> (y: int32)", move |_| {
            let held = held.clone();
            kernel(move |context| {
                held.wait();
                context.set_output(0, 0.into());
                Ok(())
            })
        });
    });
    let ctx =
        Context::builder().runtime(runtime.build().unwrap()).mode(Mode::Async).build().unwrap();
    let zero = ctx.op("Hold").output().unwrap();
    let one = ctx.constant(1);
    let poisoned = ctx.neg(&ctx.div(&one, &zero).unwrap()).unwrap();
    let healthy = ctx.add(&one, &zero).unwrap();
    assert!(!zero.is_ready() && !healthy.is_ready());
    gate.wait();

    let error = poisoned.item::<i32>().unwrap_err();
    assert!(error.message().starts_with("Div on"), "{error}");
    assert_eq!((healthy.item(), ctx.sync(), ctx.sync()), (Ok(1), Err(error), Ok(())));
}

#[test]
fn a_failure_beside_a_waiting_recv_gives_its_cause_and_sync_recovers() {
    for (mode, reuse) in
        [(Mode::Sync, false), (Mode::Sync, true), (Mode::Async, false), (Mode::Async, true)]
    {
        let ctx =
            across_devices(Context::builder().mode(mode).reuse_rendezvous_for_functions(reuse));
        let error = f(&ctx, 6, 0).unwrap_err();
        assert!(
            error.code() == Code::InvalidArgument && error.message().contains("culprit"),
            "{error}"
        );
        assert_eq!(f(&ctx, 6, 2).is_err(), reuse, "only the global rendezvous remembers");
        assert_eq!(ctx.sync().is_err(), mode == Mode::Async);
        assert_eq!((f(&ctx, 6, 2), ctx.sync()), (Ok(9), Ok(())));
        assert!(ctx.steps().is_empty());
    }
}

#[test]
fn the_global_rendezvous_is_counted_reset_and_cleaned_up() {
    let ctx = across_devices(Context::builder().reuse_rendezvous_for_functions(true));
    let first = Arc::downgrade(&ctx.global_rendezvous());
    assert_eq!(first.strong_count(), 1);
    ctx.steps().clear();
    let held = ctx.global_rendezvous();
    assert!(Arc::ptr_eq(&held, &first.upgrade().unwrap()));

    ctx.reset_global_rendezvous();
    assert_eq!((held.status(), Arc::strong_count(&held)), (Err(status!(Aborted, "Cleanup -1")), 1));
    assert_eq!(f(&ctx, 4, 2), Ok(4));
    let global = ctx.global_rendezvous();
    let step = ctx.steps().find_or_create(7);
    drop(ctx);
    assert_eq!(
        (global.status().is_err(), step.status()),
        (true, Err(status!(Aborted, "Cleanup 7")))
    );
}

#[derive(Default)]
struct Recorder(Mutex<Vec<String>>);

impl RendezvousMgr<Tensor> for Recorder {
    fn open(&self, step: i64) -> Arc<dyn Exchange<Tensor>> {
        self.0.lock().unwrap().push(format!("find {step}"));
        Arc::new(Rendezvous::new())
    }

    fn clean_up(&self, step: i64) {
        self.0.lock().unwrap().push(format!("clean up {step}"));
    }
}

#[test]
fn the_creator_comes_before_the_remote_manager_which_remote_devices_need() {
    let runtime = || {
        let remote = Target::new(DeviceName::task("other", 0).with_device("CPU", 0), 1);
        Runtime::builder(Client::builder().cpus(2).build().unwrap()).remote_devices([remote])
    };
    assert_eq!(runtime().build().err().map(|error| error.code()), Some(Code::InvalidArgument));

    let remote = Arc::new(Recorder::default());
    let creator = Arc::new(Recorder::default());
    let builder =
        || Context::builder().runtime(runtime().remote_rendezvous(remote.clone()).build().unwrap());
    let calls = creator.clone();
    assert_eq!(
        f(&across_devices(builder().rendezvous_creator(move |step| calls.open(step))), 4, 2),
        Ok(4)
    );
    assert_eq!(
        (creator.0.lock().unwrap().join(", "), remote.0.lock().unwrap().len()),
        ("find 1".into(), 0)
    );
    assert_eq!(f(&across_devices(builder()), 4, 2), Ok(4));
    assert_eq!(remote.0.lock().unwrap().join(", "), "find 1, clean up 1");
}

#[test]
fn collectives_run_eagerly_and_inside_functions_in_program_order_with_variables() {
    let ctx = Context::builder().cpus(2).mode(Mode::Async).build().unwrap();
    let mut body = GraphBuilder::new();
    let keys = [2, 1, 0].map(|key| body.constant(key));
    let sum = body
        .op("CollectiveReduceV2")
        .input("x")
        .inputs(keys)
        .attr("merge_op", "Add")
        .attr("final_op", "Id")
        .finish();
    ctx.register(body.into_function("total(x: float32) -> (y: float32)".parse().unwrap(), [sum]))
        .unwrap();

    let replicas = [(1.0f32, "/cpu:0"), (3.0, "/cpu:1")].map(|(start, device)| {
        let variable = ctx.variable(&ctx.copy_to(&ctx.constant(start), device).unwrap()).unwrap();
        let mean = ctx.all_reduce_mean(&ctx.read(&variable, DType::F32).unwrap(), 1, 2).unwrap();
        ctx.assign_add(&variable, &ctx.call("total", &[&mean]).unwrap()[0]).unwrap();
        ctx.read(&variable, DType::F32).unwrap()
    });
    assert_eq!(replicas.map(|value| value.item::<f32>()), [Ok(5.0), Ok(7.0)]);
}

#[test]
fn a_lonely_collective_ends_at_the_timeout_or_with_the_context() {
    let ctx = Context::builder().cpus(2).timeout(Duration::from_millis(20)).build().unwrap();
    assert_eq!(
        ctx.all_reduce_sum(&ctx.constant(1), 1, 2).unwrap_err().code(),
        Code::DeadlineExceeded
    );
    let ctx = Context::builder().cpus(2).mode(Mode::Async).build().unwrap();
    let lonely = ctx.all_reduce_sum(&ctx.constant(1), 1, 2).unwrap();
    drop(ctx);
    assert_eq!(lonely.item::<i32>().unwrap_err().code(), Code::Cancelled);
}

#[test]
fn operators_run_in_the_context_of_their_handle_while_that_lives() {
    for mode in [Mode::Sync, Mode::Async] {
        let ctx = Context::builder().mode(mode).build().unwrap();
        let x = ctx.constant(6);
        let y = ctx.constant(2);
        let compute = || -(((&x * &y)? + &x)? - (&x / y.clone())?)?;
        assert_eq!(compute().unwrap().item(), Ok(-15));
        drop(ctx);
        assert_eq!((&x + &y).unwrap_err().code(), Code::FailedPrecondition);
    }
}

#[test]
fn save_and_restore_use_only_the_folders_that_are_allowed() {
    let folder = tempfile::tempdir().unwrap();
    let round_trip = |ctx: Context| {
        let prefix = ctx.constant(Tensor::string(folder.path().join("x").to_str().unwrap()));
        let names = ctx.constant(Tensor::from_strings([1], vec![b"x"[..].into()])?);
        let slices = ctx.constant(Tensor::zeros(DType::String, [1])?);
        ctx.call("SaveV2", &[&prefix, &names, &slices, &ctx.constant(7)])?;
        let dtypes = rondel_graph::Attr::List(vec![DType::I32.into()]);
        let restore = ctx.op("RestoreV2").inputs([&prefix, &names, &slices]);
        restore.attr("dtypes", dtypes).output()?.item::<i32>()
    };
    assert_eq!(round_trip(Context::new().unwrap()).unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(round_trip(Context::builder().allow_files(folder.path()).build().unwrap()), Ok(7));
}

proptest::proptest! {
    #[test]
    fn shorthands_equal_plain_rust(pairs in proptest::collection::vec((-99..99i32, -99..99i32), 0..20)) {
        let ctx = Context::new().unwrap();
        let (xs, ys): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let x = ctx.constant(&xs[..]);
        let y = ctx.constant(&ys[..]);
        let total = ctx.sum(&ctx.maximum(&ctx.mul(&x, &y).unwrap(), &ctx.sub(&x, &y).unwrap()).unwrap()).unwrap();
        proptest::prop_assert_eq!(total.item(), Ok(pairs.iter().map(|(x, y)| (x * y).max(x - y)).sum::<i32>()));
    }
}
