//! Which fetches can be joined from the parts of a batch.

use rondel_graph::{Graph, Role};
use rondel_status::Result;
use rondel_tensor::PartialShape;

use crate::{RowMap, Rows};

/// What a run in batches reports of a fetch.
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

/// The shapes that a signature declares.
#[derive(Debug)]
pub struct Declared<'a> {
    /// Those of the batched feeds.
    pub inputs: Vec<&'a PartialShape>,
    /// Those of the fetches.
    pub outputs: Vec<&'a PartialShape>,
}

impl RowMap {
    /// What to report of each fetch of `step`.
    pub fn reports(&self, step: &Graph, declared: Option<&Declared<'_>>) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        for node in step.nodes().iter().filter(|node| node.role() == Role::Retval) {
            let index: usize = node.attrs.get("index")?;
            let fetch = node.inputs[0];
            let shown = match self.rows(fetch) {
                Rows::Independent | Rows::Reduced => Some(Report::Last),
                Rows::Along(0) => Some(Report::Joined),
                Rows::Along(_) => None,
                rows => declared.and_then(|shapes| shapes.report(index, rows)),
            };
            let report = shown.unwrap_or(match self.rank(fetch) {
                None => Report::LastIfScalar,
                Some(0) => Report::Last,
                Some(_) => Report::Undecided,
            });
            reports.resize(reports.len().max(index + 1), Report::Undecided);
            reports[index] = report;
        }
        Ok(reports)
    }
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
