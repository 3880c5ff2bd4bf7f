//! `run` and `bench step` under a launcher: every process makes the same calls, and rank 0 reports.

mod compare;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use rondel_collectives::{Group, Join};
use rondel_graph_mgr::{Client, Runtime, RuntimeBuilder};
use rondel_remote::Job;
use rondel_status::{Result, status};
use rondel_sync::CancelToken;

use self::compare::compare;
use crate::failure::{Failure, Outcome};
use crate::run::Args;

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
        path.with_extension(format!(
            "{}.{}",
            job.rank(),
            path.extension().unwrap_or("json".as_ref()).display()
        ))
    }

    /// Rank 0's number, in every process.
    pub fn first(&self, number: u64) -> Result<u64> {
        let Some(job) = self.job() else { return Ok(number) };
        let all = job.gather(&[number.to_string()])?;
        all[0]
            .first()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| status!(DataLoss, "rank 0 sent no number"))
    }
}

/// Does `work` in each process. None fails before rank 0 has reported why.
pub fn together(
    args: &Args,
    interrupt: &CancelToken,
    work: impl FnOnce(&Process) -> Outcome,
) -> Outcome {
    let join = Join::from_env()?;
    let token = interrupt.clone();
    if join.size() == 1 {
        return work(&Process::default());
    }
    let job = Job::new(Group::join(join.interrupt(Arc::new(move || token.check())))?);
    let process = Process(Some(job.clone()));
    let handle = job.clone();
    // A process with no device has no step to be interrupted in.
    let _interrupt =
        (job.rank() > 0).then(|| interrupt.on_cancel(move |cause| handle.abort(cause)));

    let mut own = compare(args, &job).map_err(Failure::from).and_then(|()| work(&process)).err();
    let outcome = match &own {
        None | Some(Failure::OutputClosed) => Ok(()),
        Some(Failure::Status(error)) => Err(error.clone()),
        Some(Failure::Usage(text)) => Err(status!(InvalidArgument, "{text}")),
        Some(_) => Err(status!(Cancelled, "interrupted")),
    };
    let mut code = match own {
        Some(Failure::Usage(_)) => ExitCode::from(2),
        Some(Failure::Interrupted(_)) => ExitCode::from(130),
        _ => ExitCode::FAILURE,
    };
    let outcome = job.finish(outcome, |outcome| {
        if let Err(error) = outcome {
            code = own
                .take_if(|own| !matches!(own, Failure::OutputClosed))
                .unwrap_or(error.clone().into())
                .report();
        }
    });
    outcome.map_err(|_| Failure::Reported(code))
}
