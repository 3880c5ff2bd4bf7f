//! Finding NVIDIA's shared libraries where they are really installed.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, OsStr, OsString, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rondel_status::{Result, status};

/// A loaded shared library. It is never unloaded, since NVIDIA's leave threads and exit handlers
/// behind.
#[derive(Debug)]
pub struct Library {
    library: ManuallyDrop<libloading::Library>,
    path: PathBuf,
}

impl Library {
    /// Loads each of `files` that is found, until `accept` takes one. `wheel` is the PyPI package
    /// that the error suggests.
    ///
    /// For each name it looks in `RONDEL_CUDA_PATH`, where the system's loader does, in the wheels
    /// of the active Python environment and of those on `PATH`, and in the CUDA toolkit.
    ///
    /// # Safety
    /// Loading runs a library's initialisers, which must be safe to run on any thread. NVIDIA's are.
    pub unsafe fn find<T>(
        files: &[&str],
        wheel: &str,
        accept: impl Fn(Self) -> Result<T>,
    ) -> Result<T> {
        let (chosen, usual) = folders(&|name| env::var_os(name));
        let within = |folders: &[PathBuf], file: &str| -> Vec<PathBuf> {
            folders.iter().map(|folder| folder.join(file)).filter(|path| path.is_file()).collect()
        };
        let first = files.iter().flat_map(|file| within(&chosen, file));
        let rest = files
            .iter()
            .flat_map(|file| [PathBuf::from(file)].into_iter().chain(within(&usual, file)));
        let mut broken = String::new();
        for path in first.chain(rest) {
            // SAFETY: the caller vouches for the files.
            match unsafe { Self::load(&path) } {
                Ok(library) => match accept(library) {
                    Ok(accepted) => return Ok(accepted),
                    Err(error) => broken = format!(" ({}: {})", path.display(), error.message()),
                },
                Err(error) if path.is_absolute() => broken = format!(" ({})", error.message()),
                Err(_) => {}
            }
        }
        Err(status!(
            FailedPrecondition,
            "cannot load {}{broken}: run `pip install {wheel}`, or set RONDEL_CUDA_PATH to its folder",
            files.join(" or ")
        ))
    }

    /// Loads a path, or a name that the system's loader knows.
    ///
    /// # Safety
    /// As for [`find`](Self::find).
    pub(crate) unsafe fn load(path: &Path) -> Result<Self> {
        // SAFETY: the caller vouches for the file.
        let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error)
                .map_or_else(|| error.to_string(), ToString::to_string);
            status!(FailedPrecondition, "{cause}")
        })?;
        Ok(Self { library: ManuallyDrop::new(library), path: path.into() })
    }

    /// The path or the name that it was loaded by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file that a function of the library is in, wherever the system's loader has found it.
    pub fn file_with(&self, function: &str) -> Option<PathBuf> {
        // SAFETY: the pointer is never called. `dladdr` fills in `found`, whose name is null or
        // lives as long as the library.
        unsafe {
            let address = self.function::<*const c_void>(function).ok()?;
            let mut found = std::mem::zeroed::<libc::Dl_info>();
            let has_name = libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null();
            has_name.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
        }
    }

    /// A function, which stays valid for as long as the process runs.
    ///
    /// # Safety
    /// `F` must be the function's pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        let path = self.path.display();
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| status!(FailedPrecondition, "{path} is too old: it lacks {name}"))
    }
}

/// Declares a struct of a library's functions, all of which its `resolve` looks up at once.
#[doc(hidden)]
#[macro_export]
macro_rules! functions {
    ($visibility:vis struct $table:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $table { $($visibility $name: unsafe extern "C" fn($($argument),*) -> $result),* }

        impl $table {
            /// # Safety
            /// Each declaration must repeat the one in the header of `library`.
            unsafe fn resolve(library: &$crate::Library) -> rondel_status::Result<Self> {
                // SAFETY: the caller vouches for the types.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?),* }) }
            }
        }
    };
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = wanted.map(|entry| entry.path()).collect();
    paths.sort_unstable_by(|a, b| b.cmp(a)); // Newer versions first.
    paths
}

/// The folders that the user chose, and those where installers put libraries.
pub(crate) fn folders(variable: &dyn Fn(&str) -> Option<OsString>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let list = |name: &str| -> Vec<PathBuf> {
        variable(name)
            .iter()
            .flat_map(env::split_paths)
            .filter(|path| !path.as_os_str().is_empty())
            .collect()
    };
    let wheels = |site: &Path| {
        children(&site.join("nvidia"), "").into_iter().map(|package| package.join("lib"))
    };
    let under = |prefix: PathBuf| {
        let pythons = children(&prefix.join("lib"), "python3").into_iter();
        let sites = pythons
            .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
        let sites: Vec<_> = sites.chain([prefix.clone()]).collect();
        sites
            .iter()
            .flat_map(|site| wheels(site))
            .chain([prefix.join("lib64"), prefix.join("lib")])
            .collect::<Vec<_>>()
    };
    let chosen = list("RONDEL_CUDA_PATH")
        .into_iter()
        .flat_map(|path| [path.clone()].into_iter().chain(under(path)));

    let mut prefixes: Vec<_> =
        ["VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH"].into_iter().flat_map(list).collect();
    prefixes.extend(
        list("PATH")
            .iter()
            .filter(|bin| bin.is_absolute())
            .filter_map(|bin| Some(bin.parent()?.into())),
    );
    for home in list("HOME") {
        prefixes.push(home.join(".local"));
        prefixes.extend(children(&home.join(".pyenv/versions"), ""));
    }
    prefixes.extend(["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(list));
    prefixes.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    prefixes.extend(children(Path::new("/usr/local"), "cuda-"));
    (chosen.collect(), prefixes.into_iter().flat_map(under).collect())
}
