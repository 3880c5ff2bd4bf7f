use std::sync::{Arc, mpsc};
use std::time::Duration;

use rondel_graph::Output;
use rondel_rendezvous::Message;
use rondel_status::status;

use crate::*;

const CPU: [&str; 2] = [
    "/job:localhost/replica:0/task:0/device:CPU:0",
    "/job:localhost/replica:0/task:0/device:CPU:1",
];

fn key(name: &str) -> Key {
    Key::new(CPU[0], 1, CPU[0], name)
}

fn transfer(builder: &mut GraphBuilder, name: &str, input: Option<&str>) -> Output {
    let node = builder
        .op(if input.is_some() { "_Send" } else { "_Recv" })
        .inputs(input)
        .attr("tensor_type", DType::F32);
    node.attr("tensor_name", name)
        .attr("send_device", CPU[0])
        .attr("recv_device", CPU[0])
        .attr("send_device_incarnation", 1)
        .finish()
}

/// Receives `x`, and sends `body(x)`, computed on the second device, as `y`.
fn placed(body: impl FnOnce(&mut GraphBuilder, &str) -> Output) -> GraphDef {
    let mut builder = GraphBuilder::new();
    let x = transfer(builder.on(CPU[0]), "x", None);
    let y = body(builder.on(CPU[1]), &x);
    transfer(builder.on(CPU[0]), "y", Some(&y));
    builder.finish()
}

fn manager() -> GraphMgr {
    GraphMgr::new(Runtime::with_cpus(2).unwrap())
}

fn step(manager: &GraphMgr, handle: &str, id: i64) -> Result<Tensor> {
    let fetched = manager.execute(
        handle,
        id,
        vec![(key("x"), 3.0f32.into())],
        &[key("y")],
        &StepOptions::new(),
    );
    fetched.map(|mut fetched| fetched.remove(0))
}

fn random(builder: &mut GraphBuilder) -> Output {
    let shape = builder.constant(Tensor::vector::<i32>(&[]));
    builder
        .op("RandomUniform")
        .name("noise")
        .input(shape)
        .attr("dtype", DType::F32)
        .attr("seed", 1)
        .attr("seed2", 2)
        .finish()
}

#[test]
fn a_registered_graph_runs_until_it_is_deregistered() {
    let manager = manager();
    let handle = manager
        .register("s", placed(|b, x| b.apply("Square", &[x])), &CompileOptions::default())
        .unwrap();
    assert!(handle.len() == 16 && handle.bytes().all(|byte| byte.is_ascii_hexdigit()));
    assert_eq!(step(&manager, &handle, 1), Ok(9.0f32.into()));

    // This step starts before its feed, and is still waiting when its graph goes.
    let (sender, outcome) = mpsc::channel();
    manager.execute_async(
        &handle,
        2,
        vec![],
        vec![key("y")],
        &StepOptions::new(),
        Box::new(move |o| sender.send(o).unwrap()),
    );
    manager.deregister(&handle).unwrap();
    manager.rendezvous(2).send(&key("x"), Message::live(4.0f32.into())).unwrap();
    assert_eq!(outcome.recv().unwrap(), Ok(vec![16.0f32.into()]));

    let gone = status!(
        Aborted,
        "Graph handle is not found: {handle}. Possibly, this worker just restarted."
    );
    assert_eq!(
        (step(&manager, &handle, 3), manager.deregister(&handle)),
        (Err(gone.clone()), Err(gone))
    );
}

#[test]
fn a_failed_registration_names_its_node_and_leaves_nothing() {
    let manager = manager();
    let register = |graph| manager.register("s", graph, &CompileOptions::default()).unwrap_err();
    let partial =
        register(placed(|b, x| b.op("Neg").name("vague").device("/cpu:1").input(x).finish()));
    assert!(partial.message().starts_with("Missing device name in: vague"), "{partial}");

    let late_failure = register(placed(|b, _| {
        let noise = random(b);
        let token = b.constant(0);
        b.op("Outfeed").inputs([&token, &noise]).attr("consumer", 0).finish();
        noise
    }));
    assert_eq!(
        late_failure.message(),
        "node 'Outfeed' (Outfeed): Consumer ID cannot be a reserved value"
    );
    assert!(manager.runtime().kernel_cache().is_empty());
}

