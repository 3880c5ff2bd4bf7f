//! The graph that all replicas run: the step, with the collectives that keep them equal.

use rondel_graph::{Endpoint, Graph, Node, NodeId, Role, Signatures};
use rondel_rows::{Batch, Rows, is_mark};
use rondel_status::{Result, bail, ensure};

use crate::assignment::Assignment;
use crate::editor::{Combine, Editor, Exchange, authors_name};
use crate::spread::{Analysis, Spread};
use crate::statistics::Statistics;
use crate::writes::{Write, is_variable_input};
use crate::{Input, Shares, buckets, sparse};

pub(crate) const ADVICE: &str = "pass the loss and all gradients through the mark before the \
    optimiser gets them: `loss, *gradients = tf.identity_n([loss, *gradients], \
    name=\"replica_mean\")`";

/// Marks a node that only the first replica runs.
pub(crate) const FIRST_ONLY: &str = "_first_replica_only";

/// How a step is replicated.
///
/// Each replica takes the step's feeds and then [its share's](Shares::describe), and the feeds of
/// one replica follow those of the one before. The first replica returns the fetches.
#[derive(Clone, Debug)]
pub struct Replication {
    /// The replicas and their devices.
    pub assignment: Assignment,
    /// Which feeds have rows.
    pub batch: Batch,
    /// By fetch: whether it has rows, which decides only if the graph does not show it.
    pub joined: Vec<bool>,
}

/// A step that is ready to be [instantiated](Self::instantiate) for each replica.
#[derive(Debug)]
pub struct Template<'a> {
    /// It is on the first replica's devices. A pass that keeps every result may rewrite it.
    pub graph: Graph,
    pub(crate) replication: &'a Replication,
}

impl Replication {
    /// The number of feeds that each replica takes.
    pub fn feeds_per_replica(&self) -> usize {
        self.batch.inputs.len() + Shares::types().len()
    }
}

impl<'a> Template<'a> {
    /// Adds the collectives to `step`, which is placed on the first replica's devices. It fails if
    /// the replicas could not be kept equal, or would not train as one does.
    pub fn new(step: Graph, replication: &'a Replication, ops: &dyn Signatures) -> Result<Self> {
        let is_transfer = |node: &&Node| matches!(node.role(), Role::Send | Role::Recv);
        if let Some(node) = step.nodes().iter().find(is_transfer) {
            bail!(Unimplemented, "{node} names its devices, so the step cannot be replicated");
        }
        let mut editor = Editor::new(step, replication.batch.inputs.len(), ops)?;
        let mut batch = replication.batch.clone();
        batch.inputs.extend(Shares::types().map(|_| Input { is_batched: false, rank: Some(0) }));

        let mut analysis = Analysis::of(&editor.graph, &editor.scopes, &batch)?;
        if sparse::join_before_merging_repeats(&mut editor, &analysis)? {
            analysis = Analysis::of(&editor.graph, &editor.scopes, &batch)?;
        } else {
            check_gradients_are_shown(&editor.graph, &analysis)?;
        }
        let statistics = Statistics::new(&editor.graph, &analysis)?;
        let mut pass = Pass { editor, analysis: &analysis, statistics };
        // The nodes that it adds need no visit, and the analysis does not know them.
        let ids = pass.editor.graph.ids();
        let edits = ids.map(|id| pass.visit(id, replication)).collect::<Result<Vec<_>>>()?;
        pass.check_all_replicas_arrive()?;

        let mut editor = pass.editor;
        for (id, inputs) in edits.into_iter().enumerate() {
            editor.graph[id].inputs = inputs.into();
        }
        buckets::add_all(&mut editor, &replication.assignment)?;
        Ok(Self { graph: editor.graph, replication })
    }
}

/// Refuses a step that trains or counts, but does not show where its gradients are. One that only
/// sets variables to what no row decides, as an initialiser or a seed's update does, is harmless.
fn check_gradients_are_shown(graph: &Graph, analysis: &Analysis) -> Result<()> {
    let shows_gradients = |node: &Node| match Write::of(node) {
        Some(Write::Apply { .. }) => true,
        Some(Write::Scatter { updates, .. }) => {
            sparse::is_scaled_gradient(graph, analysis, node.inputs[updates])
        }
        _ => is_mark(node),
    };
    let is_harmless = |node: &&Node| match Write::of(node) {
        None | Some(Write::Skip | Write::Entries | Write::Import) => true,
        Some(Write::Assign) => {
            let origin = analysis.origin(node.inputs[1]);
            origin.spread < Spread::Batch && !origin.has_own_gradient
        }
        Some(_) => false,
    };
    match graph.nodes().iter().find(|node| !is_harmless(node)) {
        Some(write) if !graph.nodes().iter().any(shows_gradients) => bail!(
            InvalidArgument,
            "the step writes variables, as in {write}, but does not show the replicas where to \
             average; {ADVICE}"
        ),
        _ => Ok(()),
    }
}

struct Pass<'a> {
    editor: Editor<'a>,
    analysis: &'a Analysis,
    statistics: Statistics<'a>,
}

