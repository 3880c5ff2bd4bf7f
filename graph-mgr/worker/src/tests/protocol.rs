use rondel_status::Code;

use super::*;
use crate::grpc::{End, MAX_MESSAGE};

#[test]
fn a_tensor_can_be_asked_for_before_its_step_and_lasts_until_the_clean_up() {
    let master = Master::new();
    let graph = master.register(&master.division());
    let early = master.pull(1, "quotient");
    master.await_load(1, 1);
    master.run(&master.step(&graph, 1, &[("x", 12), ("y", 4)], &[])).unwrap();
    assert_eq!(early.tensor(), Ok(3.into()));
    assert_eq!(master.pull(1, "negative").tensor(), Ok((-12).into()));

    master.clean_up(1);
    master.await_load(0, 0);

    let never = master.pull(2, "quotient");
    master.await_load(1, 1);
    master.clean_up(2);
    assert_eq!(never.tensor().unwrap_err().to_string(), "Aborted: Cleanup 2");
    master.await_load(0, 0);
}

#[test]
fn a_failed_step_gives_its_cause_to_pending_and_later_receives() {
    let master = Master::new();
    let graph = master.register(&master.division());
    let early = master.pull(1, "quotient");
    master.await_load(1, 1);
    let request = RunGraphRequest {
        errors_in_body: true,
        ..master.step(&graph, 1, &[("x", 1), ("y", 0)], &[])
    };
    let response: RunGraphResponse = master.call("RunGraph", &request).unwrap();
    assert_eq!(response.code, Code::InvalidArgument.number());
    assert!(response.message.ends_with("[[{{node culprit}}]]"), "{}", response.message);
    for error in [early, master.pull(1, "quotient")].map(|call| call.tensor().unwrap_err()) {
        assert_eq!((error.code(), error.message()), (Code::InvalidArgument, &*response.message));
    }
    master.clean_up(1);
    master.await_load(0, 0);
}

#[test]
fn a_step_whose_master_gives_up_or_restarts_leaves_nothing() {
    let master = Master::new();
    let session = |session: &str, master_incarnation| CreateSessionRequest {
        session: session.into(),
        master_task: "/job:chief/replica:0/task:0".into(),
        master_incarnation,
        ..Default::default()
    };
    master.call::<Empty>("CreateWorkerSession", &session("old", 1)).unwrap();
    let graph = RegisterGraphRequest {
        session: "old".into(),
        session_was_created: true,
        ..master.division()
    };
    let unfed = master.step(&master.register(&graph), 1, &[], &[]);
    let unfed = RunGraphRequest { session: "old".into(), session_was_created: true, ..unfed };

    let call = master.start("RunGraph", &unfed);
    master.await_load(1, 1);
    call.0.abort();
    master.await_load(0, 0);

    let call = master.start("RunGraph", &unfed);
    master.await_load(1, 1);
    master.call::<Empty>("CreateWorkerSession", &session("new", 2)).unwrap();
    assert!(call.wait::<Empty>().unwrap_err().message().contains("its master has restarted"));
    master.await_load(0, 0);
    assert_eq!(
        (master.run(&unfed).unwrap_err().code(), master.server.load().sessions),
        (Code::Aborted, 1)
    );
}

#[test]
fn a_partial_run_fetches_before_all_is_fed() {
    let master = Master::new();
    let graph = master.register(&master.division());
    let first =
        RunGraphRequest { is_partial: true, ..master.step(&graph, 1, &[("x", 12)], &["negative"]) };
    assert_eq!(master.run(&first), Ok(vec![(-12).into()]));
    let last = master.step(&graph, 1, &[("y", 4)], &["quotient"]);
    assert_eq!(
        master.run(&RunGraphRequest { is_partial: true, is_last_partial: true, ..last }),
        Ok(vec![3.into()])
    );
    master.clean_up(1);

    // One that is never finished goes with its clean-up.
    master.run(&first).unwrap();
    master.clean_up(1);
    master.await_load(0, 0);
}

