//! What is prepared once for an op or a function with given attributes, input types and devices, and how it runs.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::fast::FixedState;
use rondel_device::Device;
use rondel_functions::{CompileOptions, Program, Runtime};
use rondel_graph::{Attr, Attrs, GraphBuilder, Library, Node, NodeDef, Signature, Signatures};
use rondel_kernel::{Kernel, KernelSpec, Memory, Step, call_kernel};
use rondel_partition::Source;
use rondel_status::{Result, ResultExt, ensure, status};
use rondel_tensor::{DType, Tensor};
use smallvec::SmallVec;

pub(crate) type Slots = SmallVec<[Option<Tensor>; 3]>;

/// All that decides what is prepared.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    pub op: &'a str,
    pub attrs: &'a Attrs,
    pub device: usize,
    /// The type and the device of each input.
    pub inputs: &'a [(DType, usize)],
}

pub(crate) struct Prepared {
    op: String,
    attrs: Attrs,
    inputs: Vec<(DType, usize)>,
    /// The ordinals of the devices that it touches, its own first.
    pub devices: Vec<usize>,
    pub outputs: Vec<(DType, Arc<Device>)>,
    pub body: Body,
}

pub(crate) enum Body {
    Kernel {
        kernel: Box<dyn Kernel>,
        device: Arc<Device>,
        is_stateful: bool,
    },
    Function(Program),
    /// A [joint](crate::joint) call, and where this process's results start among its fetches.
    Joint(Program, usize),
}

impl Shape<'_> {
    #[inline(always)]
    pub fn hash(self) -> u64 {
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(self.op.as_bytes());
        hasher.write_usize(self.device);
        self.inputs.iter().for_each(|(dtype, _)| dtype.hash(&mut hasher));
        for (_, attr) in self.attrs.iter() {
            match attr {
                Attr::Int(value) => value.hash(&mut hasher),
                Attr::Float(value) => value.to_bits().hash(&mut hasher),
                Attr::String(bytes) => bytes.hash(&mut hasher),
                _ => {}
            }
        }
        hasher.finish()
    }

    fn node(self, signature: &Arc<Signature>) -> Result<Node> {
        let types: Vec<DType> = self.inputs.iter().map(|input| input.0).collect();
        let node = Node::new(self.op.into(), signature.clone(), self.attrs.clone(), &types)?;
        let list = |types: &[DType]| types.iter().map(DType::to_string).collect::<Vec<_>>().join(", ");
        ensure!(
            node.input_types() == types,
            InvalidArgument,
            "{} takes ({}), but was given ({})",
            self.op,
            list(node.input_types()),
            list(&types)
        );
        let takes_values =
            (0..types.len()).all(|index| !node.is_ref_input(index)) && signature.outputs.iter().all(|arg| !arg.is_ref);
        ensure!(takes_values, InvalidArgument, "{} works on reference edges, which only graphs have", self.op);
        Ok(node)
    }

    fn prepared(self, devices: Vec<usize>, outputs: Vec<(DType, Arc<Device>)>, body: Body) -> Prepared {
        Prepared { op: self.op.into(), attrs: self.attrs.clone(), inputs: self.inputs.into(), devices, outputs, body }
    }

    /// Prepares the op's kernel or, if it names a function or `as_function` is set, a graph that holds just its node.
    pub fn prepare(self, runtime: &Runtime, library: Library, as_function: bool, unique: usize) -> Result<Prepared> {
        let signature = match library.get(self.op) {
            Some(function) => Arc::new(function.signature.clone()),
            None => runtime.ops().find(self.op).cloned().ok_or_else(|| {
                status!(NotFound, "there is no op or function called {}{}", self.op, runtime.ops().advice(self.op))
            })?,
        };
        let (node, devices) = (self.node(&signature)?, runtime.client().devices());
        let device = &devices[self.device];
        if !as_function && !library.contains_key(self.op) {
            let kernel = runtime.ops().create(&KernelSpec::new(&node, device, runtime.services()))?;
            let outputs = node.output_types().iter().map(|&dtype| (dtype, device.clone())).collect();
            return Ok(self.prepared(
                vec![self.device],
                outputs,
                Body::Kernel { kernel, device: device.clone(), is_stateful: signature.stateful },
            ));
        }

        if let Some(program) = crate::joint::compile(runtime, &node, &library)? {
            let target = runtime.targets().iter().position(|target| target.name() == device.name());
            let first = target.expect("every device is a target") * node.output_types().len();
            let touched = [self.device].into_iter().chain((0..devices.len()).filter(|&other| other != self.device));
            let outputs = node.output_types().iter().map(|&dtype| (dtype, device.clone())).collect();
            return Ok(self.prepared(touched.collect(), outputs, Body::Joint(program, first)));
        }

        // The name keeps this graph's rendezvous keys and stateful kernels apart from those of the others.
        let (name, mut builder) = (format!("{}_{unique}", self.op), GraphBuilder::new());
        let mut call = NodeDef::new(&name, self.op);
        for (index, &(dtype, home)) in self.inputs.iter().enumerate() {
            let arg = builder.op("_Arg").name(&format!("{name}/_input_{index}")).device(devices[home].full_name());
            call.inputs.push(arg.attr("index", index).attr("T", dtype).finish().to_string());
        }
        for index in 0..node.output_types().len() {
            let result = builder.op("_Retval").name(&format!("{name}/_result_{index}")).device(device.full_name());
            result.attr("index", index).input(format!("{name}:{index}")).finish();
        }
        (call.device, call.attrs) = (device.full_name().into(), node.attrs.clone());
        let mut graph = builder.finish();
        graph.nodes.push(call);
        graph.library = library;

        let mut options = CompileOptions::default();
        (options.session, options.placement.default) = (format!("eager {:p}", device), device.name().clone());
        let program = runtime.compile(Source::new(graph)?.into_whole(runtime.ops())?, &options)?;
        let is_used = |&ordinal: &usize| {
            ordinal != self.device && program.devices().iter().any(|used| Arc::ptr_eq(used, &devices[ordinal]))
        };
        let touched = [self.device].into_iter().chain((0..devices.len()).filter(is_used)).collect();
        let outputs = program.fetches().iter().map(|fetch| (fetch.dtype, device.clone())).collect();
        Ok(self.prepared(touched, outputs, Body::Function(program)))
    }
}

