//! The real driver.
//!
//! Every unsafe call here relies on the contract of [`Driver`] for its handles and addresses.
#![allow(unsafe_code)]

mod api;
mod blas;
mod compiler;

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::sync::{Arc, LazyLock, OnceLock};

pub use compiler::Compiler;
use cudarc::driver::sys;
use rondel_status::{Result, Status, ensure};
use rondel_tensor::DType;

use self::api::{NOT_READY, api};
use crate::MatMul;
use crate::command::{BATCH, Command, KERNEL_TYPES, Kind};
use crate::driver::{Address, Driver, EventId, StreamId};
use crate::gate::Gate;

/// Calls the driver, and names the function in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        api().and_then(|api| {
            // SAFETY: see the module's documentation. Pointers to results are to live locals.
            api.check(stringify!($function), unsafe { (api.$function)($($argument),*) })
        })
    };
}

type Opened = Result<Arc<dyn Driver>>;

/// The number of cards, and the means to open one.
pub(crate) fn open() -> Result<(usize, impl Fn(usize) -> Opened)> {
    api()?;
    let mut count = 0;
    let mut version = 0;
    call!(cuInit(0)).map_err(|error| error.context("the NVIDIA driver offers no GPU"))?;
    call!(cuDeviceGetCount(&mut count))?;
    ensure!(count > 0, FailedPrecondition, "the NVIDIA driver offers no GPU");
    call!(cuDriverGetVersion(&mut version))?;
    let major = version.cast_unsigned() / 1000;
    ensure!(
        major >= 12,
        FailedPrecondition,
        "the NVIDIA driver is for CUDA {major}, and 12 or later is needed"
    );
    let opened = rondel_sync::Mutex::new(Vec::new());
    Ok((count as usize, move |ordinal| {
        let card = Arc::new(Cuda::open(ordinal, major)?);
        let mut opened = opened.lock();
        opened.iter().for_each(|other: &Arc<Cuda>| card.befriend(other));
        opened.push(card.clone());
        Ok(card as Arc<dyn Driver>)
    }))
}

/// One card's primary context, which other libraries in the process share. Handles are kept as
/// numbers.
struct Cuda {
    device: sys::CUdevice,
    context: usize,
    name: String,
    uuid: [u8; 16],
    architecture: u32,
    driver_major: u32,
    compiler: Compiler,
    modules: [OnceLock<Result<Module>>; KERNEL_TYPES.len()],
    blas: blas::Blas,
}

struct Module {
    handle: usize,
    one: usize,
    vectors: usize,
    batch: usize,
}

#[repr(C)]
struct Batch {
    commands: [Command; BATCH],
    count: u32,
}

impl Cuda {
    fn open(ordinal: usize, driver_major: u32) -> Result<Self> {
        use sys::CUdevice_attribute::*;
        let mut device = 0;
        let mut context = null_mut();
        let mut name = [0u8; 256];
        let mut major = 0;
        let mut minor = 0;
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(cuDeviceGetAttribute(
            &mut major,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            device
        ))?;
        call!(cuDeviceGetAttribute(
            &mut minor,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            device
        ))?;
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        ensure!(
            major >= 7,
            FailedPrecondition,
            "the {name} has compute capability {major}.{minor}; 7.0 is needed"
        );
        let mut uuid = [0u8; 16];
        call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        let architecture = (major * 10 + minor) as u32;
        let compiler = Compiler::for_card(driver_major, architecture)?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        let blas = blas::Blas::new(driver_major);
        Ok(Self {
            device,
            context: context as usize,
            name,
            uuid,
            architecture,
            driver_major,
            compiler,
            modules: Default::default(),
            blas,
        })
    }

    /// Lets two cards copy to each other directly. Where they cannot, the driver goes through the
    /// host.
    fn befriend(&self, other: &Self) {
        for (from, to) in [(self, other), (other, self)] {
            let _optional =
                from.bind().and_then(|()| call!(cuCtxEnablePeerAccess(to.context as _, 0)));
        }
    }

    fn module(&self, dtype: DType) -> Result<&Module> {
        let index =
            KERNEL_TYPES.iter().position(|&known| known == dtype).expect("one of the kernel types");
        let load = || {
            let image = self.compiler.image(dtype, self.architecture)?;
            let mut module = null_mut();
            self.bind()?;
            call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            let find = |name: &CStr| {
                let mut function = null_mut();
                call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))
                    .map(|()| function as usize)
            };
            let one = find(c"run_one")?;
            let vectors = find(c"run_vectors")?;
            let batch = find(c"run_batch")?;
            Ok(Module { handle: module as usize, one, vectors, batch })
        };
        self.modules[index].get_or_init(load).as_ref().map_err(Status::clone)
    }

    /// `parameter` must be of the type that `function` takes.
    fn start<P>(
        &self,
        stream: StreamId,
        function: usize,
        blocks: u32,
        threads: u32,
        parameter: &P,
    ) -> Result<()> {
        let mut parameters = [ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        let function = function as sys::CUfunction;
        let stream = stream.0 as sys::CUstream;
        self.bind()?;
        call!(cuLaunchKernel(
            function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream,
            parameters.as_mut_ptr(),
            null_mut()
        ))
    }

    /// Releases something. It fails only once the context is broken, which frees it anyway.
    fn release(&self, release: impl FnOnce() -> Result<()>) {
        let _ = self.bind().and_then(|()| release());
    }
}

