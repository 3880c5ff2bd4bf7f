//! A stand-in for NCCL. Ranks meet through a folder named after the unique id: each posts a file
//! when it joins, one for each collective, and one when it is aborted.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::ThreadId;
use std::time::Duration;
use std::{fs, io, thread};

use rondel_cuda::{Fake, Gpu, GroupLaunch, RawStream};
use rondel_status::{Result, Status, ensure, status};
use rondel_tensor::{DType, bf16, f16};

use crate::api::{Api, Communicators, Nccl};
use crate::release::OLDEST_VERSION;
use crate::{Collective, ReduceOp, Release, UniqueId};

struct Double {
    fake: Fake,
    folder: PathBuf,
    release: Release,
    /// The file that lists this process's launches, and those.
    log: (PathBuf, Mutex<Vec<String>>),
}

impl Nccl {
    /// A double for tests, which runs on the streams of `fake`. Its ranks meet through files in
    /// `folder`, so they may be in several processes.
    ///
    /// Like NCCL, it refuses two ranks on one card, and waits for ever for one that is absent. What
    /// would only sometimes hang NCCL fails `fake`: an allocation amid a launch, and processes that
    /// launch in different orders.
    pub fn double(fake: &Fake, folder: &Path) -> Self {
        let release = Release { version: OLDEST_VERSION, cuda: Some(Fake::DRIVER_VERSION) };
        Self::double_of(release, fake, folder)
    }

    /// A [double](Self::double) with the faults of a certain release. One that does not say which
    /// CUDA it needs turns out to need a later one.
    pub fn double_of(release: Release, fake: &Fake, folder: &Path) -> Self {
        let log = (folder.join(format!("{:x}.launches", random())), Mutex::default());
        Self(Arc::new(Double { fake: fake.clone(), folder: folder.into(), release, log }))
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl Double {
    /// Logs a launch, and compares the order of this process's with that of every other.
    fn check_order(&self, launch: String) -> Result<()> {
        let (file, ours) = &self.log;
        let mut ours = ours.lock().expect("nothing panics under it");
        if !ours.contains(&launch) {
            ours.push(launch);
        }
        write_whole(file, ours.join("\n").as_bytes())?;
        let files = self.folder.read_dir().map_err(unavailable)?.flatten().map(|it| it.path());
        for log in files.filter(|file| file.extension().is_some_and(|it| it == "launches")) {
            let theirs = fs::read_to_string(log).map_err(unavailable)?;
            let shared = theirs.lines().filter_map(|line| ours.iter().position(|it| it == line));
            if !shared.is_sorted() {
                self.fake.report(status!(Internal, "processes launch in different orders"));
            }
        }
        Ok(())
    }
}

impl Api for Double {
    fn release(&self) -> Release {
        self.release
    }

    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = [0; 128];
        id[..8].copy_from_slice(&random().to_le_bytes());
        Ok(UniqueId(id))
    }

    fn connect(
        self: Arc<Self>,
        id: &UniqueId,
        size: usize,
        ranks: &[(usize, Arc<Gpu>)],
    ) -> Result<Box<dyn Communicators>> {
        ensure!(
            self.release.cuda.is_some_and(|cuda| cuda <= Fake::DRIVER_VERSION),
            Internal,
            "NCCL failed: CUDA driver version is insufficient for CUDA runtime version"
        );
        let folder = self
            .folder
            .join(id.0[..8].iter().map(|byte| format!("{byte:02x}")).collect::<String>());
        fs::create_dir_all(&folder).map_err(unavailable)?;
        let board = Arc::new(Board { folder, size, failure: OnceLock::new() });
        ranks.iter().try_for_each(|(rank, gpu)| board.post("joined", *rank, &gpu.uuid()))?;
        let ranks = ranks.iter().map(|(rank, _)| *rank).collect();
        Ok(Box::new(Ranks {
            nccl: self,
            board,
            ranks,
            launches: 0,
            is_connected: false,
            launching: None,
            last_caller: thread::current().id(),
        }))
    }
}

fn unavailable(error: io::Error) -> Status {
    status!(Unavailable, "NCCL failed: {error}")
}

fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).map_err(unavailable)
}

struct Board {
    folder: PathBuf,
    size: usize,
    failure: OnceLock<Status>,
}

impl Board {
    fn post(&self, topic: &str, rank: usize, bytes: &[u8]) -> Result<()> {
        write_whole(&self.folder.join(format!("{topic}-{rank}")), bytes)
    }

    /// Every rank's post, once all are there. It fails if one never will be.
    fn posts(&self, topic: &str) -> Result<Option<Vec<Vec<u8>>>> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let read = |topic: &str, rank: usize| {
            fs::read(Path::join(&self.folder, format!("{topic}-{rank}"))).ok()
        };
        let gone = (0..self.size).find(|&rank| read("aborted", rank).is_some());
        match ((0..self.size).map(|rank| read(topic, rank)).collect(), gone) {
            (None, Some(rank)) => Err(status!(Unavailable, "NCCL failed: rank {rank} has gone")),
            (posts, _) => Ok(posts),
        }
    }

    /// What a kernel does: it holds up its stream until all ranks have come, or the communicator
    /// fails.
    fn exchange(&self, topic: &str, rank: usize, call: &str, input: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.post(topic, rank, &[call.as_bytes(), input].concat())?;
        loop {
            if let Some(posts) = self.posts(topic)? {
                let inputs =
                    posts.iter().map(|post| post.strip_prefix(call.as_bytes()).map(<[u8]>::to_vec));
                return inputs
                    .collect::<Option<_>>()
                    .ok_or_else(|| status!(InvalidArgument, "NCCL failed: the calls differ"));
            }
            thread::sleep(Duration::from_micros(200));
        }
    }
}

