//! MPItrampoline looks for its library once, when jaxlib is imported. Programs have done that by the time
//! they choose their collectives. jaxlib does not export the loader, but its symbol table says where it is.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol};
use rondel_status::{Result, status};

/// Makes the MPItrampoline in a loaded library of `folder` take what `MPITRAMPOLINE_LIB` names now.
///
/// # Safety
/// No MPI function may be running, and no thread may be changing the environment.
pub unsafe fn reload(folder: &Path) -> Result<()> {
    let folder = folder.canonicalize()?;
    for (path, base) in loaded_libraries() {
        if !path.canonicalize().is_ok_and(|path| path.starts_with(&folder)) {
            continue;
        }
        // SAFETY: the process runs this file's code, and so relies already on its not being changed.
        let bytes = unsafe { memmap2::Mmap::map(&File::open(&path)?) }?;
        let Ok(library) = object::File::parse(&*bytes) else { continue };
        let find = |name| Some(base + library.symbol_by_name(name)?.address() as usize);
        if let Some(has_run) = find("did_init_mpitrampoline")
            && let Some(loader) = find("mpitrampoline_init")
        {
            // SAFETY: these are the loader's own flag, a C `bool`, and its function of no arguments.
            unsafe {
                std::ptr::with_exposed_provenance_mut::<bool>(has_run).write(false);
                let loader = std::ptr::with_exposed_provenance::<c_void>(loader);
                std::mem::transmute::<*const c_void, extern "C" fn()>(loader)();
            }
            return Ok(());
        }
    }
    Err(status!(NotFound, "the libraries in {} do not show their MPI loader", folder.display()))
}

/// Each with the address at which it is loaded.
#[cfg(target_os = "linux")]
fn loaded_libraries() -> Vec<(PathBuf, usize)> {
    unsafe extern "C" fn note(
        library: *mut libc::dl_phdr_info,
        _: usize,
        all: *mut c_void,
    ) -> c_int {
        // SAFETY: the C library gives a valid record, and `all` is the vector below.
        unsafe {
            let name = std::ffi::OsStr::from_bytes(CStr::from_ptr((*library).dlpi_name).to_bytes());
            let all = &mut *all.cast::<Vec<(PathBuf, usize)>>();
            all.push((name.into(), (*library).dlpi_addr as usize));
        }
        0
    }
    let mut all = Vec::new();
    // SAFETY: the callback only adds to the vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

#[cfg(not(target_os = "linux"))]
fn loaded_libraries() -> Vec<(PathBuf, usize)> {
    Vec::new()
}
