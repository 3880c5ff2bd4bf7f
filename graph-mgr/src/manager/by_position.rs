//! Steps whose feeds and fetches are lists, as a session's are. They look nothing up.

use std::sync::Arc;

use rondel_device::Done;
use rondel_executor::Fetched;
use rondel_graph::NodeDef;
use rondel_kernel::Step;
use rondel_rendezvous::StepGuard;
use rondel_runtime::{CompileOptions, Program};
use rondel_status::{Result, Status, ensure};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::{DType, PartialShape, Tensor};

use super::{GraphMgr, dead_fetch};
use crate::options::StepOptions;

/// A registered graph that knows the types of its `_Arg`s and the names of its `_Retval`s. Dropping
/// it deregisters the graph.
pub(crate) struct GraphHandle {
    manager: Arc<GraphMgr>,
    name: String,
    program: Arc<Program>,
    pub feeds: Vec<Feed>,
    pub fetches: Vec<String>,
}

/// What a graph declares of a fed tensor.
#[derive(Clone, Debug)]
pub(crate) struct Feed {
    /// What errors call it.
    pub name: String,
    /// What the graph calls it.
    pub tensor: String,
    pub dtype: DType,
    pub shape: PartialShape,
}

impl GraphMgr {
    pub(crate) fn register_typed(
        self: &Arc<Self>,
        nodes: Vec<NodeDef>,
        feeds: Vec<Feed>,
        fetches: Vec<String>,
        options: &CompileOptions,
    ) -> Result<GraphHandle> {
        let (name, program) = self.register_nodes(nodes, options)?;
        Ok(GraphHandle { manager: self.clone(), name, program, feeds, fetches })
    }
}

impl GraphHandle {
    /// Whether a device of this process has a partition.
    pub fn has_local_work(&self) -> bool {
        !self.program.devices().is_empty()
    }

    /// Runs a step, with this thread taking part. It fails if a fetch is dead.
    #[inline]
    pub fn run(&self, feeds: &[Tensor], options: &StepOptions) -> Result<Vec<Tensor>> {
        let (step, guard) = self.begin(options);
        let deadline = step.deadline();
        let outcome =
            self.execute(step, feeds, options).and_then(|fetched| self.require_live(fetched));
        finish(guard, outcome, deadline)
    }

    /// Like [`run`](Self::run), but a dead fetch is `None`.
    pub fn run_allowing_dead(&self, feeds: &[Tensor], options: &StepOptions) -> Result<Fetched> {
        let (step, guard) = self.begin(options);
        let deadline = step.deadline();
        finish(guard, self.execute(step, feeds, options), deadline)
    }

    /// Fails a step before it runs. In a job, it then fails in the other processes too.
    pub fn refuse(&self, cause: Status, options: &StepOptions) -> Status {
        let (step, guard) = self.begin(options);
        finish::<()>(guard, Err(cause.clone()), step.deadline()).err().unwrap_or(cause)
    }

    /// Like [`run`](Self::run), but returns at once, with the token that cancels the step.
    pub fn start(
        self: Arc<Self>,
        feeds: &[Tensor],
        options: &StepOptions,
        done: Done<Vec<Tensor>>,
    ) -> CancelToken {
        let (step, guard) = self.begin(options);
        let cancel = step.cancel_token().clone();
        let deadline = step.deadline();
        if self.manager.runtime.remote().is_some() {
            // A step of a job ends by waiting for the other processes, which no thread of the pool
            // may do: they could be waiting for work that is queued behind it.
            let feeds = feeds.to_vec();
            let options = options.clone();
            std::thread::spawn(move || {
                let fetched = self.execute(step, &feeds, &options);
                done(finish(
                    guard,
                    fetched.and_then(|fetched| self.require_live(fetched)),
                    deadline,
                ));
            });
        } else if let Err(error) = self.check(feeds) {
            done(Err(error));
        } else {
            let program = self.program.clone();
            let conclude = move |fetched: Result<Fetched>| {
                let fetched = fetched.and_then(|fetched| self.copy_to_host(fetched, deadline));
                done(finish(
                    guard,
                    fetched.and_then(|fetched| self.require_live(fetched)),
                    deadline,
                ));
            };
            program.executor().start(step, feeds, options.run(), Box::new(conclude));
        }
        cancel
    }

    /// A step that has no transfers and no other processes has no use for a rendezvous, and so
    /// leaves nothing to clean up. Any other is in the manager's table while its guard lives.
    #[inline]
    fn begin(&self, options: &StepOptions) -> (Arc<Step>, Option<StepGuard<Tensor>>) {
        let GraphMgr { runtime, steps, .. } = &*self.manager;
        let id = runtime.next_step_id();
        let step = options.step(id, !runtime.shares_collectives());
        if !self.program.has_transfers() && runtime.remote().is_none() {
            return (step.build(), None);
        }
        let (step, guard) = step.begin(steps.clone(), id);
        (step, Some(guard))
    }

    #[inline]
    fn execute(&self, step: Arc<Step>, feeds: &[Tensor], options: &StepOptions) -> Result<Fetched> {
        self.check(feeds)?;
        let deadline = step.deadline();
        let fetched = self.program.executor().run(step, feeds, options.run())?;
        self.copy_to_host(fetched, deadline)
    }

    #[inline]
    fn check(&self, values: &[Tensor]) -> Result<()> {
        check_count(values, self.feeds.len())?;
        for (Feed { name, dtype, shape, .. }, value) in self.feeds.iter().zip(values) {
            ensure!(
                value.dtype() == *dtype && shape.admits(value.dims()),
                InvalidArgument,
                "the feed '{name}' is {}{}, but the graph wants {dtype}{shape}",
                value.dtype(),
                value.shape()
            );
        }
        Ok(())
    }

    #[inline]
    fn copy_to_host(&self, mut fetched: Fetched, deadline: Deadline) -> Result<Fetched> {
        for (value, fetch) in fetched.iter_mut().zip(self.program.fetches()) {
            if let Some(device) = &fetch.device {
                *value = value.take().map(|value| device.read(value, deadline)).transpose()?;
            }
        }
        Ok(fetched)
    }

    #[inline]
    fn require_live(&self, fetched: Fetched) -> Result<Vec<Tensor>> {
        if let Some(dead) = fetched.iter().position(Option::is_none) {
            return Err(dead_fetch(&self.fetches[dead]));
        }
        // Unlike `flatten`, this reuses the vector.
        Ok(fetched.into_iter().map_while(std::convert::identity).collect())
    }
}

impl Drop for GraphHandle {
    fn drop(&mut self) {
        _ = self.manager.deregister(&self.name);
    }
}

#[inline]
pub(crate) fn check_count(values: &[Tensor], wanted: usize) -> Result<()> {
    let given = values.len();
    ensure!(given == wanted, InvalidArgument, "{given} values were given for {wanted} feeds");
    Ok(())
}

#[inline]
fn finish<T>(
    guard: Option<StepGuard<Tensor>>,
    outcome: Result<T>,
    deadline: Deadline,
) -> Result<T> {
    match guard {
        Some(guard) => guard.finish(outcome, deadline),
        None => outcome,
    }
}
