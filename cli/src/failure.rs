//! How a command ends, and how it writes to a terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use rondel_status::Status;

/// Why a command did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// The work failed: status 1.
    Status(Status),
    /// The call was wrong: status 2, as for clap's own errors.
    Usage(String),
    /// The user interrupted it: status 130, as shells expect.
    Interrupted(String),
    /// A launched job failed: its own status.
    Job(String, u8),
    /// This process, or another of its job, has said why.
    Reported(ExitCode),
    /// Whoever read the output has had enough, as `head` does: status 0.
    OutputClosed,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let (text, code) = match self {
            Self::Status(status) => (format!("error: {status}"), 1),
            Self::Usage(text) => {
                (format!("error: {text}\n\nFor more information, try '--help'."), 2)
            }
            Self::Interrupted(text) => (text, 130),
            Self::Job(text, code) => (format!("error: {text}"), code),
            Self::Reported(code) => return code,
            Self::OutputClosed => return ExitCode::SUCCESS,
        };
        note(text);
        ExitCode::from(code)
    }
}

/// Writes a line to standard output.
pub fn print(line: impl Display) -> Outcome {
    writeln!(io::stdout().lock(), "{}", harmless(line)).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Status::from(error).context("standard output").into(),
    })
}

/// Writes a line to standard error, if that is open.
pub fn note(line: impl Display) {
    _ = writeln!(io::stderr().lock(), "{}", harmless(line));
}

/// `1 node`, `2 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Names come from files, and must not be able to steer a terminal.
pub fn harmless(text: impl Display) -> String {
    let text = text.to_string();
    let is_unsafe = |c: char| c.is_control() && c != '\n' && c != '\t';
    if !text.contains(is_unsafe) {
        return text;
    }
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_debug().to_string() } else { c.into() })
        .collect()
}
