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
//! let executor = Executor::new(vec![plan], client.pool().clone())?;
//! let fetched = executor.run(Step::builder(1).build(), &[2.5f32.into(), true.into()], RunOptions::default())?;
//! assert_eq!(fetched, [None, Some(2.5f32.into())]); // The branch that was not taken is dead.
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! One thread at a time owns a partition's state, so its counters are plain integers. Threads meet
//! in one place, the step's crew, and work is shared only when kernels have been measured to be
//! worth it.
#![forbid(unsafe_code)]

mod call;
mod collector;
mod crew;
mod drive;
mod flow;
mod links;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod plan;
mod straight;
#[cfg(test)]
mod test_ops;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use collector::{Collector, NodeEvent};
use crew::{Crew, Part};
pub use plan::Plan;
use rondel_device::{Client, Done, Pool};
use rondel_kernel::Step;
use rondel_status::{Result, ensure};
use rondel_sync::{Mutex, PerThread};
use rondel_tensor::Tensor;

/// The values of a step's `_Retval` nodes, by index. `None` is dead, or belongs to another process.
pub type Fetched = Vec<Option<Tensor>>;

/// The options of one step.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct RunOptions {
    /// Records the timing and memory use of every kernel.
    pub collector: Option<Arc<Collector>>,
    /// Lets [`Executor::start`] begin on the calling thread, if the graph has no loop and its last
    /// step kept the thread that began it for under 100 µs. That saves waking the pool. It never
    /// waits there, but a kernel may take long.
    pub start_here_if_short: bool,
}

/// The partitions that one process runs for a graph. Any number of steps may run at once.
#[derive(Clone)]
pub struct Executor(Arc<Shared>);

struct Shared {
    plans: Arc<[Plan]>,
    pool: Pool,
    fetches: usize,
    has_links: bool,
    lanes: PerThread<Arc<Lane>>,
}

/// What the steps of one calling thread use. Callers on different lanes write to no memory in
/// common.
#[repr(align(128))]
struct Lane {
    plans: Arc<[Plan]>,
    pool: Pool,
    fetches: usize,
    has_links: bool,
    /// The states of finished steps, so that a warm step allocates none.
    spare: Mutex<Vec<Vec<Part>>>,
    /// For [`RunOptions::start_here_if_short`]. It only steers scheduling, so loom need not see it.
    starts_quickly: AtomicBool,
}

impl Executor {
    /// An executor for `plans`, which run behind one barrier.
    pub fn new(mut plans: Vec<Plan>, pool: Pool) -> Result<Self> {
        let limit = Client::MAX_DEVICES;
        ensure!(
            plans.len() <= limit,
            InvalidArgument,
            "{} partitions exceed the limit of {limit}",
            plans.len()
        );
        let fetches = plans.iter().map(|plan| plan.fetches).max().unwrap_or(0);
        let has_links = links::pair(&mut plans);
        Ok(Self(Arc::new(Shared {
            plans: plans.into(),
            pool,
            fetches,
            has_links,
            lanes: PerThread::default(),
        })))
    }

    /// Runs a step, with this thread taking part. `feeds` are the values of the `_Arg` nodes, by
    /// index.
    ///
    /// The first failure cancels the step, and is returned once every kernel has ended.
    pub fn run(&self, step: Arc<Step>, feeds: &[Tensor], options: RunOptions) -> Result<Fetched> {
        Crew::run(self.lane(), step, feeds, options)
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
        Crew::start(self.lane(), step, feeds, options, done);
    }

    #[inline]
    fn lane(&self) -> &Arc<Lane> {
        let Shared { ref plans, ref pool, fetches, has_links, ref lanes } = *self.0;
        lanes.get_or(|| {
            Arc::new(Lane {
                plans: plans.clone(),
                pool: pool.clone(),
                fetches,
                has_links,
                spare: Mutex::default(),
                starts_quickly: AtomicBool::new(false),
            })
        })
    }
}