impl Pass<'_> {
    /// Returns the inputs that a node is to have. The graph keeps its old ones until the last visit,
    /// so that each visit sees the graph that was analysed.
    fn visit(&mut self, id: NodeId, replication: &Replication) -> Result<Vec<Endpoint>> {
        let node = &self.editor.graph[id];
        let mut inputs = node.inputs.to_vec();
        if let Some(write @ (Write::Entries | Write::Import)) = Write::of(node) {
            self.equalise_table(id, write, &mut inputs[1..])?;
        } else if let Some(write) = Write::of(node) {
            self.equalise_write(id, write, &mut inputs)?;
        } else if is_mark(node) {
            for input in &mut inputs {
                *input = self.average(*input, id)?;
            }
        } else if node.role() == Role::Retval {
            let is_joined = replication.joined[node.attrs.get::<usize>("index")?];
            inputs[0] = self.report(inputs[0], is_joined, id)?;
        } else if node.op() == "Outfeed" {
            for input in &mut inputs[1..] {
                *input = self.report(*input, false, id)?;
            }
        }

        let node = &self.editor.graph[id];
        if self.runs_only_in_first(node) {
            self.editor.graph[id].attrs.set(FIRST_ONLY, true);
        } else if self.analysis.draws_its_own(node) || node.op().starts_with("Collective") {
            self.editor.graph[id].set_replica(0);
        }
        Ok(inputs)
    }

    fn runs_only_in_first(&self, node: &Node) -> bool {
        match node.op() {
            "_Retval" | "Outfeed" | "SaveV2" | "MergeV2Checkpoints" | "WriteFile" => true,
            "PrintV2" => self.analysis.spread(node.inputs[0]) == Spread::Same,
            _ => false,
        }
    }

    fn equalise_write(&mut self, id: NodeId, write: Write, inputs: &mut [Endpoint]) -> Result<()> {
        let picks_by_batch = |index: usize| self.analysis.spread(inputs[index]) == Spread::Batch;
        let sparse = match write {
            Write::Apply { gradient, indices: Some(indices) } => Some([indices, gradient]),
            Write::Scatter { indices, updates } => Some([indices, updates]),
            _ => None,
        };
        let sparse = sparse.filter(|&[indices, _]| picks_by_batch(indices));
        if let Some([indices, values]) = sparse {
            [inputs[indices], inputs[values]] =
                sparse::join_update(&mut self.editor, self.analysis, id, indices, values)?;
        }

        for (index, input) in inputs.iter_mut().enumerate() {
            let node = &self.editor.graph[id];
            let is_joined = sparse.is_some_and(|both| both.contains(&index));
            if is_joined || is_variable_input(node, index) {
                continue;
            }
            let origin = self.analysis.origin(*input);
            *input = match write {
                _ if origin.spread == Spread::Same => continue,
                Write::Apply { gradient, .. } if index == gradient => self.average(*input, id)?,
                // The first replica has the most rows, so it skips past the draws of all.
                Write::Skip => self.editor.exchange(*input, Exchange::FromFirst)?,
                _ if origin.has_own_gradient => bail!(
                    InvalidArgument,
                    "{node} writes a value that comes from a replica's own gradient; {ADVICE}"
                ),
                _ => self.statistics.whole(&mut self.editor, *input, id)?,
            };
        }
        Ok(())
    }

    /// Every replica's table takes the entries of all rows.
    fn equalise_table(&mut self, id: NodeId, write: Write, entries: &mut [Endpoint]) -> Result<()> {
        if entries.iter().all(|&column| self.analysis.spread(column) == Spread::Same) {
            return Ok(());
        }
        let has_rows = |&column: &Endpoint| self.analysis.rows.rows(column) == Rows::Along(0);
        ensure!(
            write == Write::Entries && entries.iter().all(has_rows),
            InvalidArgument,
            "{} would leave each replica with another table; replicas can share only insertions \
             and removals that have a key and a value for each row of the batch",
            self.editor.graph[id]
        );
        for column in entries {
            *column = self.editor.exchange(*column, Exchange::JoinInAll)?;
        }
        Ok(())
    }

    /// The weighted mean of a loss or a gradient.
    fn average(&mut self, tensor: Endpoint, user: NodeId) -> Result<Endpoint> {
        if self.analysis.spread(tensor) == Spread::Same {
            return Ok(tensor);
        }
        let graph = &self.editor.graph;
        let (source, user_node) = (&graph[tensor.node], &graph[user]);
        let dtype = graph.dtype(tensor);
        ensure!(
            dtype.is_float(),
            InvalidArgument,
            "{user_node} can average only floats, but {source} gives it {dtype}"
        );
        ensure!(
            !matches!(self.analysis.rows.rows(tensor), Rows::Along(_)),
            InvalidArgument,
            "{user_node} cannot average the output of {source}, which has a value for each row; \
             give it the mean over the rows, and a sparse gradient as it is, not its `values`"
        );
        self.editor.reduce(tensor, Combine::Mean, user)
    }

    /// What the first replica reports of a tensor.
    fn report(&mut self, tensor: Endpoint, is_joined: bool, user: NodeId) -> Result<Endpoint> {
        if is_joined || self.analysis.rows.rows(tensor) == Rows::Along(0) {
            self.editor.exchange(tensor, Exchange::JoinInFirst)
        } else if self.analysis.spread(tensor) == Spread::Batch {
            self.statistics.whole(&mut self.editor, tensor, user)
        } else {
            Ok(tensor)
        }
    }

    /// Writes and collectives must run in all replicas or in none.
    fn check_all_replicas_arrive(&self) -> Result<()> {
        let Editor { graph, scopes, reductions, .. } = &self.editor;
        let is_shared =
            |&id: &NodeId| Write::of(&graph[id]).is_some() || Exchange::of(&graph[id]).is_some();
        for id in graph.ids().filter(is_shared).chain(reductions.iter().map(|it| it.node)) {
            for guard in &scopes.of_node(id).guards {
                ensure!(
                    self.analysis.spread(guard.predicate) == Spread::Same,
                    InvalidArgument,
                    "the replicas must run '{}' together, but whether it runs depends on '{}', \
                     which differs between them; compute that from outputs of `replica_mean`",
                    authors_name(&graph[id]),
                    graph[guard.predicate.node].name
                );
            }
        }
        Ok(())
    }
}