struct Ranks {
    nccl: Arc<Double>,
    board: Arc<Board>,
    ranks: Vec<usize>,
    launches: usize,
    is_connected: bool,
    /// A launch goes on in the background, until a poll finds it finished.
    launching: Option<GroupLaunch>,
    last_caller: ThreadId,
}

impl Communicators for Ranks {
    fn poll(&mut self) -> Result<bool> {
        self.launching = None;
        if !self.is_connected
            && let Some(mut cards) = self.board.posts("joined")?
        {
            cards.sort();
            cards.dedup();
            ensure!(
                cards.len() == self.board.size,
                InvalidArgument,
                "NCCL failed: duplicate GPU detected"
            );
            self.is_connected = true;
        }
        self.board.failure.get().cloned().map_or(Ok(self.is_connected), Err)
    }

    fn launch(
        &mut self,
        collective: Collective,
        dtype: DType,
        count: usize,
        streams: &[RawStream],
    ) -> Result<()> {
        ensure!(self.is_connected, InvalidArgument, "NCCL failed: the communicator is not ready");
        self.launches += 1;
        self.launching = Some(self.nccl.fake.launch_group());
        self.last_caller = thread::current().id();
        self.nccl.check_order(format!("{} {}", self.board.folder.display(), self.launches))?;
        let bytes = count * dtype.size().unwrap_or(0);
        for (&rank, &stream) in self.ranks.iter().zip(streams) {
            let board = self.board.clone();
            let topic = self.launches.to_string();
            let parts =
                if matches!(collective, Collective::ReduceScatter(_)) { board.size } else { 1 };
            self.nccl.fake.enqueue(stream, bytes * parts, move |input| {
                let exchanged = board.exchange(
                    &topic,
                    rank,
                    &format!("{collective:?} {dtype} {count};"),
                    &input,
                );
                let output = exchanged.map(|mut inputs| match collective {
                    Collective::AllReduce(op) => reduce(op, dtype, &inputs),
                    Collective::ReduceScatter(op) => {
                        reduce(op, dtype, &inputs)[rank * bytes..][..bytes].to_vec()
                    }
                    Collective::AllGather => inputs.concat(),
                    Collective::Broadcast(Some(root)) => inputs.swap_remove(root),
                    other => unreachable!("the clique has refused {other:?}"),
                });
                output.map_err(|error| board.failure.set(error)).unwrap_or_default()
            })?;
        }
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        if self.nccl.release.version < OLDEST_VERSION && self.last_caller != thread::current().id()
        {
            self.nccl
                .fake
                .report(status!(Internal, "an abort reached into another thread's storage"));
        }
        let _first_wins = self.board.failure.set(status!(Aborted, "NCCL was aborted"));
        let _the_folder_may_be_gone =
            self.ranks.iter().try_for_each(|&rank| self.board.post("aborted", rank, &[]));
    }
}

fn reduce(op: ReduceOp, dtype: DType, inputs: &[Vec<u8>]) -> Vec<u8> {
    macro_rules! reduce_as {
        ($type:ty, $wide:ty, $narrow:expr) => {{
            let element = |at: usize| {
                let read = |input: &Vec<u8>| {
                    <$type>::from_ne_bytes(*input[at..].first_chunk().expect("an element"))
                };
                let values = inputs.iter().map(read).map(<$wide>::from);
                let value = match op {
                    ReduceOp::Sum => values.sum(),
                    ReduceOp::Mean => values.sum::<$wide>() / inputs.len() as $wide,
                    ReduceOp::Product => values.product(),
                    ReduceOp::Min => values.reduce(<$wide>::min).unwrap_or_default(),
                    ReduceOp::Max => values.reduce(<$wide>::max).unwrap_or_default(),
                };
                <$type>::to_ne_bytes($narrow(value))
            };
            (0..inputs[0].len()).step_by(size_of::<$type>()).flat_map(element).collect()
        }};
        ($type:ty, $wide:ty) => {
            reduce_as!($type, $wide, |value| value as $type)
        };
    }
    match dtype {
        DType::F16 => reduce_as!(f16, f64, f16::from_f64),
        DType::BF16 => reduce_as!(bf16, f64, bf16::from_f64),
        DType::F32 => reduce_as!(f32, f64),
        DType::F64 => reduce_as!(f64, f64, std::convert::identity),
        DType::I8 => reduce_as!(i8, i128),
        DType::I32 => reduce_as!(i32, i128),
        DType::U32 => reduce_as!(u32, i128),
        DType::I64 => reduce_as!(i64, i128),
        DType::U64 => reduce_as!(u64, i128),
        _ => reduce_as!(u8, i128),
    }
}
