//! The thread that launches.

use std::collections::HashMap;
use std::sync::Arc;

use rondel_device::Streams;
use rondel_nccl::{Clique, CliqueKey, Cliques, Collective, Nccl, ReduceOp, Running};
use rondel_status::{Result, Status, status};
use rondel_tensor::Tensor;

use super::Job;
use super::queue::{Next, Queue};
use super::set_up::{Outcome, set_up};
use crate::Meeting;
use crate::gpu::{Report, divide, result_shape, without_nccl};

pub struct Worker {
    queue: Arc<Queue>,
    /// `None` until NCCL has been sought.
    library: Option<Result<Cliques>>,
    report: Option<Report>,
    running: Vec<Launched>,
    /// How the set-up of each clique's current generation went.
    outcomes: HashMap<CliqueKey, Outcome>,
    /// What ended the generation before.
    failures: HashMap<CliqueKey, Status>,
}

struct Launched {
    job: Job,
    running: Running,
    results: Vec<Tensor>,
}

impl Worker {
    pub fn new(queue: Arc<Queue>, cliques: Option<Cliques>, report: Option<Report>) -> Self {
        Self {
            queue,
            library: cliques.map(Ok),
            report,
            running: Vec::new(),
            outcomes: HashMap::new(),
            failures: HashMap::new(),
        }
    }

    pub fn serve(mut self) {
        loop {
            match self.queue.next(!self.running.is_empty()) {
                Next::Start(job) => self.start(job),
                Next::Fail(job, cause) => self.fail(job, &cause),
                Next::Poll => self.poll(),
                Next::Exit => return,
            }
        }
    }

    fn start(&mut self, mut job: Job) {
        let clique = match self.clique_for(&job) {
            Ok(Some(clique)) => clique,
            Ok(None) => {
                let Job { meeting, gpus, registrations, .. } = job;
                drop(registrations);
                if let Some(meeting) = without_nccl(meeting, &gpus) {
                    meeting.run_on_host();
                }
                return;
            }
            Err(cause) => return self.fail(job, &cause),
        };
        match launch(&mut job, &clique) {
            Ok((running, results)) => self.running.push(Launched { job, running, results }),
            Err(cause) => self.fail(job, &cause),
        }
    }

    /// `None` if the job's devices do without NCCL.
    fn clique_for(&mut self, job: &Job) -> Result<Option<Clique>> {
        let cause = status!(Aborted, "another process has given it up");
        if self.advance(&job.clique, job.generation, &cause) > job.generation {
            return Err(self.failures.get(&job.clique).cloned().unwrap_or(cause));
        }
        if !self.outcomes.contains_key(&job.clique) {
            let open = || Nccl::open_for(&job.gpus[0]).map(Cliques::new);
            let cliques = self.library.get_or_insert_with(open).as_ref().map_err(Status::clone);
            let outcome = set_up(job, cliques)?;
            if let (Outcome::Obstacle(obstacle), Some(report)) = (&outcome, &self.report) {
                report(&format!("collectives among GPUs do without NCCL: {obstacle}"));
            }
            self.outcomes.insert(job.clique.clone(), outcome);
        }
        Ok(match &self.outcomes[&job.clique] {
            Outcome::Open(clique) => Some(clique.clone()),
            Outcome::Obstacle(_) => None,
        })
    }

    fn poll(&mut self) {
        for mut launched in std::mem::take(&mut self.running) {
            match launched.running.poll() {
                Ok(false) => self.running.push(launched),
                Ok(true) => {
                    let Launched { job, results, .. } = launched;
                    drop(job.registrations);
                    for (member, result) in job.meeting.into_members().into_iter().zip(results) {
                        member.finish(Ok(result));
                    }
                }
                Err(cause) => self.fail(launched.job, &cause),
            }
        }
    }

    /// Another process may have launched the job, so its clique ends with it.
    fn fail(&mut self, job: Job, cause: &Status) {
        self.advance(&job.clique, job.generation + 1, cause);
        job.meeting.fail(cause);
    }

    /// Ends a clique's generations before this one, and the collectives that run in them. Returns
    /// the one that it was in.
    fn advance(&mut self, key: &CliqueKey, generation: u64, cause: &Status) -> u64 {
        let former = self.queue.advance(key, generation);
        if former < generation {
            let cause = match self.outcomes.remove(key) {
                Some(Outcome::Open(clique)) => clique.abort(cause.clone()),
                _ => cause.clone(),
            };
            for launched in self.running.extract_if(.., |launched| launched.job.clique == *key) {
                launched.job.meeting.fail(&cause);
            }
            self.failures.insert(key.clone(), cause);
        }
        former
    }
}

fn launch(job: &mut Job, clique: &Clique) -> Result<(Running, Vec<Tensor>)> {
    let aborted = clique.clone();
    job.registrations.push(job.cancel.on_cancel(move |cause| _ = aborted.abort(cause)));
    let (collective, divisor) = nccl_part(&job.meeting)?;
    let mut buffers = Vec::new();
    for (member, gpu) in job.meeting.members.iter_mut().zip(&job.gpus) {
        let input = match member.take_input() {
            Some(input) => Some(gpu.reach(&input)?.into_owned()),
            None => None,
        };
        let shape = result_shape(&member.request);
        let output = match &input {
            Some(input) if input.is_unique() && *input.shape() == shape => input.clone(),
            _ => gpu.allocate(member.request.signature.dtype, shape)?,
        };
        buffers.push((input.unwrap_or_else(|| output.clone()), output));
    }
    let pairs = Vec::from_iter(buffers.iter().map(|(input, output)| (input, output)));
    let running = clique.start(collective, &pairs, job.deadline())?;
    let results = Vec::from_iter(buffers.into_iter().map(|(_, output)| output));
    for (gpu, result) in job.gpus.iter().zip(&results) {
        divide(gpu, result, divisor)?;
    }
    Ok((running, results))
}

/// What NCCL runs, and what its result is still to be divided by. NCCL's own mean scales each input
/// first, which would round differently from the other ways.
fn nccl_part(meeting: &Meeting) -> Result<(Collective, u32)> {
    let signature = &meeting.request().signature;
    let collective = match signature.collective {
        Collective::AllReduce(ReduceOp::Mean) => Collective::AllReduce(ReduceOp::Sum),
        Collective::ReduceScatter(ReduceOp::Mean) => Collective::ReduceScatter(ReduceOp::Sum),
        Collective::Broadcast(_) => Collective::Broadcast(meeting.source()),
        other => other,
    };
    if !signature.reduces() {
        return Ok((collective, 1));
    }
    Ok((collective, signature.arithmetic(signature.dtype)?.divisor))
}
