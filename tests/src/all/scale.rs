//! Many devices and many nodes.

use rondel_graph_mgr::{Algorithm, Client, DType, GraphBuilder, Runtime, Session, Tensor};

#[test]
fn sixty_four_devices_all_reduce_and_transfer_on_one_thread() {
    for algorithm in [Algorithm::Auto, Algorithm::Ring] {
        let mut builder = GraphBuilder::new();
        let mut relay = builder.placeholder("x", DType::I32, [100]);
        let mut member = |device: usize| {
            let keys =
                [64, 1, 1].map(|key| builder.on(&format!("/cpu:{}", 63 - device)).constant(key));
            relay = builder.apply("Neg", &[&relay]);
            let value = builder.apply("Square", &[&relay]);
            builder
                .op("CollectiveReduceV2")
                .input(value)
                .inputs(keys)
                .attr("merge_op", "Add")
                .attr("final_op", "Id")
                .finish()
        };
        let sums: Vec<_> = (0..64).map(&mut member).collect();
        let runtime = Runtime::builder(Client::builder().cpus(64).threads(1).build().unwrap())
            .algorithm(algorithm)
            .build()
            .unwrap();
        let session = Session::builder().runtime(runtime).build(builder.finish()).unwrap();
        let fetched = session.run(
            &[("x", [3; 100].into())],
            &Vec::from_iter(sums.iter().map(|sum| &**sum)),
            &[],
        );
        assert_eq!(fetched.unwrap(), vec![Tensor::from([9 * 64; 100]); 64]);
    }
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let run = || {
        let mut builder = GraphBuilder::new();
        let x = builder.placeholder("x", DType::I32, []);
        let end = (0..30_001).fold(x, |value, index| {
            builder.on(&format!("/cpu:{}", index / 1000 % 2)).apply("Neg", &[&value])
        });
        let mut graph = builder.finish();
        graph.nodes.reverse();
        Session::builder().cpus(2).build(graph)?.run(&[("x", 5.into())], &[&end], &[])
    };
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    assert_eq!(small_stack.spawn(run).unwrap().join().unwrap(), Ok(vec![(-5).into()]));
}
