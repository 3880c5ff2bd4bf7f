use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rondel_device::{Client, DeviceName};
use rondel_formats::Model;
use rondel_graph::GraphDef;
use rondel_kernel::{FileAccess, RandomState};
use rondel_ops::OpenCheckpoints;
use rondel_partition::Source;
use rondel_refmap::RefMap;
use rondel_runtime::replicas::Assignment;
use rondel_runtime::{CompileOptions, Runtime};
use rondel_status::Result;
use rondel_sync::Mutex;

use super::Session;
use super::setup::Setup;
use crate::manager::GraphMgr;

/// The options of a [`Session`].
#[derive(Debug, Default)]
#[must_use]
pub struct SessionBuilder {
    runtime: Option<Runtime>,
    cpus: Option<usize>,
    replicas: Option<usize>,
    options: CompileOptions,
    tags: Vec<String>,
    folders: Vec<PathBuf>,
}

impl SessionBuilder {
    /// The number of CPU devices. By default, each replica has
    /// [as many as the graph names](cpus_named_by).
    pub fn cpus(mut self, count: usize) -> Self {
        self.cpus = Some(count);
        self
    }

    /// Runs `count` copies of each step, which divide the devices and the rows of each batch among
    /// them, and keep equal variables. Calls still take the whole batch, and give what one replica
    /// would.
    ///
    /// A step that trains must pass its loss and gradients through an `IdentityN` called
    /// `replica_mean`, or give them to an optimiser's `Apply` ops. The replicas average there.
    pub fn replicas(mut self, count: usize) -> Self {
        self.replicas = Some(count);
        self
    }

    /// Runs on a runtime of one's own, for other devices or more ops. It replaces
    /// [`cpus`](Self::cpus). Sessions on one runtime share the variables that have equal names.
    pub fn runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Whether to fold constants and merge common subexpressions.
    pub fn optimize(mut self, enable: bool) -> Self {
        self.options.optimize = enable;
        self
    }

    /// Whether a node that asks for an absent device goes to the nearest one. Otherwise that is an
    /// error.
    pub fn soft_placement(mut self, enable: bool) -> Self {
        self.options.placement.soft = enable;
        self
    }

    /// Runs what the graph puts on CPU `n` on GPU `n`, and the rest on the first GPU.
    pub fn on_gpus(mut self, enable: bool) -> Self {
        self.options.placement.instead_of_cpus = enable.then(|| "GPU".into());
        self
    }

    /// Whether each Recv starts only near its use, which saves the receiver's memory.
    pub fn delay_recvs(mut self, enable: bool) -> Self {
        self.options.delay_recvs = enable;
        self
    }

    /// Which of a SavedModel's MetaGraphs to [`load`](Self::load). The default is the only one, or
    /// else `serve`.
    pub fn tags(mut self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tags = tags.into_iter().map(Into::into).collect();
        self
    }

    /// Lets the graph's own ops read and write files in `folder`. Otherwise they can only read the
    /// SavedModel's.
    pub fn allow_files(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// A session on a binary or text GraphDef, or on a SavedModel, whose variables are restored.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Session> {
        let model = Model::load_with_tags(path, &self.tags)?;
        self.open(model)
    }

    /// Like [`load`](Self::load), for a model that is already in memory.
    pub fn open(self, model: Model) -> Result<Session> {
        let setup = Setup::of(&model);
        let session = self.adopt(model)?;
        setup.run(&session)?;
        Ok(session)
    }

    /// A session for looking at a model: no variable is read, and no node runs. The second result
    /// says whether [`open`](Self::open) has all the ops and files that it needs.
    pub fn inspect(self, model: Model) -> Result<(Session, Result<()>)> {
        let setup = Setup::of(&model);
        let session = self.adopt(model)?;
        let would_open = setup.check(&session);
        Ok((session, would_open))
    }

    /// A session on a graph. No node runs.
    pub fn build(self, graph: GraphDef) -> Result<Session> {
        self.adopt(graph.into())
    }

    fn adopt(self, model: Model) -> Result<Session> {
        let replicas = self.replicas.unwrap_or(1);
        let cpus = || cpus_named_by(&model.graph).saturating_mul(replicas);
        let runtime = match self.runtime {
            Some(runtime) => runtime,
            None => Runtime::with_cpus(self.cpus.unwrap_or_else(cpus))?,
        };
        let assign = || Assignment::new(runtime.targets(), replicas);
        let assignment = (replicas != 1).then(assign).transpose()?;
        let files = Arc::new(FileAccess::default());
        for folder in &self.folders {
            files.permit_writing(folder)?.keep();
        }
        for path in model.folder.iter().chain(&model.linked_files) {
            files.permit_reading(path)?.keep();
        }
        let random = Arc::new(RandomState::default());
        let checkpoints = Arc::new(OpenCheckpoints::default());

        let mut services = runtime.services().clone();
        services.insert(files.clone());
        services.insert(random.clone());
        services.insert(checkpoints.clone());
        let mut options = self.options;
        options.session = format!("session {}", runtime.next_step_id());
        options.services = Some(services);
        Ok(Session {
            graphs: Arc::new(GraphMgr::new(runtime)),
            source: Source::new(model.graph)?,
            options,
            assignment,
            declared_rows: BTreeMap::new(),
            files,
            random,
            checkpoints,
            signatures: model.signatures,
            saver: model.saver,
            assets: model.assets,
            callables: RefMap::new(),
            kept: Mutex::default(),
        })
    }
}

/// The number of CPU devices that reaches the highest one that a node asks for, within a client's
/// limit.
pub fn cpus_named_by(graph: &GraphDef) -> usize {
    let nodes =
        graph.nodes.iter().chain(graph.library.values().flat_map(|function| &function.nodes));
    let requests: HashSet<&str> = nodes.map(|node| &*node.device).collect();
    let names = requests.into_iter().filter_map(|request| request.parse::<DeviceName>().ok());
    let highest = names
        .filter(|name| name.kind.as_deref() == Some("CPU"))
        .filter_map(|name| name.index)
        .max();
    (highest.unwrap_or(0) as usize + 1).min(Client::MAX_DEVICES)
}
