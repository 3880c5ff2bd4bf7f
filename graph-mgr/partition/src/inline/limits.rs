//! Refuses, before anything is copied, libraries that would inline to too much.

use foldhash::HashMap;
use rondel_graph::NodeDef;
use rondel_status::{Result, ensure};

use super::Inliner;

/// The deepest that calls, conditionals and loops may nest.
pub const MAX_CALL_DEPTH: usize = 64;

/// The most nodes that inlining may add to a graph.
pub const MAX_INLINED_NODES: usize = 1 << 20;

pub(super) fn check(inliner: &Inliner<'_>, nodes: &[NodeDef]) -> Result<()> {
    let added = Census { inliner, sizes: HashMap::default(), stack: Vec::new() }.added_by(nodes)?;
    ensure_size(added <= MAX_INLINED_NODES)
}

pub(super) fn ensure_size(fits: bool) -> Result<()> {
    ensure!(
        fits,
        ResourceExhausted,
        "inlining the functions would add more than the limit of {MAX_INLINED_NODES} nodes"
    );
    Ok(())
}

pub(super) fn ensure_depth(depth: usize, function: &str) -> Result<()> {
    ensure!(
        depth < MAX_CALL_DEPTH,
        InvalidArgument,
        "the function '{function}' nests calls beyond the limit of {MAX_CALL_DEPTH}"
    );
    Ok(())
}

struct Census<'a> {
    inliner: &'a Inliner<'a>,
    sizes: HashMap<String, usize>,
    stack: Vec<String>,
}

impl Census<'_> {
    /// Whatever cannot be read here is left for the inliner to report.
    fn added_by(&mut self, nodes: &[NodeDef]) -> Result<usize> {
        let inliner = self.inliner;
        let mut used = nodes
            .iter()
            .filter_map(|node| inliner.functions(node, inliner.use_of(node)?).ok())
            .flatten();
        used.try_fold(0usize, |total, function| {
            Ok(total.saturating_add(self.size_of(function.name)?))
        })
    }

    fn size_of(&mut self, name: String) -> Result<usize> {
        let Some(function) = self.inliner.library.get(&name) else { return Ok(0) };
        if let Some(&size) = self.sizes.get(&name) {
            return Ok(size);
        }
        ensure!(
            !self.stack.contains(&name),
            InvalidArgument,
            "the function '{name}' is recursive ({} calls {name}); calls are inlined, to a depth of at most {MAX_CALL_DEPTH}",
            self.stack.join(" calls ")
        );
        ensure_depth(self.stack.len(), &name)?;
        self.stack.push(name.clone());
        let size = self.added_by(&function.nodes)?.saturating_add(function.nodes.len() + 1);
        self.stack.pop();
        self.sizes.insert(name, size);
        Ok(size)
    }
}
