//! Collectives in the memory of fake GPUs, on the ring and through the double of NCCL.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rondel_collective_executor::{
    Cluster, Collective, CollectiveExecutor, GpuBackend, Key, Meeting, Peer, ReduceOp, Request,
    Route,
};
use rondel_collectives::{GpuGroup, Group};
use rondel_cuda::Fake;
use rondel_device::{Client, Device, Done, Streams};
use rondel_nccl::{Cliques, Nccl};
use rondel_rendezvous::{Exchange, Message, Rendezvous};
use rondel_status::{Code, Status};
use rondel_tensor::Tensor;
use rondel_tests::gpu::collectives::{compare, finish, start};
use rondel_tests::gpu::soon;

fn gpus(fake: &Fake, count: usize) -> Client {
    fake.platform().add_gpus(Client::builder().cpus(0), count).build().unwrap()
}

fn executor(cliques: Cliques) -> CollectiveExecutor {
    CollectiveExecutor::new().with_backend(Arc::new(GpuBackend::with_cliques(cliques)))
}

/// The double makes a folder for each.
fn cliques_made(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

#[test]
fn distinct_cards_use_one_clique_and_shared_ones_the_ring() {
    for (cards, size, rows, cliques) in
        [(1, 1, 2, 0), (1, 2, 0, 0), (1, 2, 3000, 0), (2, 3, 50, 0), (3, 3, 50, 1)]
    {
        let fake = Fake::new(cards, 5);
        let folder = tempfile::tempdir().unwrap();
        let client = gpus(&fake, size);
        let executor = executor(Cliques::new(Nccl::double(&fake, folder.path())));
        compare(
            &Vec::from_iter(client.devices().iter().map(|device| (&executor, device))),
            rows,
            true,
        )
        .unwrap();
        assert_eq!(cliques_made(folder.path()), cliques);
        fake.check().unwrap();
    }
}

/// Joins executors as if they were processes with two devices each. The last rank sends broadcasts.
struct Processes(Arc<[Peer]>, Rendezvous<Tensor>);

impl Processes {
    fn of(client: &Client) -> Arc<Self> {
        let peer = |(rank, device): (usize, &Arc<Device>)| {
            Peer::new(device.name().clone(), device.global_id(), rank / 2)
        };
        Arc::new(Self(client.devices().iter().enumerate().map(peer).collect(), Rendezvous::new()))
    }
}

fn key(route: &Route) -> rondel_rendezvous::Key {
    rondel_rendezvous::Key::new(
        &route.from.name.to_string(),
        1,
        &route.to.name.to_string(),
        &route.buffer,
    )
}

impl Cluster for Processes {
    fn resolve(&self, _: i64, _: usize, _: &Device, done: Done<Arc<[Peer]>>) {
        done(Ok(self.0.clone()));
    }

    fn agree(&self, _: &Meeting, done: Done<Option<usize>>) {
        done(Ok(Some(self.0.len() - 1)));
    }

    fn send(&self, route: &Route, tensor: Tensor, done: Done<()>) {
        assert!(tensor.device_buffer().is_none(), "only host memory leaves a process");
        done(self.1.send(&key(route), Message::live(tensor)));
    }

    fn recv(&self, route: &Route, done: Done<Tensor>) {
        self.1
            .recv_then(&key(route), Box::new(|message| done(message.map(|message| message.value))));
    }

    fn abort(&self, _: Key, cause: &Status) {
        self.1.abort(cause.clone());
    }
}

/// An executor for each of two processes. With `shares_ids`, a group gives their cliques the id.
fn two_processes(
    fake: &Fake,
    client: &Client,
    folder: &Path,
    shares_ids: bool,
) -> Vec<CollectiveExecutor> {
    let cluster = Processes::of(client);
    let process = |group: Group| {
        let cliques = Cliques::new(Nccl::double(fake, folder));
        executor(if shares_ids {
            cliques.with_id_callback(group.into_id_callback())
        } else {
            cliques
        })
        .with_cluster(cluster.clone())
    };
    Group::threads(2).unwrap().into_iter().map(process).collect()
}

#[test]
fn across_processes_an_id_callback_picks_nccl() {
    for shares_ids in [false, true] {
        let fake = Fake::new(3, 6);
        let folder = tempfile::tempdir().unwrap();
        let client = gpus(&fake, 3);
        let executors = two_processes(&fake, &client, folder.path(), shares_ids);
        let members = Vec::from_iter(
            client
                .devices()
                .iter()
                .enumerate()
                .map(|(rank, device)| (&executors[rank / 2], device)),
        );
        compare(&members, 20, false).unwrap();
        assert_eq!(cliques_made(folder.path()), usize::from(shares_ids));
        fake.check().unwrap();
    }
}

#[test]
fn a_process_that_stays_away_from_nccl_times_out_the_other() {
    let fake = Fake::new(3, 7);
    let folder = tempfile::tempdir().unwrap();
    let client = gpus(&fake, 3);
    let executors = two_processes(&fake, &client, folder.path(), true);
    let request = Request::new(
        Key::new(1, 1),
        3,
        Collective::AllReduce(ReduceOp::Sum),
        Tensor::from([1.0f32; 9]),
    );
    let run = |ranks: usize, request: Request| {
        let started = Vec::from_iter(
            (0..ranks)
                .map(|rank| start(&executors[rank / 2], &client.devices()[rank], request.clone())),
        );
        Vec::from_iter(started.into_iter().map(finish))
    };
    assert!(run(3, request.clone()).iter().all(Result::is_ok));
    for outcome in run(2, request.timeout(Duration::from_millis(100))) {
        assert_eq!(outcome.unwrap_err().code(), Code::DeadlineExceeded);
    }
    for device in client.devices() {
        device.streams().unwrap().synchronize(soon()).unwrap();
    }
}

#[test]
fn a_group_takes_device_tensors_with_nccl_or_without() {
    for cards in [1, 2] {
        let fake = Fake::new(cards, 8);
        let folder = tempfile::tempdir().unwrap();
        let platform = fake.platform();
        let nccl = Nccl::double(&fake, folder.path());
        let rank = |group: Group| {
            let rank = group.rank();
            let gpu = platform.gpu(group.rank() % cards, "gpu").unwrap();
            let mut group = GpuGroup::with_nccl(group, gpu.clone(), Some(nccl.clone())).unwrap();
            assert_eq!(group.uses_nccl(), cards == 2);
            let read = |tensor: &Tensor| {
                gpu.read(tensor, soon()).unwrap().as_slice::<f32>().unwrap().to_vec()
            };
            let mine = gpu.upload(&Tensor::from([rank as f32, 10.0])).unwrap();
            let mut mean = mine.clone();
            let mut roots = mine.clone();
            group.all_reduce(&mut mean, ReduceOp::Mean).unwrap();
            group.broadcast(&mut roots, 1).unwrap();
            assert_eq!([read(&mean), read(&roots)], [[0.5, 10.0], [1.0, 10.0]]);
            assert_eq!(read(&group.all_gather(&mine).unwrap()), [0.0, 10.0, 1.0, 10.0]);
            assert_eq!(
                read(&group.reduce_scatter(&mine, ReduceOp::Sum).unwrap()),
                [[1.0, 20.0][rank]]
            );

            group.group().barrier().unwrap();
            let error =
                group.all_reduce(&mut mean, [ReduceOp::Min, ReduceOp::Max][rank]).unwrap_err();
            assert!(error.to_string().contains("the calls differ"), "{error}");
        };
        std::thread::scope(|scope| {
            for group in Group::threads(2).unwrap() {
                drop(scope.spawn(|| rank(group)));
            }
        });
        fake.check().unwrap();
    }
}
