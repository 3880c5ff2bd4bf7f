//! Which feeds and fetches of a replicated step have rows.

use rondel_formats::{SignatureDef, TensorInfo};
use rondel_graph::{Graph, NodeDef, TensorName};
use rondel_rows::{Batch, Declared, Input, Report, RowMap};
use rondel_runtime::replicas::{Assignment, Replication};
use rondel_status::{Result, Status, status};
use rondel_tensor::PartialShape;

use super::Session;
use super::dealer::Dealer;
use crate::manager::Feed;

/// What a step's feeds hold.
#[derive(Clone, Copy)]
pub(super) enum Feeding<'a> {
    /// The same for every replica, such as the paths of a checkpoint.
    Settings,
    /// A batch, with the ranks of the first feeds.
    Batch(&'a [usize]),
}

impl Session {
    /// The number of [replicas](super::SessionBuilder::replicas).
    pub fn replicas(&self) -> usize {
        self.assignment.as_ref().map_or(1, Assignment::replicas)
    }

    /// Tells the replicas whether a feed or a fetch has a row for each row of the batch. `name` is
    /// a tensor's, or a signature's key.
    ///
    /// Without this, a feed has rows unless it is a scalar or its placeholder fixes its first size,
    /// and a fetch has them if the graph shows that.
    pub fn declare_rows(&mut self, name: &str, has_rows: bool) -> Result<()> {
        let sides = self.signatures.values().flat_map(|it| [&it.inputs, &it.outputs]);
        let mut tensors = Vec::from_iter(sides.filter_map(|side| Some(&*side.get(name)?.name)));
        if tensors.is_empty() {
            self.source.producer(name, "declare the rows of")?;
            tensors.push(name);
        }
        for tensor in tensors {
            self.declared_rows.insert(TensorName::parse(tensor).to_string(), has_rows);
        }
        // The steps that are planned may have taken it otherwise.
        self.kept.get_mut().clear();
        Ok(())
    }

    /// How the `nodes` of a step are replicated, and what deals its feeds.
    pub(super) fn replicate(
        &self,
        assignment: &Assignment,
        nodes: &[NodeDef],
        feeds: &[Feed],
        fetches: &[String],
        feeding: Feeding<'_>,
    ) -> Result<(Replication, Dealer)> {
        let batch = self.batch(feeds, feeding);
        let step = Graph::resolve(nodes.to_vec(), self.runtime().ops())?;
        let declared = self.declared_shapes(feeds, &batch, fetches);
        let reports = RowMap::of(&step, &batch)?.reports(&step, declared.as_ref())?;

        let mut joined = Vec::new();
        let mut scalars = Vec::new();
        for (index, (fetch, report)) in fetches.iter().zip(reports).enumerate() {
            let has_rows = self.declared_rows(fetch);
            joined.push(report == Report::Joined || has_rows == Some(true));
            let is_open = has_rows.is_none() && batch.inputs.iter().any(|input| input.is_batched);
            match report {
                Report::Undecided if is_open => return Err(self.undecided(fetch)),
                Report::LastIfScalar if is_open => scalars.push((index, self.undecided(fetch))),
                _ => {}
            }
        }
        let local = self.runtime().local_replicas(assignment);
        let dealer = Dealer::new(assignment.replicas(), local, feeds, &batch, scalars);
        Ok((Replication { assignment: assignment.clone(), batch, joined }, dealer))
    }

    fn batch(&self, feeds: &[Feed], feeding: Feeding<'_>) -> Batch {
        let mut batch = Batch::default();
        for (index, feed) in feeds.iter().enumerate() {
            let dims = feed.shape.dims();
            let mut input = Input { is_batched: false, rank: dims.map(<[_]>::len) };
            if let Feeding::Batch(ranks) = feeding {
                let fixed_size = dims.and_then(|dims| *dims.first()?);
                let has_rows = self.declared_rows(&feed.tensor).unwrap_or(fixed_size.is_none());
                input.rank = ranks.get(index).copied().or(input.rank);
                input.is_batched = has_rows && input.rank != Some(0);
                if input.is_batched {
                    batch.size = batch.size.or(fixed_size.filter(|&size| size > 0));
                }
            }
            batch.inputs.push(input);
        }
        batch
    }

    fn declared_rows(&self, tensor: &str) -> Option<bool> {
        self.declared_rows.get(&TensorName::parse(tensor).to_string()).copied()
    }

    /// The shapes in a signature that has all these tensors.
    fn declared_shapes(
        &self,
        feeds: &[Feed],
        batch: &Batch,
        fetches: &[String],
    ) -> Option<Declared<'_>> {
        self.signatures.values().find_map(|SignatureDef { inputs, outputs, .. }| {
            let batched = feeds.iter().zip(&batch.inputs).filter(|(_, input)| input.is_batched);
            let inputs = batched.map(|(feed, _)| shape_in(inputs.values(), &feed.tensor));
            let outputs = fetches.iter().map(|fetch| shape_in(outputs.values(), fetch));
            Some(Declared {
                inputs: inputs.collect::<Option<_>>()?,
                outputs: outputs.collect::<Option<_>>()?,
            })
        })
    }

    fn undecided(&self, fetch: &str) -> Status {
        let mut outputs = self.signatures.values().flat_map(|signature| &signature.outputs);
        let name = outputs.find(|(_, info)| info.name == fetch).map_or(fetch, |(key, _)| key);
        status!(
            InvalidArgument,
            "the graph does not show whether '{name}' has a row for each row of a batch, so the \
             replicas can neither join nor average it; say which with `--join {name}` or \
             `--last {name}`, in Rust with `declare_rows`, or in Python with `rows`"
        )
    }
}

fn shape_in<'a>(
    mut infos: impl Iterator<Item = &'a TensorInfo>,
    tensor: &str,
) -> Option<&'a PartialShape> {
    Some(&infos.find(|info| TensorName::parse(&info.name) == TensorName::parse(tensor))?.shape)
}
