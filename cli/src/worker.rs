//! `rondel worker`.

use std::io::IsTerminal;
use std::path::PathBuf;

use rondel_device::DeviceName;
use rondel_status::{ResultExt, status};
use rondel_worker::{ClusterSpec, Hosts, Server, TfConfig};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// A job and its tasks' addresses; give one for each job [default: the cluster in TF_CONFIG].
    #[arg(long, value_name = "JOB=HOST:PORT,...", value_parser = parse_job, help_heading = "Cluster")]
    cluster: Vec<(String, String)>,
    /// This task's job [default: the type in TF_CONFIG].
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    job: Option<String>,
    /// This task's index in its job [default: the index in TF_CONFIG, or else 0].
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    task: Option<u32>,
    /// The task that leads collectives, such as /job:worker/task:0 [default: chief 0, or else
    /// worker 0].
    #[arg(long, value_name = "TASK", help_heading = "Cluster")]
    leader: Option<DeviceName>,

    /// The number of CPU devices.
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Devices", value_parser = clap::value_parser!(u16).range(1..))]
    cpus: u16,
    /// The number of threads that run kernels [default: one for each core, and at least 4].
    #[arg(long, value_name = "N", help_heading = "Devices", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,

    /// Where to listen [default: only this task's address in the cluster].
    #[arg(long, value_name = "HOST:PORT", help_heading = "Access")]
    listen: Option<String>,
    /// A host, an address or a network (10.0.0.0/8) that may call, beside loopback and the
    /// cluster's hosts.
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = "Access")]
    allow: Vec<Hosts>,
    /// A folder in which graphs may read and write files [default: the working and the temporary
    /// folder].
    #[arg(long, value_name = "FOLDER", help_heading = "Access")]
    files: Vec<PathBuf>,

    /// How much to log: off, error, warn, info, debug or trace.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
}

fn parse_job(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(job, addresses)| (job.into(), addresses.into()))
        .ok_or("expected JOB=HOST:PORT,...")
}

pub fn main(args: &Args) -> Outcome {
    let config = std::env::var("TF_CONFIG").ok().filter(|text| !text.trim().is_empty());
    let config: TfConfig = config.map(|text| text.parse()).transpose()?.unwrap_or_default();
    let Some(job) = args.job.as_ref().or(config.job.as_ref()) else {
        let example =
            "rondel worker --cluster ps=localhost:2222 --cluster worker=localhost:2223 --job ps";
        return Err(Failure::Usage(format!(
            "which task is this? Set TF_CONFIG, or give flags, as in `{example}`"
        )));
    };
    let add = |cluster: ClusterSpec, (job, addresses): &(String, String)| {
        cluster.job(job, addresses.split(',').map(str::trim))
    };
    let cluster = if args.cluster.is_empty() {
        config.cluster
    } else {
        args.cluster.iter().fold(ClusterSpec::new(), add)
    };

    let mut server = Server::builder(cluster, job, args.task.or(config.index).unwrap_or(0))
        .cpus(args.cpus.into());
    server = args.threads.into_iter().fold(server, |server, count| server.threads(count.into()));
    server = args.listen.iter().fold(server, |server, address| server.listen(address));
    server = args.leader.iter().fold(server, |server, task| server.leader(task));
    server = args.allow.iter().fold(server, |server, hosts| server.allow(hosts.clone()));
    server = folders(args)?.into_iter().fold(server, |server, folder| server.allow_files(folder));

    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let filter = Targets::new()
        .with_target("rondel_worker", args.log)
        .with_default(args.log.min(LevelFilter::ERROR));
    tracing_subscriber::registry()
        .with(lines.with_ansi(std::io::stderr().is_terminal()))
        .with(filter)
        .init();

    let (stop, stopped) = std::sync::mpsc::channel();
    ctrlc::set_handler(move || _ = stop.send(()))
        .map_err(|error| status!(Internal, "cannot watch for signals: {error}"))?;
    let _server = server.start()?;
    _ = stopped.recv();
    Ok(())
}

fn folders(args: &Args) -> Outcome<Vec<PathBuf>> {
    if let Some(absent) = args.files.iter().find(|folder| !folder.is_dir()) {
        return Err(status!(NotFound, "--files: there is no folder {}", absent.display()).into());
    }
    if !args.files.is_empty() {
        return Ok(args.files.clone());
    }
    // Services and containers start in the root, which would open every file.
    let working = Some(std::env::current_dir().context(|| "the working folder")?)
        .filter(|folder| folder.parent().is_some());
    Ok(working.into_iter().chain([std::env::temp_dir()]).collect())
}
