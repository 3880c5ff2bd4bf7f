use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{env, fs, thread};

use proptest::prelude::*;
use rondel_cuda::{Fake, Gpu};
use rondel_device::{GlobalDeviceId, Streams};
use rondel_status::{Code, Result, ensure, status};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::{DType, Tensor};

use crate::*;

const SUM: Collective = Collective::AllReduce(ReduceOp::Sum);

fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(60))
}

fn brief() -> Deadline {
    Deadline::after(Duration::from_millis(100))
}

fn key(ids: &[u32]) -> CliqueKey {
    CliqueKey::new(ids.iter().copied().map(GlobalDeviceId)).unwrap()
}

/// One process's view: its cliques, and its devices, each on the card that has its id's number.
struct Process {
    fake: Fake,
    cliques: Cliques,
    local: Vec<(GlobalDeviceId, Arc<Gpu>)>,
}

impl Process {
    fn new(folder: &Path, ids: &[u32]) -> Self {
        let fake = Fake::new(10, 1);
        let platform = fake.platform();
        let local = ids
            .iter()
            .map(|&id| (GlobalDeviceId(id), platform.gpu(id as usize, "gpu").unwrap()))
            .collect();
        Self { cliques: Cliques::new(Nccl::double(&fake, folder)), fake, local }
    }

    /// Shares ids through a file, as a user's callback might.
    fn sharing_ids(folder: &Path, ids: &[u32]) -> Self {
        let Self { fake, cliques, local } = Self::new(folder, ids);
        let file = folder.join("id");
        let callback = move |request: &IdRequest<'_>| {
            if request.is_leader {
                fs::write(&file, request.nccl.unique_id()?.0).unwrap();
            }
            loop {
                if let Ok(id) = fs::read(&file).unwrap_or_default().try_into() {
                    return Ok(UniqueId(id));
                }
                ensure!(!request.deadline.has_passed(), DeadlineExceeded, "no id came");
                thread::sleep(Duration::from_millis(1));
            }
        };
        Self { cliques: cliques.with_id_callback(callback), fake, local }
    }

    fn acquire(&self, ids: &[u32], deadline: Deadline) -> Result<Clique> {
        self.cliques.acquire(key(ids), self.local.clone(), deadline)
    }

    /// Gives each local rank the input that `input` makes of its id, and returns the outputs by
    /// rank.
    fn run(
        &self,
        clique: &Clique,
        what: Collective,
        input: impl Fn(u32) -> Vec<i32>,
        len: usize,
    ) -> Result<Vec<Tensor>> {
        let mut local = self.local.clone();
        local.sort_by_key(|(id, _)| clique.key().rank(*id));
        let pair = |(id, gpu): &(GlobalDeviceId, Arc<Gpu>)| {
            Ok((
                gpu.upload(&Tensor::vector(&input(id.0)))?,
                gpu.allocate(DType::I32, [len].into())?,
            ))
        };
        let pairs = local.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let buffers: Vec<_> = pairs.iter().map(|(input, output)| (input, output)).collect();
        clique.start(what, &buffers, soon())?.wait(soon())?;
        local.iter().zip(&pairs).map(|((_, gpu), (_, output))| gpu.read(output, soon())).collect()
    }
}

/// The devices of the tests across two processes, by rank. This process holds 7 and 5, and the
/// other holds 2.
const ACROSS: [u32; 3] = [7, 2, 5];

/// Starts a second process that runs `test` with `RONDEL_TEST_PEER` set to `folder`.
fn spawn_peer(test: &str, folder: &Path) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &format!("tests::{test}")]).env("RONDEL_TEST_PEER", folder);
    command.stdout(Stdio::null()).spawn().unwrap()
}

/// Runs `body` here and in a second process. It learns whether it is the first.
fn in_two_processes(test: &str, body: impl Fn(Process, bool)) {
    if let Some(folder) = env::var_os("RONDEL_TEST_PEER") {
        return body(Process::sharing_ids(folder.as_ref(), &[2]), false);
    }
    let folder = tempfile::tempdir().unwrap();
    let mut peer = spawn_peer(test, folder.path());
    body(Process::sharing_ids(folder.path(), &[5, 7]), true);
    assert!(peer.wait().unwrap().success());
}

