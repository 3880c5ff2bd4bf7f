//! The value for the whole batch of a tensor that each replica computes from its own rows.
//!
//! Most are averages, such as a loss or a layer's moving mean, and their weighted mean will do. But
//! a metric's `total + sum(errors)` needs the sum added up, and then the rest computed again. So
//! the ops between such a reduction and its user are copied, and the copies get the reduced values.
//!
//! Whether something is a sum shows in its *degree*: the power of the number of rows by which it
//! grows. A count has degree 1, a mean 0, and an element of `losses / count` has −1.

use foldhash::HashMap;
use rondel_graph::{Endpoint, Graph, Node, NodeId, Role};
use rondel_rows::{Rows, is_elementwise, is_forwarding};
use rondel_status::{Result, bail};
use rondel_tensor::DType;

use crate::editor::{Combine, Editor, Exchange};
use crate::spread::{Analysis, Spread};

/// Ops that add up along an axis, which may be that of the rows.
const SUMMING: &[&str] = &[
    "Sum",
    "L2Loss",
    "MatMul",
    "Einsum",
    "BiasAddGrad",
    "UnsortedSegmentSum",
    "Bincount",
    "DenseBincount",
    "HistogramFixedWidth",
    "ScatterNd",
];

pub struct Statistics<'a> {
    analysis: &'a Analysis,
    /// By node.
    degrees: Vec<i32>,
    /// By node: whether it is computed from a reduction for which a mean will not do.
    needs_more_than_mean: Vec<bool>,
    /// The tensors whose whole values have been made.
    wholes: HashMap<Endpoint, Endpoint>,
}

impl<'a> Statistics<'a> {
    pub fn new(graph: &Graph, analysis: &'a Analysis) -> Result<Self> {
        let count = graph.nodes().len();
        let mut this = Self {
            analysis,
            degrees: vec![0; count],
            needs_more_than_mean: vec![false; count],
            wholes: HashMap::default(),
        };
        let order = graph.order()?;
        let differing = order.iter().filter(|&&id| {
            !graph[id].output_types().is_empty() && this.is_of_batch(Endpoint::new(id, 0))
        });
        let differing = Vec::from_iter(differing.copied());
        // The second pass sees what a loop adds to its variables.
        for &id in differing.iter().chain(&differing) {
            this.degrees[id] = this.degree(graph, id);
            this.needs_more_than_mean[id] = if this.passes_statistics_on(graph, id) {
                graph[id].inputs.iter().any(|input| this.needs_more_than_mean[input.node])
            } else {
                this.combine(graph, Endpoint::new(id, 0)) != Some(Combine::Mean)
            };
        }
        Ok(this)
    }

    /// A tensor that is the same in all replicas, and stands for `wanted` in the node `user`.
    pub fn whole(
        &mut self,
        editor: &mut Editor<'_>,
        wanted: Endpoint,
        user: NodeId,
    ) -> Result<Endpoint> {
        let mut stack = vec![wanted];
        while let Some(&tensor) = stack.last() {
            if self.wholes.contains_key(&tensor) {
                stack.pop();
            } else if !self.is_computed_again(&editor.graph, tensor) {
                let whole = self.combine_replicas(editor, tensor, user)?;
                self.wholes.insert(tensor, whole);
            } else {
                let inputs = editor.graph[tensor.node].inputs.clone();
                let wholes = inputs.iter().map(|input| self.wholes.get(input).copied());
                match wholes.collect::<Option<Vec<_>>>() {
                    Some(wholes) => {
                        let copy = editor.add_copy(tensor.node, &wholes);
                        self.wholes.insert(tensor, Endpoint::new(copy, tensor.output));
                    }
                    None => stack.extend(inputs),
                }
            }
        }
        Ok(self.wholes[&wanted])
    }

    fn is_computed_again(&self, graph: &Graph, tensor: Endpoint) -> bool {
        self.is_of_batch(tensor)
            && !self.analysis.origin(tensor).has_own_gradient
            && self.passes_statistics_on(graph, tensor.node)
            && (self.needs_more_than_mean[tensor.node] || !graph.dtype(tensor).is_float())
    }

    fn combine_replicas(
        &self,
        editor: &mut Editor<'_>,
        tensor: Endpoint,
        user: NodeId,
    ) -> Result<Endpoint> {
        match self.analysis.spread(tensor) {
            Spread::Same => return Ok(tensor),
            Spread::Drawn => return editor.exchange(tensor, Exchange::FromFirst),
            Spread::Batch => {}
        }
        let graph = &editor.graph;
        let (source, user_node) = (&graph[tensor.node], &graph[user]);
        if self.has_rows(tensor) {
            bail!(
                InvalidArgument,
                "{user_node} needs one value from all replicas, but {source} gives each the \
                 values of its own rows"
            );
        }
        let Some(combine) = self.combine(graph, tensor) else {
            bail!(
                InvalidArgument,
                "{user_node} needs one value from all replicas, but the {} that {source} gives \
                 each is no sum, extreme or mean over its rows",
                graph.dtype(tensor)
            );
        };
        editor.reduce(tensor, combine, user)
    }

