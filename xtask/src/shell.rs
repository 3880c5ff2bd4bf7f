//! Running programs.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// Cargo's folder of build outputs.
pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Where programs from elsewhere are installed.
pub fn tools_folder() -> PathBuf {
    std::env::var_os("RONDEL_TOOLS").map_or_else(|| target().join("tools"), PathBuf::from)
}

/// A command that runs in the workspace's folder.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root()).stdin(Stdio::null());
    // `cargo run` sets these for this program. Build scripts that watch them would run again at
    // each change of caller.
    let inherited = std::env::vars().map(|(name, _)| name);
    for name in inherited
        .filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        command.env_remove(name);
    }
    command
}

/// A command with a network of its own, which has only loopback. It is for programs that listen on
/// every interface with no authentication, as TensorFlow's servers and torchrun do.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    static IS_POSSIBLE: LazyLock<bool> = LazyLock::new(|| {
        let is_possible = in_new_network("true").read().is_ok();
        if !is_possible {
            eprintln!("warning: no network namespace can be made, so servers listen on the host");
        }
        is_possible
    });
    if *IS_POSSIBLE { in_new_network(program) } else { command(program) }
}

fn in_new_network(program: impl AsRef<OsStr>) -> Command {
    let script = r#"ip link set lo up && exec "$@""#;
    let mut unshare = command("unshare");
    unshare.args(["--map-root-user", "--net", "sh", "-c", script, "sh"]).arg(program);
    unshare
}

/// Makes a folder among the build outputs, or empties it.
pub fn empty_folder(name: &str) -> Result<PathBuf> {
    let folder = target().join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// The files that match a pattern and that git does not ignore, from the workspace's folder.
pub fn tracked_files(pattern: &str) -> Result<Vec<String>> {
    let options = ["ls-files", "--cached", "--others", "--exclude-standard", "-z", pattern];
    let listed = command("git").args(options).read()?;
    let files = listed.split_terminator('\0').filter(|file| root().join(file).exists());
    Ok(files.map(String::from).collect())
}

pub fn cargo<'a>(args: impl IntoIterator<Item = &'a str>) -> Command {
    let mut cargo = command(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(args);
    cargo
}

/// Builds `rondel` as the tests do, and returns its path. `cargo build` would choose other
/// features, and build again.
pub fn debug_binary() -> Result<PathBuf> {
    cargo(["test", "--workspace", "--test", "command", "--no-run"]).run()?;
    Ok(target().join("debug/rondel"))
}

/// Builds `rondel` for speed, and returns its path.
pub fn release_binary() -> Result<PathBuf> {
    cargo(["build", "--release", "--package", "rondel"]).run()?;
    Ok(target().join("release/rondel"))
}

/// Ways to run a command that fail unless it succeeds.
pub trait Run {
    /// Shows the command, and lets its output through.
    fn run(&mut self) -> Result<()>;

    /// Returns its standard output. Its standard error is shown only if it fails.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        eprintln!("$ {}", line(self));
        let status = self.status().with_context(|| format!("cannot start {}", line(self)))?;
        ensure!(status.success(), "`{}` failed: {status}", line(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start {}", line(self)))?;
        ensure!(
            output.status.success(),
            "`{}` failed: {}\n{}",
            line(self),
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn line(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    [program]
        .into_iter()
        .chain(command.get_args())
        .map(OsStr::to_string_lossy)
        .collect::<Vec<_>>()
        .join(" ")
}
