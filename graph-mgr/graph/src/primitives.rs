//! The ops that give a graph its structure. The runtime makes and interprets these itself.

use std::sync::{Arc, LazyLock};

use crate::Signature;

/// What a node means for the flow of control. The `Ref` form of an op has the same role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Runs a kernel when all inputs are there, and is dead if any is.
    Compute,
    /// Passes its data to the output that its second input picks, and makes the others dead.
    Switch,
    /// Passes on its first live input.
    Merge,
    /// Passes its input into a loop.
    Enter,
    /// Passes its input out of a loop.
    Exit,
    /// Passes its input to the next iteration.
    NextIteration,
    /// Marks the predicate of a loop.
    LoopCond,
    /// Is live even if its control inputs are dead.
    ControlTrigger,
    /// Sends its input, live or dead.
    Send,
    /// Receives a tensor, live or dead.
    Recv,
    /// Gives one of the caller's feeds.
    Arg,
    /// Returns one of the caller's fetches.
    Retval,
}

impl Role {
    /// Whether such a node runs a kernel. An executor interprets the others.
    pub fn has_kernel(self) -> bool {
        matches!(self, Self::Compute | Self::Send | Self::Recv)
    }

    /// The role of the op with this name.
    pub fn of(op: &str) -> Self {
        match op.strip_prefix("Ref").unwrap_or(op) {
            "Switch" | "_SwitchN" => Self::Switch,
            "Merge" => Self::Merge,
            "Enter" => Self::Enter,
            "Exit" => Self::Exit,
            "NextIteration" => Self::NextIteration,
            "LoopCond" => Self::LoopCond,
            "ControlTrigger" => Self::ControlTrigger,
            "_Send" | "_HostSend" => Self::Send,
            "_Recv" | "_HostRecv" => Self::Recv,
            "_Arg" => Self::Arg,
            "_Retval" => Self::Retval,
            _ => Self::Compute,
        }
    }
}

fn lines() -> Vec<String> {
    let mut lines = Vec::from(
        [
            "NoOp()",
            "Const() -> (output: dtype) { value: tensor, dtype: type }",
            "Identity(input: T) -> (output: T) { T: type }",
            "LoopCond(input: bool) -> (output: bool)",
            "ControlTrigger()",
            "_SwitchN(data: T, output_index: int32) -> (outputs: num_outs*T) { num_outs: int, T: type }",
            "stateful _Arg() -> (output: T) { T: type, index: int }",
            "stateful _Retval(input: T) { T: type, index: int }",
        ]
        .map(String::from),
    );
    for (prefix, t) in [("", "T"), ("Ref", "ref T")] {
        let frame = "frame_name: string, is_constant: bool = false, parallel_iterations: int = 10";
        lines.extend([
            format!("{prefix}Switch(data: {t}, pred: bool) -> (output_false: {t}, output_true: {t}) {{ T: type }}"),
            format!(
                "{prefix}Merge(inputs: {}) -> (output: {t}, value_index: int32) {{ T: type, N: int }}",
                t.replace('T', "N*T")
            ),
            format!("{prefix}Enter(data: {t}) -> (output: {t}) {{ T: type, {frame} }}"),
            format!("{prefix}Exit(data: {t}) -> (output: {t}) {{ T: type }}"),
            format!("{prefix}NextIteration(data: {t}) -> (output: {t}) {{ T: type }}"),
        ]);
    }
    for prefix in ["_", "_Host"] {
        let key = "tensor_name: string, send_device: string, send_device_incarnation: int, recv_device: string, \
                   client_terminated: bool = false";
        lines.push(format!("stateful {prefix}Send(tensor: T) {{ T: type, {key} }}"));
        lines.push(format!(
            "stateful {prefix}Recv() -> (tensor: tensor_type) {{ tensor_type: type, {key} }}"
        ));
    }
    lines
}

/// The signature of an op that the runtime's own passes make: those with a [`Role`], `NoOp`,
/// `Const` and `Identity`.
pub fn primitive(op: &str) -> Option<&'static Arc<Signature>> {
    static TABLE: LazyLock<Vec<Arc<Signature>>> = LazyLock::new(|| {
        lines().iter().map(|line| Arc::new(line.parse().expect("a valid signature"))).collect()
    });
    TABLE.iter().find(|signature| signature.name == op)
}
