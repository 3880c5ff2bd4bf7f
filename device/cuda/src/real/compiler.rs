//! Compiling the kernels, through NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::fmt;
use std::ptr::null;

use rondel_status::{Result, ensure, status};
use rondel_tensor::DType;

use crate::command::{KERNEL_TYPES, source};
use crate::{Library, functions};

type Program = usize;

functions! {
    struct Api {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcCreateProgram(
            *mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char,
        ) -> c_int;
        fn nvrtcDestroyProgram(*mut Program) -> c_int;
        fn nvrtcCompileProgram(Program, c_int, *const *const c_char) -> c_int;
        fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Program, *mut u8) -> c_int;
        fn nvrtcGetPTXSize(Program, *mut usize) -> c_int;
        fn nvrtcGetPTX(Program, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    }
}

/// The functions that give the size of one of a program's outputs, and the output.
type Output = (
    unsafe extern "C" fn(Program, *mut usize) -> c_int,
    unsafe extern "C" fn(Program, *mut u8) -> c_int,
);

/// NVRTC, which needs neither a GPU nor a driver. A device uses it by itself; this is for checking
/// the kernels.
pub struct Compiler {
    api: Api,
    architectures: Vec<u32>,
}

impl Compiler {
    /// The types that kernels are compiled for.
    pub const TYPES: &[DType] = &KERNEL_TYPES;

    /// Loads the newest NVRTC that is installed.
    pub fn open() -> Result<Self> {
        Self::for_card(u32::MAX, u32::MAX)
    }

    /// Loads the newest NVRTC that serves a card of this architecture, under a driver for this
    /// major version of CUDA.
    pub fn for_card(driver: u32, architecture: u32) -> Result<Self> {
        // A driver cannot load what a later major version compiles, and 13 has dropped Volta.
        let (files, wheel): (&[&str], _) = if driver < 13 || architecture < 75 {
            (&["libnvrtc.so.12"], "nvidia-cuda-nvrtc-cu12")
        } else {
            (&["libnvrtc.so.13", "libnvrtc.so.12"], "nvidia-cuda-nvrtc")
        };
        // SAFETY: the library is NVIDIA's.
        unsafe { Library::find(files, wheel, |library| Self::new(&library)) }
    }

    fn new(library: &Library) -> Result<Self> {
        // SAFETY: the declarations repeat those of `nvrtc.h`.
        let api = unsafe { Api::resolve(library) }?;
        let mut major = 0;
        let mut minor = 0;
        let mut count = 0;
        // SAFETY: each call writes what its pointers have room for.
        let architectures = unsafe {
            (api.nvrtcVersion)(&mut major, &mut minor);
            (api.nvrtcGetNumSupportedArchs)(&mut count);
            let mut architectures = vec![0u32; count as usize];
            (api.nvrtcGetSupportedArchs)(architectures.as_mut_ptr().cast());
            architectures
        };
        // NVRTC asks for this by name, and finds it outside the loader's path only if it is loaded
        // already.
        let builtins =
            library.path().with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: the library is NVIDIA's.
        let _compiling_reports_its_absence = unsafe { Library::load(&builtins) };
        Ok(Self { api, architectures })
    }

    /// The architectures that it compiles for, in ascending order: 90 is compute capability 9.0.
    pub fn architectures(&self) -> &[u32] {
        &self.architectures
    }

    /// The PTX of all kernels for one of the [`TYPES`](Self::TYPES).
    pub fn ptx(&self, dtype: DType, architecture: u32) -> Result<String> {
        let ptx = self.compile(
            dtype,
            "compute",
            architecture,
            (self.api.nvrtcGetPTXSize, self.api.nvrtcGetPTX),
        )?;
        Ok(String::from_utf8_lossy(&ptx).trim_end_matches('\0').into())
    }

    /// What a card loads: machine code, since an older driver may refuse newer PTX, or PTX for a
    /// card that is newer than NVRTC.
    pub fn image(&self, dtype: DType, architecture: u32) -> Result<Vec<u8>> {
        match self.architectures.iter().copied().filter(|&known| known <= architecture).max() {
            Some(known) if known == architecture => self.compile(
                dtype,
                "sm",
                known,
                (self.api.nvrtcGetCUBINSize, self.api.nvrtcGetCUBIN),
            ),
            Some(older) => Ok((self.ptx(dtype, older)? + "\0").into_bytes()),
            None => Err(status!(
                FailedPrecondition,
                "this NVRTC is too new for sm_{architecture}: install CUDA 12's"
            )),
        }
    }

    fn compile(
        &self,
        dtype: DType,
        target: &str,
        architecture: u32,
        output: Output,
    ) -> Result<Vec<u8>> {
        ensure!(KERNEL_TYPES.contains(&dtype), InvalidArgument, "there are no kernels for {dtype}");
        let text = |text: String| CString::new(text).expect("our own text holds no NUL");
        let source = text(source(dtype));
        let target = text(format!("--gpu-architecture={target}_{architecture}"));
        let api = &self.api;
        let options = [target.as_ptr(), c"--std=c++17".as_ptr()];
        let mut program = 0;
        // SAFETY: the strings outlive the program, and each output gets a buffer of the size that
        // NVRTC asks for.
        unsafe {
            let created = (api.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                c"rondel.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            ensure!(created == 0, Internal, "NVRTC failed to start, with status {created}");
            let compiled =
                (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) == 0;
            let (size_of, read) = if compiled {
                output
            } else {
                (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
            };
            let mut size = 0;
            size_of(program, &mut size);
            let mut bytes = vec![0; size.max(1)];
            read(program, bytes.as_mut_ptr());
            (api.nvrtcDestroyProgram)(&mut program);
            let log = || String::from_utf8_lossy(&bytes).trim_end_matches(['\0', '\n']).to_owned();
            ensure!(compiled, Internal, "NVRTC cannot compile the kernels for {dtype}: {}", log());
            Ok(bytes)
        }
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler")
            .field("architectures", &self.architectures)
            .finish_non_exhaustive()
    }
}
