//! From nodes to executors.

use std::ops::Range;
use std::sync::Arc;

use rondel_device::{Client, Device, Resources};
use rondel_executor::{Executor, Plan};
use rondel_graph::{Graph, Node, NodeDef, Role};
use rondel_kernel::{Kernel, KernelSpec, Services, SharedKernel, Step, call_kernel};
use rondel_partition::{Partition, Placement, delay_recvs, optimize, place, split};
use rondel_replicas::{Assignment, Replication, Template};
use rondel_status::{Result, ResultExt};
use rondel_tensor::{DType, Tensor};

use crate::{Runtime, builtin, memory};

/// The memory that folding one constant may take. What needs more is left for run time.
const FOLDING_MEMORY: usize = 256 << 20;

/// The options of [`Runtime::compile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompileOptions {
    /// Programs with the same session share their stateful kernels, by node name.
    pub session: String,
    /// How nodes find their devices.
    pub placement: Placement,
    /// Whether to fold constants, merge twins and let devices rewrite their partitions. The default
    /// is yes.
    pub optimize: bool,
    /// Whether each Recv starts only near its use. That saves the receiver's memory, and may cost
    /// time.
    pub delay_recvs: bool,
    /// Replaces the runtime's services.
    pub services: Option<Services>,
    /// By ordinal: where variables are found, in place of the devices' own resources.
    pub resources: Vec<Arc<Resources>>,
    /// Runs a copy of the step in each of these replicas.
    pub replication: Option<Replication>,
}

impl Default for CompileOptions {
    fn default() -> Self {
        Self {
            session: String::new(),
            placement: Placement::default(),
            optimize: true,
            delay_recvs: false,
            services: None,
            resources: Vec::new(),
            replication: None,
        }
    }
}

/// A value that a program returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fetch {
    /// Its type.
    pub dtype: DType,
    /// The device that returns it, unless that is in another process.
    pub device: Option<Arc<Device>>,
}

/// This process's partitions of a graph, ready to run.
#[derive(Debug)]
pub struct Program {
    executor: Executor,
    devices: Vec<Arc<Device>>,
    fetches: Vec<Fetch>,
    /// Keeps its stateful kernels in the runtime's cache.
    stateful: Vec<SharedKernel>,
    has_transfers: bool,
}

impl Program {
    /// Runs its steps.
    #[inline]
    pub fn executor(&self) -> &Executor {
        &self.executor
    }

    /// The devices of this process that have a partition.
    pub fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// Whether it has a stateful kernel, such as a random op's, whose state would go with it.
    pub fn is_stateful(&self) -> bool {
        !self.stateful.is_empty()
    }

    /// Whether it has a Send or a Recv. If not, its steps need no rendezvous.
    #[inline]
    pub fn has_transfers(&self) -> bool {
        self.has_transfers
    }

    /// Its `_Retval` nodes, in the order of their indices.
    #[inline]
    pub fn fetches(&self) -> &[Fetch] {
        &self.fetches
    }
}

impl Runtime {
    /// The partitions that `nodes` become. Those of other processes are included, but for replicas
    /// that have no device in this one. Functions must be inlined already.
    pub fn partition(
        &self,
        nodes: Vec<NodeDef>,
        options: &CompileOptions,
    ) -> Result<Vec<Partition>> {
        let mut graph = Graph::resolve(nodes, self.ops())?;
        let mut partitions = match &options.replication {
            Some(replication) => self.split_replicas(graph, replication, options)?,
            None => {
                place(&mut graph, self.targets(), &options.placement)?;
                self.optimize(&mut graph, options)?;
                split(graph, self.targets())?
            }
        };
        for Partition { target, graph, .. } in &mut partitions {
            if let Some(device) = self.local(&self.targets()[*target]).filter(|_| options.optimize)
            {
                self.ops()
                    .rewrite(device, graph)
                    .context(|| format!("rewriting the partition of {device}"))?;
            }
            if options.delay_recvs {
                delay_recvs(graph)?;
            }
        }
        Ok(partitions)
    }

