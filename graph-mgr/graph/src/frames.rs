//! Which loop each node is in.

use foldhash::HashMap;
use rondel_status::{Result, ResultExt, bail, ensure};

use crate::{Graph, NodeId, Role};

/// A loop, or the root that surrounds all loops.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Frame {
    /// The `frame_name` of its `Enter` nodes. The root's is empty.
    pub name: String,
    /// The frame that surrounds it. The root is its own parent.
    pub parent: usize,
    /// How many loops deep it is.
    pub depth: usize,
    /// How many of its iterations may run at once.
    pub parallel_iterations: usize,
}

/// The frames of a graph. A node runs in the frame of its inputs; only `Enter` and `Exit` lead to
/// another.
#[derive(Clone, Debug)]
pub struct Frames {
    frames: Vec<Frame>,
    /// For each node, the frame of its inputs and the frame of its outputs.
    nodes: Vec<(usize, usize)>,
}

impl Frames {
    /// The frame outside all loops.
    pub const ROOT: usize = 0;

    /// The deepest that loops may nest.
    pub const MAX_DEPTH: usize = 100;

    /// Finds the frames, and checks that no edge skips an `Enter` or an `Exit`.
    pub fn of(graph: &Graph) -> Result<Self> {
        let mut frames = vec![Frame {
            name: String::new(),
            parent: Self::ROOT,
            depth: 0,
            parallel_iterations: 1,
        }];
        let mut children = HashMap::default();
        let mut nodes = vec![(Self::ROOT, Self::ROOT); graph.nodes().len()];
        for id in graph.order()? {
            let node = &graph[id];
            let first = node.predecessors().find(|&from| !graph.closes_loop(from, id));
            let frame = first.map_or(Self::ROOT, |from| nodes[from].1);
            let output = match node.role() {
                Role::Enter => {
                    let name: &str = node.attrs.get("frame_name").context(|| node)?;
                    let width: usize = node.attrs.get("parallel_iterations").context(|| node)?;
                    let depth = frames[frame].depth + 1;
                    let limit = Self::MAX_DEPTH;
                    ensure!(
                        depth <= limit,
                        InvalidArgument,
                        "{node} nests loops beyond the limit of {limit}"
                    );
                    *children.entry((frame, name)).or_insert_with(|| {
                        frames.push(Frame {
                            name: name.into(),
                            parent: frame,
                            depth,
                            parallel_iterations: width.max(1),
                        });
                        frames.len() - 1
                    })
                }
                Role::Exit | Role::NextIteration if frame == Self::ROOT => {
                    bail!(InvalidArgument, "{node} is not in a loop")
                }
                Role::Arg | Role::Retval if frame != Self::ROOT => {
                    bail!(
                        InvalidArgument,
                        "'{}' is in the loop '{}', so it cannot be fetched",
                        graph[first.unwrap_or(id)].name,
                        frames[frame].name
                    )
                }
                Role::Exit => frames[frame].parent,
                _ => frame,
            };
            nodes[id] = (frame, output);
        }
        for (node, &(frame, _)) in graph.nodes().iter().zip(&nodes) {
            if let Some(stray) = node.predecessors().find(|&from| nodes[from].1 != frame) {
                let ours = &frames[frame].name;
                let theirs = &frames[nodes[stray].1].name;
                bail!(
                    InvalidArgument,
                    "{node} has inputs from different loop frames: '{ours}', and '{theirs}' of {}",
                    graph[stray]
                );
            }
        }
        Ok(Self { frames, nodes })
    }

    /// The frames, each after its parent.
    pub fn all(&self) -> &[Frame] {
        &self.frames
    }

    /// The frame in which a node runs.
    pub fn input_frame(&self, node: NodeId) -> usize {
        self.nodes[node].0
    }

    /// The frame in which a node's outputs arrive.
    pub fn output_frame(&self, node: NodeId) -> usize {
        self.nodes[node].1
    }
}
