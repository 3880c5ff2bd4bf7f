//! The variables that no saver covers: all of a plain graph's, and the local ones of a SavedModel
//! from TensorFlow 1, such as a metric's totals.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rondel_formats::{Checkpoint, CheckpointWriter};
use rondel_graph::{Attr, GraphBuilder, GraphDef, NodeDef, Output, TensorName, did_you_mean};
use rondel_partition::{Request, Source};
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, PartialShape, Tensor};

use crate::StepOptions;
use crate::session::Session;
use crate::session::setup::path_tensor;

/// `string[n]`: the variables that had no value.
const UNINITIALISED: &str = "_rondel/uninitialised";
/// How the keys of these variables start if there is a saver, whose own keys could be any others.
const BESIDE_SAVER: &str = "_rondel/variables/";

struct Variable<'a> {
    node: &'a NodeDef,
    key: String,
    dtype: DType,
}

impl Session {
    pub(super) fn add_by_name(
        &self,
        writer: &mut CheckpointWriter,
        options: &StepOptions,
    ) -> Result<()> {
        let variables = self.uncovered_variables()?;
        let mut builder = graph_of(&variables);
        let mut request = Request::new();
        for variable in &variables {
            request = request.fetch(&variable.add_read(&mut builder));
        }
        let step = self.plan(&Source::new(builder.finish())?, request, options)?;
        let values = step.call_allowing_dead(&self.transfer_options(options))?;

        let mut unset = Vec::new();
        for (variable, value) in variables.iter().zip(values) {
            match value {
                Some(value) => writer.add(&variable.key, value)?,
                None => unset.push(variable.node.name.as_bytes().into()),
            }
        }
        writer.add(UNINITIALISED, Tensor::from_strings([unset.len()], unset)?)
    }

    /// Verifies every value before it sets any.
    pub(super) fn restore_by_name(
        &self,
        checkpoint: &Arc<Checkpoint>,
        options: &StepOptions,
    ) -> Result<()> {
        let mut variables = self.uncovered_variables()?;
        if self.saver.is_some() {
            // TensorFlow's checkpoints have none of them.
            variables.retain(|variable| checkpoint.contains(&variable.key));
        } else if checkpoint.contains(UNINITIALISED) {
            let unset = checkpoint.read(UNINITIALISED)?;
            let unset: HashSet<&[u8]> = unset.as_strings()?.iter().map(|name| &**name).collect();
            variables.retain(|variable| !unset.contains(variable.node.name.as_bytes()));
        }
        self.graphs.together(options, |_| {
            variables.iter().try_for_each(|variable| variable.verify(checkpoint))
        })?;

        let mut builder = graph_of(&variables);
        let mut request = Request::new();
        for variable in &variables {
            request = request.target(&variable.add_restore(&mut builder, checkpoint)?);
        }
        let step = self.plan(&Source::new(builder.finish())?, request, options)?;
        let _pin = self.checkpoints.pin(checkpoint);
        step.call_with(&[], &self.transfer_options(options)).map(drop)
    }

    /// The nodes of one kind that the saver, if there is one, does not reach, with their keys.
    pub(super) fn uncovered(
        &self,
        is_wanted: impl Fn(&NodeDef) -> bool,
    ) -> Vec<(&NodeDef, String)> {
        let covered = ancestors(self.graph(), self.saver.iter().map(|saver| &*saver.save_tensor));
        let key_start = if self.saver.is_some() { BESIDE_SAVER } else { "" };
        let nodes = self.graph().nodes.iter();
        let nodes = nodes.filter(|node| is_wanted(node) && !covered.contains(&*node.name));
        nodes.map(|node| (node, format!("{key_start}{}", node.name))).collect()
    }

    fn uncovered_variables(&self) -> Result<Vec<Variable<'_>>> {
        let mut variables = Vec::new();
        for (node, key) in self.uncovered(NodeDef::is_variable) {
            let dtype = node.attrs.get("dtype")?;
            // No op can give a value to one of a foreign type.
            if !matches!(dtype, DType::Foreign(_)) {
                variables.push(Variable { node, key, dtype });
            }
        }
        Ok(variables)
    }
}

