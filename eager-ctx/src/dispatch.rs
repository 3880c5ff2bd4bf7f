//! What is prepared once for an op or a function with given attributes, input types and devices,
//! and how it runs.

use std::hash::{BuildHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use foldhash::fast::FixedState;
use rondel_device::Device;
use rondel_graph::{Attr, Attrs, Library, Node, Signature, Signatures, did_you_mean};
use rondel_kernel::{Kernel, KernelSpec, Memory, Step, call_kernel};
use rondel_runtime::{CompileOptions, Program, Runtime};
use rondel_status::{Result, ResultExt, Status, ensure, status};
use rondel_tensor::{DType, Tensor};
use smallvec::SmallVec;

use crate::Handle;
use crate::wrap::{Devices, wrap};

pub(crate) type Slots = SmallVec<[Option<Tensor>; 3]>;

/// All that decides what is prepared.
#[derive(Clone, Copy)]
pub(crate) struct Form<'a> {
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

impl Form<'_> {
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
        let known = || signature.attrs.iter().map(|attr| &*attr.name);
        for (name, _) in self.attrs.iter() {
            // TensorFlow reserves the names with a leading underscore for hints to the runtime.
            ensure!(
                name.starts_with('_') || known().any(|known| known == name),
                InvalidArgument,
                "{} has no attribute '{name}'{}",
                self.op,
                attribute_advice(name, known().collect())
            );
        }
        let types: Vec<DType> = self.inputs.iter().map(|input| input.0).collect();
        let node = Node::new(self.op.into(), signature.clone(), self.attrs.clone(), &types)?;
        let list =
            |types: &[DType]| types.iter().map(DType::to_string).collect::<Vec<_>>().join(", ");
        ensure!(
            node.input_types() == types,
            InvalidArgument,
            "{} takes ({}), but was given ({})",
            self.op,
            list(node.input_types()),
            list(&types)
        );
        let takes_values = (0..types.len()).all(|index| !node.is_ref_input(index))
            && signature.outputs.iter().all(|arg| !arg.is_ref);
        ensure!(
            takes_values,
            InvalidArgument,
            "{} works on reference edges, which only graphs have",
            self.op
        );
        Ok(node)
    }

    fn prepared(
        self,
        devices: Vec<usize>,
        outputs: Vec<(DType, Arc<Device>)>,
        body: Body,
    ) -> Prepared {
        Prepared {
            op: self.op.into(),
            attrs: self.attrs.clone(),
            inputs: self.inputs.into(),
            devices,
            outputs,
            body,
        }
    }

    /// Prepares the op's kernel or, if it names a function or `as_function` is set, a graph that
    /// holds just its node.
    pub fn prepare(
        self,
        runtime: &Runtime,
        library: Library,
        as_function: bool,
        unique: usize,
    ) -> Result<Prepared> {
        let signature = match library.get(self.op) {
            Some(function) => Arc::new(function.signature.clone()),
            None => runtime.ops().find(self.op).cloned().ok_or_else(|| {
                status!(
                    NotFound,
                    "there is no op or function called {}{}",
                    self.op,
                    runtime.ops().advice(self.op)
                )
            })?,
        };
        let node = self.node(&signature)?;
        let devices = runtime.client().devices();
        let device = &devices[self.device];
        if !as_function && !library.contains_key(self.op) {
            let kernel =
                runtime.ops().create(&KernelSpec::new(&node, device, runtime.services()))?;
            let outputs =
                node.output_types().iter().map(|&dtype| (dtype, device.clone())).collect();
            return Ok(self.prepared(
                vec![self.device],
                outputs,
                Body::Kernel { kernel, device: device.clone(), is_stateful: signature.stateful },
            ));
        }

        if let Some(program) = crate::joint::compile(runtime, &node, &library)? {
            let target = runtime.targets().iter().position(|target| target.name() == device.name());
            let first = target.expect("every device is a target") * node.output_types().len();
            let touched = [self.device]
                .into_iter()
                .chain((0..devices.len()).filter(|&other| other != self.device));
            let outputs =
                node.output_types().iter().map(|&dtype| (dtype, device.clone())).collect();
            return Ok(self.prepared(touched.collect(), outputs, Body::Joint(program, first)));
        }

        // The name keeps this graph's rendezvous keys and stateful kernels apart from those of the
        // others.
        let name = format!("{}_{unique}", self.op);
        let inputs = self.inputs.iter().map(|&(_, home)| devices[home].full_name()).collect();
        let places =
            Devices { inputs, call: device.full_name(), results: vec![device.full_name()] };
        let nodes = wrap(&node, &name, places, library, runtime.ops())?;

        let mut options = CompileOptions::default();
        (options.session, options.placement.default) =
            (format!("eager {:p}", device), device.name().clone());
        let program = runtime.compile(nodes, &options)?;
        let is_used = |&ordinal: &usize| {
            ordinal != self.device
                && program.devices().iter().any(|used| Arc::ptr_eq(used, &devices[ordinal]))
        };
        let touched = [self.device].into_iter().chain((0..devices.len()).filter(is_used)).collect();
        let outputs = program.fetches().iter().map(|fetch| (fetch.dtype, device.clone())).collect();
        Ok(self.prepared(touched, outputs, Body::Function(program)))
    }
}

