//! Collectives in the memory of fake GPUs, on the ring and through the double of NCCL.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rondel_collective_executor::{
    Cluster, Collective, CollectiveExecutor, GpuBackend, Key, Meeting, Peer, ReduceOp, Request,
    Route,
};
use rondel_collectives::{GpuGroup, Group};
use rondel_cuda::Fake;
use rondel_device::{Client, Device, Done, Streams};
use rondel_nccl::{Cliques, Nccl, Release};
use rondel_rendezvous::{Exchange, Message, Rendezvous};
use rondel_status::{Code, Status};
use rondel_tensor::Tensor;
use rondel_tests::gpu::collectives::{compare, finish, start};
use rondel_tests::gpu::soon;

use crate::processes::each;

fn gpus(fake: &Fake, count: usize) -> Client {
    fake.platform().add_gpus(Client::builder().cpus(0), count).build().unwrap()
}

fn executor(cliques: Cliques) -> CollectiveExecutor {
    CollectiveExecutor::new().with_backend(Arc::new(GpuBackend::with_cliques(cliques)))
}

/// The double makes a folder for each.
fn cliques_made(folder: &Path) -> usize {
    folder.read_dir().unwrap().flatten().filter(|entry| entry.path().is_dir()).count()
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

fn two_processes(fake: &Fake, client: &Client, folder: &Path) -> [CollectiveExecutor; 2] {
    let cluster = Processes::of(client);
    [(); 2]
        .map(|()| executor(Cliques::new(Nccl::double(fake, folder))).with_cluster(cluster.clone()))
}

fn compare_across(executors: &[CollectiveExecutor; 2], client: &Client) {
    let devices = client.devices().iter().enumerate();
    let members = Vec::from_iter(devices.map(|(rank, device)| (&executors[rank / 2], device)));
    compare(&members, 20, false).unwrap();
}

#[test]
fn processes_share_the_id_of_one_clique() {
    let fake = Fake::new(3, 6);
    let folder = tempfile::tempdir().unwrap();
    let client = gpus(&fake, 3);
    compare_across(&two_processes(&fake, &client, folder.path()), &client);
    assert_eq!(cliques_made(folder.path()), 1);
    fake.check().unwrap();
}

/// Each is a release that one process has, and what the others then say.
const UNFIT: [(Release, &str); 3] = [
    (Release { version: 2_26_06, cuda: Some(12) }, "NCCL 2.26.6 for CUDA 12 is older than 2.27"),
    (Release { version: 2_28_03, cuda: Some(13) }, "cannot run under a driver for CUDA 12"),
    (Release { version: 2_28_03, cuda: None }, "driver version is insufficient"),
];

#[test]
fn if_one_process_cannot_use_nccl_all_use_the_ring_and_say_why() {
    for (release, reason) in UNFIT {
        let fake = Fake::new(3, 6);
        let folder = tempfile::tempdir().unwrap();
        let client = gpus(&fake, 3);
        let cluster = Processes::of(&client);
        let reports = Arc::new(Mutex::new(Vec::new()));
        let libraries =
            [Nccl::double(&fake, folder.path()), Nccl::double_of(release, &fake, folder.path())];
        let executors = libraries.map(|nccl| {
            let reports = reports.clone();
            let backend = GpuBackend::with_cliques(Cliques::new(nccl))
                .on_fallback(move |reason| reports.lock().unwrap().push(reason.to_owned()));
            CollectiveExecutor::new().with_backend(Arc::new(backend)).with_cluster(cluster.clone())
        });
        compare_across(&executors, &client);
        let reports = reports.lock().unwrap();
        let is_explained = |report: &String| report.contains(reason) && report.contains("GPU:2");
        assert!(reports.len() == 2 && reports.iter().all(is_explained), "{reports:?}");
        fake.check().unwrap();
    }
}

#[test]
fn if_one_rank_cannot_use_nccl_a_group_goes_through_the_host_and_says_why() {
    for (release, reason) in UNFIT {
        let fake = Fake::new(2, 8);
        let folder = tempfile::tempdir().unwrap();
        let platform = fake.platform();
        let libraries =
            [Nccl::double(&fake, folder.path()), Nccl::double_of(release, &fake, folder.path())];
        each(Group::threads(2).unwrap(), |group| {
            let gpu = platform.gpu(group.rank(), "gpu").unwrap();
            let nccl = libraries[group.rank()].clone();
            let mut group = GpuGroup::with_nccl(group, gpu.clone(), Some(nccl)).unwrap();
            let fallback = group.fallback().unwrap();
            assert!(fallback.starts_with("rank 1: ") && fallback.contains(reason), "{fallback}");
            let mut values = gpu.upload(&Tensor::from([2.0f32])).unwrap();
            group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
            assert_eq!(gpu.read(&values, soon()).unwrap(), Tensor::from([4.0f32]));
        });
        fake.check().unwrap();
    }
}

#[test]
fn a_process_that_stays_away_from_nccl_times_out_the_other() {
    let fake = Fake::new(3, 7);
    let folder = tempfile::tempdir().unwrap();
    let client = gpus(&fake, 3);
    let executors = two_processes(&fake, &client, folder.path());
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
            assert_eq!(group.fallback(), (cards == 1).then_some("ranks 0 and 1 share a card"));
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
