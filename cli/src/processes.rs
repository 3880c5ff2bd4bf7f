//! `run` and `bench step` under a launcher: every process makes the same calls, and rank 0 reports.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::CommandFactory;
use rondel_collectives::{Group, Join};
use rondel_graph_mgr::{Client, Runtime, RuntimeBuilder};
use rondel_remote::Job;
use rondel_status::{Result, ResultExt, status};
use rondel_sync::CancelToken;

use crate::failure::{Failure, Outcome};
use crate::run::Args;

/// Options that may differ between processes, or whose paths may. What those paths hold is compared instead.
const OWN_OPTIONS: &[&str] = &["path", "feed", "restore", "save", "out", "trace", "threads", "files", "json"];

/// A feed may be far larger than what a run reads of it, so only this much of each end is compared.
const SAMPLE_BYTES: u64 = 1 << 20;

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
        path.with_extension(format!("{}.{}", job.rank(), path.extension().unwrap_or("json".as_ref()).display()))
    }

    /// Rank 0's number, in every process.
    pub fn first(&self, number: u64) -> Result<u64> {
        let Some(job) = self.job() else { return Ok(number) };
        let all = job.gather(&[number.to_string()])?;
        all[0].first().and_then(|text| text.parse().ok()).ok_or_else(|| status!(DataLoss, "rank 0 sent no number"))
    }
}

/// Does `work` in each process. None fails before rank 0 has reported why.
pub fn together(args: &Args, interrupt: &CancelToken, work: impl FnOnce(&Process) -> Outcome) -> Outcome {
    let (join, token) = (Join::from_env()?, interrupt.clone());
    if join.size() == 1 {
        return work(&Process::default());
    }
    let job = Job::new(Group::join(join.interrupt(Arc::new(move || token.check())))?);
    let (process, handle) = (Process(Some(job.clone())), job.clone());
    // A process with no device has no step to be interrupted in.
    let _interrupt = (job.rank() > 0).then(|| interrupt.on_cancel(move |cause| handle.abort(cause)));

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
            code = own.take_if(|own| !matches!(own, Failure::OutputClosed)).unwrap_or(error.clone().into()).report();
        }
    });
    outcome.map_err(|_| Failure::Reported(code))
}

/// Refuses processes that were given different graphs, data or options.
fn compare(args: &Args, job: &Job) -> Result<()> {
    let mut facts = vec![("their version".to_owned(), env!("CARGO_PKG_VERSION").to_owned())];
    let (mut command, mut matches) = (crate::Command::command(), &crate::Command::command().get_matches());
    while let Some((name, inner)) = matches.subcommand() {
        facts.push((format!("word {} of their command", facts.len()), name.into()));
        (command, matches) = (command.find_subcommand(name).expect("it was just parsed").clone(), inner);
    }
    for option in command.get_arguments().filter(|option| !OWN_OPTIONS.contains(&option.get_id().as_str())) {
        if let Some((name, values)) = option.get_long().zip(matches.get_raw(option.get_id().as_str())) {
            facts.push((format!("--{name}"), Vec::from_iter(values.map(|value| value.to_string_lossy())).join(" ")));
        }
    }
    facts.extend(
        [("--save", &args.save), ("--restore", &args.restore)]
            .map(|(name, path)| (name.to_owned(), if path.is_some() { "a checkpoint" } else { "none" }.to_owned())),
    );

    // A file that cannot be read gets its proper error when it is opened.
    let graph = &args.graph.path;
    let parts = ["saved_model.pb", "saved_model.pbtxt", "variables/variables.index"].map(|part| graph.join(part));
    let digests = parts.iter().chain([graph]).filter_map(|file| digest(file, u64::MAX).ok());
    let graph_digest = Vec::from_iter(digests).join(" and ");
    if graph_digest.is_empty() {
        args.graph.load()?;
    }
    facts.push(("their graph".into(), graph_digest));
    for (index, (name, file)) in args.feed.iter().enumerate() {
        let digest = digest(file, SAMPLE_BYTES).context(|| format!("the feed '{name}': {}", file.display()))?;
        facts.push((format!("feed {}", index + 1), format!("'{name}' from {digest}")));
    }
    if let Some(prefix) = &args.restore {
        let mut index = rondel_formats::Checkpoint::locate(prefix).into_os_string();
        index.push(".index");
        facts
            .extend(digest(index.as_ref(), u64::MAX).ok().map(|digest| ("the checkpoint of --restore".into(), digest)));
    }
    job.agree(&Vec::from_iter(facts.iter().map(|(name, value)| (&**name, &**value))))
}

/// Describes a file by its length and by up to `ends` bytes from each end.
fn digest(path: &Path, ends: u64) -> std::io::Result<String> {
    // Reading a pipe would take its contents from the run.
    if !path.is_dir() && !path.metadata()?.is_file() {
        return Ok("a stream".into());
    }
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let len = file.metadata()?.len();
    file.by_ref().take(ends).read_to_end(&mut bytes)?;
    file.seek(SeekFrom::Start(len.saturating_sub(ends).max(bytes.len() as u64)))?;
    file.take(ends).read_to_end(&mut bytes)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    Ok(format!("{len} bytes with the digest {:016x}", hasher.finish()))
}
