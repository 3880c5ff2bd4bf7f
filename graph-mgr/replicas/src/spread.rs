//! Which tensors differ between replicas, and why.

use rondel_graph::{Endpoint, Graph, Node, NodeId, Role};
use rondel_rows::{Batch, RowMap, Rows, is_mark};
use rondel_status::Result;

use crate::editor::{Exchange, is_share_feed};
use crate::scopes::Scopes;

/// Why a tensor differs between replicas. Each cause includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spread {
    /// It does not.
    #[default]
    Same,
    /// It comes from a replica's own random numbers.
    Drawn,
    /// It comes from a replica's own rows.
    Batch,
}

/// What a tensor is computed from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Origin {
    pub spread: Spread,
    /// From a gradient that has not been averaged.
    pub has_own_gradient: bool,
    /// From an output of a mark.
    pub follows_mark: bool,
    /// From more than constants.
    pub changes: bool,
}

impl Origin {
    fn and(self, other: Self) -> Self {
        Self {
            spread: self.spread.max(other.spread),
            has_own_gradient: self.has_own_gradient || other.has_own_gradient,
            follows_mark: self.follows_mark || other.follows_mark,
            changes: self.changes || other.changes,
        }
    }

    fn of_input(spread: Spread) -> Self {
        Self { spread, changes: true, ..Self::default() }
    }
}

/// What is known of the tensors of a step, on the premise that its variables are the same in all
/// replicas.
pub struct Analysis {
    pub rows: RowMap,
    /// By node and output.
    origins: Vec<Vec<Origin>>,
}

impl Analysis {
    pub fn of(graph: &Graph, scopes: &Scopes, batch: &Batch) -> Result<Self> {
        let unknown = |node: &Node| vec![Origin::default(); node.output_types().len()];
        let origins = graph.nodes().iter().map(unknown).collect();
        let mut analysis = Self { rows: RowMap::of(graph, batch)?, origins };
        let order = graph.order()?;
        // Origins only grow, so loops settle.
        let mut has_settled = false;
        while !has_settled {
            has_settled = true;
            for &id in &order {
                for output in 0..analysis.origins[id].len() {
                    let origin =
                        analysis.derive(graph, scopes, batch, Endpoint::new(id, output))?;
                    has_settled &= analysis.origins[id][output] == origin;
                    analysis.origins[id][output] = origin;
                }
            }
        }
        Ok(analysis)
    }

    pub fn origin(&self, tensor: Endpoint) -> Origin {
        self.origins[tensor.node][tensor.output]
    }

    pub fn spread(&self, tensor: Endpoint) -> Spread {
        self.origin(tensor).spread
    }

    /// Whether a random node should draw other numbers in each replica. One that is a function of
    /// constants should not: it may be part of the model, as a random projection is.
    pub fn draws_its_own(&self, node: &Node) -> bool {
        let is_key = |name: &str| matches!(name, "seed" | "key" | "counter");
        let mut inputs = node.signature().inputs.iter().zip(&node.inputs);
        is_random(node)
            && (node.signature().stateful
                || inputs.any(|(argument, &input)| {
                    let Origin { spread, changes, .. } = self.origin(input);
                    spread != Spread::Same || changes && is_key(&argument.name)
                }))
    }

    fn derive(
        &self,
        graph: &Graph,
        scopes: &Scopes,
        batch: &Batch,
        tensor: Endpoint,
    ) -> Result<Origin> {
        let node = &graph[tensor.node];
        if node.role() == Role::Arg {
            let is_batched =
                is_share_feed(node) || batch.inputs[node.attrs.get::<usize>("index")?].is_batched;
            return Ok(Origin::of_input(if is_batched { Spread::Batch } else { Spread::Same }));
        }
        let mut origin = self.of_guards(scopes, tensor.node);
        if is_mark(node) {
            return Ok(origin.and(Origin { follows_mark: true, changes: true, ..origin }));
        }
        if Exchange::of(node).is_some() || reads_only_a_variable(node, tensor.output) {
            return Ok(origin.and(Origin::of_input(Spread::Same)));
        }
        let inputs = match node.op() {
            "IdentityN" => &node.inputs[tensor.output..=tensor.output],
            _ => &node.inputs[..],
        };
        for &input in inputs {
            origin = origin.and(self.origin(input));
        }
        if has_hidden_inputs(node) {
            let has_rows = batch.inputs.iter().any(|input| input.is_batched);
            origin.spread = if has_rows { Spread::Batch } else { Spread::Drawn };
        } else if self.draws_its_own(node) || node.op() == "Timestamp" {
            origin.spread = origin.spread.max(Spread::Drawn);
        }
        origin.changes |= node.signature().stateful;
        if is_in_backward_pass(node) {
            origin.has_own_gradient = origin.spread != Spread::Same;
        } else if self.is_statistic_of_rows(node) {
            // Adversarial training feeds a gradient to a second forward pass.
            origin.has_own_gradient = false;
        }
        Ok(origin)
    }

    /// A tensor in a branch differs if the branch is not taken by all.
    fn of_guards(&self, scopes: &Scopes, id: NodeId) -> Origin {
        let guards = &scopes.of_node(id).guards;
        let spread = guards.iter().map(|guard| self.spread(guard.predicate)).max();
        Origin { spread: spread.unwrap_or_default(), ..Origin::default() }
    }

    fn is_statistic_of_rows(&self, node: &Node) -> bool {
        (node.op() == "Mean" || node.op().starts_with("FusedBatchNorm"))
            && matches!(self.rows.rows(node.inputs[0]), Rows::Along(_))
    }
}

/// TensorFlow puts every node of a backward pass in a scope of one of these names.
pub fn is_in_backward_pass(node: &Node) -> bool {
    let is_gradient_scope = |scope: &str| {
        let name = scope.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_');
        matches!(name, "gradients" | "gradient_tape")
    };
    node.name.split('/').rev().skip(1).any(is_gradient_scope)
}

fn is_random(node: &Node) -> bool {
    let op = node.op();
    let draws = [
        "Random",
        "TruncatedNormal",
        "Multinomial",
        "Shuffle",
        "CandidateSampler",
        "SampleDistorted",
        "StatefulUniform",
        "StatefulStandardNormal",
    ];
    draws.iter().any(|word| op.contains(word)) && !op.starts_with("StatelessRandomGet")
}

/// The output is the variable that the node has updated, or its earlier state.
fn reads_only_a_variable(node: &Node, output: usize) -> bool {
    node.role() == Role::Compute && node.is_ref_output(output) || node.op() == "RngReadAndSkip"
}

fn has_hidden_inputs(node: &Node) -> bool {
    node.op().starts_with("Collective") || node.op().starts_with("StackPop")
}
