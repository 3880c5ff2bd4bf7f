use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use rondel_device::{Client, Device, Done};
use rondel_status::{Code, Result, Status, status};
use rondel_sync::{CancelToken, Mutex, Pending, oneshot};
use rondel_tensor::{DType, Tensor, bf16};

use crate::*;

/// Joins executors as if they were processes, each with a block of the devices.
#[derive(Default)]
struct Processes {
    peers: Vec<Peer>,
    source: Mutex<Option<usize>>,
    wires: Mutex<Wires>,
    tensorflow: bool,
}

#[derive(Default)]
struct Wires {
    sent: HashMap<String, Tensor>,
    awaited: HashMap<String, Done<Tensor>>,
    log: Vec<(String, usize)>,
    aborted: Option<Status>,
}

impl Cluster for Processes {
    fn resolve(&self, _: i64, _: usize, _: &Device, done: Done<Arc<[Peer]>>) {
        done(Ok(self.peers.iter().rev().cloned().collect()));
    }

    fn agree(&self, _: &Meeting, done: Done<Option<usize>>) {
        let source = *self.source.lock();
        done(Ok(source));
    }

    fn send(&self, route: &Route, tensor: Tensor, done: Done<()>) {
        let mut wires = self.wires.lock();
        wires.log.push((route.buffer.clone(), route.len));
        match wires.awaited.remove(&route.buffer) {
            Some(receive) => {
                drop(wires);
                receive(Ok(tensor));
            }
            None => {
                wires.sent.insert(route.buffer.clone(), tensor);
                drop(wires);
            }
        }
        done(Ok(()));
    }

    fn recv(&self, route: &Route, done: Done<Tensor>) {
        let mut wires = self.wires.lock();
        let ready =
            wires.aborted.clone().map(Err).or_else(|| wires.sent.remove(&route.buffer).map(Ok));
        let Some(result) = ready else {
            return drop(wires.awaited.insert(route.buffer.clone(), done));
        };
        drop(wires);
        done(result);
    }

    fn abort(&self, _: Key, cause: &Status) {
        self.wires.lock().aborted.get_or_insert(cause.clone());
        let awaited = std::mem::take(&mut self.wires.lock().awaited);
        for done in awaited.into_values() {
            done(Err(cause.clone()));
        }
    }

    fn includes_tensorflow(&self) -> bool {
        self.tensorflow
    }
}

#[derive(Clone, Copy, Debug)]
enum Setting {
    Local(Algorithm),
    Processes { devices_each: usize, tensorflow: bool },
}

const SETTINGS: [Setting; 3] = [
    Setting::Local(Algorithm::Auto),
    Setting::Local(Algorithm::Ring),
    Setting::Processes { devices_each: 2, tensorflow: false },
];

struct Job {
    client: Client,
    executors: Vec<CollectiveExecutor>,
    cluster: Arc<Processes>,
    token: CancelToken,
}

impl Job {
    fn new(size: usize, setting: Setting) -> Self {
        let client = Client::builder().cpus(size).build().unwrap();
        let mut cluster = Arc::default();
        let token = CancelToken::new();
        let executors = match setting {
            Setting::Local(algorithm) => {
                vec![CollectiveExecutor::new().with_algorithm(algorithm); size]
            }
            Setting::Processes { devices_each, tensorflow } => {
                let peer = |(rank, device): (usize, &Arc<Device>)| {
                    Peer::new(device.name().clone(), device.global_id(), rank / devices_each)
                };
                cluster = Arc::new(Processes {
                    peers: client.devices().iter().enumerate().map(peer).collect(),
                    tensorflow,
                    ..Processes::default()
                });
                let processes: Vec<_> = (0..size)
                    .map(|_| CollectiveExecutor::new().with_cluster(cluster.clone()))
                    .collect();
                (0..size).map(|rank| processes[rank / devices_each].clone()).collect()
            }
        };
        Self { client, executors, cluster, token }
    }

    fn start(&self, rank: usize, request: Request) -> Pending<Result<Tensor>> {
        let (promise, pending) = oneshot();
        self.executors[rank].start(&self.client.devices()[rank], request, &self.token, |result| {
            promise.set(result);
        });
        pending
    }

