//! The feeds of each step: whole files, or batches of their rows.

use std::sync::OnceLock;

use rondel_graph_mgr::{Callable, StepOptions};
use rondel_npy::Chunks;
use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_sync::CancelToken;
use rondel_tensor::{DType, Shape, Tensor};

use super::args::Args;
use super::batches::Batches;
use super::digest;
use super::inputs::Inputs;

pub struct Data {
    feeds: Vec<Feed>,
    /// The current step's value of each feed, and then the values that every step gets.
    values: Vec<Tensor>,
    batches: Option<Batches>,
    /// Of each feed. Taking them reads every file once, so it waits until they are needed.
    digests: OnceLock<Vec<String>>,
}

pub struct Feed {
    pub name: String,
    /// The file from which each step takes its rows, unless the feed is given whole.
    pub batched: Option<rondel_records::Feed>,
    /// Whether a step gets its one row as a scalar.
    is_by_row: bool,
}

impl Data {
    pub fn open(args: &Args, mut inputs: Inputs<'_>) -> Result<Self> {
        if args.batch == Some(1) {
            inputs.allow_rows_for_scalars();
        }
        let mut feeds = Vec::new();
        let mut values = Vec::new();
        for (name, file) in inputs.open(&args.feed)? {
            let is_batched = args.batch.is_some() && file.shape().rank() > 0;
            let is_by_row = file.shape().rank() == 1 && inputs.is_by_row(&name);
            let value = match (is_batched, is_by_row) {
                (_, true) => Tensor::zeros(file.dtype(), Shape::SCALAR),
                (true, false) => file.take(&[]),
                (false, false) => file.read(),
            };
            values.push(value.context(|| format!("the feed '{name}'"))?);
            feeds.push(Feed { name, batched: is_batched.then_some(file), is_by_row });
        }
        let batches = args.batch.map(|size| batches(args, &feeds, size as usize)).transpose()?;
        Ok(Self { feeds, values, batches, digests: OnceLock::new() })
    }

    /// Whether the steps take rows as scalars, so that their fetches have no axis for rows either.
    pub fn is_by_row(&self) -> bool {
        self.feeds.iter().any(|feed| feed.is_by_row)
    }

    pub fn feeds(&self) -> &[Feed] {
        &self.feeds
    }

    /// A value for each feed of the step. That of a batched feed has the right type and rank.
    pub fn values(&self) -> &[Tensor] {
        &self.values
    }

    pub fn types(&self) -> Vec<(&str, DType)> {
        let feeds = self.feeds.iter().zip(&self.values);
        feeds.map(|(feed, value)| (&*feed.name, value.dtype())).collect()
    }

    /// Appends values that every step gets.
    pub fn add_constants(&mut self, values: Vec<Tensor>) {
        self.values.extend(values);
    }

    pub fn batches(&self) -> Option<&Batches> {
        self.batches.as_ref()
    }

    /// A digest of all that each feed holds.
    pub fn digests(&self, interrupt: &CancelToken) -> Result<&[String]> {
        if let Some(digests) = self.digests.get() {
            return Ok(digests);
        }
        let mut digests = Vec::new();
        for (feed, value) in self.feeds.iter().zip(&self.values) {
            let array: &dyn Chunks = if let Some(file) = &feed.batched { file } else { value };
            let digest = digest::of_array(array, interrupt);
            digests.push(digest.context(|| format!("the feed '{}'", feed.name))?);
        }
        Ok(self.digests.get_or_init(|| digests))
    }

    /// Reads this process's rows of the batch at `position` into the [values](Self::values).
    /// Returns the rows of the whole batch.
    pub fn advance_to(&mut self, position: u64, step: &Callable) -> Result<Vec<usize>> {
        let Some(batches) = &mut self.batches else { return Ok(Vec::new()) };
        let rows = batches.rows_at(position);
        let own = &rows[step.own_rows(rows.len())];
        for (feed, value) in self.feeds.iter().zip(&mut self.values) {
            if let Some(file) = &feed.batched {
                *value = file.take(own).context(|| format!("the feed '{}'", feed.name))?;
                if feed.is_by_row {
                    *value = value.view(0, Shape::SCALAR)?;
                }
            }
        }
        Ok(rows)
    }

    /// Runs `step` on the values that [`advance_to`](Self::advance_to) has read for these `rows`.
    pub fn call(
        &self,
        step: &Callable,
        rows: &[usize],
        options: &StepOptions,
    ) -> Result<Vec<Tensor>> {
        match self.batches {
            Some(_) => step.call_with_own_rows(&self.values, rows.len(), options),
            None => step.call_with(&self.values, options),
        }
    }
}

fn batches(args: &Args, feeds: &[Feed], size: usize) -> Result<Batches> {
    let mut lengths =
        feeds.iter().filter_map(|feed| Some((&feed.name, feed.batched.as_ref()?.shape()[0])));
    let Some((first, rows)) = lengths.next() else {
        bail!(InvalidArgument, "--batch needs a feed with rows, but all are scalars");
    };
    for (name, other) in lengths {
        ensure!(
            other == rows,
            InvalidArgument,
            "--batch slices all feeds alike, but '{first}' has {rows} rows and '{name}' has {other}"
        );
    }
    let batches = Batches::new(rows, size, args.drop_remainder, args.shuffle);
    ensure!(
        batches.per_epoch > 0,
        InvalidArgument,
        "the {rows} rows of '{first}' make no batch of {size}"
    );
    Ok(batches)
}
