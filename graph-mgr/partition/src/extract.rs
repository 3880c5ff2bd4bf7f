//! The part of a graph that a step needs. Pruning goes by name, so the rest may hold ops that
//! nobody knows.

use foldhash::{HashMap, HashMapExt, HashSet};
use rondel_graph::{Attrs, Endpoint, GraphDef, NodeDef, Signatures, TensorName, did_you_mean};
use rondel_status::{Result, ensure, status};
use rondel_tensor::DType;

use crate::colocate::colocate;
use crate::inline::inline;
use crate::roots::TARGET;
use crate::skip::skip_unsupported;

/// What a step is given and asked for.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Request {
    feeds: Vec<(String, DType)>,
    fetches: Vec<String>,
    targets: Vec<String>,
    fetch_device: String,
    skips_unsupported: bool,
}

impl Request {
    /// A request for nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces a tensor by the next `_Arg`, on the device that the tensor's node asks for.
    pub fn feed(mut self, tensor: &str, dtype: DType) -> Self {
        self.feeds.push((tensor.into(), dtype));
        self
    }

    /// Returns a tensor through the next `_Retval`.
    pub fn fetch(mut self, tensor: &str) -> Self {
        self.fetches.push(tensor.into());
        self
    }

    /// Runs a node.
    pub fn target(mut self, node: &str) -> Self {
        self.targets.push(node.into());
        self
    }

    /// Brings every fetch to one device. Otherwise each is returned where it is made.
    pub fn fetch_on(mut self, device: &str) -> Self {
        self.fetch_device = device.into();
        self
    }

    /// Leaves out the nodes that need a missing op or type, and those that use their outputs, as
    /// long as no variable depends on them. It is for a model's restore and initialiser, which set
    /// up the state of all its signatures.
    pub fn skip_unsupported(mut self) -> Self {
        self.skips_unsupported = true;
        self
    }

    /// The fed tensors, with their types.
    pub fn feeds(&self) -> &[(String, DType)] {
        &self.feeds
    }

    /// The fetched tensors.
    pub fn fetches(&self) -> &[String] {
        &self.fetches
    }
}

/// A graph from which steps are extracted.
#[derive(Debug)]
pub struct Source {
    graph: GraphDef,
    ids: HashMap<String, usize>,
}

impl Source {
    /// Indexes a graph. It fails if two nodes share a name.
    pub fn new(mut graph: GraphDef) -> Result<Self> {
        let mut ids = HashMap::with_capacity(graph.nodes.len());
        for (id, node) in graph.nodes.iter().enumerate() {
            ensure!(
                ids.insert(node.name.clone(), id).is_none(),
                InvalidArgument,
                "two nodes are called '{}'",
                node.name
            );
        }
        colocate(&mut graph.nodes);
        Ok(Self { graph, ids })
    }

    /// The graph, with its colocation constraints turned into device requests.
    pub fn graph(&self) -> &GraphDef {
        &self.graph
    }

    /// The node behind a tensor's name. `what` says in the error how the tensor was to be used,
    /// such as "feed".
    pub fn producer(&self, tensor: &str, what: &str) -> Result<&NodeDef> {
        Ok(&self.graph.nodes[self.endpoint(tensor, what)?.node])
    }

