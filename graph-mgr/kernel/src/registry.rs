use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use rondel_device::Device;
use rondel_graph::{Attrs, Graph, Node, NodeDef, Signature, Signatures, did_you_mean, primitive};
use rondel_status::{Code, Result, ResultExt, ensure, status};
use rondel_tensor::Tensor;

use crate::{Kernel, KernelSpec, Services, Step, call_kernel};

type Factory = Arc<dyn Fn(&KernelSpec<'_>) -> Result<Box<dyn Kernel>> + Send + Sync>;

/// Lets a kind of device change its partitions before they are optimised, for instance to fuse
/// nodes.
pub trait Rewrite: Send + Sync + 'static {
    /// Changes `graph`, all of which runs on `device`. Nodes with an effect must stay.
    fn rewrite(&self, device: &Device, graph: &mut Graph) -> Result<()>;
}

/// Ops by name, each with its signature and a factory of kernels for each kind of device.
#[derive(Clone, Default)]
pub struct Registry {
    ops: HashMap<String, Op>,
    rewrites: Vec<(String, Arc<dyn Rewrite>)>,
    advice: Vec<Advice>,
}

/// Which missing ops a text is about, and that text.
type Advice = (Arc<dyn Fn(&str) -> bool + Send + Sync>, String);

#[derive(Clone)]
struct Op {
    signature: Arc<Signature>,
    cpu: Factory,
    others: Vec<(String, Factory)>,
}

