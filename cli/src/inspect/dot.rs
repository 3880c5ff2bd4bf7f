//! Partitions as a Graphviz drawing: a cluster for each device, with the transfers in red.

use std::collections::HashMap;

use rondel_graph::{Node, Role};
use rondel_partition::Partition;

pub fn draw(partitions: &[Partition]) -> String {
    let mut lines = vec![
        "digraph partitions {".to_owned(),
        "  node [shape=box, style=rounded, fontsize=10];".to_owned(),
    ];
    let mut sends = HashMap::new();
    let mut recvs = Vec::new();
    for (part, partition) in partitions.iter().enumerate() {
        lines.push(format!(
            "  subgraph cluster_{part} {{\n    label=\"{}\";",
            escape(&partition.graph[0].device)
        ));
        for (id, node) in partition.graph.nodes().iter().enumerate() {
            let name = format!("n{part}_{id}");
            lines.push(format!(
                "    {name} [label=\"{}\\n{}\"];",
                escape(&node.name),
                escape(node.op())
            ));
            lines.extend(
                node.inputs.iter().map(|input| format!("    n{part}_{} -> {name};", input.node)),
            );
            lines.extend(
                node.controls
                    .iter()
                    .map(|control| format!("    n{part}_{control} -> {name} [style=dotted];")),
            );
            match node.role() {
                Role::Send => _ = sends.insert(key(node), name),
                Role::Recv => recvs.push((key(node), name)),
                _ => {}
            }
        }
        lines.push("  }".into());
    }
    lines.extend(recvs.iter().filter_map(|(key, recv)| {
        Some(format!("  {} -> {recv} [color=red, style=bold];", sends.get(key)?))
    }));
    lines.push("}".into());
    lines.join("\n")
}

fn key(node: &Node) -> [Option<&str>; 2] {
    ["tensor_name", "recv_device"].map(|name| node.attrs.get(name).ok())
}

/// Graphviz reads backslashes and entities even within quotes.
fn escape(text: &str) -> String {
    let visible: String = text
        .chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect();
    visible.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_text() {
        assert_eq!(super::escape("a\"]; b\\N&lt;\n"), r#"a\"]; b\\N&amp;lt;\\n"#);
    }
}
