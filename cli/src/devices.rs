//! The options that say which graph runs on what.

use std::path::PathBuf;

use rondel_graph_mgr::{Algorithm, Client, Model, Runtime, Session, SessionBuilder, cpus_named_by};
use rondel_status::Result;

use crate::gpus::GpuArgs;
use crate::processes::Process;

#[derive(clap::Args)]
pub struct GraphArgs {
    /// A binary or text GraphDef, or a SavedModel's folder.
    #[arg(value_name = "GRAPH")]
    pub path: PathBuf,
    /// The tags of the SavedModel's MetaGraph [default: the only one, or else `serve`].
    #[arg(long, value_name = "TAG,...", value_delimiter = ',')]
    tags: Vec<String>,
    /// Run this many copies of the step, each on its own devices and its own rows of the batch.
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Devices", value_parser = clap::value_parser!(u32).range(1..))]
    replicas: u32,
    /// The number of CPU devices in all [default: as many as the graph names, for each replica].
    #[arg(long, value_name = "N", help_heading = "Devices", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    #[command(flatten)]
    gpus: GpuArgs,
    /// The number of threads that the devices share [default: one for each core].
    #[arg(long, value_name = "N", help_heading = "Devices", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// The most memory for each device's tensors, such as 4GiB [default: most of the machine's or
    /// the cgroup's, for all devices together].
    #[arg(long, value_name = "SIZE", help_heading = "Devices", value_parser = crate::bytes::parse)]
    memory: Option<usize>,
    /// Put nodes that ask for an absent device on the nearest one.
    #[arg(long, help_heading = "Devices")]
    soft_placement: bool,
    /// The algorithm of collectives: `auto`, `ring` or `reproducible`.
    #[arg(long, value_name = "NAME", default_value = "auto", help_heading = "Devices")]
    algorithm: Algorithm,
    /// Run the graph as it is written: fold no constants and merge no nodes.
    #[arg(long)]
    no_optimize: bool,
    /// Start each Recv only near its use, to save the receiver's memory.
    #[arg(long)]
    delay_recvs: bool,
    /// A folder in which the graph's own ops may read and write files.
    #[arg(long, value_name = "FOLDER")]
    files: Vec<PathBuf>,
}

impl GraphArgs {
    pub fn load(&self) -> Result<Model> {
        Model::load_with_tags(&self.path, &self.tags)
    }

    pub fn runtime(&self, model: &Model, process: &Process) -> Result<Runtime> {
        let named = || cpus_named_by(&model.graph).saturating_mul(self.replicas as usize);
        let cpus = self.cpus.map_or_else(named, |count| count as usize);
        let mut client =
            process.job().map_or_else(|| Ok(Client::builder().cpus(cpus)), |job| job.cpus(cpus))?;
        if let Some(threads) = self.threads {
            client = client.threads(threads.into());
        }
        if let Some(bytes) = self.memory {
            client = client.memory_limit(bytes);
        }
        self.gpus.runtime(client, cpus, process)?.algorithm(self.algorithm).build()
    }

    pub fn session(&self, runtime: Runtime) -> SessionBuilder {
        let session = Session::builder()
            .runtime(runtime)
            .replicas(self.replicas as usize)
            .optimize(!self.no_optimize)
            .delay_recvs(self.delay_recvs);
        let session = session.on_gpus(self.gpus.on_gpus);
        self.files
            .iter()
            .fold(session.soft_placement(self.soft_placement), SessionBuilder::allow_files)
    }
}
