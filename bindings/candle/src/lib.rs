//! Collectives on candle's CPU tensors, and data-parallel training on top of them.
//!
//! ```
//! use candle_core::{Device, Var};
//! use rondel_candle::{DataParallel, Group};
//!
//! // Under `rondel launch`, mpirun, torchrun or srun this joins the job. Alone, it is a group of one.
//! let mut group = Group::from_env()?;
//! let weight = Var::randn(0f32, 1.0, 3, &Device::Cpu)?;
//! let mut parallel = DataParallel::new(&mut group, [("weight", weight.clone())])?;
//!
//! let mut gradients = weight.sqr()?.sum_all()?.backward()?;
//! parallel.average_gradients(&mut group, &mut gradients)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every function returns candle's error. If it fails on one rank, it fails the group, so that no
//! other rank is left waiting; [`GroupHandle::failure`](rondel_collectives::GroupHandle::failure)
//! then has the code and the first cause.
#![forbid(unsafe_code)]

mod calls;
mod elements;
mod parallel;

pub use calls::{all_gather, all_reduce, all_to_all, broadcast, reduce, reduce_scatter};
pub use parallel::DataParallel;
pub use rondel_collectives::{self, Group, ReduceOp};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