impl Driver for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context as _))
    }

    fn version(&self) -> u32 {
        self.driver_major
    }

    fn gate(&self) -> &Arc<Gate> {
        static GATE: LazyLock<Arc<Gate>> = LazyLock::new(Arc::default);
        &GATE
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        self.bind()?;
        call!(cuMemAlloc_v2(&mut address, bytes)).map(|()| address)
    }

    fn free(&self, address: Address) {
        self.release(|| call!(cuMemFree_v2(address)));
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Address> {
        let mut pointer = null_mut();
        self.bind()?;
        call!(cuMemHostAlloc(&mut pointer, bytes, sys::CU_MEMHOSTALLOC_PORTABLE))
            .map(|()| pointer as Address)
    }

    fn free_pinned(&self, address: Address) {
        self.release(|| call!(cuMemFreeHost(address as _)));
    }

    unsafe fn write_pinned(&self, address: Address, bytes: &[u8]) {
        // SAFETY: the caller vouches for the range.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) }
    }

    unsafe fn read_pinned(&self, address: Address, bytes: &mut [u8]) {
        // SAFETY: the caller vouches for the range.
        unsafe { ptr::copy_nonoverlapping(address as *const u8, bytes.as_mut_ptr(), bytes.len()) }
    }

    fn create_stream(&self) -> Result<StreamId> {
        let mut stream = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        self.bind()?;
        call!(cuStreamCreate(&mut stream, flags)).map(|()| StreamId(stream as usize))
    }

    fn destroy_stream(&self, stream: StreamId) {
        self.release(|| {
            self.blas.forget(stream);
            call!(cuStreamDestroy_v2(stream.0 as _))
        });
    }

    fn create_event(&self) -> Result<EventId> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        self.bind()?;
        call!(cuEventCreate(&mut event, flags)).map(|()| EventId(event as usize))
    }

    fn destroy_event(&self, event: EventId) {
        self.release(|| call!(cuEventDestroy_v2(event.0 as _)));
    }

    fn record(&self, event: EventId, stream: StreamId) -> Result<()> {
        self.bind()?;
        call!(cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn wait(&self, stream: StreamId, event: EventId) -> Result<()> {
        self.bind()?;
        call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn is_done(&self, event: EventId) -> Result<bool> {
        self.bind()?;
        let api = api()?;
        // SAFETY: see the module's documentation.
        match unsafe { (api.cuEventQuery)(event.0 as _) } {
            NOT_READY => Ok(false),
            result => api.check("work on the GPU", result).map(|()| true),
        }
    }

    fn copy(&self, stream: StreamId, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.bind()?;
        if bytes == 0 { Ok(()) } else { call!(cuMemcpyAsync(to, from, bytes, stream.0 as _)) }
    }

    fn prepare(&self, dtype: DType) -> Result<()> {
        self.module(dtype).map(drop)
    }

    fn launch(&self, stream: StreamId, dtype: DType, commands: &[Command]) -> Result<()> {
        let module = self.module(dtype)?;
        if let [command] = commands {
            let function = if command.kind() == Kind::Vector { module.vectors } else { module.one };
            return self.start(
                stream,
                function,
                command.threads().div_ceil(256).clamp(1, 1 << 20) as u32,
                256,
                command,
            );
        }
        let mut batch =
            Batch { commands: [Command::default(); BATCH], count: commands.len() as u32 };
        batch.commands[..commands.len()].copy_from_slice(commands);
        let threads = commands
            .iter()
            .map(Command::threads)
            .max()
            .unwrap_or(0)
            .next_multiple_of(32)
            .clamp(32, 1024);
        self.start(stream, module.batch, 1, threads as u32, &batch)
    }

    fn gemm(
        &self,
        stream: StreamId,
        dtype: DType,
        product: &MatMul,
        operands: [Address; 3],
    ) -> Result<()> {
        self.bind()?;
        self.blas.gemm(stream, dtype, product, operands)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        for module in self.modules.iter().filter_map(|module| module.get()?.as_ref().ok()) {
            self.release(|| call!(cuModuleUnload(module.handle as _)));
        }
        self.release(|| call!(cuDevicePrimaryCtxRelease_v2(self.device)));
    }
}
