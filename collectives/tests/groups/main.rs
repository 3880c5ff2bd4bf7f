//! Groups as their users see them, on every transport.
#![cfg(not(rondel_loom))]

mod concurrency;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod faults;
mod harness;
mod heartbeats;
#[cfg(target_os = "linux")]
mod resources;
mod values;
