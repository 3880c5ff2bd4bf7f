//! Runs partitions of a graph. It plans once, and a step then touches only indices and counters.
//!
//! The executor interprets control flow, feeds and fetches itself, and knows no other op.
//!
//! ```
//! use rondel_device::Client;
//! use rondel_executor::{Executor, Plan, RunOptions};
//! use rondel_graph::{Graph, GraphBuilder};
//! use rondel_kernel::Step;
//! use rondel_tensor::DType;
//!
//! let mut builder = GraphBuilder::new();
//! let x = builder.op("_Arg").attr("index", 0).attr("T", DType::F32).finish();
//! let taken = builder.op("_Arg").attr("index", 1).attr("T", DType::Bool).finish();
//! let branches = builder.apply("Switch", &[&x, &taken]);
//! for index in 0..2 {
//!     builder.op("_Retval").input(branches.output(index)).attr("index", index).finish();
//! }
//! let graph = Graph::resolve(builder.finish().nodes, &Vec::new())?;
//!
//! let client = Client::builder().build()?;
//! let plan = Plan::new(&graph, client.devices()[0].clone(), |_| unreachable!("no node needs a kernel"))?;
//! let executor = Executor::new(vec![plan], Default::default(), client.pool().clone())?;
//! let fetched = executor.run(Step::builder(1).build(), &[2.5f32.into(), true.into()], RunOptions::default())?;
//! assert_eq!(fetched, [None, Some(2.5f32.into())]); // The branch that was not taken is dead.
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! One thread at a time owns a partition's state, so its counters are plain integers. Threads meet
//! only in the step's scheduler, and share work only when kernels have been measured to be worth it.
//!
//! | Module | Job |
//! |---|---|
//! | `plan` | Turns a graph into flat arrays |
//! | `flow` | Counts the inputs of each node, through branches and loops |
//! | `sequential` | Runs nodes in a fixed order where nothing needs counting |
//! | `registers`, `invocation` | What a node does, in either of those modes |
//! | `partition` | Chooses the next node |
//! | `scheduler` | Gives partitions to threads |
#![forbid(unsafe_code)]

mod collector;
mod cost;
mod flow;
mod invocation;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod options;
mod partition;
mod plan;
mod registers;
mod scheduler;
mod sequential;
mod shared;
#[cfg(test)]
mod test_ops;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod trace;

use std::fmt;
use std::sync::Arc;

pub use collector::{Collector, NodeEvent};
pub use options::{Fetched, RunOptions};
pub use plan::Plan;
use rondel_device::{Done, Pool};
use rondel_kernel::Step;
use rondel_rendezvous::Slots;
use rondel_status::Result;
use rondel_sync::PerThread;
use rondel_tensor::Tensor;
use scheduler::{CallerLocal, Scheduler};
use shared::Shared;

/// The partitions that one process runs for a graph. Any number of steps may run at once.
pub struct Executor {
    shared: Shared,
    by_caller: PerThread<Arc<CallerLocal>>,
}

impl Executor {
    /// An executor for `plans`, which run behind one barrier. `slots` are those that their kernels
    /// [name](rondel_kernel::Kernel::slot).
    pub fn new(plans: Vec<Plan>, slots: Arc<Slots>, pool: Pool) -> Result<Self> {
        Ok(Self { shared: Shared::new(plans, slots, pool)?, by_caller: PerThread::default() })
    }

    /// Runs a step, with this thread taking part. `feeds` are the values of the `_Arg` nodes, by
    /// index.
    ///
    /// The first failure cancels the step, and is returned once every kernel has ended.
    pub fn run(&self, step: Arc<Step>, feeds: &[Tensor], options: RunOptions) -> Result<Fetched> {
        Scheduler::run(self.local(), step, feeds, options)
    }

    /// Like [`run`](Self::run), but returns at once. The step runs on the pool, where `done` is
    /// called.
    pub fn start(
        &self,
        step: Arc<Step>,
        feeds: &[Tensor],
        options: RunOptions,
        done: Done<Fetched>,
    ) {
        Scheduler::start(self.local(), step, feeds, options, done);
    }

    #[inline]
    fn local(&self) -> &Arc<CallerLocal> {
        self.by_caller.get_or(|| Arc::new(CallerLocal::new(self.shared.clone())))
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("plans", &self.shared.plans).finish_non_exhaustive()
    }
}
