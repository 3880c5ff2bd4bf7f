//! Which tensors of a step have a row for each row of its batch.
//!
//! Sizes cannot tell: a variable may be as long as a batch by chance. So the rows' axis is followed
//! from the feeds through the graph, by a rule for each kind of op. Where that trail ends, a
//! signature's declared shapes may still decide.
//!
//! ```
//! use rondel_graph::{Graph, GraphBuilder};
//! use rondel_partition::{Request, Source};
//! use rondel_rows::{Batch, Input, Report, RowMap};
//! use rondel_tensor::DType;
//!
//! let mut builder = GraphBuilder::new();
//! let x = builder.placeholder("x", DType::F32, [4, 4]);
//! let [first, last] = [0, 1].map(|axis| builder.constant(axis));
//! let row_sums = builder.apply("Sum", &[&x, &last]);
//! let column_sums = builder.apply("Sum", &[&x, &first]);
//!
//! let runtime = rondel_graph_mgr::Runtime::with_cpus(1)?;
//! let request = Request::new().feed(&x, DType::F32).fetch(&row_sums).fetch(&column_sums);
//! let nodes = Source::new(builder.finish())?.extract(&request, runtime.ops())?;
//! let step = Graph::resolve(nodes, runtime.ops())?;
//!
//! let batch = Batch { inputs: vec![Input { is_batched: true, rank: Some(2) }], size: Some(4) };
//! assert_eq!(RowMap::of(&step, &batch)?.reports(&step, None)?, [Report::Joined, Report::Last]);
//! # Ok::<(), rondel_status::Status>(())
//! ```
#![forbid(unsafe_code)]

mod arrays;
mod facts;
mod products;
mod records;
mod report;
mod rules;
#[cfg(test)]
mod tests;

pub use facts::Rows;
use facts::{Entry, Facts};
pub use report::{Declared, Report};
use rondel_graph::{Endpoint, Graph, Node, Role};
use rondel_status::Result;
pub use rules::{is_elementwise, is_forwarding, is_mark};

/// Loops settle in a pass for each level of nesting, and a few more.
const MAX_PASSES: usize = 16;

/// How a step is fed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// Its feeds, by index.
    pub inputs: Vec<Input>,
    /// The most rows that it gets at once, if that is known.
    pub size: Option<usize>,
}

/// A feed of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Input {
    /// Whether its first axis holds the rows of the batch.
    pub is_batched: bool,
    /// Its rank, if that is known.
    pub rank: Option<usize>,
}

/// Where the rows are in each tensor of a step.
#[derive(Debug)]
pub struct RowMap {
    /// By node and output. There are none if the step's loops do not settle.
    facts: Vec<Option<Vec<Facts>>>,
}

impl RowMap {
    /// Follows the rows through `step`, whose functions must be inlined.
    pub fn of(step: &Graph, batch: &Batch) -> Result<Self> {
        let order = step.order()?;
        let mut facts: Vec<Option<Vec<Facts>>> = vec![None; order.len()];
        for _ in 0..MAX_PASSES {
            let mut has_settled = true;
            for &id in &order {
                let node = &step[id];
                // In the first pass, a loop's Merge knows only the value that enters the loop.
                let known = node.inputs.iter().filter_map(|input| {
                    facts[input.node].as_ref().map(|outputs| &outputs[input.output])
                });
                let outputs = match node.role() {
                    Role::Arg => vec![fed(node, &batch.inputs)?],
                    _ => rules::outputs(node, &Vec::from_iter(known), batch.size),
                };
                has_settled &= facts[id].as_ref() == Some(&outputs);
                facts[id] = Some(outputs);
            }
            if has_settled {
                return Ok(Self { facts });
            }
        }
        Ok(Self { facts: vec![None; order.len()] })
    }

    /// Where the rows are in a tensor.
    pub fn rows(&self, tensor: Endpoint) -> Rows {
        self.facts(tensor).map_or(Rows::Unknown, |facts| facts.rows)
    }

    /// A tensor's rank, if the graph shows it.
    pub fn rank(&self, tensor: Endpoint) -> Option<usize> {
        self.facts(tensor)?.rank
    }

    /// Whether the number of rows is among a tensor's elements, as in the shape of a feed. It is
    /// `None` if the graph does not show the elements.
    pub fn holds_row_count(&self, tensor: Endpoint) -> Option<bool> {
        let entries = self.facts(tensor)?.entries.as_ref()?;
        Some(entries.contains(&Entry::RowCount) || entries.contains(&Entry::SplitCount))
    }

    /// A tensor's first element, if it is an integer that the graph shows.
    pub fn number(&self, tensor: Endpoint) -> Option<i64> {
        self.facts(tensor)?.number()
    }

    fn facts(&self, tensor: Endpoint) -> Option<&Facts> {
        self.facts.get(tensor.node)?.as_ref()?.get(tensor.output)
    }
}

fn fed(node: &Node, inputs: &[Input]) -> Result<Facts> {
    let input = inputs[node.attrs.get::<usize>("index")?];
    let rows = if input.is_batched { Rows::Along(0) } else { Rows::Independent };
    Ok(Facts::new(rows, input.rank))
}