#[test]
fn stateful_kernels_are_shared_within_a_session_while_a_graph_holds_them() {
    let manager = manager();
    let register = |session| {
        manager.register(session, placed(|b, _| random(b)), &CompileOptions::default()).unwrap()
    };
    let [first, second, other] = ["a", "a", "b"].map(register);
    let drawn = [(&first, 1), (&second, 2), (&other, 3), (&other, 4)]
        .map(|(handle, id)| step(&manager, handle, id).unwrap());
    assert!(drawn[0] != drawn[1] && drawn[..2] == drawn[2..]);
    manager.deregister(&first).unwrap();
    assert_eq!(manager.runtime().kernel_cache().len(), 2);
    manager.deregister_all();
    assert!(manager.runtime().kernel_cache().is_empty());
    assert_eq!(step(&manager, &register("a"), 5).unwrap(), drawn[0]);
}

#[test]
fn a_dead_fetch_a_time_out_and_a_clean_up_each_say_so() {
    let manager = manager();
    let untaken = placed(|b, x| {
        let yes = b.constant(true);
        b.apply("Switch", &[x, &yes])
    });
    let handle = manager.register("s", untaken, &CompileOptions::default()).unwrap();
    assert_eq!(
        step(&manager, &handle, 1),
        Err(status!(InvalidArgument, "The tensor returned for {} was not valid.", key("y")))
    );

    let late = manager
        .execute(&handle, 2, vec![], &[], &StepOptions::new().timeout(Duration::from_millis(300)))
        .unwrap_err();
    assert!(
        late.code() == Code::DeadlineExceeded
            && late.message().contains("was waiting for 'x' from /job:"),
        "{late}"
    );
    assert_eq!(
        manager.rendezvous(2).try_recv(&key("y")),
        Err(late),
        "a peer that asks later gets the same error"
    );

    let (sender, outcome) = mpsc::channel();
    manager.execute_async(
        &handle,
        3,
        vec![],
        vec![],
        &StepOptions::new(),
        Box::new(move |o| sender.send(o).unwrap()),
    );
    manager.clean_up(3);
    assert!(outcome.recv().unwrap().unwrap_err().message().ends_with("Cleanup 3"));
}

/// `total += noise + x` in a resource variable, beside a reference variable that counts and one
/// that is never set.
fn accumulator() -> Session {
    let mut b = GraphBuilder::new();
    let mut variable = |op, name: &str| {
        b.op(op)
            .name(name)
            .attr("shared_name", name)
            .attr("dtype", DType::F32)
            .attr("shape", PartialShape::from([]))
            .finish()
    };
    let total = variable("VarHandleOp", "total");
    let count = variable("VariableV2", "count");
    let _ = variable("VarHandleOp", "unset");
    let zero = b.constant(0.0f32);
    let one = b.constant(1.0f32);
    let x = b.on("/cpu:1").placeholder("x", DType::F32, []);
    let inits =
        [b.apply("AssignVariableOp", &[&total, &zero]), b.apply("Assign", &[&count, &zero])];
    b.op("NoOp").name("init").after(&inits[0]).after(&inits[1]).finish();
    let noise = random(&mut b);
    let amount = b.apply("AddV2", &[&noise, &x]);
    let added = b.apply("AssignAddVariableOp", &[&total, &amount]);
    b.op("ReadVariableOp")
        .name("read")
        .input(total)
        .attr("dtype", DType::F32)
        .after(added)
        .finish();
    b.op("AssignAdd").name("counted").inputs([count, one]).finish();
    Session::builder().build(b.finish()).unwrap()
}

fn accumulate(session: &Session, steps: usize) -> Vec<Tensor> {
    (0..steps)
        .map(|_| session.run(&[("x", 0.5f32.into())], &["read", "counted"], &[]).unwrap())
        .last()
        .unwrap()
}

#[test]
fn a_run_that_is_saved_and_restored_equals_an_unbroken_one() {
    let folder = tempfile::tempdir().unwrap();
    let unbroken = accumulator();
    let resumed = accumulator();
    let prefix = folder.path().join("new/model");
    unbroken.run(&[], &[], &["init"]).unwrap();
    accumulate(&unbroken, 3);
    unbroken.save_with(&prefix, &[("epoch", 7.into())], &StepOptions::new()).unwrap();
    assert_eq!(resumed.restore(&prefix).unwrap(), [("epoch".into(), 7.into())].into());
    assert_eq!(accumulate(&resumed, 2), accumulate(&unbroken, 2));

    let mut foreign = rondel_formats::CheckpointWriter::new();
    foreign.add("total", [1.0f32, 2.0].into()).unwrap();
    foreign.write(&prefix).unwrap();
    assert!(
        resumed
            .restore(&prefix)
            .unwrap_err()
            .message()
            .ends_with("its 'total' is float32[2], but the variable is float32[]")
    );
}

