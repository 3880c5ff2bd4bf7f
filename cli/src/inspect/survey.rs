//! What can be told of a graph without resolving it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rondel_graph::{Attr, GraphDef, NodeDef, Signatures, TensorName};

pub struct Survey<'a> {
    graph: &'a GraphDef,
    nodes: HashMap<&'a str, &'a NodeDef>,
    /// The nodes that no other uses.
    pub outputs: Vec<&'a NodeDef>,
    /// The number of nodes that ask for each device.
    pub devices: BTreeMap<&'a str, usize>,
    /// The nodes that need each op that is missing, those in functions included.
    pub unsupported: BTreeMap<&'a str, Vec<&'a str>>,
}

fn source(input: &str) -> &str {
    TensorName::parse(input.trim_start_matches('^')).node
}

impl<'a> Survey<'a> {
    pub fn new(graph: &'a GraphDef, ops: &dyn Signatures) -> Self {
        let used: HashSet<&str> =
            graph.nodes.iter().flat_map(|node| &node.inputs).map(|input| source(input)).collect();
        let mut outputs =
            Vec::from_iter(graph.nodes.iter().filter(|node| !used.contains(&*node.name)));
        // Those that the author named come before TensorFlow's own, which lie deep in scopes.
        outputs.sort_by_key(|node| node.name.matches('/').count());
        let mut devices = BTreeMap::new();
        let mut unsupported = BTreeMap::<_, Vec<_>>::new();
        for node in
            graph.nodes.iter().chain(graph.library.values().flat_map(|function| &function.nodes))
        {
            if !node.device.is_empty() {
                *devices.entry(&*node.device).or_default() += 1;
            }
            if ops.find(&node.op).is_none()
                && !rondel_partition::is_inlined(&node.op, &graph.library)
            {
                unsupported.entry(&*node.op).or_default().push(&*node.name);
            }
        }
        Self {
            graph,
            nodes: graph.nodes.iter().map(|node| (&*node.name, node)).collect(),
            outputs,
            devices,
            unsupported,
        }
    }

    /// The unsupported ops that these tensors depend on.
    pub fn missing_for<'t>(&self, tensors: impl IntoIterator<Item = &'t str>) -> BTreeSet<&'a str> {
        let mut missing = BTreeSet::new();
        if self.unsupported.is_empty() {
            return missing;
        }
        // Each entry says whether its node is in a function, where every node counts and inputs are
        // not followed.
        let mut stack: Vec<_> = tensors
            .into_iter()
            .filter_map(|tensor| Some((*self.nodes.get(source(tensor))?, false)))
            .collect();
        let mut seen = HashSet::new();
        let mut called = HashSet::new();
        while let Some((node, in_function)) = stack.pop() {
            missing.extend(self.unsupported.get_key_value(&*node.op).map(|(op, _)| *op));
            let inputs = node
                .inputs
                .iter()
                .filter(|_| !in_function)
                .filter_map(|input| self.nodes.get(source(input)));
            stack.extend(
                inputs.filter(|input| seen.insert(&*input.name)).map(|input| (*input, false)),
            );

            let attrs = node.attrs.iter().flat_map(|(_, attr)| {
                if let Attr::List(items) = attr { items } else { std::slice::from_ref(attr) }
            });
            let named = attrs.filter_map(|attr| {
                if let Attr::Function(function) = attr { Some(&function.name) } else { None }
            });
            for function in named
                .chain([&node.op])
                .filter_map(|name| self.graph.library.get(name).filter(|_| called.insert(name)))
            {
                stack.extend(function.nodes.iter().map(|node| (node, true)));
            }
        }
        missing
    }
}
