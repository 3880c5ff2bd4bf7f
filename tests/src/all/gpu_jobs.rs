//! Graphs on the GPUs of several processes, each with a fake driver and a double of NCCL of its own.

use std::sync::Arc;

use rondel_collective_executor::GpuBackend;
use rondel_collectives::Group;
use rondel_cuda::{Fake, Gpu};
use rondel_graph_mgr::{DType, GraphBuilder, Runtime, Session, Tensor};
use rondel_nccl::{Cliques, Nccl};
use rondel_remote::Job;

use crate::processes::each;
use crate::replicas::{Regression, assert_close};

/// Does `work` in each process of a job that has as many CPUs as GPUs. Also returns the number of
/// cliques that were set up.
fn in_a_job<T: Send>(
    [processes, gpus, cards]: [usize; 3],
    work: impl Fn(Runtime) -> T + Sync,
) -> (Vec<T>, usize) {
    let folder = tempfile::tempdir().unwrap();
    let results = each(Group::threads(processes).unwrap(), |group| {
        let fake = Fake::new(cards, group.rank() as u64);
        let job = Job::new(group);
        let client = fake.platform().add_gpus(job.cpus(gpus).unwrap(), gpus).build().unwrap();
        let backend = GpuBackend::with_cliques(Cliques::new(Nccl::double(&fake, folder.path())));
        let runtime = job.runtime(client).unwrap().ops(rondel_ops_cuda::install);
        let runtime = runtime.collectives(|it| it.with_backend(Arc::new(backend))).build().unwrap();
        let result = work(runtime);
        job.finish(fake.check(), |_| {}).unwrap();
        result
    });
    let entries = folder.path().read_dir().unwrap().flatten();
    (results, entries.filter(|entry| entry.path().is_dir()).count())
}

#[test]
fn gpus_are_named_across_the_job_and_take_the_cards_in_turn() {
    let (gpus, _) = in_a_job([3, 5, 4], |runtime| {
        let devices = runtime.client().devices().iter();
        Vec::from_iter(devices.filter_map(|device| {
            Some((device.name().index?, device.global_id().0, Gpu::of(device)?.card()))
        }))
    });
    assert_eq!(gpus, [&[(0, 5, 0), (1, 6, 1)][..], &[(2, 7, 2), (3, 8, 3)], &[(4, 9, 0)]]);
}

#[test]
fn replicas_train_by_nccl_or_on_shared_cards() {
    let model = Regression::default();
    let expected = model.train(&Session::builder().build(model.graph()).unwrap(), &[7, 2, 5]);
    for (layout @ [_, replicas, _], cliques) in [([2, 2, 2], 1), ([2, 3, 3], 1), ([2, 4, 1], 0)] {
        let (results, made) = in_a_job(layout, |runtime| {
            let builder = Session::builder().runtime(runtime).replicas(replicas).on_gpus(true);
            model.train(&builder.build(model.graph()).unwrap(), &[7, 2, 5])
        });
        assert_close(&results[0], &expected);
        assert_eq!(made, cliques, "{layout:?}");
    }
}

/// Each pair of three processes has a clique, so that launches in the order of arrival would wait
/// for each other in a circle.
#[test]
fn overlapping_cliques_launch_in_one_order() {
    let mut builder = GraphBuilder::new();
    let mut sums = Vec::new();
    for instance in 0..4 {
        for (group, members) in [&[0, 1][..], &[1, 2], &[2, 0], &[0, 1, 2]].into_iter().enumerate()
        {
            for &member in members {
                builder.on(&format!("/gpu:{member}"));
                let x = builder.constant([member as f32 + 1.0]);
                let reduce = builder.op("CollectiveReduce").input(&x).attr("T", DType::F32);
                let reduce = reduce.attr("group_size", members.len()).attr("group_key", group);
                let reduce = reduce.attr("instance_key", instance * 4 + group);
                let reduce = reduce.attr("merge_op", "Add").attr("final_op", "Id");
                let sum = members.iter().map(|&member| member as f32 + 1.0).sum::<f32>();
                sums.push((
                    reduce.attr("subdiv_offsets", vec![0i64]).finish(),
                    Tensor::from([sum]),
                ));
            }
        }
    }
    let graph = builder.finish();
    let fetches = Vec::from_iter(sums.iter().map(|(name, _)| &**name));
    let (results, cliques) = in_a_job([3, 3, 3], |runtime| {
        let session = Session::builder().runtime(runtime).build(graph.clone()).unwrap();
        [(); 5].map(|()| session.run(&[], &fetches, &[]).unwrap())
    });
    for fetched in &results[0] {
        assert!(fetched.iter().eq(sums.iter().map(|(_, sum)| sum)));
    }
    assert_eq!(cliques, 4);
}
