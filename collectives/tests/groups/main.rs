//! Groups as their users see them, on every transport.
#![cfg(not(rondel_loom))]

mod concurrency;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod faults;
#[allow(unsafe_code)]
mod forks;
mod harness;
mod heartbeats;
mod regroup;
#[cfg(target_os = "linux")]
mod resources;
mod values;
