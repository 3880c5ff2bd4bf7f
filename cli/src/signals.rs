//! The signals that ask a command to end.

use std::time::{Duration, Instant};

use rondel_status::{Result, ResultExt};
pub use rustix::process::Signal;
use signal_hook::iterator::Signals;

/// Ctrl-C, a supervisor's request, and the loss of the terminal.
pub const ENDING: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];

/// One request often arrives twice: `timeout` signals its child and then the child's group, and a
/// scheduler signals both a rank and the launcher that passes signals on.
const ECHO: Duration = Duration::from_millis(300);

/// Calls `handle`, on a thread of its own, for each request to end. A signal that was ignored when
/// the command started, as `nohup` arranges, stays ignored.
pub fn watch(signals: &[Signal], mut handle: impl FnMut(Signal) + Send + 'static) -> Result<()> {
    let heeded =
        signals.iter().filter(|&&signal| !is_ignored(signal)).map(|signal| signal.as_raw());
    let mut arrivals = Signals::new(heeded).context(|| "watching for signals")?;
    let listen = move || {
        let mut last_request: Option<Instant> = None;
        for signal in arrivals.forever().filter_map(Signal::from_named_raw) {
            if last_request.is_none_or(|last| last.elapsed() > ECHO) {
                last_request = Some(Instant::now());
                handle(signal);
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(listen)?;
    Ok(())
}

/// The exit status by which shells tell that a signal ended a command.
pub fn exit_status(signal: i32) -> u8 {
    (128 + signal) as u8
}

#[allow(unsafe_code)]
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. With no new action, the call only fills in `current`.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
