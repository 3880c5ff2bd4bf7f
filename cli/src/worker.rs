//! `rondel worker`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::mpsc;

use rondel_device::DeviceName;
use rondel_status::{Result, ensure};
use rondel_worker::{ClusterSpec, Hosts, Server, ServerBuilder, TfConfig};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::failure::{Failure, Outcome};
use crate::signals;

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
    /// The most memory for each device's tensors, such as 4GiB [default: most of the machine's or
    /// the cgroup's, for all devices together].
    #[arg(long, value_name = "SIZE", help_heading = "Devices", value_parser = crate::bytes::parse)]
    memory: Option<usize>,

    /// Where to listen [default: only this task's address in the cluster].
    #[arg(long, value_name = "HOST:PORT", help_heading = "Access")]
    listen: Option<String>,
    /// A host, an address or a network (10.0.0.0/8) that may call, beside loopback and the
    /// cluster's hosts.
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = "Access")]
    allow: Vec<Hosts>,
    /// A folder in which graphs may read and write files, such as checkpoints [default: none].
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
    let mut cluster = if args.cluster.is_empty() { config.cluster } else { ClusterSpec::new() };
    for (job, addresses) in &args.cluster {
        cluster = cluster.job(job, addresses.split(',').map(str::trim));
    }
    let index = args.task.or(config.index).unwrap_or(0);
    let server = configure(Server::builder(cluster, job, index), args)?;
    start_logging(args.log);

    // The start may wait minutes for a name, and a signal must end that too.
    let (send, events) = mpsc::channel();
    let on_signal = send.clone();
    signals::watch(&signals::ENDING, move |_| _ = on_signal.send(Event::Signal))?;
    std::thread::spawn(move || send.send(Event::Started(server.start())));
    if let Ok(Event::Started(server)) = events.recv() {
        let _serving = server?;
        _ = events.recv();
    }
    Ok(())
}

enum Event {
    Started(Result<Server>),
    Signal,
}

fn configure(server: ServerBuilder, args: &Args) -> Result<ServerBuilder> {
    let mut server = server.cpus(args.cpus.into());
    if let Some(count) = args.threads {
        server = server.threads(count.into());
    }
    if let Some(bytes) = args.memory {
        server = server.memory_limit(bytes);
    }
    if let Some(address) = &args.listen {
        server = server.listen(address);
    }
    if let Some(task) = &args.leader {
        server = server.leader(task);
    }
    for hosts in &args.allow {
        server = server.allow(hosts.clone());
    }
    for folder in &args.files {
        ensure!(folder.is_dir(), NotFound, "--files: there is no folder {}", folder.display());
        server = server.allow_files(folder);
    }
    Ok(server)
}

fn start_logging(level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal());
    let filter = Targets::new()
        .with_target("rondel_worker", level)
        .with_default(level.min(LevelFilter::ERROR));
    tracing_subscriber::registry().with(lines).with(filter).init();
}
