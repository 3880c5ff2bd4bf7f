//! The driver's functions. cudarc gives their types, but its loader would prefer `libcuda.so`, which
//! may be the toolkit's stub.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null;
use std::sync::LazyLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUmodule, CUstream,
};
use rondel_status::{Code, Result, Status, status};

use crate::driver::Address;
use crate::{Library, functions};

const OUT_OF_MEMORY: c_int = 2;
pub const NOT_READY: c_int = 600;

// Results are integers and not cudarc's enum, since a later driver may add to them.
functions! {
    pub struct Api {
        fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
        fn cuInit(c_uint) -> c_int;
        fn cuDriverGetVersion(*mut c_int) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut CUdevice, c_int) -> c_int;
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> c_int;
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> c_int;
        fn cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> c_int;
        fn cuDevicePrimaryCtxRelease_v2(CUdevice) -> c_int;
        fn cuCtxSetCurrent(CUcontext) -> c_int;
        fn cuCtxEnablePeerAccess(CUcontext, c_uint) -> c_int;
        fn cuMemAlloc_v2(*mut Address, usize) -> c_int;
        fn cuMemFree_v2(Address) -> c_int;
        fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> c_int;
        fn cuMemFreeHost(*mut c_void) -> c_int;
        fn cuMemcpyAsync(Address, Address, usize, CUstream) -> c_int;
        fn cuStreamCreate(*mut CUstream, c_uint) -> c_int;
        fn cuStreamDestroy_v2(CUstream) -> c_int;
        fn cuStreamWaitEvent(CUstream, CUevent, c_uint) -> c_int;
        fn cuEventCreate(*mut CUevent, c_uint) -> c_int;
        fn cuEventDestroy_v2(CUevent) -> c_int;
        fn cuEventRecord(CUevent, CUstream) -> c_int;
        fn cuEventQuery(CUevent) -> c_int;
        fn cuModuleLoadData(*mut CUmodule, *const c_void) -> c_int;
        fn cuModuleUnload(CUmodule) -> c_int;
        fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> c_int;
        fn cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
            *mut *mut c_void, *mut *mut c_void,
        ) -> c_int;
    }
}

/// The functions of the driver, which the first call loads.
#[inline]
pub fn api() -> Result<&'static Api> {
    static API: LazyLock<Result<Api>> = LazyLock::new(|| {
        // SAFETY: the library is NVIDIA's.
        let library = unsafe { Library::load(Path::new("libcuda.so.1")) }.map_err(|error| {
            status!(FailedPrecondition, "no NVIDIA driver is installed ({})", error.message())
        })?;
        // SAFETY: the declarations repeat those of `cuda.h`.
        unsafe { Api::resolve(&library) }
    });
    API.as_ref().map_err(Status::clone)
}

impl Api {
    pub fn check(&self, function: &str, result: c_int) -> Result<()> {
        let code = match result {
            0 => return Ok(()),
            OUT_OF_MEMORY => Code::ResourceExhausted,
            _ if function == "cuInit" => Code::FailedPrecondition,
            _ => Code::Internal,
        };
        let mut name = null();
        // SAFETY: it writes one pointer, which is null or to a static string.
        let name = unsafe {
            (self.cuGetErrorName)(result, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.unwrap_or_else(|| format!("status {result}").into());
        Err(Status::new(code, format!("{function} failed with {name}")))
    }
}
