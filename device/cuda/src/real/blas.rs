//! Large matrix products, through cuBLAS. It is loaded by the first one, since that takes a while.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{c_int, c_void};
use std::ptr::from_ref;
use std::sync::OnceLock;

use rondel_status::{Result, Status, bail};
use rondel_sync::Mutex;
use rondel_tensor::DType;

use crate::driver::{Address, StreamId};
use crate::{Library, MatMul, functions};

type Handle = usize;

functions! {
    struct Api {
        fn cublasCreate_v2(*mut Handle) -> c_int;
        fn cublasDestroy_v2(Handle) -> c_int;
        fn cublasSetStream_v2(Handle, usize) -> c_int;
        fn cublasSetMathMode(Handle, c_int) -> c_int;
        fn cublasGemmStridedBatchedEx(
            Handle, c_int, c_int, c_int, c_int, c_int,
            *const c_void, Address, c_int, c_int, i64, Address, c_int, c_int, i64,
            *const c_void, Address, c_int, c_int, i64, c_int, c_int, c_int,
        ) -> c_int;
    }
}

const ALLOC_FAILED: c_int = 3;
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const DEFAULT_ALGORITHM: c_int = -1;

pub(super) struct Blas {
    driver_major: u32,
    api: OnceLock<Result<Api>>,
    /// One for each stream, so that none shares its workspace.
    handles: Mutex<HashMap<StreamId, Handle>>,
}

fn check(what: &str, result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        ALLOC_FAILED => bail!(ResourceExhausted, "the GPU has no room for cuBLAS's {what}"),
        _ => bail!(Internal, "cuBLAS's {what} failed with status {result}"),
    }
}

impl Blas {
    pub fn new(driver_major: u32) -> Self {
        Self { driver_major, api: OnceLock::new(), handles: Mutex::default() }
    }

    fn api(&self) -> Result<&Api> {
        let (files, wheel): (&[&str], _) = match self.driver_major {
            12 => (&["libcublas.so.12"], "nvidia-cublas-cu12"),
            _ => (&["libcublas.so.13", "libcublas.so.12"], "nvidia-cublas"),
        };
        // SAFETY: the library is NVIDIA's, and the declarations repeat those of `cublas_v2.h`.
        let load = || unsafe { Library::find(files, wheel, |library| Api::resolve(&library)) };
        self.api.get_or_init(load).as_ref().map_err(Status::clone)
    }

    fn handle(&self, api: &Api, stream: StreamId) -> Result<Handle> {
        let mut handles = self.handles.lock();
        let vacant = match handles.entry(stream) {
            Entry::Occupied(known) => return Ok(*known.get()),
            Entry::Vacant(vacant) => vacant,
        };
        let mut handle = 0;
        // SAFETY: the card is current, the stream is live, and the handle is used only once it has
        // been made.
        unsafe {
            check("set-up", (api.cublasCreate_v2)(&mut handle))?;
            check("set-up", (api.cublasSetStream_v2)(handle, stream.0))?;
            check("set-up", (api.cublasSetMathMode)(handle, DISALLOW_REDUCED_PRECISION_REDUCTION))?;
        }
        Ok(*vacant.insert(handle))
    }

    pub fn forget(&self, stream: StreamId) {
        let handle = self.handles.lock().remove(&stream);
        if let Some((handle, Ok(api))) = handle.zip(self.api.get()) {
            // SAFETY: the handle is live, and nobody else has it now.
            unsafe { (api.cublasDestroy_v2)(handle) };
        }
    }

    /// The caller holds the stream's lock, and has made the card current.
    pub fn gemm(
        &self,
        stream: StreamId,
        dtype: DType,
        product: &MatMul,
        [c, a, b]: [Address; 3],
    ) -> Result<()> {
        let api = self.api()?;
        let handle = self.handle(api, stream)?;
        let single = [1.0f32, 0.0];
        let double = [1.0f64, 0.0];
        let (compute, [one, zero]) = match dtype {
            DType::F64 => (COMPUTE_64F, double.each_ref().map(|factor| from_ref(factor).cast())),
            _ => (COMPUTE_32F, single.each_ref().map(|factor| from_ref(factor).cast())),
        };
        let data = match dtype {
            DType::F32 => 0,
            DType::F64 => 1,
            DType::F16 => 2,
            _ => 14,
        };
        let [batch, m, n, k] =
            [product.batch, product.m, product.n, product.k].map(|size| size as c_int);
        let [flip_a, flip_b] = product.transposed;
        let [[a_step, ..], [b_step, ..]] = product.strides();
        let a_lead = if flip_a { m } else { k };
        let b_lead = if flip_b { k } else { n };
        // cuBLAS is column-major, so it is asked for the transpose: b's by a's.
        // SAFETY: `Gpu::matmul` has checked the operands against these sizes, and the factors
        // outlive the call.
        #[rustfmt::skip]
        let result = unsafe {
            (api.cublasGemmStridedBatchedEx)(
                handle, flip_b.into(), flip_a.into(), n, m, k,
                one, b, data, b_lead, b_step as i64, a, data, a_lead, a_step as i64,
                zero, c, data, n, i64::from(m) * i64::from(n), batch, compute, DEFAULT_ALGORITHM,
            )
        };
        check("matrix product", result)
    }
}
