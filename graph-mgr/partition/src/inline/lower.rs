//! The nodes that stand in for a call, a conditional or a loop.

use rondel_graph::{ArgType, NodeDef};
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Tensor};

use super::body::{Callee, Instance};
use super::{Inliner, Scope, Use, after};
use crate::roots::TARGET;

/// A use of the library, with its inputs sorted out.
struct Site<'a> {
    node: &'a NodeDef,
    args: Vec<String>,
    /// A node that everything must wait for, and that is dead if the whole use is.
    gate: Option<String>,
    scope: &'a Scope,
}

impl Site<'_> {
    fn gated(&self, tensor: &str) -> impl Iterator<Item = String> + use<> {
        [tensor.to_owned()].into_iter().chain(self.gate.as_deref().map(after))
    }

    fn inside(&self, pivot: &str) -> Scope {
        Scope { pivot: Some(pivot.into()), depth: self.scope.depth }
    }
}

impl Inliner<'_> {
    /// `is_mixed` says that some of the node's inputs may be dead while others are live.
    pub(super) fn lower(
        &mut self,
        node: &NodeDef,
        how: Use,
        scope: &Scope,
        is_mixed: bool,
    ) -> Result<()> {
        let callees = self
            .functions(node, how)?
            .into_iter()
            .map(|function| self.callee(function, how))
            .collect::<Result<Vec<_>>>()?;
        let (mut controls, mut args): (Vec<_>, Vec<_>) =
            node.inputs.iter().cloned().partition(|input| input.starts_with('^'));
        if is_mixed {
            for (index, arg) in args.iter_mut().enumerate() {
                *arg = self.glue(node, format_args!("in_{index}"), "Identity", [arg.clone()]);
                controls.push(after(arg));
            }
        }
        let gate = (!controls.is_empty()).then(|| self.glue(node, "begin", "NoOp", controls));
        let site = Site { node, args, gate, scope };

        let Instance { results, mut effects } = match how {
            Use::Direct | Use::Call => self.call(&site, &callees[0])?,
            Use::If | Use::Case => self.conditional(&site, &callees, how)?,
            Use::While => self.looping(&site, &callees[0], &callees[1])?,
        };
        if effects.len() > 1 {
            effects = vec![after(&self.glue(node, "end", "NoOp", effects))];
        }
        let mut whole = NodeDef::new(&node.name, "NoOp");
        for (index, result) in results.into_iter().enumerate() {
            let output = self.glue(
                node,
                format_args!("out_{index}"),
                "Identity",
                [result].into_iter().chain(effects.clone()),
            );
            whole.inputs.push(after(&output));
        }
        whole.inputs.extend(
            effects
                .into_iter()
                .chain(site.gate.iter().chain(&scope.pivot).take(1).map(|gate| after(gate))),
        );
        if node.attrs.raw(TARGET).is_some() {
            whole.attrs.set(TARGET, true);
        }
        self.nodes.push(whole);
        Ok(())
    }

    fn call(&mut self, site: &Site<'_>, callee: &Callee) -> Result<Instance> {
        let node = site.node;
        let mut args = site.args.clone();
        if site.gate.is_some() {
            for (index, arg) in args.iter_mut().enumerate() {
                *arg = self.glue(node, format_args!("arg_{index}"), "Identity", site.gated(arg));
            }
        }
        let scope =
            site.gate.as_deref().map_or_else(|| site.scope.clone(), |gate| site.inside(gate));
        self.instantiate(callee, &format!("{}/_call", node.name), &node.device, &args, scope)
    }

    fn conditional(&mut self, site: &Site<'_>, branches: &[Callee], how: Use) -> Result<Instance> {
        let node = site.node;
        ensure!(
            !site.args.is_empty() && !branches.is_empty(),
            InvalidArgument,
            "it needs a selector and a branch"
        );
        // Even a boolean may be a vector, which is true unless it is empty.
        let choice = self.glue(
            node,
            "choice",
            if how == Use::If { "ToBool" } else { "Identity" },
            site.gated(&site.args[0]),
        );
        let mut switch = |(index, data): (usize, &String)| {
            let op = if how == Use::If { "Switch" } else { "_SwitchN" };
            let name =
                self.glue(node, format_args!("switch_{index}"), op, [data.clone(), choice.clone()]);
            if how == Use::Case {
                self.set("num_outs", branches.len());
            }
            name
        };
        let switches: Vec<String> =
            [&choice].into_iter().chain(&site.args[1..]).enumerate().map(&mut switch).collect();

        let mut results = Vec::new();
        let mut ends = Vec::new();
        let mut has_effects = false;
        for (index, branch) in branches.iter().enumerate() {
            let args: Vec<String> =
                switches.iter().map(|switch| format!("{switch}:{index}")).collect();
            let pivot =
                self.glue(node, format_args!("pivot_{index}"), "Identity", [args[0].clone()]);
            let instance = self.instantiate(
                branch,
                &format!("{}/_branch_{index}", node.name),
                &node.device,
                &args[1..],
                site.inside(&pivot),
            )?;
            has_effects |= !instance.effects.is_empty();
            ends.push(self.glue(
                node,
                format_args!("end_{index}"),
                "Identity",
                [pivot].into_iter().chain(instance.effects),
            ));
            results.push(instance.results);
        }
        ensure!(
            results.iter().all(|other| other.len() == results[0].len()),
            InvalidArgument,
            "its branches return different numbers of results"
        );

        let merge = |index: usize| {
            self.glue(
                node,
                format_args!("merge_{index}"),
                "Merge",
                results.iter().map(|branch| branch[index].clone()),
            )
        };
        let results = (0..results[0].len()).map(merge).collect();
        Ok(Instance {
            results,
            effects: Vec::from_iter(
                has_effects.then(|| after(&self.glue(node, "merge", "Merge", ends))),
            ),
        })
    }

    /// An argument that the body returns unchanged enters once, as a constant of the frame. The
    /// first never does, since it drives the iterations.
    fn looping(&mut self, site: &Site<'_>, cond: &Callee, body: &Callee) -> Result<Instance> {
        let node = site.node;
        let count = site.args.len();
        let mut args = site.args.clone();
        if count == 0 {
            args.push(self.glue(
                node,
                "driver",
                "Const",
                site.gate.iter().chain(&site.scope.pivot).take(1).map(|gate| after(gate)),
            ));
            self.set("value", Tensor::scalar(0));
            self.set("dtype", DType::I32);
        }
        let unchanged = Some(body.unchanged_arguments())
            .filter(|unchanged| unchanged.len() == count)
            .unwrap_or_default();
        let varies = |index: usize| index == 0 || unchanged.get(index) != Some(&true);
        let name = |role: &str, index: usize| format!("{}/_{role}_{index}", node.name);
        let width = node.attrs.optional("parallel_iterations")?.unwrap_or(10i64);

        let mut cond_args = Vec::new();
        for (index, arg) in args.iter().enumerate() {
            let enter = self.glue(node, format_args!("enter_{index}"), "Enter", site.gated(arg));
            self.set("frame_name", &*node.name);
            self.set("is_constant", !varies(index));
            self.set("parallel_iterations", width);
            cond_args.push(if varies(index) {
                self.glue(
                    node,
                    format_args!("merge_{index}"),
                    "Merge",
                    [enter, name("next", index)],
                )
            } else {
                self.glue(
                    node,
                    format_args!("merge_{index}"),
                    "Identity",
                    [enter, after(&name("merge", 0))],
                )
            });
        }
        let test = self.instantiate(
            cond,
            &format!("{}/_cond", node.name),
            &node.device,
            &cond_args[..count],
            site.inside(&cond_args[0]),
        )?;
        ensure!(test.results.len() == 1, InvalidArgument, "its condition must return one tensor");
        let mut going = test.results[0].clone();
        if cond
            .def
            .signature
            .outputs
            .iter()
            .any(|output| output.dtype != ArgType::Fixed(DType::Bool))
        {
            going = self.glue(node, "to_bool", "ToBool", [going]);
        }
        let going = self.glue(node, "going", "LoopCond", [going].into_iter().chain(test.effects));

        let pivot = self.glue(node, "pivot", "Identity", [format!("{}:1", name("switch", 0))]);
        let mut body_args = Vec::new();
        for (index, merge) in cond_args.into_iter().enumerate() {
            body_args.push(if varies(index) {
                self.glue(node, format_args!("switch_{index}"), "Switch", [merge, going.clone()])
                    + ":1"
            } else {
                self.glue(
                    node,
                    format_args!("switch_{index}"),
                    "Identity",
                    [name("enter", index), after(&pivot)],
                )
            });
        }
        let mut step = self.instantiate(
            body,
            &format!("{}/_body", node.name),
            &node.device,
            &body_args[..count],
            site.inside(&pivot),
        )?;
        ensure!(
            step.results.len() == count,
            InvalidArgument,
            "its body takes {count} tensors, but returns {}",
            step.results.len()
        );
        step.results.extend(body_args.drain(count..));
        let effects = (!step.effects.is_empty())
            .then(|| after(&self.glue(node, "body_end", "NoOp", step.effects)));

        let mut results = Vec::new();
        for (index, next) in step.results.into_iter().enumerate() {
            results.push(if varies(index) {
                self.glue(
                    node,
                    format_args!("next_{index}"),
                    "NextIteration",
                    [next].into_iter().chain(effects.clone()),
                );
                self.glue(node, format_args!("exit_{index}"), "Exit", [name("switch", index)])
            } else {
                self.glue(
                    node,
                    format_args!("exit_{index}"),
                    "Identity",
                    [args[index].clone(), after(&name("exit", 0))],
                )
            });
        }
        let effects = results.drain(count..).map(|driver| after(&driver)).collect();
        Ok(Instance { results, effects })
    }
}
