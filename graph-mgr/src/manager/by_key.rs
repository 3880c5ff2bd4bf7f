//! Steps whose feeds and fetches travel through the rendezvous, as a worker's do.

use std::sync::Arc;

use rondel_device::Done;
use rondel_kernel::Step;
use rondel_rendezvous::{Key, Message};
use rondel_runtime::Program;
use rondel_status::{Result, bail};
use rondel_tensor::Tensor;

use super::{GraphMgr, dead_fetch};
use crate::options::StepOptions;

impl GraphMgr {
    /// Runs a step, with this thread taking part, and returns the tensors that were sent under
    /// `fetches`.
    pub fn execute(
        &self,
        handle: &str,
        step_id: i64,
        feeds: Vec<(Key, Tensor)>,
        fetches: &[Key],
        options: &StepOptions,
    ) -> Result<Vec<Tensor>> {
        let (program, step) = self.begin(handle, step_id, feeds, options)?;
        program.executor().run(step.clone(), &[], options.run())?;
        fetch(&step, fetches)
    }

    /// Like [`execute`](Self::execute), but returns at once. `done` is called once, perhaps before
    /// that.
    pub fn execute_async(
        &self,
        handle: &str,
        step_id: i64,
        feeds: Vec<(Key, Tensor)>,
        fetches: Vec<Key>,
        options: &StepOptions,
        done: Done<Vec<Tensor>>,
    ) {
        let (program, step) = match self.begin(handle, step_id, feeds, options) {
            Ok(begun) => begun,
            Err(error) => return done(Err(error)),
        };
        // This keeps the graph's kernels until the step ends, even if it is deregistered.
        let held = program.clone();
        let running = step.clone();
        let finish = move |outcome: Result<_>| {
            let outcome = outcome.and_then(|_| fetch(&step, &fetches));
            drop((held, step));
            done(outcome);
        };
        program.executor().start(running, &[], options.run(), Box::new(finish));
    }

    fn begin(
        &self,
        handle: &str,
        step_id: i64,
        feeds: Vec<(Key, Tensor)>,
        options: &StepOptions,
    ) -> Result<(Arc<Program>, Arc<Step>)> {
        let program = self.find(handle)?;
        let step = options.step(step_id, false).rendezvous(self.rendezvous(step_id)).build();
        for (key, value) in feeds {
            step.rendezvous().send(&key, Message::live(value))?;
        }
        Ok((program, step))
    }
}

fn fetch(step: &Step, keys: &[Key]) -> Result<Vec<Tensor>> {
    let take = |key: &Key| match step.rendezvous().try_recv(key)? {
        Some(Message { value, is_dead: false }) => Ok(value),
        Some(_) => Err(dead_fetch(key)),
        None => bail!(InvalidArgument, "the step has ended, and no node sent {key}"),
    };
    keys.iter().map(take).collect()
}
