//! Whether the processes of a job were asked for the same work.

use std::path::Path;

use clap::CommandFactory;
use rondel_formats::{Checkpoint, Model};
use rondel_remote::Job;
use rondel_status::Result;
use rondel_sync::CancelToken;

use super::args::Args;
use super::data::Data;
use super::digest;

/// Options that may differ between processes, or whose paths may. What those paths hold is compared
/// instead.
const OWN_OPTIONS: &[&str] =
    &["path", "feed", "restore", "save", "out", "trace", "threads", "memory", "files", "json"];

/// Refuses processes that were given different commands or options.
pub fn options(args: &Args, job: &Job) -> Result<()> {
    let mut facts = vec![("their version".to_owned(), env!("CARGO_PKG_VERSION").to_owned())];
    let mut command = crate::Command::command();
    let mut matches = command.clone().get_matches();
    while let Some((name, inner)) = matches.remove_subcommand() {
        command = command.find_subcommand(&name).expect("it was just parsed").clone();
        matches = inner;
        facts.push((format!("word {} of their command", facts.len()), name));
    }
    for option in command.get_arguments() {
        let id = option.get_id().as_str();
        if !OWN_OPTIONS.contains(&id)
            && let Some(name) = option.get_long()
            && let Some(values) = matches.get_raw(id)
        {
            let values = Vec::from_iter(values.map(|value| value.to_string_lossy()));
            facts.push((format!("--{name}"), values.join(" ")));
        }
    }
    for (name, path) in [("--save", &args.save), ("--restore", &args.restore)] {
        if path.is_some() {
            facts.push((name.into(), "a checkpoint".into()));
        }
    }
    agree(job, &facts)
}

/// Refuses processes whose files differ anywhere.
pub fn files(
    args: &Args,
    model: &Model,
    data: &Data,
    job: &Job,
    interrupt: &CancelToken,
) -> Result<()> {
    let mut facts = vec![("their graph".to_owned(), model_digest(&args.graph.path, model)?)];
    for (index, (feed, digest)) in data.feeds().iter().zip(data.digests(interrupt)?).enumerate() {
        facts.push((format!("feed {}", index + 1), format!("'{}' as {digest}", feed.name)));
    }
    if let Some(digest) = args.restore.as_deref().and_then(checkpoint_digest) {
        facts.push(("the checkpoint of --restore".into(), digest));
    }
    agree(job, &facts)
}

/// It covers the graph and, of a SavedModel, the variables and the assets.
pub fn model_digest(path: &Path, model: &Model) -> Result<String> {
    let files = [path.join("saved_model.pb"), path.join("saved_model.pbtxt"), path.to_owned()];
    let mut parts = Vec::new();
    match files.iter().find(|file| file.is_file()) {
        Some(file) => parts.push(digest::of_file(file)?),
        // A pipe cannot be read again.
        None => parts.push(digest::of_parts([rondel_formats::encode_graph(&model.graph)?])),
    }
    parts.extend(model.variables.as_deref().and_then(checkpoint_digest));
    for asset in model.assets.iter().filter(|asset| asset.path.is_file()) {
        parts.push(digest::of_file(&asset.path)?);
    }
    Ok(digest::of_parts(parts))
}

/// The index holds a checksum of every tensor. One that cannot be read gets its proper error when
/// it is restored.
pub fn checkpoint_digest(prefix: &Path) -> Option<String> {
    let mut index = Checkpoint::locate(prefix).into_os_string();
    index.push(".index");
    digest::of_file(index.as_ref()).ok()
}

fn agree(job: &Job, facts: &[(String, String)]) -> Result<()> {
    job.agree(&Vec::from_iter(facts.iter().map(|(name, value)| (&**name, &**value))))
}