impl Registry {
    /// A registry with no ops.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds or replaces an op and its CPU kernel. `signature` is in the form that [`Signature`]
    /// describes, or is just the name of a [`primitive`].
    ///
    /// # Panics
    /// If the signature is malformed, since it is part of the program.
    /// [`define_parsed`](Self::define_parsed) takes one from elsewhere.
    #[track_caller]
    pub fn define(
        &mut self,
        signature: &str,
        factory: impl Fn(&KernelSpec<'_>) -> Result<Box<dyn Kernel>> + Send + Sync + 'static,
    ) {
        self.insert(parse(signature), Arc::new(factory));
    }

    /// Like [`define`](Self::define), with a signature that is already parsed.
    pub fn define_parsed(
        &mut self,
        signature: Signature,
        factory: impl Fn(&KernelSpec<'_>) -> Result<Box<dyn Kernel>> + Send + Sync + 'static,
    ) {
        self.insert(Arc::new(signature), Arc::new(factory));
    }

    fn insert(&mut self, signature: Arc<Signature>, cpu: Factory) {
        self.ops.insert(signature.name.clone(), Op { signature, cpu, others: Vec::new() });
    }

    /// Gives a defined op a kernel for another kind of device. Where the factory answers
    /// `Unimplemented`, and for ops without one, such a device runs the CPU's kernel on host
    /// memory.
    pub fn specialize(
        &mut self,
        op: &str,
        kind: &str,
        factory: impl Fn(&KernelSpec<'_>) -> Result<Box<dyn Kernel>> + Send + Sync + 'static,
    ) -> Result<()> {
        let op =
            self.ops.get_mut(op).ok_or_else(|| status!(NotFound, "the op {op} is not defined"))?;
        op.others.insert(0, (kind.into(), Arc::new(factory)));
        Ok(())
    }

    /// Makes the CPU kernel of a defined op by `factory` for the nodes that `applies` accepts, as
    /// for a further element type.
    ///
    /// # Panics
    /// If the op is not defined.
    #[track_caller]
    pub fn overload(
        &mut self,
        op: &str,
        applies: fn(&Node) -> bool,
        factory: impl Fn(&KernelSpec<'_>) -> Result<Box<dyn Kernel>> + Send + Sync + 'static,
    ) {
        let Some(known) = self.ops.get_mut(op) else { panic!("the op {op} is not defined") };
        let usual = known.cpu.clone();
        known.cpu =
            Arc::new(move |spec| if applies(spec.node()) { factory(spec) } else { usual(spec) });
    }

    /// Defines `name` as another name for `op`, with its CPU kernel.
    ///
    /// # Panics
    /// If the op is not defined.
    #[track_caller]
    pub fn alias(&mut self, name: &str, op: &str) {
        let Some(known) = self.ops.get(op) else { panic!("the op {op} is not defined") };
        let mut signature = Signature::clone(&known.signature);
        signature.name = name.into();
        self.insert(Arc::new(signature), known.cpu.clone());
    }

    /// Adds a rewrite for the partitions of a kind of device.
    pub fn add_rewrite(&mut self, kind: &str, rewrite: impl Rewrite) {
        self.rewrites.push((kind.into(), Arc::new(rewrite)));
    }

    /// Adds a sentence to the error for each missing op whose name `applies` accepts.
    pub fn add_advice(
        &mut self,
        applies: impl Fn(&str) -> bool + Send + Sync + 'static,
        advice: impl Into<String>,
    ) {
        self.advice.push((Arc::new(applies), advice.into()));
    }

    /// The signatures, in the order of their names.
    pub fn signatures(&self) -> Vec<&Signature> {
        let mut signatures: Vec<_> = self.ops.values().map(|op| &*op.signature).collect();
        signatures.sort_unstable_by_key(|signature| &signature.name);
        signatures
    }

    /// Applies the rewrites for the kind of `device`.
    pub fn rewrite(&self, device: &Device, graph: &mut Graph) -> Result<()> {
        self.rewrites
            .iter()
            .filter(|(kind, _)| kind == device.kind())
            .try_for_each(|(_, rewrite)| rewrite.rewrite(device, graph))
    }

    /// Makes the kernel of a node. An error names the node.
    pub fn create(&self, spec: &KernelSpec<'_>) -> Result<Box<dyn Kernel>> {
        let node = spec.node();
        let op =
            self.ops.get(node.op()).ok_or_else(|| status!(NotFound, "{node} has no kernel"))?;
        let own = op
            .others
            .iter()
            .filter(|(kind, _)| kind == spec.device().kind())
            .map(|(_, factory)| factory(spec));
        let mut own = own
            .filter(|made| !made.as_ref().is_err_and(|error| error.code() == Code::Unimplemented));
        own.next().unwrap_or_else(|| (op.cpu)(spec)).context(|| node)
    }

    /// Makes a kernel for `op` and runs it once, as tests of kernels want to. Types are inferred
    /// from the inputs.
    pub fn evaluate(
        &self,
        device: &Arc<Device>,
        op: &str,
        attrs: Attrs,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let types: Vec<_> = inputs.iter().map(Tensor::dtype).collect();
        let node = Node::new(op.into(), self.of(&NodeDef::new(op, op))?.clone(), attrs, &types)?;
        let wanted = node.input_types();
        let fits = |index: usize| types[index] == wanted[index] || node.is_ref_input(index);
        ensure!(
            types.len() == wanted.len() && (0..types.len()).all(fits),
            InvalidArgument,
            "{node} takes {wanted:?}, not {types:?}"
        );
        let kernel = self.create(&KernelSpec::new(&node, device, &Services::default()))?;
        let mut inputs: Vec<_> = inputs.into_iter().map(Some).collect();
        let mut outputs = vec![None; node.output_types().len()];
        call_kernel(&*kernel, device, &Step::builder(0).build(), &mut inputs, &mut outputs)
            .context(|| &node)?;
        Ok(outputs.into_iter().flatten().collect())
    }
}

#[track_caller]
fn parse(signature: &str) -> Arc<Signature> {
    match primitive(signature).cloned().map_or_else(|| signature.parse().map(Arc::new), Ok) {
        Ok(signature) => signature,
        Err(error) => panic!("{error}"),
    }
}

impl Signatures for Registry {
    fn signature(&self, op: &str) -> Option<&Arc<Signature>> {
        self.ops.get(op).map(|op| &op.signature)
    }

    fn advice(&self, op: &str) -> String {
        let advice = self.advice.iter().find(|(applies, _)| applies(op));
        advice.map_or_else(
            || did_you_mean(op, self.ops.keys().map(String::as_str)),
            |(_, advice)| format!(": {advice}"),
        )
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("ops", &self.ops.len()).finish_non_exhaustive()
    }
}
