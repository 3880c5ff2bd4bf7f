//! One test program, since each costs a link.

mod conformance;
mod equivalence;
mod memory;
mod outfeed;
mod scale;
mod gpu;
mod gpu_collectives;
mod processes;
