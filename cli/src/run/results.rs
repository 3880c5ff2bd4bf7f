//! The fetches that a run reports: the last step's, or the rows of the last epoch joined.

use rondel_npy::{Chunks, Spool};
use rondel_rows::Report;
use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{Shape, Tensor};

use super::batches::LastEpoch;
use super::output::Output;
use super::preview::Preview;
use super::reports;
use crate::failure::{Outcome, print};

pub struct Results<'a> {
    fetches: Vec<Fetch<'a>>,
    /// Without one, the fetches are printed.
    output: Option<&'a Output>,
    /// Present if a fetch is joined.
    epoch: Option<LastEpoch>,
    /// Whether a step's value of a joined fetch is a single row, with no axis for rows.
    is_by_row: bool,
}

struct Fetch<'a> {
    name: &'a str,
    report: Report,
    /// The shape of a row of a joined fetch, as the first batch showed it.
    row_shape: Option<Shape>,
    value: Value,
}

enum Value {
    Pending,
    Last(Tensor),
    Printed(Preview),
    Spooled(Spool),
}

impl<'a> Results<'a> {
    pub fn new(
        names: &'a [String],
        reports: &[Report],
        epoch: Option<LastEpoch>,
        output: Option<&'a Output>,
        is_by_row: bool,
    ) -> Self {
        let fetch = |(name, &report): (&'a String, _)| Fetch {
            name,
            report,
            row_shape: None,
            value: Value::Pending,
        };
        Self { fetches: names.iter().zip(reports).map(fetch).collect(), output, epoch, is_by_row }
    }

    /// Takes what the step at `position` fetched for these `rows` of the files. Every step is
    /// checked, so that a fetch that cannot be reported is found in the first epoch.
    pub fn record(
        &mut self,
        position: u64,
        is_last: bool,
        rows: &[usize],
        fetched: Vec<Tensor>,
    ) -> Result<()> {
        if let Some(output) = self.output {
            let joined_rows = self.epoch.as_ref().map(|epoch| epoch.row_count);
            output.check_rows(self.fetches.iter().zip(&fetched).map(|(fetch, value)| {
                let is_joined = fetch.report == Report::Joined;
                (fetch.name, if is_joined { joined_rows } else { value.dims().first().copied() })
            }))?;
        }
        for (fetch, value) in self.fetches.iter_mut().zip(fetched) {
            if let Some(output) = self.output.filter(|_| is_last || fetch.report == Report::Joined)
            {
                output.check_value(fetch.name, &value)?;
            }
            match (fetch.report, &self.epoch) {
                (Report::Joined, Some(epoch)) => {
                    let batch = fetch.as_rows(value, rows.len(), self.is_by_row)?;
                    if position >= epoch.start {
                        let joined = fetch.join(&batch, rows, epoch, self.output);
                        joined.context(|| format!("keeping the rows of '{}'", fetch.name))?;
                    }
                }
                (Report::LastIfScalar, _) if value.rank() > 0 => {
                    return Err(reports::undecided(fetch.name));
                }
                // An earlier value is not kept, since a variable whose buffer it shares could then
                // not be updated in place.
                _ if is_last => fetch.value = Value::Last(value),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn report(self) -> Outcome {
        let mut arrays: Vec<(&str, &dyn Chunks)> = Vec::new();
        for Fetch { name, value, .. } in &self.fetches {
            match value {
                Value::Pending => {}
                Value::Spooled(spool) => arrays.push((name, spool)),
                Value::Last(value) if self.output.is_some() => arrays.push((name, value)),
                Value::Last(value) if value.rank() == 0 => {
                    print(format_args!("{name} = {value:#}"))?;
                }
                Value::Last(value) => print(format_args!("{name} = {value}"))?,
                Value::Printed(preview) => print(format_args!("{name} = {preview}"))?,
            }
        }
        self.output.map_or(Ok(()), |output| output.write(&arrays))
    }
}

impl Fetch<'_> {
    /// Checks that `value` has `count` rows, each like those of the earlier batches.
    fn as_rows(&mut self, mut value: Tensor, count: usize, is_row: bool) -> Result<Tensor> {
        let name = self.name;
        // A `Squeeze` without axes drops that of the rows too, if a short batch has only one.
        if is_row || count == 1 && self.row_shape.as_ref() == Some(value.shape()) {
            let mut shape = value.shape().clone();
            shape.insert(0, 1);
            value = value.reshape(shape)?;
        }
        ensure!(
            value.dims().first() == Some(&count),
            InvalidArgument,
            "cannot join '{name}': it has the shape {} for a batch of {count} rows; \
             `--last {name}` gives its value in the last step",
            value.shape()
        );
        let row_shape = Shape::from(&value.dims()[1..]);
        let earlier = self.row_shape.get_or_insert_with(|| row_shape.clone());
        ensure!(
            *earlier == row_shape,
            InvalidArgument,
            "cannot join '{name}': its rows had the shape {earlier}, and now have {row_shape}; pad \
             them to one shape in the graph, or give `--last {name}` for the last step's value"
        );
        Ok(value)
    }

    fn join(
        &mut self,
        batch: &Tensor,
        rows: &[usize],
        epoch: &LastEpoch,
        output: Option<&Output>,
    ) -> Result<()> {
        if let Value::Pending = self.value {
            let mut shape = batch.shape().clone();
            shape[0] = epoch.row_count;
            self.value = match output {
                Some(output) => {
                    Value::Spooled(Spool::new(&output.scratch_folder(), batch.dtype(), shape)?)
                }
                None => Value::Printed(Preview::new(batch.dtype(), shape)?),
            };
        }
        match &mut self.value {
            Value::Spooled(spool) => spool.put(&epoch.places(rows), batch),
            Value::Printed(preview) => preview.put(&epoch.places(rows), batch),
            Value::Pending | Value::Last(_) => unreachable!("a joined fetch holds rows"),
        }
    }
}
