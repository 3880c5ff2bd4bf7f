//! A scratch folder in which commands run.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rondel_graph::GraphBuilder;
use rondel_tensor::Tensor;
use rustix::process::{Pid, Signal, kill_process};

pub const RONDEL: &str = env!("CARGO_BIN_EXE_rondel");

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The path of a file among the conformance cases.
pub fn case(name: &str) -> String {
    root().join("tests/conformance/cases").join(name).display().to_string()
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is split at spaces, and `GRAPH` in it stands for `graph`.
    pub fn command(&self, line: &str, graph: &str) -> Command {
        let mut command = Command::new(RONDEL);
        command.args(line.split(' ').map(|word| word.replace("GRAPH", graph)));
        command.current_dir(self.0.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The tests themselves may run under `nohup`, or in the background of a script.
        for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
            start_with(&mut command, signal, libc::SIG_DFL);
        }
        command
    }

    pub fn run(&self, line: &str) -> Ended {
        self.command(line, "").output().unwrap().into()
    }

    /// Returns the standard output.
    pub fn succeeds(&self, line: &str, graph: &str) -> String {
        let ended = Ended::from(self.command(line, graph).output().unwrap());
        assert_eq!(ended.status, Some(0), "{line}: {}", ended.stderr);
        ended.stdout
    }

    /// Returns the standard error.
    pub fn fails(&self, line: &str, graph: &str, status: i32) -> String {
        let ended = Ended::from(self.command(line, graph).output().unwrap());
        assert_eq!(ended.status, Some(status), "{line}: {ended:?}");
        ended.stderr
    }

    /// Starts a process for each line, as Open MPI would, which names a job and gives no address.
    pub fn start_job(&self, lines: &[&str], graph: &str) -> Vec<Running> {
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test-{}-{}", std::process::id(), JOBS.fetch_add(1, Relaxed));
        let size = lines.len().to_string();
        let mut ranks = Vec::new();
        for (rank, line) in lines.iter().enumerate() {
            let mut command = self.command(line, graph);
            command.env("PMIX_NAMESPACE", &name);
            command.env("OMPI_COMM_WORLD_RANK", rank.to_string());
            command.env("OMPI_COMM_WORLD_SIZE", &size);
            command.env("OMPI_COMM_WORLD_LOCAL_SIZE", &size);
            ranks.push(Running::start(&mut command));
        }
        ranks
    }

    pub fn run_job(&self, lines: &[&str], graph: &str) -> Vec<Ended> {
        self.start_job(lines, graph).into_iter().map(Running::finish).collect()
    }

    pub fn write(&self, name: impl AsRef<Path>, builder: GraphBuilder) {
        let bytes = rondel_formats::encode_graph(&builder.finish()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn write_array(&self, name: impl AsRef<Path>, array: impl Into<Tensor>) {
        rondel_npy::write(self.path(name), &array.into()).unwrap();
    }
}

/// Sets how the command treats `signal` when it starts.
#[allow(unsafe_code)]
pub fn start_with(command: &mut Command, signal: Signal, disposition: libc::sighandler_t) {
    assert!([libc::SIG_DFL, libc::SIG_IGN].contains(&disposition));
    // SAFETY: `signal` may be called between fork and exec, and neither disposition is a function.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal.as_raw(), disposition);
            Ok(())
        });
    }
}

/// A command that has been started. A test that fails kills it.
pub struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout }
    }

    /// Reads the standard output up to a line that contains `part`, and returns that line.
    pub fn await_line(&mut self, part: &str) -> String {
        let line = (&mut self.stdout).lines().map(Result::unwrap).find(|line| line.contains(part));
        line.unwrap_or_else(|| panic!("no line has '{part}': {}", self.read_stderr()))
    }

    pub fn await_error_line(&mut self, part: &str) {
        // A larger buffer could swallow later lines.
        let stderr = BufReader::with_capacity(1, self.child.stderr.as_mut().unwrap());
        assert!(stderr.lines().any(|line| line.unwrap().contains(part)), "no line has '{part}'");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// A field of `/proc/PID/status`, without its unit.
    #[cfg(target_os = "linux")]
    pub fn status_field(&self, name: &str) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().to_owned()
    }

    pub fn finish(mut self) -> Ended {
        let stdout = std::io::read_to_string(&mut self.stdout).unwrap();
        let stderr = self.read_stderr();
        Ended { status: self.child.wait().unwrap().code(), stdout, stderr }
    }

    fn read_stderr(&mut self) -> String {
        let mut text = String::new();
        self.child.stderr.as_mut().unwrap().read_to_string(&mut text).unwrap();
        text
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[derive(Debug, PartialEq)]
pub struct Ended {
    /// None if a signal killed the command.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    pub fn silently(status: i32) -> Self {
        Self { status: Some(status), stdout: String::new(), stderr: String::new() }
    }
}

impl From<Output> for Ended {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected '{part}' in: {text}");
}
