//! From names to indices.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet};
use rondel_status::{Result, bail, ensure, status};
use rondel_tensor::DType;
use smallvec::SmallVec;

use crate::graph::topological;
use crate::{
    Endpoint, Graph, Node, NodeDef, NodeId, Role, Signature, TensorName, did_you_mean, primitive,
};

/// A set of ops.
pub trait Signatures {
    /// The signature of the op with this name.
    fn signature(&self, op: &str) -> Option<&Arc<Signature>>;

    /// What to tell a user who needs an op that is not in the set, such as a similar name.
    fn advice(&self, _op: &str) -> String {
        String::new()
    }

    /// The signature of an op, be it in the set or a [`primitive`].
    fn find(&self, op: &str) -> Option<&Arc<Signature>> {
        self.signature(op).or_else(|| primitive(op))
    }

    /// The signature of a node's op, or else `NotFound`.
    fn of(&self, node: &NodeDef) -> Result<&Arc<Signature>> {
        self.find(&node.op).ok_or_else(|| {
            status!(
                NotFound,
                "node '{}' needs the op {}, which is not registered{}",
                node.name,
                node.op,
                self.advice(&node.op)
            )
        })
    }
}

impl Signatures for Vec<Arc<Signature>> {
    fn signature(&self, op: &str) -> Option<&Arc<Signature>> {
        self.iter().find(|signature| signature.name == op)
    }
}

type Edges = (SmallVec<[Endpoint; 2]>, Vec<NodeId>);

impl Graph {
    /// Resolves names and checks every node against its op. Each node's id is its position in
    /// `defs`.
    pub fn resolve(mut defs: Vec<NodeDef>, ops: &dyn Signatures) -> Result<Self> {
        let count = defs.len();
        let limit = Self::MAX_NODES;
        ensure!(
            count <= limit,
            ResourceExhausted,
            "the graph has {count} nodes, beyond the limit of {limit}"
        );
        let mut edges = edges_of(&defs)?;
        let signatures =
            defs.iter().map(|def| ops.of(def)).collect::<Result<Vec<_>>>().map_err(|first| {
                let missing: BTreeSet<&str> =
                    defs.iter().map(|def| &*def.op).filter(|op| ops.find(op).is_none()).collect();
                match Vec::from_iter(missing) {
                    all if all.len() > 1 => {
                        status!(
                            NotFound,
                            "{}\n  all the missing ops: {}",
                            first.message(),
                            all.join(", ")
                        )
                    }
                    _ => first,
                }
            })?;

        // Types may be inferred, so each node is made after its inputs.
        let roles: Vec<Role> = defs.iter().map(|def| Role::of(&def.op)).collect();
        let roles = &roles;
        let all_edges = &edges;
        let forward = |id: NodeId| {
            let all = all_edges[id]
                .0
                .iter()
                .map(|input| input.node)
                .chain(all_edges[id].1.iter().copied());
            all.filter(move |&from| {
                !(roles[from] == Role::NextIteration && roles[id] == Role::Merge)
            })
        };
        let mut nodes: Vec<Option<Node>> = vec![None; count];
        let mut devices = HashSet::<Arc<str>>::default();
        for id in topological(count, forward, |id| &defs[id].name)? {
            let def = std::mem::take(&mut defs[id]);
            let (inputs, controls) = std::mem::take(&mut edges[id]);
            // A loop's Merge comes before one of its inputs, and a wrong input is reported by
            // `check`.
            let known = |input: &Endpoint| {
                nodes[input.node].as_ref()?.output_types().get(input.output).copied()
            };
            let stand_in = inputs.iter().find_map(known).unwrap_or(DType::F32);
            let types: SmallVec<[DType; 8]> =
                inputs.iter().map(|input| known(input).unwrap_or(stand_in)).collect();
            let mut node = Node::new(def.name, signatures[id].clone(), def.attrs, &types)?;
            node.device = devices.get(&*def.device).cloned().unwrap_or_else(|| def.device.into());
            devices.insert(node.device.clone());
            node.inputs = inputs;
            node.controls = controls;
            nodes[id] = Some(node);
        }
        let graph: Self =
            nodes.into_iter().map(|node| node.expect("the order holds every node")).collect();
        graph.nodes().iter().try_for_each(|node| graph.check(node))?;
        Ok(graph)
    }
}

fn edges_of(defs: &[NodeDef]) -> Result<Vec<Edges>> {
    let mut ids = HashMap::with_capacity(defs.len());
    for (id, def) in defs.iter().enumerate() {
        ensure!(
            ids.insert(&*def.name, id).is_none(),
            InvalidArgument,
            "two nodes are called '{}'",
            def.name
        );
    }
    let edges = |def: &NodeDef| {
        let (mut inputs, mut controls) = Edges::default();
        for input in &def.inputs {
            let control = input.strip_prefix('^');
            let tensor = TensorName::parse(control.unwrap_or(input));
            let Some(&node) = ids.get(tensor.node) else {
                let hint = did_you_mean(tensor.node, ids.keys().copied());
                bail!(
                    InvalidArgument,
                    "node '{}' has the input '{input}', but there is no such node{hint}",
                    def.name
                );
            };
            match control {
                Some(_) => controls.push(node),
                None => inputs.push(Endpoint::new(node, tensor.output)),
            }
        }
        controls.sort_unstable();
        controls.dedup();
        Ok((inputs, controls))
    };
    defs.iter().map(edges).collect()
}
