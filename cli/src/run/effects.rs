//! What a step changes beside giving its fetches.

use rondel_graph::{Graph, Node, Role};

/// The beginnings of the names of stateful ops that leave nothing behind for a later step.
const HARMLESS: &str = "_ Var IsVariableInitialized ReadVariableOp ResourceGather TensorArray Stack \
    Collective Assert CheckNumerics Print DeepCopy Empty GuaranteeConst DisableCopyOnRead ReadFile \
    Stateless";

/// Those of the ops that advance a random generator.
const RANDOM: &str = "Random TruncatedNormal Multinomial";

/// The strongest effect of some nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Running them again does no harm, and gives the same.
    #[default]
    None,
    Draws,
    Writes,
}

impl Effect {
    fn of(node: &Node) -> Self {
        let is_among = |starts: &str| starts.split(' ').any(|start| node.op().starts_with(start));
        if !node.signature().stateful || is_among(HARMLESS) {
            Self::None
        } else if is_among(RANDOM) {
            Self::Draws
        } else {
            Self::Writes
        }
    }

    pub fn of_step(step: &Graph) -> Self {
        step.nodes().iter().map(Self::of).max().unwrap_or_default()
    }
}

/// The positions of the fetches that cannot be computed without writing to a variable.
pub fn writing_fetches(step: &Graph) -> Vec<usize> {
    let mut consumers = vec![Vec::new(); step.nodes().len()];
    for id in step.ids() {
        for source in step[id].predecessors() {
            consumers[source].push(id);
        }
    }
    let mut pending =
        Vec::from_iter(step.ids().filter(|&id| Effect::of(&step[id]) == Effect::Writes));
    let mut fetches = Vec::new();
    while let Some(id) = pending.pop() {
        if step[id].role() == Role::Retval {
            fetches.extend(step[id].attrs.get::<usize>("index"));
        }
        pending.append(&mut consumers[id]);
    }
    fetches
}
