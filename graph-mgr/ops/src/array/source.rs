//! Constants, placeholders, and the ops that pass their input on.

use rondel_kernel::Kernel;
use rondel_tensor::PartialShape;

use crate::support::prelude::*;

fn identity(_: &KernelSpec) -> Made {
    single(|context| Ok(context.take_input(0)))
}

struct Const(Tensor);

impl Kernel for Const {
    fn compute(&self, context: &mut Context) -> Result<()> {
        context.set_output(0, self.0.clone());
        Ok(())
    }

    fn constant(&self) -> Option<&Tensor> {
        Some(&self.0)
    }
}

pub(super) fn define(ops: &mut Registry) {
    ops.define("NoOp", |_| kernel(|_| Ok(())));
    ops.define("Const", |spec| {
        let value: Tensor = spec.attr("value")?;
        let dtype: DType = spec.attr("dtype")?;
        ensure!(
            value.dtype() == dtype,
            InvalidArgument,
            "it declares {dtype}, but holds {}",
            value.dtype()
        );
        Ok(Box::new(Const(value)))
    });
    for (name, default) in [("Placeholder", " = ?"), ("PlaceholderV2", "")] {
        ops.define(
            &format!("{name}() -> (output: dtype) {{ dtype: type, shape: shape{default} }}"),
            |spec| {
                let name = &spec.node().name;
                let dtype: DType = spec.attr("dtype")?;
                let shape: PartialShape = spec.attr("shape")?;
                let error = status!(
                    InvalidArgument,
                    "the placeholder '{name}' must be fed a tensor of {dtype}{shape}"
                );
                kernel(move |_| Err(error.clone()))
            },
        );
    }
    for name in ["Snapshot", "StopGradient", "DebugGradientIdentity", "stateful GuaranteeConst"] {
        ops.define(&format!("{name}(input: T) -> (output: T) {{ T: type }}"), identity);
    }
    ops.define("Identity", identity);
    ops.define("stateful DeepCopy(x: T) -> (y: T) { T: type }", identity);
    ops.define("RefIdentity(input: ref T) -> (output: ref T) { T: type }", identity);
    ops.define(
        "PreventGradient(input: T) -> (output: T) { T: type, message: string = '' }",
        identity,
    );
    ops.define(
        "PlaceholderWithDefault(input: dtype) -> (output: dtype) { dtype: type, shape: shape }",
        identity,
    );
    ops.define("IdentityN(input: T) -> (output: T) { T: list(type) }", |_| {
        kernel(|context| {
            for index in 0..context.input_count() {
                let input = context.take_input(index);
                context.set_output(index, input);
            }
            Ok(())
        })
    });
    ops.define("EnsureShape(input: T) -> (output: T) { shape: shape, T: type }", |spec| {
        let declared: PartialShape = spec.attr("shape")?;
        single(move |context| {
            let shape = context.input(0).shape();
            ensure!(
                declared.admits(shape),
                InvalidArgument,
                "the shape {shape} is not compatible with {declared}"
            );
            Ok(context.take_input(0))
        })
    });
}
