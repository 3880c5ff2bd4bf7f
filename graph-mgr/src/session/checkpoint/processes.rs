//! What the processes of a job tell each other for a checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use rondel_formats::Checkpoint;
use rondel_kernel::Step;
use rondel_partition::Target;
use rondel_rendezvous::{Key, Message};
use rondel_status::{Result, bail};
use rondel_sync::oneshot;
use rondel_tensor::Tensor;

use crate::StepOptions;
use crate::session::Session;

/// How often the processes try to open the same checkpoint while a writer keeps replacing it.
const OPEN_ATTEMPTS: usize = 20;

impl Session {
    /// Does `work` in the process with the first device. If it fails there, it fails in all.
    pub(super) fn in_first_process<T>(
        &self,
        options: &StepOptions,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let is_first = self.runtime().local(&self.runtime().targets()[0]).is_some();
        self.graphs.together(options, |_| is_first.then(work).transpose())
    }

    /// The options for a step that moves variables to or from a file. It may take far longer than
    /// a step of the model, so the time-out applies only where it could wait for another process.
    pub(super) fn transfer_options(&self, options: &StepOptions) -> StepOptions {
        match self.runtime().remote() {
            Some(_) => options.clone(),
            None => options.clone().without_timeout(),
        }
    }

    /// Opens the same checkpoint in every process.
    pub(super) fn open_everywhere(
        &self,
        prefix: &Path,
        options: &StepOptions,
    ) -> Result<Checkpoint> {
        for _ in 0..OPEN_ATTEMPTS {
            let checkpoint = self.graphs.together(options, |_| Checkpoint::open(prefix))?;
            let fingerprint = Tensor::from(checkpoint.fingerprint());
            if self.all_gather(&fingerprint, options)?.iter().all(|other| *other == fingerprint) {
                return Ok(checkpoint);
            }
        }
        let prefix = prefix.display();
        bail!(FailedPrecondition, "the processes see different checkpoints at {prefix}")
    }

    /// How far each random node of the job has drawn.
    pub(super) fn random_positions(&self, options: &StepOptions) -> Result<BTreeMap<String, u64>> {
        let mut positions = self.random.positions();
        let nodes = positions.keys().map(|node| node.as_bytes().into()).collect();
        let counts = Vec::from_iter(positions.values().copied());
        let nodes = self.all_gather(&Tensor::from_strings([counts.len()], nodes)?, options)?;
        let counts = self.all_gather(&Tensor::from_slice([counts.len()], &counts)?, options)?;
        for (nodes, counts) in nodes.iter().zip(&counts) {
            for (node, &drawn) in nodes.as_strings()?.iter().zip(counts.as_slice::<u64>()?) {
                // After a restore every process has every counter, but only a node's own
                // advances it.
                let known = positions.entry(String::from_utf8_lossy(node).into()).or_default();
                *known = drawn.max(*known);
            }
        }
        Ok(positions)
    }

    /// The `value` of every process, once for each device that it has. A process that is alone, or
    /// that has no device, gets none.
    fn all_gather(&self, value: &Tensor, options: &StepOptions) -> Result<Vec<Tensor>> {
        let runtime = self.runtime();
        if runtime.remote().is_none() {
            return Ok(Vec::new());
        }
        self.graphs.together(options, |step| {
            let (here, elsewhere): (Vec<&Target>, Vec<&Target>) =
                runtime.targets().iter().partition(|target| runtime.local(target).is_some());
            let mut values = Vec::new();
            for own in &here {
                for other in &elsewhere {
                    step.rendezvous().send(&key(own, other), Message::live(value.clone()))?;
                }
            }
            for own in &here {
                for other in &elsewhere {
                    values.push(receive(step, other, own)?);
                }
            }
            Ok(values)
        })
    }
}

fn key(from: &Target, to: &Target) -> Key {
    Key::new(from.full_name(), from.incarnation(), to.full_name(), "_rondel/checkpoint")
}

fn receive(step: &Step, from: &Target, to: &Target) -> Result<Tensor> {
    let (promise, mut message) = oneshot();
    step.rendezvous().recv_then(&key(from, to), Box::new(|message| promise.set(message)));
    match message.wait(step.deadline()) {
        Ok(message) => Ok(message?.value),
        Err(_) => bail!(DeadlineExceeded, "timed out waiting for {}", from.full_name()),
    }
}
