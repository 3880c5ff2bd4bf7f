//! Which fetches have a row for each row of a batch.
//!
//! Sizes cannot tell: a variable may be as long as a batch by chance. So the rows' axis is followed
//! from the feeds through the graph, by a rule for each kind of op. Where that trail ends, a
//! signature's declared shapes may still decide.

mod arrays;
mod facts;
mod products;
mod rules;
#[cfg(test)]
mod tests;

use rondel_graph::{Graph, Node, Role};
use rondel_status::Result;
use rondel_tensor::PartialShape;

use self::facts::{Facts, Rows};

/// Loops settle in a pass for each level of nesting, and a few more.
const MAX_PASSES: usize = 16;

/// What a run reports of a fetch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    /// The rows of all batches.
    Joined,
    /// The last step's value.
    Last,
    /// The graph does not show the fetch's rank. A scalar has no rows, and anything else is undecided.
    LastIfScalar,
    /// The graph does not show which is right.
    Undecided,
}

/// A feed of the step.
#[derive(Clone, Copy)]
pub struct Input {
    pub is_batched: bool,
    pub rank: usize,
}

/// The shapes that a signature declares.
pub struct Declared<'a> {
    /// Those of the batched feeds.
    pub inputs: Vec<&'a PartialShape>,
    /// Those of the fetches.
    pub outputs: Vec<&'a PartialShape>,
}

/// What to report of each fetch of `step`, whose batches have at most `batch_size` rows.
pub fn reports(
    step: &Graph,
    inputs: &[Input],
    batch_size: usize,
    declared: Option<&Declared<'_>>,
) -> Result<Vec<Report>> {
    let facts = infer(step, inputs, batch_size)?;
    let mut reports = Vec::new();
    for node in step.nodes().iter().filter(|node| node.role() == Role::Retval) {
        let index: usize = node.attrs.get("index")?;
        let fetch = node.inputs[0];
        let (rows, rank) = match &facts[fetch.node] {
            Some(outputs) => (outputs[fetch.output].rows, outputs[fetch.output].rank),
            None => (Rows::Unknown, None),
        };
        let shown = match rows {
            Rows::Independent | Rows::Reduced => Some(Report::Last),
            Rows::Along(0) => Some(Report::Joined),
            Rows::Along(_) => None,
            Rows::Unknown | Rows::Mixed => declared.and_then(|shapes| shapes.report(index, rows)),
        };
        let report = shown.unwrap_or(match rank {
            None => Report::LastIfScalar,
            Some(0) => Report::Last,
            Some(_) => Report::Undecided,
        });
        reports.resize(reports.len().max(index + 1), Report::Undecided);
        reports[index] = report;
    }
    Ok(reports)
}

impl Declared<'_> {
    /// If the number of rows is all that the inputs leave open, a size that an output leaves open
    /// can only be that number.
    fn report(&self, fetch: usize, rows: Rows) -> Option<Report> {
        let output = self.outputs.get(fetch)?.dims()?;
        let inputs = || self.inputs.iter().map(|input| input.dims().unwrap_or_default());
        let is_closed = |dims: &[Option<usize>]| dims.iter().all(Option::is_some);
        let only_rows_open =
            |dims: &[Option<usize>]| matches!(dims, [None, rest @ ..] if is_closed(rest));
        if is_closed(output) && inputs().all(|dims| dims.first() == Some(&None)) {
            Some(Report::Last)
        } else if rows == Rows::Unknown && only_rows_open(output) && inputs().all(only_rows_open) {
            Some(Report::Joined)
        } else {
            None
        }
    }
}

/// The facts of each node's outputs. There are none if the graph's loops do not settle.
fn infer(step: &Graph, inputs: &[Input], batch_size: usize) -> Result<Vec<Option<Vec<Facts>>>> {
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
                Role::Arg => vec![fed(node, inputs)?],
                _ => rules::outputs(node, &Vec::from_iter(known), batch_size),
            };
            has_settled &= facts[id].as_ref() == Some(&outputs);
            facts[id] = Some(outputs);
        }
        if has_settled {
            return Ok(facts);
        }
    }
    Ok(vec![None; order.len()])
}

fn fed(node: &Node, inputs: &[Input]) -> Result<Facts> {
    let input = inputs[node.attrs.get::<usize>("index")?];
    let rows = if input.is_batched { Rows::Along(0) } else { Rows::Independent };
    Ok(Facts::new(rows, Some(input.rank)))
}
