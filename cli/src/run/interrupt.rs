//! What signals do to a run.
//!
//! Each signal takes the run one stage further. Only a run that has steps to save starts at the
//! first stage:
//!
//! 1. It stops after the current step, saves and exits.
//! 2. The step or the save is cancelled.
//! 3. It exits without waiting for running kernels.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rondel_status::{Result, status};
use rondel_sync::CancelToken;

use crate::failure::note;
use crate::signals;

#[derive(Default)]
pub struct Interrupt {
    token: CancelToken,
    /// The exit status that the first signal calls for.
    status: OnceLock<u8>,
    waits_for_save: AtomicBool,
}

impl Interrupt {
    pub fn watch() -> Result<Arc<Self>> {
        let interrupt = Arc::new(Self::default());
        let handle = interrupt.clone();
        signals::watch(&signals::ENDING, move |signal| {
            handle.escalate(signals::exit_status(signal.as_raw()));
        })?;
        Ok(interrupt)
    }

    fn escalate(&self, status: u8) {
        if self.status.set(status).is_ok() && self.waits_for_save.load(Relaxed) {
            if std::io::stderr().is_terminal() {
                note("\nnote: saving after this step; another Ctrl-C gives that up");
            }
        } else if !self.token.cancel(status!(Cancelled, "interrupted")) {
            std::process::exit(status.into());
        }
    }

    /// From now on, the first signal cancels nothing, and only shows in [`status`](Self::status).
    pub fn wait_for_save(&self) {
        self.waits_for_save.store(true, Relaxed);
    }

    /// It is cancelled at the second stage.
    pub fn token(&self) -> &CancelToken {
        &self.token
    }

    /// The exit status, if a signal has come.
    pub fn status(&self) -> Option<u8> {
        self.status.get().copied()
    }
}
