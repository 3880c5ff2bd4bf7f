//! The GPU code on the fake driver, which fails on a missing copy, a missing event or an early
//! free.

use rondel_cuda::Fake;
use rondel_eager_ctx::{Context, Mode};
use rondel_graph::{Attrs, Role};
use rondel_graph_mgr::{Algorithm, Code, DType, GraphBuilder, Session, Tensor};
use rondel_kernel::KernelSpec;
use rondel_outfeed::{Receiver, Value};
use rondel_tests::gpu::{kernels, runtime};
use rondel_tests::{assert_all, cases};

#[test]
fn kernels_agree_with_the_cpu() {
    let fake = Fake::new(1, 1);
    let (count, faults) = kernels::compare(&fake.platform(), false);
    assert!(faults.is_empty(), "{} of {count} differ:\n{}", faults.len(), faults.join("\n"));
    fake.check().unwrap();
}

/// As written, so that no kernel is folded away. Two cards, so that devices meet both on one and
/// across them.
#[test]
fn conformance() {
    let fake = Fake::new(2, 2);
    assert_all(&cases(), |cpus| {
        let runtime = runtime(&fake.platform(), cpus).algorithm(Algorithm::Ring).build().unwrap();
        Session::builder().runtime(runtime).on_gpus(true).optimize(false)
    });
    fake.check().unwrap();
}

#[test]
fn the_models_need_no_fallback() {
    for case in cases().iter().filter(|case| {
        ["train-digits", "transformer"].iter().any(|name| case.name().contains(name))
    }) {
        let runtime = runtime(&Fake::new(1, 0).platform(), case.cpus()).build().unwrap();
        let builder = Session::builder().runtime(runtime.clone()).on_gpus(true).optimize(false);
        let session = builder.load(case.folder.join("graph.pb")).unwrap();
        let feeds =
            if case.name().contains("transformer") { &[("tokens", DType::I32)][..] } else { &[] };
        for partition in
            session.partitions(feeds, &case.list("fetches"), &case.list("targets")).unwrap()
        {
            let device = runtime.local(&runtime.targets()[partition.target]).unwrap();
            assert_eq!(device.kind(), "GPU");
            for node in partition.graph.nodes().iter().filter(|node| node.role() == Role::Compute) {
                let kernel = runtime
                    .ops()
                    .create(&KernelSpec::new(node, device, runtime.services()))
                    .unwrap();
                assert!(!rondel_ops_cuda::falls_back(node, &*kernel), "{}: {node}", case.name());
            }
        }
    }
}

#[test]
fn a_constant_is_uploaded_once_and_outfeeds_arrive_in_order_on_the_host() {
    let fake = Fake::new(1, 3);
    let (sender, seen) = std::sync::mpsc::channel();
    let runtime = runtime(&fake.platform(), 1).build().unwrap();
    let client = runtime.client();
    let report = move |_: &str, _, values| {
        sender.send(values).unwrap();
        Ok(())
    };
    let mut receiver = Receiver::new(report, [client], 1 << 20).unwrap();
    receiver.start().unwrap();

    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::F32, []);
    let table = builder.constant(Tensor::from([2.0f32; 1000]));
    let product = builder.apply("Mul", &[&table, &x]);
    let token = Receiver::create_token(&mut builder);
    let token = receiver
        .add_outfeed(&mut builder, &token, 1, &[Value::new(&product, DType::F32, [1000])])
        .unwrap();
    let session =
        Session::builder().runtime(runtime.clone()).on_gpus(true).build(builder.finish()).unwrap();
    for step in 0..20u8 {
        session.run(&[(&x, f32::from(step).into())], &[&token], &[]).unwrap();
    }
    receiver.finish().unwrap();
    assert!(
        seen.iter().eq((0..20u8).map(|step| vec![Tensor::from([2.0 * f32::from(step); 1000])]))
    );
    assert_eq!(client.devices()[1].memory_stats().allocations, 1 + 20);
    fake.check().unwrap();
}

#[test]
fn eager_ops_stay_on_their_gpu_and_fall_back_with_copies() {
    for mode in [Mode::Sync, Mode::Async] {
        let fake = Fake::new(2, 4);
        let context = Context::builder()
            .runtime(runtime(&fake.platform(), 2).build().unwrap())
            .mode(mode)
            .build()
            .unwrap();
        let x = context.copy_to(&context.constant([3.0f32, 4.0]), "/gpu:1").unwrap();
        let squares = context.op("Square").input(&x).output().unwrap();
        let running = context
            .op("Cumsum")
            .inputs([&squares, &context.constant(0)])
            .device("/gpu:1")
            .output()
            .unwrap();
        let roots = context.op("Sqrt").input(&running).device("/gpu:0").output().unwrap();
        assert_eq!(
            (squares.device().kind(), roots.to_vec::<f32>().unwrap()),
            ("GPU", vec![3.0, 5.0])
        );
        context.sync().unwrap();
        fake.check().unwrap();
    }
}

#[test]
fn a_full_gpu_is_resource_exhausted() {
    let runtime = runtime(&Fake::new(1, 0).platform(), 1).build().unwrap();
    let inputs = vec![Tensor::from([1 << 20, 1 << 10]), Tensor::scalar(1.0f32)];
    let error = runtime
        .ops()
        .evaluate(&runtime.client().devices()[1], "Fill", Attrs::new(), inputs)
        .unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
}