fn attribute_advice(wrong: &str, known: Vec<&str>) -> String {
    match did_you_mean(wrong, known.iter().copied()) {
        _ if known.is_empty() => "; it takes none".into(),
        advice if advice.is_empty() => format!("; it takes {}", known.join(", ")),
        advice => advice,
    }
}

impl Prepared {
    pub fn is_stateful(&self) -> bool {
        match &self.body {
            Body::Kernel { is_stateful, .. } => *is_stateful,
            Body::Function(program) | Body::Joint(program, _) => program.is_stateful(),
        }
    }

    #[inline(always)]
    pub fn serves(&self, form: Form<'_>) -> bool {
        self.op == form.op
            && self.devices[0] == form.device
            && self.inputs.len() == form.inputs.len()
            && form.inputs.iter().zip(&self.inputs).all(|(theirs, ours)| theirs == ours)
            && (self.attrs.is_empty() && form.attrs.is_empty() || self.attrs == *form.attrs)
    }

    /// Runs a kernel on one or two inputs that are at hand, if it [can do
    /// so](Kernel::compute_borrowed).
    #[inline(always)]
    pub fn run_borrowed(&self, inputs: &[&Handle]) -> Option<Result<Handle>> {
        let Body::Kernel { kernel, device, is_stateful: false } = &self.body else { return None };
        let values: &[&Tensor] = match *inputs {
            [x] => &[x.on_host()?],
            [x, y] => &[x.on_host()?, y.on_host()?],
            _ => return None,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| kernel.compute_borrowed(device, values)))
            .unwrap_or_else(|payload| Some(Err(Status::from_panic("the kernel", &*payload))))?;
        Some(
            outcome
                .context(|| format!("{} on {device}", self.op))
                .map(|output| Handle::ready(output, device)),
        )
    }

    /// Runs it once in `step`. A kernel's inputs are on its device.
    #[inline]
    pub fn run(
        &self,
        step: &Arc<Step>,
        inputs: &mut [Option<Tensor>],
        outputs: &mut [Option<Tensor>],
    ) -> Result<()> {
        match &self.body {
            Body::Kernel { kernel, device, .. } => {
                if device.streams().is_some() {
                    stage(&**kernel, device, step, inputs)?;
                }
                call_kernel(&**kernel, device, step, inputs, outputs)
                    .context(|| format!("{} on {device}", self.op))
            }
            Body::Function(program) | Body::Joint(program, _) => {
                let first = if let Body::Joint(_, first) = self.body { first } else { 0 };
                let feeds: Vec<Tensor> = inputs.iter_mut().filter_map(Option::take).collect();
                let fetched = program.executor().run(step.clone(), &feeds, Default::default())?;
                for (slot, value) in outputs.iter_mut().zip(fetched.into_iter().skip(first)) {
                    *slot = Some(value.ok_or_else(|| {
                        status!(InvalidArgument, "{} returned a dead tensor", self.op)
                    })?);
                }
                Ok(())
            }
        }
    }
}

/// Moves each input to the memory in which the kernel wants it.
fn stage(
    kernel: &dyn Kernel,
    device: &Device,
    step: &Step,
    inputs: &mut [Option<Tensor>],
) -> Result<()> {
    for (index, input) in
        inputs.iter_mut().enumerate().filter_map(|(index, input)| Some((index, input.as_mut()?)))
    {
        match (kernel.input_memory(index), input.device_buffer(), device.streams()) {
            (Memory::Host, Some(_), _) => *input = device.read(input.clone(), step.deadline())?,
            (Memory::Device, None, Some(streams)) => *input = streams.upload(input)?,
            _ => {}
        }
    }
    Ok(())
}