#[test]
fn repeated_and_stale_requests_are_refused_with_the_codes_that_masters_expect() {
    let master = Master::new();
    let graph = master.register(&master.division());
    let step =
        RunGraphRequest { request_id: 5, ..master.step(&graph, 1, &[("x", 12), ("y", 4)], &[]) };
    let pull = RecvTensorRequest { step: 1, key: master.key("quotient"), request_id: 6 };
    master.run(&step).unwrap();
    assert_eq!(master.start("RecvTensor", &pull).tensor(), Ok(3.into()));

    let stale = Key::new(DEVICE, !master.incarnation, DEVICE, "negative").to_string();
    let with_key = |key: String| RecvTensorRequest { step: 1, key, request_id: 0 };
    let buffer = RecvBufRequest {
        source: DEVICE.into(),
        incarnation: !master.incarnation,
        ..Default::default()
    };
    let mut unknown = GraphBuilder::new();
    unknown.on(DEVICE).op("Teleport").finish();
    master
        .call::<Empty>("DeregisterGraph", &DeregisterGraphRequest { graph, ..Default::default() })
        .unwrap();
    for (call, code, words) in [
        (master.start("RunGraph", &step), Code::Aborted, "received twice"),
        (master.start("RecvTensor", &pull), Code::Aborted, "received twice"),
        (
            master.start("RunGraph", &RunGraphRequest { request_id: 0, ..step }),
            Code::Aborted,
            "Graph handle is not",
        ),
        (master.start("RecvTensor", &with_key(stale)), Code::Aborted, "restart"),
        (master.start("RecvTensor", &with_key("a;b".into())), Code::InvalidArgument, "a;b"),
        (master.start("RecvBuf", &buffer), Code::FailedPrecondition, "restart"),
        (master.start("RegisterGraph", &registration(unknown)), Code::NotFound, "Teleport"),
        (master.start("Tracing", &Empty {}), Code::Unimplemented, "Tracing"),
    ] {
        let error = call.wait::<Empty>().unwrap_err();
        assert!(error.code() == code && error.message().contains(words), "{error}");
    }
}

#[test]
fn sessions_rename_tasks_which_then_pull_from_each_other() {
    let tasks = [Master::new(), Master::new()];
    let addresses = tasks.each_ref().map(|task| task.server.addresses()[0].to_string());
    let devices = [0, 1].map(|task| format!("/job:tower/replica:0/task:{task}/device:CPU:0"));
    let there = (&*devices[0], tasks[0].incarnation, &*devices[1]);
    let back = (&*devices[1], tasks[1].incarnation, DEVICE);

    let mut graphs = [GraphBuilder::new(), GraphBuilder::new()];
    // It spans several HTTP/2 frames.
    let values = Vec::from_iter(0..1 << 20);
    let constant = graphs[0].on(&devices[0]).constant(&values[..]);
    transfer(&mut graphs[0], there, "there", Some(constant));
    let received = transfer(graphs[1].on(&devices[1]), there, "there", None);
    transfer(&mut graphs[1], back, "back", Some(received));

    let start = |((index, task), graph): ((i32, &Master), GraphBuilder)| {
        task.call::<Empty>("CreateWorkerSession", &propagation(index, &addresses)).unwrap();
        let session = "brought".to_owned();
        let session_was_created = true;
        let graph = RegisterGraphRequest {
            session: session.clone(),
            session_was_created,
            ..registration(graph)
        };
        let step = task.step(&task.register(&graph), 1, &[], &[]);
        task.start("RunGraph", &RunGraphRequest { session, session_was_created, ..step })
    };
    for call in Vec::from_iter((0..).zip(&tasks).zip(graphs).map(start)) {
        call.wait::<Empty>().unwrap();
    }
    let key = Key::new(back.0, back.1, back.2, "back").to_string();
    let pulled =
        tasks[1].start("RecvTensor", &RecvTensorRequest { step: 1, key, request_id: 0 }).tensor();
    assert!(pulled.unwrap().as_slice::<i32>().unwrap() == values);
}

