//! Colocation constraints, turned into device requests.

use foldhash::HashMap;
use rondel_device::DeviceName;
use rondel_graph::NodeDef;

/// Gives all the nodes that `_class` attributes tie together one request, in which the anchors'
/// parts come first.
///
/// It runs on whole graphs, before pruning, so that a variable lands on the same device in every
/// step.
pub(crate) fn colocate(nodes: &mut [NodeDef]) {
    if nodes.iter().all(|node| node.attrs.raw("_class").is_none()) {
        return;
    }
    let ids: HashMap<&str, usize> =
        nodes.iter().enumerate().map(|(id, node)| (&*node.name, id)).collect();
    let mut leaders: Vec<usize> = (0..nodes.len()).collect();
    for (id, node) in nodes.iter().enumerate() {
        let classes: Vec<&str> = node.attrs.get("_class").unwrap_or_default();
        for &anchor in classes.iter().filter_map(|class| ids.get(class.strip_prefix("loc:@")?)) {
            let member = leader(&mut leaders, id);
            let anchor = leader(&mut leaders, anchor);
            leaders[member] = anchor;
        }
    }

    // A name that does not parse stays as it is, for the placer to report.
    let request = |id: usize| nodes[id].device.parse::<DeviceName>().ok();
    let mut merged = HashMap::<usize, DeviceName>::default();
    for id in 0..nodes.len() {
        let anchor = leader(&mut leaders, id);
        if let Some(own) = (anchor != id).then(|| request(id)).flatten() {
            let group = merged.entry(anchor).or_insert_with(|| request(anchor).unwrap_or_default());
            *group = group.or(&own);
        }
    }
    for (id, node) in nodes.iter_mut().enumerate() {
        if let Some(group) = merged
            .get(&leader(&mut leaders, id))
            .filter(|_| node.device.parse::<DeviceName>().is_ok())
        {
            node.device = group.to_string();
        }
        node.attrs.remove("_class");
    }
}

fn leader(leaders: &mut [usize], mut id: usize) -> usize {
    while leaders[id] != id {
        leaders[id] = leaders[leaders[id]];
        id = leaders[id];
    }
    id
}