    /// The ranks arrive last first.
    fn run(&self, request: impl Fn(usize) -> Request) -> Vec<Result<Tensor>> {
        let pending: Vec<_> =
            (0..self.executors.len()).rev().map(|rank| self.start(rank, request(rank))).collect();
        pending.into_iter().rev().map(wait).collect()
    }
}

fn wait(mut pending: Pending<Result<Tensor>>) -> Result<Tensor> {
    pending.wait(Duration::from_secs(60).into()).unwrap()
}

fn sum(size: usize, input: impl Into<Tensor>) -> Request {
    Request::new(Key::new(1, 2), size, Collective::AllReduce(ReduceOp::Sum), input.into())
}

#[test]
fn the_other_kinds_follow_rank_order() {
    for setting in SETTINGS {
        let job = Job::new(3, setting);
        let run = |op: Collective| {
            job.run(|rank| {
                Request::new(Key::new(1, 2), 3, op, [1, 2, 3].map(|i| 10 * rank as i32 + i).into())
            })
        };
        assert_eq!(
            run(Collective::AllGather),
            vec![Ok([1, 2, 3, 11, 12, 13, 21, 22, 23].into()); 3]
        );
        assert_eq!(
            run(Collective::AllToAll),
            [[1, 11, 21], [2, 12, 22], [3, 13, 23]].map(|row| Ok(row.into()))
        );
        assert_eq!(
            run(Collective::ReduceScatter(ReduceOp::Max)),
            [[21], [22], [23]].map(|row| Ok(row.into()))
        );
        *job.cluster.source.lock() = Some(1);
        let broadcast = job.run(|rank| match rank {
            1 => Request::new(Key::new(1, 2), 3, Collective::Broadcast(None), true.into()),
            _ => Request::receive(Key::new(1, 2), 3, DType::Bool, [].into()),
        });
        assert_eq!(broadcast, vec![Ok(true.into()); 3]);
    }
}

#[test]
fn halves_accumulate_in_f32() {
    for setting in SETTINGS {
        let results = Job::new(8, setting)
            .run(|rank| sum(8, bf16::from_f32(if rank == 0 { 256.0 } else { 1.0 })));
        assert_eq!(results, vec![Ok(bf16::from_f32(264.0).into()); 8]);
    }
}

#[test]
fn a_large_unique_input_is_reused_and_a_shared_one_is_left_alone() {
    for setting in SETTINGS {
        let job = Job::new(2, setting);
        let shared = Tensor::vector(&vec![1.0f32; 300_000]);
        let unique = Tensor::vector(&vec![2.0f32; 300_000]);
        let address = unique.as_bytes().unwrap().as_ptr();
        let [_, result] = [job.start(0, sum(2, shared.clone())), job.start(1, sum(2, unique))]
            .map(|pending| wait(pending).unwrap());
        assert_eq!(result.as_bytes().unwrap().as_ptr(), address);
        assert!(
            result == Tensor::vector(&vec![3.0f32; 300_000])
                && shared == Tensor::vector(&vec![1.0f32; 300_000])
        );
    }
}

#[test]
fn repeated_calls_match_in_order_and_scopes_stay_apart() {
    let job = Job::new(2, SETTINGS[0]);
    let later = |value: i32| Request { key: Key::new(1, 2).in_scope(0, 0, 1), ..sum(2, value) };
    let first = [job.start(0, later(100)), job.start(0, sum(2, 1)), job.start(0, sum(2, 2))];
    let _second = [job.start(1, sum(2, 10)), job.start(1, sum(2, 20)), job.start(1, later(200))];
    assert_eq!(first.map(wait), [300, 11, 22].map(|value| Ok(value.into())));
    assert!(
        job.executors[0].tables.instances.is_empty() && job.executors[0].tables.groups.is_empty()
    );
}

