//! A repair for Keras 3 models that `tf.saved_model.save` wrote.
//!
//! For each weight, such a graph has two variables: the one that its signatures use, and a copy,
//! which is initialised from the first. Only the copy is given to the saver, so a restore would leave
//! the signatures without weights, and a save would miss what they learnt. `tf.saved_model.load`
//! never notices, since it rebuilds the variables and ignores the graph's.

use std::collections::{HashMap, HashSet};

use rondel_graph::{GraphDef, NodeDef, TensorName};

use crate::model::Saver;

/// Makes the saver of a TensorFlow 2 model use each variable in place of its copy, unless it covers
/// that variable already. Such a saver is two calls, whose arguments are the variables.
pub(crate) fn point_saver_at_originals(graph: &mut GraphDef, saver: &Saver) {
    let save = TensorName::parse(&saver.save_tensor).node;
    let restore = TensorName::parse(&saver.restore_op).node;
    let mut originals = originals_by_copy(graph);
    if let Some(restore) = graph.nodes.iter().find(|node| node.name == restore) {
        let covered: HashSet<&String> = restore.inputs.iter().collect();
        originals.retain(|_, original| !covered.contains(original));
    }
    for call in graph.nodes.iter_mut().filter(|node| node.name == save || node.name == restore) {
        for input in &mut call.inputs {
            if let Some(original) = originals.get(input) {
                input.clone_from(original);
            }
        }
    }
}

/// For each variable that the graph assigns the value of another, the name of that other.
fn originals_by_copy(graph: &GraphDef) -> HashMap<String, String> {
    let nodes: HashMap<&str, &NodeDef> =
        graph.nodes.iter().map(|node| (&*node.name, node)).collect();
    let input = |node: &NodeDef, position: usize, op: &str| {
        let source = *nodes.get(TensorName::parse(node.inputs.get(position)?).node)?;
        (source.op == op).then_some(source)
    };
    let mut originals = HashMap::new();
    for assign in graph.nodes.iter().filter(|node| node.op == "AssignVariableOp") {
        if let Some(copy) = input(assign, 0, "VarHandleOp")
            && let Some(read) = input(assign, 1, "ReadVariableOp")
            && let Some(original) = input(read, 0, "VarHandleOp")
        {
            originals.insert(copy.name.clone(), original.name.clone());
        }
    }
    originals
}
