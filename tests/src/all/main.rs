//! One test program, since each costs a link.

mod arbitrary;
mod conformance;
mod deadlock;
mod equivalence;
mod gpu;
mod gpu_collectives;
mod gpu_jobs;
mod listing;
mod memory;
mod mutation;
mod outfeed;
mod processes;
mod replicas;
mod rewrites;
mod scale;
mod tables;