#[test]
fn every_member_hears_of_a_bad_call() {
    let job = Job::new(2, SETTINGS[0]);
    let expect = |request: &dyn Fn(usize) -> Request, parts: &[&str]| {
        for error in job.run(request).into_iter().map(Result::unwrap_err) {
            assert!(
                error.code() == Code::InvalidArgument
                    && parts.iter().all(|part| error.message().contains(part)),
                "{error}"
            );
        }
    };
    expect(
        &|rank| sum(2, Tensor::vector(&vec![1; 3 + rank])),
        &["CPU:0 called all-reduce(int32[3]", "CPU:1 called all-reduce(int32[4]"],
    );
    expect(&|rank| sum(2 + rank, 1), &["has 2 members", "said 3"]);
    expect(&|_| sum(0, 1), &["not 0"]);
    expect(&|_| sum(2, true), &["bool"]);
    expect(
        &|_| Request::new(Key::new(1, 2), 2, Collective::Broadcast(None), 1.into()),
        &["one sender"],
    );
    expect(&|_| Request::receive(Key::new(1, 2), 2, DType::I32, [].into()), &["one sender"]);
    expect(&|_| Request::new(Key::new(1, 2), 2, Collective::AllGather, 1.into()), &["dimension"]);
    expect(
        &|_| Request::new(Key::new(1, 2), 2, Collective::AllToAll, [1, 2, 3].into()),
        &["divides"],
    );
}

#[test]
fn a_stuck_call_says_what_it_waits_for_and_can_be_cancelled() {
    for (setting, awaited) in [(SETTINGS[0], "1 more to join"), (SETTINGS[2], "Recv from rank 2")] {
        let job = Job::new(3, setting);
        let pending = [0, 1].map(|rank| job.start(rank, sum(3, [1, 2, 3])));
        let stuck = job.executors[0].stuck(|_| true).concat();
        assert!(stuck.contains(awaited) && stuck.contains("instance 2 of group 1"), "{stuck}");
        job.token.cancel(status!(Cancelled, "stop"));
        assert_eq!(pending.map(wait).to_vec(), vec![Err(status!(Cancelled, "stop")); 2]);
        assert!(job.executors[0].tables.instances.is_empty());
    }
}

#[test]
fn one_members_timeout_ends_the_others() {
    let job = Job::new(3, SETTINGS[0]);
    let pending =
        [job.start(0, sum(3, 1)), job.start(1, sum(3, 1).timeout(Duration::from_millis(1)))];
    assert_eq!(
        pending.map(|pending| wait(pending).unwrap_err().code()),
        [Code::DeadlineExceeded; 2]
    );
}

#[test]
fn a_ring_shared_with_tensorflow_uses_its_keys_and_its_cut() {
    let job = Job::new(2, Setting::Processes { devices_each: 1, tensorflow: true });
    assert_eq!(job.run(|_| sum(2, [1.0f32; 192])), vec![Ok([2.0f32; 192].into()); 2]);
    let mut log = job.cluster.wires.lock().log.clone();
    log.sort();
    let expected = [
        ("1:2:0:0:0:0:0", 112),
        ("1:2:0:0:0:1:1", 80),
        ("1:2:0:0:1:0:1", 112),
        ("1:2:0:0:1:1:0", 80),
    ];
    assert_eq!(log, expected.map(|(key, len)| (key.to_owned(), len)));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn an_all_reduce_equals_a_serial_one(
        inputs in (1..10usize, 0..50usize).prop_flat_map(|(size, len)| vec(vec(-9..9i64, len), size)),
        offsets in vec(-3..4i64, 0..4),
        divide: bool,
    ) {
        let size = inputs.len();
        let total = |i: usize| inputs.iter().map(|input| input[i]).sum::<i64>() / if divide { size as i64 } else { 1 };
        let expected = Tensor::vector(&(0..inputs[0].len()).map(total).collect::<Vec<_>>());
        let op = Collective::AllReduce(if divide { ReduceOp::Mean } else { ReduceOp::Sum });
        let subdivisions = Subdivisions::Offsets(offsets.into());
        for setting in SETTINGS {
            let results = Job::new(size, setting).run(|rank| Request::new(Key::new(1, 2), size, op, Tensor::vector(&inputs[rank])).subdivisions(subdivisions.clone()));
            prop_assert_eq!(results, vec![Ok(expected.clone()); size]);
        }
    }
}
