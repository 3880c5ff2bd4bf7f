//! `run` and `bench step` under a launcher: every process makes the same calls, and rank 0 reports.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use rondel_collectives::{Group, Join};
use rondel_graph_mgr::{Client, Runtime, RuntimeBuilder};
use rondel_remote::Job;
use rondel_status::{Result, status};
use rondel_sync::{CancelToken, Deadline};

use crate::failure::{Failure, Outcome, note};

/// This process's place among those that a launcher started.
#[derive(Default)]
pub struct Process(Option<Job>);

impl Process {
    /// The job, unless this process is alone.
    pub fn job(&self) -> Option<&Job> {
        self.0.as_ref()
    }

    /// Starts a runtime on the devices of `client` and those of the other processes.
    pub fn runtime(&self, client: Client) -> Result<RuntimeBuilder> {
        match self.job() {
            Some(job) => job.runtime(client),
            None => Ok(Runtime::builder(client)),
        }
    }

    /// Whether this process prints and writes the results.
    pub fn reports(&self) -> bool {
        self.job().is_none_or(|job| job.rank() == 0)
    }

    /// The file of this process's own trace: `trace.json` for rank 0, then `trace.1.json`.
    pub fn own_file(&self, path: &Path) -> PathBuf {
        let Some(job) = self.job().filter(|_| !self.reports()) else { return path.into() };
        let extension = path.extension().unwrap_or("json".as_ref());
        path.with_extension(format!("{}.{}", job.rank(), extension.display()))
    }

    /// Says which processes of a job run no node of the step. All call this.
    pub fn note_idle_ranks(&self, has_work: bool, replicas: usize) -> Result<()> {
        let all = self.gather([has_work.into()], Deadline::NEVER)?;
        let idle = (0..all.len()).filter(|&rank| all[rank] == [0]);
        let idle = Vec::from_iter(idle.map(|rank| rank.to_string()));
        if self.job().is_none() || !self.reports() || idle.is_empty() {
            return Ok(());
        }
        let who = match &idle[..] {
            [only] => format!("rank {only} gets"),
            _ => format!("ranks {} get", idle.join(", ")),
        };
        let why = match replicas {
            1 => "the graph puts no node on a device there".into(),
            _ => format!("the {replicas} replicas put no node on a device there"),
        };
        let processes = all.len();
        note(format_args!(
            "warning: {who} no work, since {why}; `--replicas {processes}` shares each batch \
             among all {processes} processes"
        ));
        Ok(())
    }

    /// The numbers of every process, by rank. It waits until `deadline` or a failure of the job.
    pub fn gather<const N: usize>(
        &self,
        numbers: [u64; N],
        deadline: Deadline,
    ) -> Result<Vec<[u64; N]>> {
        let Some(job) = self.job() else { return Ok(vec![numbers]) };
        let parse = |(rank, lines): (usize, Vec<String>)| {
            let numbers = Vec::from_iter(lines.iter().filter_map(|line| line.parse().ok()));
            numbers.try_into().map_err(|_| status!(DataLoss, "rank {rank} sent {lines:?}"))
        };
        let all = job.gather_with(
            &numbers.map(|number| number.to_string()),
            deadline,
            &CancelToken::new(),
        )?;
        all.into_iter().enumerate().map(parse).collect()
    }
}

/// The job that a launcher describes. A join that takes long says whom it awaits.
pub fn join_from_env() -> Result<Join> {
    Ok(Join::from_env()?.on_wait(|report| note(format_args!("note: {report}"))))
}

/// Does `work` in each process. None fails before rank 0 has reported why.
pub fn together<T>(
    interrupt: &CancelToken,
    work: impl FnOnce(&Process) -> Outcome<T>,
) -> Outcome<T> {
    let join = join_from_env()?;
    if join.size() == 1 {
        return work(&Process::default());
    }
    let token = interrupt.clone();
    let job = Job::new(Group::join(join.interrupt(Arc::new(move || token.check())))?);
    // A process may be waiting for the others outside of any step.
    let aborted = job.clone();
    let _registration = interrupt.on_cancel(move |cause| aborted.abort(cause));

    let own = work(&Process(Some(job.clone())));
    let shared = match &own {
        Ok(_) | Err(Failure::OutputClosed) => Ok(()),
        Err(Failure::Status(error)) => Err(error.clone()),
        Err(Failure::Usage(text)) => Err(status!(InvalidArgument, "{text}")),
        Err(_) => Err(status!(Cancelled, "interrupted")),
    };
    let own_failure = own.as_ref().err().filter(|_| shared.is_err());
    let outcome = job.finish(shared, |outcome| {
        if let Err(error) = outcome {
            own_failure.unwrap_or(&error.clone().into()).report();
        }
    });
    match outcome {
        Ok(()) => own,
        Err(_) => Err(Failure::Reported(own_failure.map_or(ExitCode::FAILURE, Failure::exit_code))),
    }
}
