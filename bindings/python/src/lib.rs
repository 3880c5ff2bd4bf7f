//! `rondel._native`. The package's Python half gives it its public face; `_native.pyi` has the
//! types.

mod errors;
mod group;
#[allow(unsafe_code)]
mod jax;
mod matching;
#[allow(unsafe_code)]
mod memory;
mod messages;
mod session;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        group::{Group, Join},
        jax::{join_for_jax, reload_mpi},
        messages::Transfer,
        session::Session,
    };
}
