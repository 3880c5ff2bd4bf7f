//! The real library. cudarc gives the types; its loader knows neither `libnccl.so.2` nor wheels, so
//! ours finds it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use rondel_cuda::{Gpu, Library, RawStream, functions};
use rondel_status::{Code, Result, Status};
use rondel_tensor::DType;

use crate::api::{Api, Communicators, Nccl};
use crate::release::{Release, cuda_version_in};
use crate::{Collective, ReduceOp, UniqueId};

type Comm = usize;

// Results are integers and not cudarc's enum, since a later NCCL may add to them.
functions! {
    struct Functions {
        fn ncclGetVersion(*mut c_int) -> c_int;
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetLastError(*mut u8) -> *const c_char;
        fn ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
        fn ncclCommInitRankConfig(*mut Comm, c_int, ncclUniqueId, c_int, *mut Config) -> c_int;
        fn ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
        fn ncclCommAbort(Comm) -> c_int;
        fn ncclGroupStart() -> c_int;
        fn ncclGroupEnd() -> c_int;
        fn ncclAllReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, Comm, usize) -> c_int;
        fn ncclReduceScatter(u64, u64, usize, ncclDataType_t, ncclRedOp_t, Comm, usize) -> c_int;
        fn ncclAllGather(u64, u64, usize, ncclDataType_t, Comm, usize) -> c_int;
        fn ncclBroadcast(u64, u64, usize, ncclDataType_t, c_int, Comm, usize) -> c_int;
    }
}

const IN_PROGRESS: c_int = 7;

/// `ncclConfig_t` as of 2.18. Later ones read its size and version, and fill in the
/// rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size_and_ctas: [c_int; 3],
    net_name: *const c_char,
    split_share: c_int,
}

const NON_BLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 2_18_00,
    blocking: 0,
    cluster_size_and_ctas: [c_int::MIN; 3],
    net_name: null(),
    split_share: c_int::MIN,
};

struct Real {
    call: Functions,
    release: Release,
}

impl Nccl {
    /// Loads NCCL 2.27 or later, and resolves every function that is used. It needs no GPU.
    pub fn open() -> Result<Self> {
        Self::open_under(u32::MAX)
    }

    /// Like [`open`](Self::open), but passes over builds for a later CUDA than `gpu`'s driver has.
    pub fn open_for(gpu: &Gpu) -> Result<Self> {
        Self::open_under(gpu.driver_version())
    }

    fn open_under(driver: u32) -> Result<Self> {
        let wheel = format!("--upgrade nvidia-nccl-cu{}", driver.min(13));
        // SAFETY: the library is NVIDIA's.
        let real = unsafe { Library::find(&["libnccl.so.2"], &wheel, |it| Real::new(&it, driver)) };
        Ok(Self(Arc::new(real?)))
    }
}

impl Real {
    fn new(library: &Library, driver: u32) -> Result<Self> {
        // SAFETY: the declarations repeat those of `nccl.h`.
        let call = unsafe { Functions::resolve(library) }?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { (call.ncclGetVersion)(&mut version) };
        let cuda = library.file_with("ncclGetVersion").and_then(|file| cuda_version_in(&file));
        let release = Release { version: version.cast_unsigned(), cuda };
        release.check(driver).map(|()| Self { call, release })
    }

    /// Whether a call has finished, as opposed to going on in NCCL's own thread.
    fn check(&self, result: c_int) -> Result<bool> {
        let code = match result {
            0 | IN_PROGRESS => return Ok(result == 0),
            2 | 6 => Code::Unavailable,
            4 | 5 => Code::InvalidArgument,
            8 => Code::DeadlineExceeded,
            _ => Code::Internal,
        };
        // SAFETY: both return strings in NCCL's static storage, and the second ignores its
        // argument.
        let [kind, detail] = unsafe {
            [(self.call.ncclGetErrorString)(result), (self.call.ncclGetLastError)(null_mut())].map(
                |text| {
                    if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() }
                },
            )
        };
        Err(Status::new(
            code,
            format!("NCCL failed: {kind}: {detail}").trim_end_matches([':', ' ', '\n']),
        ))
    }

    /// Makes calls for several ranks from one thread. The group is closed even if one fails.
    fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: both take no arguments, and are paired on this thread.
        unsafe {
            self.check((self.call.ncclGroupStart)())?;
            let made = calls();
            made.and(self.check((self.call.ncclGroupEnd)()).map(drop))
        }
    }
}