    /// Partitions `nodes`, and plans this process's part. A failure leaves no kernel behind.
    pub fn compile(&self, nodes: Vec<NodeDef>, options: &CompileOptions) -> Result<Program> {
        let mut fetches = Vec::new();
        let mut local = Vec::new();
        for Partition { target, graph, .. } in self.partition(nodes, options)? {
            let device = self.local(&self.targets()[target]);
            for node in graph.nodes().iter().filter(|node| node.role() == Role::Retval) {
                let fetch = Fetch { dtype: node.input_types()[0], device: device.cloned() };
                fetches.push((node.attrs.get::<usize>("index")?, fetch));
            }
            local.extend(device.map(|device| (device, graph)));
        }
        fetches.sort_by_key(|(index, _)| *index);

        let nodes = || local.iter().flat_map(|(_, graph)| graph.nodes());
        let has_transfers = nodes().any(|node| matches!(node.role(), Role::Send | Role::Recv));
        let slots = Arc::new(builtin::assign_slots(nodes())?);
        let mut services = options.services.as_ref().unwrap_or(self.services()).clone();
        services.insert(slots.clone());

        let mut plans = Vec::new();
        let mut stateful = Vec::new();
        for (device, graph) in &mut local {
            let mut create = |node: &Node| {
                self.kernel(KernelSpec::new(node, device, &services), options, &mut stateful)
            };
            plans.push(plan(graph, device, &mut create)?);
        }
        Ok(Program {
            executor: Executor::new(plans, slots, self.client().pool().clone())?,
            devices: local.into_iter().map(|(device, _)| device.clone()).collect(),
            fetches: fetches.into_iter().map(|(_, fetch)| fetch).collect(),
            stateful,
            has_transfers,
        })
    }

    fn split_replicas(
        &self,
        mut step: Graph,
        replication: &Replication,
        options: &CompileOptions,
    ) -> Result<Vec<Partition>> {
        let assignment = &replication.assignment;
        place(&mut step, assignment.devices(0), &options.placement)?;
        let mut template = Template::new(step, replication, self.ops())?;
        self.optimize(&mut template.graph, options)?;
        let mut partitions = Vec::new();
        for replica in self.local_replicas(assignment) {
            partitions.extend(split(template.instantiate(replica, self.ops())?, self.targets())?);
        }
        Ok(partitions)
    }

    /// The replicas from the first to the last that has a device in this process.
    pub fn local_replicas(&self, assignment: &Assignment) -> Range<usize> {
        let is_local = |&replica: &usize| {
            assignment.devices(replica).iter().any(|target| self.local(target).is_some())
        };
        let mut local = (0..assignment.replicas()).filter(is_local);
        local.next().map_or(0..0, |first| first..local.next_back().unwrap_or(first) + 1)
    }

    fn optimize(&self, graph: &mut Graph, options: &CompileOptions) -> Result<()> {
        if !options.optimize {
            return Ok(());
        }
        let pool = self.client().pool().clone();
        let scratch = Client::builder().pool(pool).memory_limit(FOLDING_MEMORY).build()?;
        optimize(graph, &mut |node, inputs| self.fold(node, inputs, &scratch.devices()[0]).ok())
    }

    fn kernel<'a>(
        &self,
        mut spec: KernelSpec<'a>,
        options: &'a CompileOptions,
        holds: &mut Vec<SharedKernel>,
    ) -> Result<Arc<dyn Kernel>> {
        let node = spec.node();
        let ordinal =
            self.client().devices().iter().position(|own| Arc::ptr_eq(own, spec.device()));
        if let Some(resources) = ordinal.and_then(|ordinal| options.resources.get(ordinal)) {
            spec = spec.with_resources(resources);
        }
        // A transfer keeps no state, and its name may mean another edge in the session's next
        // graph.
        if !node.signature().stateful || node.role() != Role::Compute {
            return self.ops().create(&spec).map(Arc::from);
        }
        holds.push(self.kernel_cache().hold(&options.session, self.ops(), &spec)?);
        Ok(holds[holds.len() - 1].kernel().clone())
    }

    fn fold(&self, node: &Node, inputs: Vec<Tensor>, device: &Arc<Device>) -> Result<Vec<Tensor>> {
        let kernel = self.ops().create(&KernelSpec::new(node, device, &Services::default()))?;
        let mut inputs = Vec::from_iter(inputs.into_iter().map(Some));
        let mut outputs = vec![None; node.output_types().len()];
        call_kernel(&*kernel, device, &Step::builder(0).build(), &mut inputs, &mut outputs)?;
        Ok(outputs.into_iter().flatten().collect())
    }
}

fn plan(
    graph: &mut Graph,
    device: &Arc<Device>,
    create: &mut dyn FnMut(&Node) -> Result<Arc<dyn Kernel>>,
) -> Result<Plan> {
    if device.streams().is_none() {
        return Plan::new(graph, device.clone(), |id| create(&graph[id]));
    }
    let mut kernels = memory::reconcile(graph, create)?;
    Plan::new(graph, device.clone(), |id| Ok(kernels[id].take().expect("it is asked for once")))
}