    /// The nodes that a request needs, with `_Arg`s for its feeds, `_Retval`s for its fetches and
    /// functions inlined.
    pub fn extract(&self, request: &Request, ops: &dyn Signatures) -> Result<Vec<NodeDef>> {
        let nodes = &self.graph.nodes;
        let mut added = Vec::new();
        let mut fed = HashMap::new();
        for (index, (tensor, dtype)) in request.feeds.iter().enumerate() {
            let endpoint = self.endpoint(tensor, "feed")?;
            let node = &nodes[endpoint.node];
            // A placeholder gives way to its feed, so that control edges from it still work.
            let replaces = node.op.starts_with("Placeholder") && endpoint.output == 0;
            let name = if replaces {
                node.name.clone()
            } else {
                format!("{}/_feed_{}", node.name, endpoint.output)
            };
            ensure!(
                fed.insert(endpoint, name.clone()).is_none(),
                InvalidArgument,
                "'{tensor}' is fed twice"
            );
            added.push(boundary(name, "_Arg", index, &node.device));
            added[index].attrs.set("T", *dtype);
        }
        let args = added.len();
        for (index, tensor) in request.fetches.iter().enumerate() {
            self.endpoint(tensor, "fetch")?;
            let name = format!("{}/_fetch_{index}", TensorName::parse(tensor).node);
            added.push(boundary(name, "_Retval", index, &request.fetch_device));
            added[args + index].inputs.push(tensor.clone());
        }
        let is_replaced =
            |id: usize| fed.get(&Endpoint::new(id, 0)).is_some_and(|name| *name == nodes[id].name);

        // Rewires a node to the feeds, and says which nodes it still needs. Resolving reports those
        // that are missing.
        let visit = |node: &mut NodeDef, needed: &mut Vec<usize>| {
            for input in &mut node.inputs {
                let tensor = TensorName::parse(input.trim_start_matches('^'));
                let Some(&id) = self.ids.get(tensor.node) else { continue };
                match fed.get(&Endpoint::new(id, tensor.output)).filter(|_| !input.starts_with('^'))
                {
                    Some(arg) => input.clone_from(arg),
                    None => needed.push(id),
                }
            }
        };
        let targets = request
            .targets
            .iter()
            .map(|name| self.target(name))
            .collect::<Result<HashSet<usize>>>()?;
        let mut needed = Vec::from_iter(targets.iter().copied());
        let mut kept = HashMap::new();
        for node in &mut added {
            visit(node, &mut needed);
        }
        while let Some(id) = needed.pop() {
            if !kept.contains_key(&id) && !is_replaced(id) {
                let mut node = nodes[id].clone();
                visit(&mut node, &mut needed);
                if targets.contains(&id) {
                    node.attrs.set(TARGET, true);
                }
                kept.insert(id, node);
            }
        }
        let retvals = added.split_off(args);
        added.extend((0..nodes.len()).filter_map(|id| kept.remove(&id)).chain(retvals));
        let mut nodes = inline(added, &self.graph.library, ops)?;
        if request.skips_unsupported {
            skip_unsupported(&mut nodes, ops);
        }
        Ok(nodes)
    }

    /// Every node, with functions inlined: a graph that is already cut to what its steps run.
    pub fn into_whole(self, ops: &dyn Signatures) -> Result<Vec<NodeDef>> {
        let GraphDef { mut nodes, library, .. } = self.graph;
        let used: HashSet<usize> = {
            let inputs = nodes.iter().flat_map(|node| &node.inputs);
            inputs
                .filter_map(|input| {
                    self.ids.get(TensorName::parse(input.trim_start_matches('^')).node).copied()
                })
                .collect()
        };
        for (id, node) in nodes.iter_mut().enumerate() {
            // A loop that only feeds itself has no unused node, but each of its effects is in a
            // stateful one.
            if !used.contains(&id) || ops.find(&node.op).is_none_or(|signature| signature.stateful)
            {
                node.attrs.set(TARGET, true);
            }
        }
        inline(nodes, &library, ops)
    }

    fn endpoint(&self, tensor: &str, what: &str) -> Result<Endpoint> {
        let name = TensorName::parse(tensor);
        let id = self.ids.get(name.node).ok_or_else(|| {
            status!(
                InvalidArgument,
                "cannot {what} '{tensor}': the graph has no such node{}",
                self.suggest(name.node)
            )
        })?;
        Ok(Endpoint::new(*id, name.output))
    }

    fn target(&self, name: &str) -> Result<usize> {
        let node = TensorName::parse(name.trim_start_matches('^')).node;
        let missing = || {
            status!(
                NotFound,
                "cannot run '{name}': the graph has no such node{}",
                self.suggest(node)
            )
        };
        self.ids.get(node).copied().ok_or_else(missing)
    }

    fn suggest(&self, wrong: &str) -> String {
        did_you_mean(wrong, self.graph.nodes.iter().map(|node| &*node.name))
    }
}

fn boundary(name: String, op: &str, index: usize, device: &str) -> NodeDef {
    let mut node = NodeDef::new(name, op);
    node.device = device.into();
    node.attrs = Attrs::new().with("index", index);
    node
}
