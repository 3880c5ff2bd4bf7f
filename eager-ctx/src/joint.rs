//! Calls that all the processes of a job make together.
//!
//! In a job, a call is *joint* if its function puts nodes on devices by name. Every process must
//! then cut the same graph, so that graph says nothing of the caller: the inputs are those of the
//! process with the job's first device, nodes that name no device run there, and every device gets
//! the results.

use rondel_graph::{Library, Node, NodeDef, Role};
use rondel_runtime::{CompileOptions, Program, Runtime};
use rondel_status::Result;

use crate::wrap::{Devices, wrap};

/// The program of `call`, if it is joint. Result `i` on target `t` is fetch `t × results + i`.
pub(crate) fn compile(
    runtime: &Runtime,
    call: &Node,
    library: &Library,
) -> Result<Option<Program>> {
    if runtime.remote().is_none() || !library.contains_key(call.op()) {
        return Ok(None);
    }
    let results = Vec::from_iter(runtime.targets().iter().map(|target| &**target.full_name()));
    let devices = Devices { inputs: vec![results[0]; call.input_types().len()], call: "", results };
    let nodes = wrap(call, call.op(), devices, library.clone(), runtime.ops())?;
    let names_a_device = |node: &NodeDef| {
        !node.device.is_empty() && !matches!(Role::of(&node.op), Role::Arg | Role::Retval)
    };
    let mut options = CompileOptions::default();
    options.session = "eager".into();
    nodes.iter().any(names_a_device).then(|| runtime.compile(nodes, &options)).transpose()
}
