//! Folds a `Pad` into the convolution that is its only user.

use rondel_graph::{Graph, Node};

use super::{constant_ints, is_plain, users, wait_for};

/// Wider margins stay with their `Pad`.
const MAX_MARGIN: i64 = 64;

fn is_unpadded_convolution(graph: &Graph, node: &Node) -> bool {
    matches!(node.op(), "Conv2D" | "DepthwiseConv2dNative")
        && node.attrs.get("padding").is_ok_and(|padding: &str| padding == "VALID")
        && is_plain(graph, node)
}

/// What a node adds around each axis, if it pads the height and the width of images with zeros.
fn margins(graph: &Graph, node: &Node) -> Option<Vec<i64>> {
    if node.op() != "Pad" || !is_plain(graph, node) {
        return None;
    }
    let (shape, sizes) = constant_ints(graph, node.inputs[1])?;
    let is_spatial = shape[..] == [4, 2] && matches!(sizes[..], [0, 0, .., 0, 0]);
    (is_spatial && sizes.iter().all(|size| (0..=MAX_MARGIN).contains(size))).then_some(sizes)
}

pub(super) fn rewrite(graph: &mut Graph) {
    if !graph.nodes().iter().any(|node| node.op() == "Pad") {
        return;
    }
    let users = users(graph);
    let mut kept = vec![true; users.len()];
    for id in graph.ids() {
        if let [user] = users[id][..]
            && is_unpadded_convolution(graph, &graph[user])
            && graph[user].inputs[0].node == id
            && let Some(margins) = margins(graph, &graph[id])
        {
            let pad = graph[id].clone();
            let convolution = &mut graph[user];
            convolution.inputs[0] = pad.inputs[0];
            convolution.attrs.set("padding", "EXPLICIT");
            convolution.attrs.set("explicit_paddings", margins);
            wait_for(convolution, pad.controls.into_iter().chain([pad.inputs[1].node]));
            kept[id] = false;
        }
    }
    graph.retain(&kept);
}