    fn combine(&self, graph: &Graph, tensor: Endpoint) -> Option<Combine> {
        let node = &graph[tensor.node];
        let dtype = graph.dtype(tensor);
        if dtype == DType::Bool || dtype.size().is_none() || self.is_shape(graph, tensor) {
            return None;
        }
        // The graph may have lost the rows' trail, but its user shows that they are gone here.
        let sums_rows_unseen =
            SUMMING.contains(&node.op()) && self.analysis.rows.rows(tensor) == Rows::Unknown;
        match node.op() {
            _ if self.analysis.origin(tensor).has_own_gradient && dtype.is_float() => {
                Some(Combine::Mean)
            }
            "Max" | "UnsortedSegmentMax" => Some(Combine::Max),
            "Min" | "UnsortedSegmentMin" => Some(Combine::Min),
            _ if self.degrees[tensor.node] + i32::from(sums_rows_unseen) > 0 => Some(Combine::Sum),
            _ if dtype.is_float() => Some(Combine::Mean),
            // A size along another axis.
            _ if node.inputs.iter().any(|&input| self.is_shape(graph, input)) => Some(Combine::Max),
            _ => None,
        }
    }

    /// Whether a node without rows gets only values without rows.
    fn passes_statistics_on(&self, graph: &Graph, id: NodeId) -> bool {
        let node = &graph[id];
        let is_pure = node.role() == Role::Compute && !node.signature().stateful;
        let mut inputs = node.inputs.iter().filter(|&&input| self.is_of_batch(input));
        if !(is_pure || node.role() == Role::Switch)
            || node.op() == "IdentityN"
            || self.has_rows(Endpoint::new(id, 0))
            || inputs.clone().any(|&input| self.is_shape(graph, input))
        {
            return false;
        }
        keeps_elements(node) || inputs.all(|&input| self.analysis.rows.rows(input) == Rows::Reduced)
    }

    fn degree(&self, graph: &Graph, id: NodeId) -> i32 {
        let node = &graph[id];
        let output = Endpoint::new(id, 0);
        let of_input = |index: usize| self.degrees[node.inputs[index].node];
        let of_batch = node.inputs.iter().filter(|&&input| self.is_of_batch(input));
        let highest = of_batch.clone().map(|input| self.degrees[input.node]).max().unwrap_or(0);
        let rows = &self.analysis.rows;
        match node.op() {
            _ if node.inputs.is_empty() || graph.dtype(output) == DType::Bool => 0,
            "Shape" | "ShapeN" | "Size" => 1,
            "StridedSlice" | "Slice" | "GatherV2" if self.is_shape(graph, node.inputs[0]) => {
                if self.is_shape_of_unseen_rows(graph, node.inputs[0]) {
                    // Whatever became of the rows, it is their axis that comes first.
                    return i32::from(rows.number(node.inputs[1]) == Some(0));
                }
                rows.holds_row_count(output).map_or(of_input(0), i32::from)
            }
            "Mul" | "MulNoNan" => of_input(0).saturating_add(of_input(1)),
            "Div" | "RealDiv" | "DivNoNan" | "FloorDiv" => of_input(0).saturating_sub(of_input(1)),
            "Reciprocal" | "Inv" => of_input(0).saturating_neg(),
            "Fill" => of_input(1),
            op if SUMMING.contains(&op) => {
                let summands = of_batch.filter(|&&input| rows.rows(input) > Rows::Reduced);
                let degree = summands.map(|input| self.degrees[input.node]).min();
                let sums_rows = rows.rows(output) == Rows::Reduced;
                degree.map_or(of_input(0), |degree| degree.saturating_add(sums_rows.into()))
            }
            "Pack" | "IdentityN" => highest,
            op if is_elementwise(op) || node.role() == Role::Merge => highest,
            op if op == "Cast" || graph.dtype(node.inputs[0]) == graph.dtype(output) => of_input(0),
            _ => 0,
        }
    }

    fn is_of_batch(&self, tensor: Endpoint) -> bool {
        self.analysis.spread(tensor) == Spread::Batch
    }

    fn has_rows(&self, tensor: Endpoint) -> bool {
        self.analysis.rows.rows(tensor) >= Rows::Mixed
    }

    fn is_shape_of_unseen_rows(&self, graph: &Graph, shape: Endpoint) -> bool {
        let node = &graph[shape.node];
        let rows = || self.analysis.rows.rows(node.inputs[shape.output]);
        matches!(node.op(), "Shape" | "ShapeN") && matches!(rows(), Rows::Unknown | Rows::Mixed)
    }

    /// A shape has the row count beside other sizes, so it cannot be combined as a whole.
    fn is_shape(&self, graph: &Graph, tensor: Endpoint) -> bool {
        let rows = &self.analysis.rows;
        matches!(graph[tensor.node].op(), "Shape" | "ShapeN")
            || rows.rank(tensor) == Some(1) && rows.holds_row_count(tensor) == Some(true)
    }
}

/// Whether a node's output has rows if any of its inputs has.
fn keeps_elements(node: &Node) -> bool {
    node.role() == Role::Switch
        || is_elementwise(node.op())
        || is_forwarding(node.op())
        || matches!(node.op(), "Reshape" | "Squeeze" | "ExpandDims" | "Pack")
}
