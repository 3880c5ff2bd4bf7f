//! Errors and signals, on their way to Python.

use std::cell::RefCell;
use std::time::Duration;

use pyo3::prelude::*;
use rondel_status::{Result, Status, status};

pyo3::import_exception!(rondel._error, Error);

/// How often a wait lets Python's signal handlers run.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// What a signal handler raised during this thread's call, such as `KeyboardInterrupt`.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs the handlers of pending signals. If one raises, so does the call that [`detached`] is
/// making.
pub fn check_signals() -> Result<()> {
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(())).map_err(|raised| {
        RAISED.set(Some(raised));
        status!(Cancelled, "it was interrupted")
    })
}

/// Does `work` without the GIL.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(work);
    RAISED.take().map_or_else(|| outcome.map_err(raise), Err)
}

pub fn raise(status: Status) -> PyErr {
    Error::new_err((status.code().to_string(), status.message().to_owned()))
}
