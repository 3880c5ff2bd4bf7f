//! The notes by which a checkpoint says how far it has come, and with which work.

use std::path::Path;

use rondel_graph_mgr::Session;
use rondel_status::{Result, ensure};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::Tensor;

use super::args::Args;
use super::batches::Batches;
use super::schedule::Progress;
use super::workload::{Notes, Workload};
use super::{compare, digest, effects};
use crate::failure::note;
use crate::processes::Process;

/// `int64[2]`: the origin and the position.
const PROGRESS: &str = "progress";
/// A string with the signature, the targets and the batches.
const WORK: &str = "work";
/// A digest of the data, and of the fetches that train. The first release did not write it.
const DATA: &str = "data";
/// `int64[]`: where the leg began. Only a run that was cut short has it.
const LEG_START: &str = "leg_start";
/// A digest of all that decides the run's result. Only a run that was cut short has it.
const COMMAND: &str = "command";

/// What tells the work of this run from other work.
pub struct Identity {
    work: Tensor,
    data: Tensor,
    command: Tensor,
}

impl Identity {
    pub fn new(args: &Args, workload: &Workload, interrupt: &CancelToken) -> Result<Self> {
        let work = describe_work(args, workload);
        let digests = workload.data.digests(interrupt)?;

        // A scalar, such as a learning rate, may change on the way.
        let feeds = workload.data.feeds().iter().zip(workload.data.values()).zip(digests);
        let with_rows =
            feeds.filter(|((feed, value), _)| feed.batched.is_some() || value.rank() > 0);
        let mut data =
            Vec::from_iter(with_rows.map(|((feed, _), digest)| format!("{}={digest}", feed.name)));
        if args.target.is_empty() && workload.signature.is_none() {
            let names = Vec::from_iter(workload.fetches.iter().chain(&args.watch));
            let writing = effects::writing_fetches(workload.graph()?);
            data.extend(writing.into_iter().map(|index| names[index].clone()));
        }
        data.sort_unstable();
        data.dedup();
        let data = digest::of_parts(data);

        let other_checkpoint = args.restore.as_deref().filter(|_| args.restore != args.save);
        let mut command = vec![
            work.clone(),
            data.clone(),
            format!("epochs {}", args.epochs.unwrap_or(0)),
            format!("steps {}", args.steps.unwrap_or(0)),
            args.init.join(" "),
            workload.model_digest.clone().unwrap_or_default(),
            other_checkpoint.and_then(compare::checkpoint_digest).unwrap_or_default(),
        ];
        command.extend_from_slice(digests);
        Ok(Self {
            work: Tensor::string(work),
            data: Tensor::string(data),
            command: Tensor::string(digest::of_parts(command)),
        })
    }

    /// Whether the checkpoint at `prefix` is from a run of this very command that was cut short.
    pub fn was_cut_short_at(&self, prefix: &Path, process: &Process) -> Result<bool> {
        let here =
            Session::notes(prefix).is_ok_and(|notes| notes.get(COMMAND) == Some(&self.command));
        let seen = Vec::from_iter(
            process.gather([here.into()], Deadline::NEVER)?.iter().map(|&[seen]| seen == 1),
        );
        ensure!(
            !seen[0] || seen.iter().all(|&seen| seen),
            FailedPrecondition,
            "{} holds an unfinished run of this command, but only some processes see it; give each \
             a copy to resume, or delete it to start again",
            prefix.display()
        );
        Ok(seen[0])
    }

    pub fn notes(&self, progress: Progress, is_cut_short: bool) -> Vec<(&'static str, Tensor)> {
        let mut notes = vec![
            (PROGRESS, [progress.origin, progress.position].map(u64::cast_signed).into()),
            (WORK, self.work.clone()),
            (DATA, self.data.clone()),
        ];
        if is_cut_short {
            notes.push((LEG_START, progress.leg_start.cast_signed().into()));
            notes.push((COMMAND, self.command.clone()));
        }
        notes
    }

    /// How far a checkpoint of the [same work](has_same_work) has come, if it had the same data.
    pub fn progress(&self, notes: &Notes, reports: bool) -> Progress {
        let saved = read_progress(notes).unwrap_or_default();
        if notes.get(DATA).is_none_or(|data| *data == self.data) {
            return saved;
        }
        if reports && saved.origin < saved.position {
            note(
                "note: the checkpoint's unfinished run had other data or fetches, so this one starts at step 1",
            );
        }
        Progress::default()
    }
}

/// Whether a checkpoint's progress might apply. Unlike an [`Identity`], this reads no data.
pub fn has_same_work(args: &Args, workload: &Workload, notes: &Notes) -> bool {
    notes.get(WORK) == Some(&Tensor::string(describe_work(args, workload)))
}

fn describe_work(args: &Args, workload: &Workload) -> String {
    format!(
        "signature {}; targets {}; {}",
        args.signature.as_deref().unwrap_or(""),
        args.target.join(" "),
        workload.data.batches().map(Batches::describe).unwrap_or_default()
    )
}

fn read_progress(notes: &Notes) -> Option<Progress> {
    let &[origin, position] = notes.get(PROGRESS)?.as_slice::<i64>().ok()? else { return None };
    let leg_start = notes.get(LEG_START).map_or(Some(position), Tensor::as_scalar)?;
    [0, origin, leg_start, position].is_sorted().then_some(Progress {
        origin: origin as u64,
        leg_start: leg_start as u64,
        position: position as u64,
    })
}
