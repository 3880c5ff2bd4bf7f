//! One test program, since each costs a link.

mod conformance;
mod deadlock;
mod equivalence;
mod gpu;
mod gpu_collectives;
mod memory;
mod mutation;
mod outfeed;
mod processes;
mod scale;