impl Variable<'_> {
    fn is_resource(&self) -> bool {
        self.node.op == "VarHandleOp"
    }

    /// Adds a read, which is dead if the variable has no value.
    fn add_read(&self, builder: &mut GraphBuilder) -> Output {
        let (check, read) = if self.is_resource() {
            ("VarIsInitializedOp", "ReadVariableOp")
        } else {
            ("IsVariableInitialized", "Identity")
        };
        let name = &self.node.name;
        let is_set = builder.op(check).input(name).attr("dtype", self.dtype).finish();
        let branches = builder.apply("Switch", &[&is_set, &is_set]);
        let if_set = builder.apply("Identity", &[&branches.output(1)]);
        builder.op(read).input(name).after(if_set).attr("dtype", self.dtype).finish()
    }

    /// Adds nodes that read the value on the variable's own device. The old value goes first, so
    /// that memory never holds both.
    fn add_restore(&self, builder: &mut GraphBuilder, checkpoint: &Checkpoint) -> Result<Output> {
        builder.on(&self.node.device);
        let nothing = builder.constant(Tensor::zeros(self.dtype, [0])?);
        let emptied = self.add_assignment(builder, &nothing);
        let inputs = [
            builder.constant(path_tensor(checkpoint.prefix())),
            builder.constant(Tensor::from_strings([1], vec![self.key.as_bytes().into()])?),
            builder.constant(Tensor::zeros(DType::String, [1])?),
        ];
        let dtypes = Attr::List(vec![self.dtype.into()]);
        let restore = builder.op("RestoreV2").inputs(inputs).attr("dtypes", dtypes);
        let value = restore.after(emptied).finish();
        Ok(self.add_assignment(builder, &value))
    }

    fn add_assignment(&self, builder: &mut GraphBuilder, value: &str) -> Output {
        let op = if self.is_resource() { "AssignVariableOp" } else { "Assign" };
        builder.op(op).inputs([&*self.node.name, value]).attr("validate_shape", false).finish()
    }

    fn verify(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Self { node, key, dtype } = self;
        ensure!(
            checkpoint.contains(key),
            NotFound,
            "it lacks the variable '{key}'{}",
            did_you_mean(key, checkpoint.tensors().map(|(key, ..)| key))
        );
        let shape: PartialShape = node.attrs.optional("shape")?.unwrap_or_default();
        let (saved_dtype, saved_shape) = checkpoint.describe(key)?;
        ensure!(
            saved_dtype == *dtype && shape.admits(saved_shape),
            InvalidArgument,
            "its '{key}' is {saved_dtype}{saved_shape}, but the variable is {dtype}{shape}"
        );
        checkpoint.verify(key, None)
    }
}

/// A graph of just the variables' nodes, which find the same state as the session's.
fn graph_of(variables: &[Variable]) -> GraphBuilder {
    let mut graph = GraphDef::default();
    for variable in variables {
        let mut node = variable.node.clone();
        node.inputs.clear();
        graph.nodes.push(node);
    }
    graph.into()
}

/// The names of the nodes that some tensors depend on.
pub(super) fn ancestors<'a>(
    graph: &'a GraphDef,
    tensors: impl Iterator<Item = &'a str>,
) -> HashSet<&'a str> {
    let nodes: HashMap<&str, &NodeDef> =
        graph.nodes.iter().map(|node| (&*node.name, node)).collect();
    let mut found = HashSet::new();
    let mut stack = Vec::from_iter(tensors.map(|tensor| TensorName::parse(tensor).node));
    while let Some(name) = stack.pop() {
        if let Some(node) = nodes.get(name)
            && found.insert(name)
        {
            stack.extend(node.input_nodes());
        }
    }
    found
}
