//! Graphs and eager functions over the ranks of a job. Each rank is a thread here; `cli/tests`
//! starts real processes.

use rondel_collectives::{Group, Join, Transport};
use rondel_eager_ctx::Context;
use rondel_graph_mgr::{Algorithm, Code, DType, GraphBuilder, Runtime, Session, Tensor};
use rondel_remote::Job;
use rondel_tests::{Case, cases};

fn over_tcp(size: usize) -> Vec<Group> {
    let mut first = Join::new(0, size, "127.0.0.1:0");
    let address = first.listen().unwrap().to_string();
    let joins = [first].into_iter().chain((1..size).map(|rank| Join::new(rank, size, &address)));
    each(joins.collect(), |join| Group::join(join.transport(Transport::Tcp)).unwrap())
}

pub fn each<I: Send, T: Send>(items: Vec<I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn runtime(job: &Job, cpus: usize, algorithm: Algorithm) -> Runtime {
    job.runtime(job.cpus(cpus).unwrap().build().unwrap())
        .unwrap()
        .algorithm(algorithm)
        .build()
        .unwrap()
}

/// Checks the cases that have several devices, but for the models, which are slow:
/// `cargo xtask hosts` has those.
fn conformance(groups: impl Fn() -> Vec<Group>, algorithm: Algorithm) {
    let fault = |case: &Case| {
        let outcomes = each(groups(), |group| {
            let job = Job::new(group);
            let outcome =
                case.run(Session::builder().runtime(runtime(&job, case.cpus(), algorithm)));
            job.finish(Ok(()), |_| {}).and(outcome).map_err(|error| error.to_string())
        });
        let fault = outcomes.into_iter().enumerate().find_map(|(rank, outcome)| match outcome {
            Ok(fetched) if rank > 0 => {
                (!fetched.is_empty()).then(|| format!("rank {rank} got fetches"))
            }
            outcome => case.judge(outcome).err().map(|fault| format!("rank {rank}: {fault}")),
        });
        fault.map(|fault| format!("{}: {fault}", case.name()))
    };
    let cases = cases();
    let chosen = cases.iter().filter(|case| case.cpus() > 1 && !case.name().starts_with("models/"));
    let faults: Vec<String> = chosen.filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn conformance_on_two_ranks_in_shared_memory() {
    conformance(|| Group::threads(2).unwrap(), Algorithm::Auto);
}

#[test]
fn conformance_on_three_ranks_over_tcp_on_the_ring() {
    conformance(|| over_tcp(3), Algorithm::Ring);
}

#[test]
fn eager_contexts_share_functions_and_collectives() {
    each(Group::threads(2).unwrap(), |group| {
        let job = Job::new(group);
        let ctx = Context::builder().runtime(runtime(&job, 2, Algorithm::Auto)).build().unwrap();
        let mut body = GraphBuilder::new();
        let quotient =
            body.op("FloorDiv").name("culprit").inputs(["x", "y"]).device("/cpu:1").finish();
        ctx.register(
            body.into_function("f(x: int32, y: int32) -> (z: int32)".parse().unwrap(), [quotient]),
        )
        .unwrap();
        let mut body = GraphBuilder::new();
        let square = body.apply("Square", &["x"]);
        ctx.register(body.into_function("own(x: int32) -> (y: int32)".parse().unwrap(), [square]))
            .unwrap();

        let f =
            |x: i32, y: i32| ctx.call("f", &[&ctx.constant(x), &ctx.constant(y)])?[0].item::<i32>();
        if job.rank() == 1 {
            assert_eq!(
                ctx.call("own", &[&ctx.constant(3)]).unwrap()[0].item(),
                Ok(9),
                "a call that only one makes"
            );
        }
        assert!(f(1, 0).unwrap_err().message().contains("culprit"));
        assert_eq!(f(8, 2), Ok(4));

        for round in 0..3 {
            let sum = ctx.all_reduce_sum(&ctx.constant(round + job.rank() as i32), 1, 2).unwrap();
            assert_eq!(sum.item(), Ok(2 * round + 1));
        }
        let mismatch =
            ctx.all_reduce_sum(&ctx.constant(&vec![1; 1 + job.rank()][..]), 2, 2).unwrap_err();
        assert!(
            mismatch.code() == Code::InvalidArgument && mismatch.message().contains("int32[2]"),
            "{mismatch}"
        );
        job.finish(Ok(()), |_| {}).unwrap();
    });
}

#[test]
fn a_checkpoint_holds_the_variables_and_the_random_state_of_every_process() {
    let folder = tempfile::tempdir().unwrap();
    let mut graph = GraphBuilder::new();
    let [set, _unset] = ["set", "unset"].map(|name| {
        graph
            .op("VarHandleOp")
            .name(name)
            .attr("shared_name", name)
            .attr("dtype", DType::F32)
            .attr("shape", rondel_tensor::PartialShape::UNKNOWN)
            .device("/cpu:1")
            .finish()
    });
    let shape = graph.constant([2]);
    let noise = graph
        .op("RandomUniform")
        .input(shape)
        .attr("dtype", DType::F32)
        .attr("seed", 1)
        .device("/cpu:1")
        .finish();
    graph.op("AssignVariableOp").name("draw").inputs([&set, &noise]).finish();
    graph.op("ReadVariableOp").name("read").input(&set).attr("dtype", DType::F32).finish();
    let graph = graph.finish();
    let prefix = folder.path().join("model");

    let run = |resumes: bool| -> Vec<Vec<Tensor>> {
        each(Group::threads(2).unwrap(), |group| {
            let job = Job::new(group);
            let session = Session::builder()
                .runtime(runtime(&job, 2, Algorithm::Auto))
                .build(graph.clone())
                .unwrap();
            if resumes {
                session.restore(&prefix).unwrap();
            } else {
                session.run(&[], &[], &["draw"]).unwrap();
                session.save(&prefix).unwrap();
            }
            let saved = session.run(&[], &["read"], &[]).unwrap();
            session.run(&[], &[], &["draw"]).unwrap();
            [saved, session.run(&[], &["read"], &[]).unwrap()].concat()
        })
    };
    let unbroken = run(false);
    assert_ne!(unbroken[0][0], unbroken[0][1]);
    assert_eq!(run(true), unbroken);
}