#[test]
fn two_processes_get_one_id_and_ranks_follow_the_key() {
    in_two_processes("two_processes_get_one_id_and_ranks_follow_the_key", |process, is_first| {
        let calls = AtomicUsize::new(0);
        let acquire = || {
            process.cliques.acquire_with(
                key(&ACROSS),
                process.local.clone(),
                soon(),
                &CancelToken::new(),
                |request| {
                    calls.fetch_add(1, SeqCst);
                    assert_eq!(request.is_leader, is_first);
                    process.cliques.request_id(request)
                },
            )
        };
        let racers = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(acquire)).map(|racer| racer.join().unwrap().unwrap())
        });
        assert_eq!((calls.load(SeqCst), process.cliques.live()), (1, 1));
        assert_eq!(
            racers[0].local_ranks().collect::<Vec<_>>(),
            if is_first { vec![0, 2] } else { vec![1] }
        );
        for output in
            process.run(&racers[1], Collective::AllGather, |id| vec![id as i32], 3).unwrap()
        {
            assert_eq!(output, Tensor::from([7, 2, 5]));
        }
        drop(racers);
        assert_eq!(process.cliques.live(), 0);
    });
}

#[test]
fn a_process_that_leaves_fails_the_others_collective() {
    in_two_processes("a_process_that_leaves_fails_the_others_collective", |process, is_first| {
        let clique = process.acquire(&ACROSS, soon()).unwrap();
        if is_first {
            let error = process.run(&clique, SUM, |_| vec![1], 1).unwrap_err();
            assert!(
                error.code() == Code::Unavailable && error.message().contains("[7, 2, 5]"),
                "{error}"
            );
        }
    });
}

#[test]
fn a_set_up_that_is_stuck_in_one_process_releases_everyone_in_both() {
    in_two_processes(
        "a_set_up_that_is_stuck_in_one_process_releases_everyone_in_both",
        |process, is_first| {
            // Nobody holds device 9. Only one caller of all has a near deadline.
            let ids = [7, 2, 5, 9];
            let _held = process.cliques.entry(key(&ids), &ranks(&process, &ids)).unwrap();
            let errors = thread::scope(|scope| {
                let patient =
                    [(); 2].map(|()| scope.spawn(|| process.acquire(&ids, soon()).unwrap_err()));
                if is_first {
                    process.acquire(&ids, brief()).unwrap_err();
                }
                patient.map(|caller| caller.join().unwrap())
            });
            for error in errors {
                assert_eq!(
                    error.code(),
                    if is_first { Code::DeadlineExceeded } else { Code::Unavailable },
                    "{error}"
                );
            }
        },
    );
}

fn ranks(process: &Process, ids: &[u32]) -> Vec<(usize, Arc<Gpu>)> {
    let mut ranks: Vec<_> =
        process.local.iter().map(|(id, gpu)| (key(ids).rank(*id).unwrap(), gpu.clone())).collect();
    ranks.sort_by_key(|(rank, _)| *rank);
    ranks
}

#[test]
fn a_failed_set_up_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let process = Process::new(folder.path(), &[0]);
    assert_eq!(process.acquire(&[0, 1], soon()).unwrap_err().code(), Code::FailedPrecondition);
    let panics = process.cliques.clone().with_id_callback(|_| panic!("no MPI"));
    assert!(
        panics
            .acquire(key(&[0, 1]), process.local.clone(), soon())
            .unwrap_err()
            .message()
            .contains("no MPI")
    );

    let one_card = [0, 1].map(|id| (GlobalDeviceId(id), process.local[0].1.clone()));
    assert!(
        process
            .cliques
            .acquire(key(&[0, 1]), one_card, soon())
            .unwrap_err()
            .message()
            .contains("duplicate GPU")
    );
    assert_eq!(process.cliques.live(), 0);
    assert!(process.acquire(&[1], soon()).is_err() && process.acquire(&[0], soon()).is_ok());
}

#[test]
fn a_stuck_collective_ends_at_its_deadline_or_by_an_abort_or_a_drop() {
    for code in [Code::DeadlineExceeded, Code::Aborted, Code::Cancelled] {
        let folder = tempfile::tempdir().unwrap();
        let over = Barrier::new(2);
        let [ours, idle] = [0, 1].map(|id| Process::sharing_ids(folder.path(), &[id]));
        let gpu = &ours.local[0].1;
        let x = ours.local[0].1.upload(&Tensor::scalar(1)).unwrap();
        let error = thread::scope(|scope| {
            scope.spawn(|| (idle.acquire(&[0, 1], soon()), over.wait()));
            let clique = ours.acquire(&[0, 1], soon()).unwrap();
            let running = clique.start(SUM, &[(&x, &x)], soon()).unwrap();
            match code {
                Code::DeadlineExceeded => drop(running.wait(brief())),
                Code::Aborted => {
                    scope.spawn(|| ours.cliques.abort_all(&status!(Aborted, "enough")));
                    drop(running.wait(soon()));
                }
                _ => drop(running),
            }
            over.wait();
            clique.start(SUM, &[(&x, &x)], soon()).unwrap_err()
        });
        assert_eq!(error.code(), code);
        gpu.synchronize(soon()).unwrap();
    }
}

