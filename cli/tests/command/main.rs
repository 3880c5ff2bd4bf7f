//! The `rondel` command, as a user calls it.

mod data;
mod folder;
#[cfg(target_os = "linux")]
mod gpus;
mod graphs;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod processes;
#[cfg(target_os = "linux")]
mod replicas;
mod results;
mod resume;
mod run;
#[cfg(target_os = "linux")]
mod signals;