impl Prepared {
    #[inline(always)]
    pub fn serves(&self, shape: Shape<'_>) -> bool {
        self.op == shape.op
            && self.devices[0] == shape.device
            && self.inputs == shape.inputs
            && self.attrs == *shape.attrs
    }

    /// Runs it once in `step`. A kernel's inputs are on its device.
    #[inline]
    pub fn run(&self, step: &Arc<Step>, inputs: &mut [Option<Tensor>], outputs: &mut [Option<Tensor>]) -> Result<()> {
        match &self.body {
            Body::Kernel { kernel, device, .. } => {
                if device.streams().is_some() {
                    stage(&**kernel, device, step, inputs)?;
                }
                call_kernel(&**kernel, device, step, inputs, outputs).context(|| format!("{} on {device}", self.op))
            }
            Body::Function(program) | Body::Joint(program, _) => {
                let first = if let Body::Joint(_, first) = self.body { first } else { 0 };
                let feeds: Vec<Tensor> = inputs.iter_mut().filter_map(Option::take).collect();
                let fetched = program.executor().run(step.clone(), &feeds, Default::default())?;
                for (slot, value) in outputs.iter_mut().zip(fetched.into_iter().skip(first)) {
                    *slot = Some(value.ok_or_else(|| status!(InvalidArgument, "{} returned a dead tensor", self.op))?);
                }
                Ok(())
            }
        }
    }
}

/// Moves each input to the memory in which the kernel wants it.
fn stage(kernel: &dyn Kernel, device: &Device, step: &Step, inputs: &mut [Option<Tensor>]) -> Result<()> {
    for (index, input) in inputs.iter_mut().enumerate().filter_map(|(index, input)| Some((index, input.as_mut()?))) {
        match (kernel.input_memory(index), input.device_buffer(), device.streams()) {
            (Memory::Host, Some(_), _) => *input = device.read(input.clone(), step.deadline())?,
            (Memory::Device, None, Some(streams)) => *input = streams.upload(input)?,
            _ => {}
        }
    }
    Ok(())
}
