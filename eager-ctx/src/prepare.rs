//! Making the kernel or the program of a call.

use std::sync::Arc;

use rondel_graph::{Library, Node, NodeDef, Role, Signature, Signatures, did_you_mean};
use rondel_kernel::{KernelSpec, Services};
use rondel_runtime::{CompileOptions, Program, Runtime};
use rondel_status::{Result, ensure, status};
use rondel_sync::Mutex;
use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_tensor::DType;

use crate::key::KeyRef;
use crate::prepared::{Body, Prepared};
use crate::wrap::{Devices, wrap};

pub(crate) struct Compiler {
    pub runtime: Runtime,
    pub services: Services,
    pub library: Mutex<Library>,
    pub ops_as_functions: bool,
    /// Numbers the graphs, which keeps their rendezvous keys and stateful kernels apart.
    pub graphs_made: AtomicUsize,
}

impl Compiler {
    /// Prepares an op's kernel, or a graph that holds just the call's node.
    pub fn prepare(&self, key: KeyRef<'_>) -> Result<Prepared> {
        let library = self.library.lock().clone();
        let function = library.get(key.op);
        let signature = match function {
            Some(function) => Arc::new(function.signature.clone()),
            None => self.find_op(key.op)?,
        };
        let node = make_node(key, &signature)?;
        let devices = self.runtime.client().devices();
        let device = &devices[key.device];

        let body = if function.is_none() && !self.ops_as_functions {
            let spec = KernelSpec::new(&node, device, &self.services);
            let kernel = self.runtime.ops().create(&spec)?;
            Body::Kernel { kernel, is_stateful: signature.stateful }
        } else if let Some(program) = self.compile_joint(&node, &library)? {
            let targets = self.runtime.targets();
            let target = targets.iter().position(|target| target.name() == device.name());
            let target = target.expect("every device is a target");
            Body::Joint { program, first_output: target * node.output_types().len() }
        } else {
            Body::Function(self.compile_local(key, &node, library)?)
        };

        let touches = |ordinal: usize| match &body {
            Body::Kernel { .. } => false,
            Body::Function(program) => {
                program.devices().iter().any(|used| Arc::ptr_eq(used, &devices[ordinal]))
            }
            Body::Joint { .. } => true,
        };
        let mut ordinals = vec![key.device];
        ordinals.extend((0..devices.len()).filter(|&other| other != key.device && touches(other)));
        let output_types = node.output_types().to_vec();
        Ok(Prepared { op: key.op.into(), device: device.clone(), ordinals, output_types, body })
    }

    fn find_op(&self, op: &str) -> Result<Arc<Signature>> {
        let ops = self.runtime.ops();
        let missing =
            || status!(NotFound, "there is no op or function called {op}{}", ops.advice(op));
        ops.find(op).cloned().ok_or_else(missing)
    }

    fn compile_local(&self, key: KeyRef<'_>, call: &Node, library: Library) -> Result<Program> {
        let devices = self.runtime.client().devices();
        let device = &devices[key.device];
        let places = Devices {
            inputs: key.inputs.iter().map(|input| devices[input.device].full_name()).collect(),
            call: device.full_name(),
            results: vec![device.full_name()],
        };
        let name = format!("{}_{}", key.op, self.graphs_made.fetch_add(1, Relaxed));
        let nodes = wrap(call, &name, places, library, self.runtime.ops())?;
        let mut options = self.options(format!("eager {device:p}"));
        options.placement.default = device.name().clone();
        self.runtime.compile(nodes, &options)
    }

    /// The program of a call that all the processes of a job make together, which is so if its
    /// function puts nodes on devices by name.
    ///
    /// Every process must cut the same graph, so that graph says nothing of the caller. The inputs
    /// are those of the process with the job's first device, nodes that name no device run there,
    /// and every device gets the results.
    fn compile_joint(&self, call: &Node, library: &Library) -> Result<Option<Program>> {
        let runtime = &self.runtime;
        if runtime.remote().is_none() || !library.contains_key(call.op()) {
            return Ok(None);
        }
        let results = Vec::from_iter(runtime.targets().iter().map(|target| &**target.full_name()));
        let inputs = vec![results[0]; call.input_types().len()];
        let places = Devices { inputs, call: "", results };
        let nodes = wrap(call, call.op(), places, library.clone(), runtime.ops())?;
        let names_a_device = |node: &NodeDef| {
            !node.device.is_empty() && !matches!(Role::of(&node.op), Role::Arg | Role::Retval)
        };
        if !nodes.iter().any(names_a_device) {
            return Ok(None);
        }
        runtime.compile(nodes, &self.options("eager".into())).map(Some)
    }

    fn options(&self, session: String) -> CompileOptions {
        let mut options = CompileOptions::default();
        options.session = session;
        options.services = Some(self.services.clone());
        options
    }
}

fn make_node(key: KeyRef<'_>, signature: &Arc<Signature>) -> Result<Node> {
    let op = key.op;
    let known = Vec::from_iter(signature.attrs.iter().map(|attr| &*attr.name));
    for (name, _) in key.attrs.iter() {
        // TensorFlow reserves the names with a leading underscore for hints to the runtime.
        ensure!(
            name.starts_with('_') || known.contains(&name),
            InvalidArgument,
            "{op} has no attribute '{name}'{}",
            attribute_advice(name, &known)
        );
    }
    let types = Vec::from_iter(key.inputs.iter().map(|input| input.dtype));
    let node = Node::new(op.into(), signature.clone(), key.attrs.clone(), &types)?;
    let list = |types: &[DType]| Vec::from_iter(types.iter().map(DType::to_string)).join(", ");
    ensure!(
        node.input_types() == types,
        InvalidArgument,
        "{op} takes ({}), but was given ({})",
        list(node.input_types()),
        list(&types)
    );
    let has_references = (0..types.len()).any(|index| node.is_ref_input(index))
        || signature.outputs.iter().any(|output| output.is_ref);
    ensure!(
        !has_references,
        InvalidArgument,
        "{op} works on reference edges, which only graphs have"
    );
    Ok(node)
}

fn attribute_advice(wrong: &str, known: &[&str]) -> String {
    match did_you_mean(wrong, known.iter().copied()) {
        _ if known.is_empty() => "; it takes none".into(),
        advice if advice.is_empty() => format!("; it takes {}", known.join(", ")),
        advice => advice,
    }
}
