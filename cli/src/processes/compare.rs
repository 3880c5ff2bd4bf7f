//! Whether the processes of a job were asked for the same work.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use clap::CommandFactory;
use rondel_remote::Job;
use rondel_status::{Result, ResultExt};

use crate::run::Args;

/// Options that may differ between processes, or whose paths may. What those paths hold is compared
/// instead.
const OWN_OPTIONS: &[&str] =
    &["path", "feed", "restore", "save", "out", "trace", "threads", "files", "json"];

/// A feed may be far larger than what a run reads of it, so only this much of each end is compared.
const SAMPLE_BYTES: u64 = 1 << 20;

/// Refuses processes that were given different graphs, data or options.
pub fn compare(args: &Args, job: &Job) -> Result<()> {
    let mut facts = vec![("their version".to_owned(), env!("CARGO_PKG_VERSION").to_owned())];
    let (mut command, mut matches) =
        (crate::Command::command(), &crate::Command::command().get_matches());
    while let Some((name, inner)) = matches.subcommand() {
        facts.push((format!("word {} of their command", facts.len()), name.into()));
        (command, matches) =
            (command.find_subcommand(name).expect("it was just parsed").clone(), inner);
    }
    for option in
        command.get_arguments().filter(|option| !OWN_OPTIONS.contains(&option.get_id().as_str()))
    {
        if let Some((name, values)) =
            option.get_long().zip(matches.get_raw(option.get_id().as_str()))
        {
            facts.push((
                format!("--{name}"),
                Vec::from_iter(values.map(|value| value.to_string_lossy())).join(" "),
            ));
        }
    }
    facts.extend([("--save", &args.save), ("--restore", &args.restore)].map(|(name, path)| {
        (name.to_owned(), if path.is_some() { "a checkpoint" } else { "none" }.to_owned())
    }));

    // A file that cannot be read gets its proper error when it is opened.
    let graph = &args.graph.path;
    let parts = ["saved_model.pb", "saved_model.pbtxt", "variables/variables.index"]
        .map(|part| graph.join(part));
    let digests = parts.iter().chain([graph]).filter_map(|file| digest(file, u64::MAX).ok());
    let graph_digest = Vec::from_iter(digests).join(" and ");
    if graph_digest.is_empty() {
        args.graph.load()?;
    }
    facts.push(("their graph".into(), graph_digest));
    for (index, (name, file)) in args.feed.iter().enumerate() {
        let digest = digest(file, SAMPLE_BYTES)
            .context(|| format!("the feed '{name}': {}", file.display()))?;
        facts.push((format!("feed {}", index + 1), format!("'{name}' from {digest}")));
    }
    if let Some(prefix) = &args.restore {
        let mut index = rondel_formats::Checkpoint::locate(prefix).into_os_string();
        index.push(".index");
        facts.extend(
            digest(index.as_ref(), u64::MAX)
                .ok()
                .map(|digest| ("the checkpoint of --restore".into(), digest)),
        );
    }
    job.agree(&Vec::from_iter(facts.iter().map(|(name, value)| (&**name, &**value))))
}

/// Describes a file by its length and by up to `ends` bytes from each end.
fn digest(path: &Path, ends: u64) -> std::io::Result<String> {
    // Reading a pipe would take its contents from the run.
    if !path.is_dir() && !path.metadata()?.is_file() {
        return Ok("a stream".into());
    }
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    let len = file.metadata()?.len();
    file.by_ref().take(ends).read_to_end(&mut bytes)?;
    file.seek(SeekFrom::Start(len.saturating_sub(ends).max(bytes.len() as u64)))?;
    file.take(ends).read_to_end(&mut bytes)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    Ok(format!("{len} bytes with the digest {:016x}", hasher.finish()))
}