impl Api for Real {
    fn release(&self) -> Release {
        self.release
    }

    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes one id.
        self.check(unsafe { (self.call.ncclGetUniqueId)(&mut id) })?;
        Ok(UniqueId(id.internal.map(|byte| byte.to_ne_bytes()[0])))
    }

    fn connect(
        self: Arc<Self>,
        id: &UniqueId,
        size: usize,
        ranks: &[(usize, Arc<Gpu>)],
    ) -> Result<Box<dyn Communicators>> {
        let id = ncclUniqueId { internal: id.0.map(|byte| c_char::from_ne_bytes([byte])) };
        let gpus = ranks.iter().map(|(_, gpu)| gpu.clone()).collect();
        let mut made = Ranks { nccl: self.clone(), comms: vec![0; ranks.len()], gpus };
        self.group(|| {
            ranks.iter().zip(&mut made.comms).try_for_each(|((rank, gpu), comm)| {
                let mut config = NON_BLOCKING;
                gpu.bind()?;
                // SAFETY: the rank's card is current, the configuration is copied, and `comm` stays
                // where it is.
                let result = unsafe {
                    (self.call.ncclCommInitRankConfig)(
                        comm,
                        size as c_int,
                        id,
                        *rank as c_int,
                        &mut config,
                    )
                };
                self.check(result).map(drop)
            })
        })?;
        Ok(Box::new(made))
    }
}

struct Ranks {
    nccl: Arc<Real>,
    /// Zero where none was made.
    comms: Vec<Comm>,
    gpus: Vec<Arc<Gpu>>,
}

fn data_type(dtype: DType) -> ncclDataType_t {
    match dtype {
        DType::I8 => ncclDataType_t::ncclInt8,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::U32 => ncclDataType_t::ncclUint32,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::U64 => ncclDataType_t::ncclUint64,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F64 => ncclDataType_t::ncclFloat64,
        // Those that NCCL lacks are only ever moved, so any type of their size will do.
        DType::F16 | DType::I16 | DType::U16 => ncclDataType_t::ncclFloat16,
        _ => ncclDataType_t::ncclUint8,
    }
}

fn operator(op: ReduceOp) -> ncclRedOp_t {
    match op {
        ReduceOp::Sum => ncclRedOp_t::ncclSum,
        ReduceOp::Mean => ncclRedOp_t::ncclAvg,
        ReduceOp::Product => ncclRedOp_t::ncclProd,
        ReduceOp::Min => ncclRedOp_t::ncclMin,
        ReduceOp::Max => ncclRedOp_t::ncclMax,
    }
}

impl Communicators for Ranks {
    fn poll(&mut self) -> Result<bool> {
        self.comms.iter().try_fold(true, |all, &comm| {
            let mut state = 0;
            // SAFETY: the communicator is live, and `&mut self` keeps other threads from it.
            self.nccl.check(unsafe { (self.nccl.call.ncclCommGetAsyncError)(comm, &mut state) })?;
            Ok(self.nccl.check(state)? && all)
        })
    }

    fn launch(
        &mut self,
        collective: Collective,
        dtype: DType,
        count: usize,
        streams: &[RawStream],
    ) -> Result<()> {
        let call = &self.nccl.call;
        let data = data_type(dtype);
        self.nccl.group(|| {
            self.comms.iter().zip(&self.gpus).zip(streams).try_for_each(|((&comm, gpu), raw)| {
                let RawStream { stream, input, output, .. } = *raw;
                gpu.bind()?;
                // SAFETY: as in `poll`. The clique has checked the buffers' lengths, and their
                // device keeps them until the stream has passed this work.
                let result = unsafe {
                    match collective {
                        Collective::AllReduce(op) => (call.ncclAllReduce)(
                            input,
                            output,
                            count,
                            data,
                            operator(op),
                            comm,
                            stream,
                        ),
                        Collective::ReduceScatter(op) => (call.ncclReduceScatter)(
                            input,
                            output,
                            count,
                            data,
                            operator(op),
                            comm,
                            stream,
                        ),
                        Collective::AllGather => {
                            (call.ncclAllGather)(input, output, count, data, comm, stream)
                        }
                        Collective::Broadcast(Some(root)) => (call.ncclBroadcast)(
                            input,
                            output,
                            count,
                            data,
                            root as c_int,
                            comm,
                            stream,
                        ),
                        other => unreachable!("the clique has refused {other:?}"),
                    }
                };
                self.nccl.check(result).map(drop)
            })
        })
    }
}

impl Drop for Ranks {
    /// Aborting is the one way to end a communicator that never waits for a peer. Each abort waits
    /// for the kernels on its card, which may wait for those on another, so all run at once.
    fn drop(&mut self) {
        let abort = |comm: Comm, gpu: &Gpu| {
            let _nccl_picks_the_card_too = gpu.bind();
            // SAFETY: the communicator is live, no call on it is in progress, and it is never used
            // again.
            unsafe { (self.nccl.call.ncclCommAbort)(comm) };
        };
        std::thread::scope(|scope| {
            for (&comm, gpu) in self.comms.iter().zip(&self.gpus).filter(|(comm, _)| **comm != 0) {
                if std::thread::Builder::new()
                    .spawn_scoped(scope, move || abort(comm, gpu))
                    .is_err()
                {
                    abort(comm, gpu);
                }
            }
        });
    }
}
