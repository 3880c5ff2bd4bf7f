//! What `rondel.jax` needs. Linking `rondel-jax` makes this module itself the MPI library that jaxlib
//! loads.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use rondel_collectives::{Group, Join};
use rondel_status::{bail, status};

use crate::errors::{check_signals, detached, raise};

/// Joins the launcher's job. Before the first collective, `problem` gets its size, and returns what is
/// wrong or `None`.
#[pyfunction]
pub fn join_for_jax(py: Python<'_>, problem: Py<PyAny>) -> PyResult<()> {
    let mut group =
        detached(py, || Group::join(Join::from_env()?.interrupt(Arc::new(check_signals))))?;
    // XLA's threads make the calls, and signals reach only Python's main thread.
    group.set_interrupt(None);
    let size = group.size();
    rondel_jax::install(group, move || {
        let problem =
            Python::attach(|py| problem.call1(py, (size,))?.extract::<Option<String>>(py));
        match problem.map_err(|error| status!(Internal, "{error}"))? {
            Some(problem) => bail!(FailedPrecondition, "{problem}"),
            None => Ok(()),
        }
    });
    Ok(())
}

/// Makes the jaxlib in `folder` load the library that `MPITRAMPOLINE_LIB` names now.
#[pyfunction]
pub fn reload_mpi(folder: PathBuf) -> PyResult<()> {
    // SAFETY: the caller has checked that JAX has no backend yet, so it makes no MPI call. Python
    // changes the environment only with the GIL, which this holds.
    unsafe { rondel_jax::reload(&folder) }.map_err(raise)
}
