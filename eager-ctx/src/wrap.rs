//! The graph that holds one call.

use rondel_graph::{GraphBuilder, Library, Node, NodeDef, Signatures};
use rondel_partition::Source;
use rondel_status::Result;

/// Where the parts of such a graph are.
pub(crate) struct Devices<'a> {
    /// Of each input.
    pub inputs: Vec<&'a str>,
    /// Of the call itself. It may be left open.
    pub call: &'a str,
    /// Each gets all the results: result `i` on device `d` is fetch `d × results + i`.
    pub results: Vec<&'a str>,
}

/// The nodes that run `call` under `name` on the feeds, with its functions inlined.
pub(crate) fn wrap(
    call: &Node,
    name: &str,
    devices: Devices<'_>,
    library: Library,
    ops: &dyn Signatures,
) -> Result<Vec<NodeDef>> {
    let mut builder = GraphBuilder::new();
    let mut def = NodeDef::new(name, call.op());
    let count = call.output_types().len();
    for (index, (&dtype, device)) in call.input_types().iter().zip(devices.inputs).enumerate() {
        let arg = builder.op("_Arg").name(&format!("{name}/_input_{index}")).device(device);
        def.inputs.push(arg.attr("index", index).attr("T", dtype).finish().to_string());
    }
    for index in 0..count * devices.results.len() {
        let result = builder
            .op("_Retval")
            .name(&format!("{name}/_result_{index}"))
            .device(devices.results[index / count]);
        result.attr("index", index).input(format!("{name}:{}", index % count)).finish();
    }
    def.device = devices.call.into();
    def.attrs = call.attrs.clone();
    let mut graph = builder.finish();
    graph.nodes.push(def);
    graph.library = library;
    Source::new(graph)?.into_whole(ops)
}
