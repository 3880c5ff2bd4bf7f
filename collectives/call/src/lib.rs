//! The vocabulary of collectives, for groups of ranks, for graphs and for NCCL alike.
//!
//! ```
//! use rondel_collective_call::{Algorithm, Call, Kind, ReduceOp};
//!
//! let call = Call::of::<f32>(Kind::AllReduce, 8).op(ReduceOp::Sum, Algorithm::Auto);
//! assert_eq!(Call::from_words(call.words()).to_string(), "all_reduce(f32[8], Sum)");
//! ```
#![forbid(unsafe_code)]

mod call;
mod collective;
mod reduction;

pub use call::{Call, Kind};
pub use collective::Collective;
pub use reduction::{Algorithm, Arithmetic, ReduceOp};
