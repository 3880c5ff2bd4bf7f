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
    /// A signal ended it, and calls for this status.
    Interrupted(String, u8),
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
    pub fn of_standard_output(error: Status) -> Self {
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
        match cause.map(io::Error::kind) {
            Some(io::ErrorKind::BrokenPipe) => Self::OutputClosed,
            _ => error.context("standard output").into(),
        }
    }

    /// Says on standard error why the command failed.
    pub fn report(&self) {
        match self {
            Self::Status(status) => note(format_args!("error: {status}")),
            Self::Usage(text) => {
                note(format_args!("error: {text}\n\nFor more information, try '--help'."));
            }
            Self::Interrupted(text, _) => note(text),
            Self::Job(text, _) => note(format_args!("error: {text}")),
            Self::Reported(_) | Self::OutputClosed => {}
        }
    }

    pub fn exit_code(&self) -> ExitCode {
        match *self {
            Self::Status(_) => ExitCode::FAILURE,
            Self::Usage(_) => ExitCode::from(2),
            Self::Interrupted(_, status) | Self::Job(_, status) => ExitCode::from(status),
            Self::Reported(code) => code,
            Self::OutputClosed => ExitCode::SUCCESS,
        }
    }
}

/// Writes a line to standard output.
pub fn print(line: impl Display) -> Outcome {
    let written = writeln!(io::stdout().lock(), "{}", harmless(line));
    written.map_err(|error| Failure::of_standard_output(error.into()))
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
