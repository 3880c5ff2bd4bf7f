//! Folds a variable's handle into the read that is its only user. A model has hundreds of those.

use rondel_graph::Graph;

use super::{Passes, users, wait_for};
use crate::state::variable::ANONYMOUS;
use crate::support::prelude::*;

pub(super) fn rewrite(passes: &Passes, graph: &mut Graph) -> Result<()> {
    let users = users(graph);
    let mut kept = vec![true; users.len()];
    for id in graph.ids() {
        let handle = &graph[id];
        if handle.op() == "VarHandleOp"
            && let [user] = users[id][..]
            && let read = &graph[user]
            && read.op() == "ReadVariableOp"
            && read.inputs[0].node == id
            && read.attrs.raw("dtype") == handle.attrs.raw("dtype")
            && let shared = handle.attrs.get::<&str>("shared_name")?
            && shared != ANONYMOUS
        {
            let name = if shared.is_empty() { &handle.name } else { shared };
            let attrs = handle.attrs.clone().with("shared_name", name);
            let mut node = passes.node("_ReadNamedVariable", read, attrs)?;
            wait_for(&mut node, handle.controls.iter().chain(&read.controls).copied());
            graph[user] = node;
            kept[id] = false;
        }
    }
    graph.retain(&kept);
    Ok(())
}
