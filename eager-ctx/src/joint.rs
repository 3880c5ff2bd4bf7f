//! Calls that all the processes of a job make together.
//!
//! In a job, a call is *joint* if its function puts nodes on devices by name. Every process must then cut the same graph,
//! so that graph says nothing of the caller: the inputs are those of the process with the job's first device, nodes that
//! name no device run there, and every device gets the results.

use rondel_functions::{CompileOptions, Program, Runtime};
use rondel_graph::{GraphBuilder, Library, Node, NodeDef, Role};
use rondel_partition::Source;
use rondel_status::Result;

/// The program of `call`, if it is joint. Result `i` on target `t` is fetch `t × results + i`.
pub(crate) fn compile(runtime: &Runtime, call: &Node, library: &Library) -> Result<Option<Program>> {
    if runtime.remote().is_none() || !library.contains_key(call.op()) {
        return Ok(None);
    }
    let (name, mut builder, results) = (call.op(), GraphBuilder::new(), call.output_types().len());
    let mut def = NodeDef::new(name, name);
    for (index, &dtype) in call.input_types().iter().enumerate() {
        let arg = builder.op("_Arg").name(&format!("{name}/_input_{index}")).device(runtime.targets()[0].full_name());
        def.inputs.push(arg.attr("index", index).attr("T", dtype).finish().to_string());
    }
    for index in 0..results * runtime.targets().len() {
        let device = runtime.targets()[index / results].full_name();
        let result = builder.op("_Retval").name(&format!("{name}/_result_{index}")).device(device);
        result.attr("index", index).input(format!("{name}:{}", index % results)).finish();
    }
    def.attrs = call.attrs.clone();
    let mut graph = builder.finish();
    graph.nodes.push(def);
    graph.library = library.clone();

    let nodes = Source::new(graph)?.into_whole(runtime.ops())?;
    let names_a_device =
        |node: &NodeDef| !node.device.is_empty() && !matches!(Role::of(&node.op), Role::Arg | Role::Retval);
    let mut options = CompileOptions::default();
    options.session = "eager".into();
    nodes.iter().any(names_a_device).then(|| runtime.compile(nodes, &options)).transpose()
}