#[test]
fn wrong_buffers_are_refused_and_spoil_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let process = Process::new(folder.path(), &[0, 1]);
    let clique = process.acquire(&[0, 1], soon()).unwrap();
    for (collective, len) in
        [(SUM, 1), (Collective::AllGather, 2), (Collective::Broadcast(Some(2)), 2)]
    {
        assert_eq!(
            process.run(&clique, collective, |_| vec![1, 2], len).unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    assert_eq!(process.run(&clique, SUM, |_| vec![1, 2], 2).unwrap()[0], Tensor::from([2, 4]));
}

#[test]
fn no_allocation_falls_amid_a_launch() {
    let folder = tempfile::tempdir().unwrap();
    let process = Process::new(folder.path(), &[0, 1]);
    let clique = process.acquire(&[0, 1], soon()).unwrap();
    let gpu = &process.local[0].1;
    thread::scope(|scope| {
        let launcher = scope.spawn(|| {
            for _ in 0..30 {
                process.run(&clique, SUM, |_| vec![1], 1).unwrap();
            }
        });
        while !launcher.is_finished() {
            gpu.allocate(DType::F32, [5000].into()).unwrap();
            gpu.trim();
        }
    });
    process.fake.check().unwrap();

    let _launch = process.fake.launch_group();
    gpu.allocate(DType::F32, [5000].into()).unwrap();
    assert!(process.fake.check().unwrap_err().message().contains("amid the launches"));
}

#[test]
fn the_double_sees_processes_that_launch_in_different_orders() {
    let folder = tempfile::tempdir().unwrap();
    let processes = [0, 1].map(|id| Process::new(folder.path(), &[id]));
    let acquire = |process: &Process| {
        [[0, 1], [1, 0]].map(|ids| {
            let id = |_: &IdRequest<'_>| Ok(UniqueId([ids[0] as u8; 128]));
            let local = process.local.clone();
            process.cliques.acquire_with(key(&ids), local, soon(), &CancelToken::new(), id).unwrap()
        })
    };
    let mut cliques = thread::scope(|scope| {
        let other = scope.spawn(|| acquire(&processes[1]));
        [acquire(&processes[0]), other.join().unwrap()]
    });
    cliques[1].reverse();
    let mut running = Vec::new();
    for (process, cliques) in processes.iter().zip(&cliques) {
        let x = process.local[0].1.upload(&Tensor::from([1])).unwrap();
        running.push((cliques.each_ref().map(|it| it.start(SUM, &[(&x, &x)], soon())), x));
    }
    assert!(processes[1].fake.check().unwrap_err().message().contains("different orders"));
}

#[test]
fn a_library_says_which_cuda_it_needs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, b"\x7fELF\0NCCL version %d\0NCCL version 2.27.3+cuda12.9\0").unwrap();
    assert_eq!(release::cuda_version_in(file.path()), Some(12));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn collectives_follow_the_order_of_the_key(
        ids in prop::sample::subsequence(vec![0u32, 1, 2, 3, 4], 1..5).prop_shuffle(),
        part in 0..4usize,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let process = Process::new(folder.path(), &ids);
        let size = ids.len();
        let clique = process.acquire(&ids, soon()).unwrap();
        let len = part * size;
        let input = |id: u32| (0..len as i32).map(|i| i * 10 + id as i32).collect::<Vec<_>>();
        let sums: Vec<i32> = (0..len).map(|i| ids.iter().map(|&id| input(id)[i]).sum()).collect();
        let joined: Vec<_> = ids.iter().flat_map(|&id| input(id)).collect();
        let run = |collective, len| process.run(&clique, collective, input, len).unwrap();
        prop_assert_eq!(run(SUM, len), vec![Tensor::vector(&sums); size]);
        prop_assert_eq!(run(Collective::AllGather, len * size), vec![Tensor::vector(&joined); size]);
        prop_assert_eq!(run(Collective::Broadcast(Some(size - 1)), len), vec![Tensor::vector(&input(ids[size - 1])); size]);
        let parts: Vec<_> = (0..size).map(|rank| Tensor::vector(&sums[rank * part..][..part])).collect();
        prop_assert_eq!(run(Collective::ReduceScatter(ReduceOp::Sum), part), parts);
    }
}
