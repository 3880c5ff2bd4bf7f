//! The `rondel` command, as a user calls it.

mod folder;
mod graphs;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod processes;
mod results;
mod resume;
mod run;
#[cfg(target_os = "linux")]
mod signals;