/// Awaits a future by polling it over and over.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    loop {
        match future.as_mut().poll(&mut context) {
            std::task::Poll::Ready(value) => return value,
            std::task::Poll::Pending => std::thread::yield_now(),
        }
    }
}

#[test]
fn a_step_can_be_awaited_and_is_cancelled_with_its_future() {
    let session = accumulator();
    block_on(session.run_async(&[], &[], &["init"])).unwrap();
    let fed = [("x", 0.5f32.into())];
    let fetched = block_on(session.run_async(&fed, &["counted", "read"], &[])).unwrap();
    assert_eq!(fetched[0], 1f32.into());
    let wrong = block_on(session.run_async(&[("x", [1f32].into())], &["read"], &[]));
    assert_eq!(wrong.unwrap_err().code(), Code::InvalidArgument);

    let (sender, waits) = mpsc::channel();
    let runtime = Runtime::builder(Client::builder().build().unwrap()).ops(|ops| {
        ops.define("stateful Wait()", move |_| {
            let sender = sender.clone();
            rondel_kernel::kernel(move |context| {
                let token = context.step().cancel_token().clone();
                sender.send((token, context.defer())).unwrap();
                Ok(())
            })
        });
    });
    let mut builder = GraphBuilder::new();
    builder.apply("Wait", &[]);
    let session = Session::builder().runtime(runtime.build().unwrap());
    let step = session.build(builder.finish()).unwrap().prepare(&[], &[], &["Wait"]).unwrap();
    let running = step.call_async(&[], &StepOptions::new());
    let (token, _completion) = waits.recv().unwrap();
    assert!(!token.is_cancelled());
    drop(running);
    assert!(token.is_cancelled());
}

#[test]
fn threads_share_a_session_and_lose_no_update() {
    let session = Arc::new(accumulator());
    session.run(&[], &[], &["init"]).unwrap();
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| accumulate(&session, 50))));
    assert_eq!(accumulate(&session, 1)[1], 201.0f32.into());
}

#[test]
fn wrong_names_types_and_shapes_show_both_sides() {
    let session = accumulator();
    let fails = |feed: (&str, Tensor), fetch, targets: &[&str]| {
        session.run(&[feed], &[fetch], targets).unwrap_err().to_string()
    };
    let x = || ("x", Tensor::scalar(1.0f32));
    assert_eq!(
        fails(x(), "raed", &[]),
        "InvalidArgument: cannot fetch 'raed': the graph has no such node; did you mean 'read'?"
    );
    assert_eq!(
        fails(x(), "read", &["Init"]),
        "NotFound: cannot run 'Init': the graph has no such node; did you mean 'init'?"
    );
    assert_eq!(
        fails(("x", 1.0f64.into()), "read", &[]),
        "InvalidArgument: the feed 'x' holds float64, but the graph wants float32"
    );
    assert_eq!(
        fails(("x", [1.0f32].into()), "read", &[]),
        "InvalidArgument: the feed 'x' is float32[1], but the graph wants float32[]"
    );
}

proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig::with_cases(32))]

    #[test]
    fn concurrent_steps_keep_their_own_tensors(values in proptest::collection::vec(-99..99i16, 1..12)) {
        let manager = manager();
        let (sender, outcomes) = mpsc::channel();
        let handle = manager.register("s", placed(|b, x| b.apply("Neg", &[x])), &CompileOptions::default()).unwrap();
        for id in 0..values.len() {
            let sender = sender.clone();
            manager.execute_async(&handle, id as i64, vec![], vec![key("y")], &StepOptions::new(), Box::new(move |o| sender.send((id, o)).unwrap()));
        }
        for (id, &value) in values.iter().enumerate().rev() {
            manager.rendezvous(id as i64).send(&key("x"), Message::live(f32::from(value).into())).unwrap();
        }
        for (id, outcome) in outcomes.iter().take(values.len()) {
            proptest::prop_assert_eq!(outcome, Ok(vec![(-f32::from(values[id])).into()]));
        }
    }
}