#[test]
fn five_thousand_clients_that_time_out_or_vanish_leave_nothing() {
    const CLIENTS: usize = 5000;
    /// Each holds two descriptors of this process.
    const AT_ONCE: usize = 100;
    let master = Master::new();
    let address = master.server.addresses()[0].to_string();
    let key = master.key("quotient");
    for round in 0..CLIENTS / AT_ONCE {
        let clients = tokio();
        let start = |client: usize| {
            // Pairs of them share a step.
            let step = ((round * AT_ONCE + client) / 2) as i64;
            let request =
                Encoded::new(&RecvTensorRequest { step, key: key.clone(), request_id: 0 });
            let _in_tokio = clients.enter();
            let channel = peers::connect(&address).unwrap();
            let also = channel.clone();
            (
                clients.spawn(async move { peers::call(also, &path("RecvTensor"), request).await }),
                channel,
            )
        };
        let calls = Vec::from_iter((0..AT_ONCE).map(start));
        master.await_load(AT_ONCE, AT_ONCE / 2);
        // A time-out resets its stream and keeps its connection. The others just lose theirs.
        for (call, _) in &calls[..AT_ONCE / 2] {
            call.abort();
        }
        master.await_load(AT_ONCE / 2, AT_ONCE / 4);
        drop(clients);
        master.await_load(0, 0);
    }
    master.assert_works();
}

#[test]
fn one_connection_parks_and_cancels_thousands_of_calls() {
    let master = Master::new();
    let calls = Vec::from_iter((0..3000).map(|step| master.pull(step, "quotient")));
    let spared = master.pull(-5, "quotient");
    master.await_load(3001, 3001);
    for call in &calls {
        call.0.abort();
    }
    master.await_load(1, 1);
    master
        .run(&master.step(&master.register(&master.division()), -5, &[("x", 6), ("y", 3)], &[]))
        .unwrap();
    assert_eq!(spared.tensor(), Ok(2.into()));
}

#[test]
fn a_message_beyond_2_gib_is_an_error() {
    // Zeros that nobody reads take no memory.
    let content = Bytes::from(vec![0; MAX_MESSAGE]);
    assert!(Encoded::raw(content.clone()).into_body(End::Ok).is_ok());
    let error = Encoded::raw(content).inside(1, &Empty {}).into_body(End::Ok).err().unwrap();
    assert!(
        error.code() == Code::ResourceExhausted && error.message().contains("2 GiB"),
        "{error}"
    );
}

#[test]
fn health_is_served_and_other_services_say_what_to_do() {
    let master = Master::new();
    let health = |service: &str| {
        let request = Encoded::new(&HealthCheckRequest { service: service.into() });
        master.start_at("/grpc.health.v1.Health/Check", request).wait::<HealthCheckResponse>()
    };
    assert_eq!(
        ["", "tensorflow.WorkerService"].map(|service| health(service).unwrap().status),
        [1, 1]
    );
    assert_eq!(health("other").unwrap_err().code(), Code::NotFound);
    for path in
        ["/tensorflow.MasterService/CreateSession", "/tensorflow.eager.EagerService/CreateContext"]
    {
        let error = master.start_at(path, Encoded::default()).wait::<Empty>().unwrap_err();
        assert!(
            error.code() == Code::Unimplemented && error.message().contains("tf.compat.v1"),
            "{error}"
        );
    }
}

#[test]
fn a_server_that_stops_fails_its_calls_as_unavailable() {
    let master = Master::new();
    let call =
        master.start("RunGraph", &master.step(&master.register(&master.division()), 1, &[], &[]));
    master.await_load(1, 1);
    drop(master.server);
    assert_eq!(call.wait::<Empty>().unwrap_err().code(), Code::Unavailable);
}
