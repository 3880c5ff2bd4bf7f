//! Resource variables and the older reference variables, which are the same thing behind two kinds
//! of edge.

use std::sync::Arc;

use rondel_kernel::Variable;
use rondel_tensor::PartialShape;

use crate::array::gather::{Points, gather, gather_points};
use crate::array::scatter::{POINT_KINDS, scatter_points, scatter_rows};
use crate::array::slice::Masks;
use crate::support::combine::{Combine, combine_all};
use crate::support::copy::zeros;
use crate::support::prelude::*;

/// The shared name by which TensorFlow asks for a new variable each time.
pub(crate) const ANONYMOUS: &str = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";

pub(super) fn define(ops: &mut Registry) {
    let naming = "container: string = '', shared_name: string = '', dtype: type, shape: shape";
    let extras = "debug_name: string = '', allowed_devices: list(string) = []";
    ops.define(
        &format!("stateful VarHandleOp() -> (resource: resource) {{ {naming}, {extras} }}"),
        handle,
    );
    ops.define(
        &format!("stateful _ReadNamedVariable() -> (value: dtype) {{ {naming}, {extras} }}"),
        |spec| {
            let variable = named(spec)?;
            single(move |context| context.to_host(variable.read()?))
        },
    );
    for name in ["Variable", "VariableV2"] {
        ops.define(&format!("stateful {name}() -> (ref: ref dtype) {{ {naming} }}"), handle);
    }
    reads(ops);
    assignments(ops);
    scatters(ops);
    temporaries(ops);
    counters(ops);
}

fn temporaries(ops: &mut Registry) {
    ops.define(
        "stateful TemporaryVariable() -> (ref: ref dtype) { shape: shape, dtype: type, \
         var_name: string = '' }",
        |spec| {
            let name = spec.node().name.clone();
            let dtype = spec.attr("dtype")?;
            let shape = spec.attr::<PartialShape>("shape")?.to_shape();
            single(move |context| {
                let variable = Variable::new(&name, dtype);
                if let Some(shape) = &shape {
                    variable.lock().set(zeros(context, dtype, shape.clone())?);
                }
                Ok(Tensor::resource(Arc::new(variable)))
            })
        },
    );
    ops.define(
        "stateful DestroyTemporaryVariable(ref: ref T) -> (value: T) { T: type, var_name: string }",
        |spec| {
            let dtype = spec.attr("T")?;
            single(move |context| read(context, 0, dtype))
        },
    );
}

fn counters(ops: &mut Registry) {
    for signature in [
        "stateful CountUpTo(ref: ref T) -> (output: T) { limit: int, T: type }",
        "stateful ResourceCountUpTo(resource: resource) -> (output: T) { limit: int, T: type }",
    ] {
        ops.define(signature, |spec| {
            let limit: i64 = spec.attr("limit")?;
            let dtype = spec.attr("T")?;
            single(move |context| {
                check_type(context.variable(0)?, dtype)?;
                let [mut counter] = context.lock_variables([0])?;
                let before = counter.value()?.clone();
                args::expect_shape(&before, "the counter", &[])?;
                let count = args::int(&before, "the counter")?;
                ensure!(count < limit, OutOfRange, "the counter has reached its limit of {limit}");
                counter.set(values::tensor_as(context, dtype, Shape::SCALAR, &[count + 1])?);
                Ok(before)
            })
        });
    }
}

fn handle(spec: &KernelSpec) -> Made {
    let shared: &str = spec.attr("shared_name")?;
    let dtype: DType = spec.attr("dtype")?;
    if shared == ANONYMOUS {
        let name = spec.node().name.clone();
        return single(move |_| Ok(Tensor::resource(Arc::new(Variable::new(&name, dtype)))));
    }
    let handle = Tensor::resource(named(spec)?);
    single(move |_| Ok(handle.clone()))
}

/// The variable that a node's attributes name.
fn named(spec: &KernelSpec) -> Result<Arc<Variable>> {
    let shared: &str = spec.attr("shared_name")?;
    let dtype: DType = spec.attr("dtype")?;
    let name = if shared.is_empty() { &spec.node().name } else { shared };
    let variable = spec
        .resources()
        .get_or_create(spec.attr("container")?, name, || Ok(Variable::new(name, dtype)))?;
    check_type(&variable, dtype)?;
    Ok(variable)
}

#[inline]
fn check_type(variable: &Variable, dtype: DType) -> Result<()> {
    let name = variable.name();
    let own = variable.dtype();
    ensure!(own == dtype, InvalidArgument, "the variable '{name}' holds {own}, not {dtype}");
    Ok(())
}

/// The value of the variable behind an input.
#[inline]
fn read(context: &Context, input: usize, dtype: DType) -> Result<Tensor> {
    let variable = context.variable(input)?;
    check_type(variable, dtype)?;
    context.to_host(variable.read()?)
}

fn reads(ops: &mut Registry) {
    ops.define(
        "stateful ReadVariableOp(resource: resource) -> (value: dtype) { dtype: type }",
        |spec| {
            let dtype = spec.attr("dtype")?;
            single(move |context| read(context, 0, dtype))
        },
    );
    ops.define(
        "stateful _ReadVariablesOp(resources: N*resource) -> (values: dtypes) { N: int, dtypes: list(type) }",
        |spec| {
            let dtypes: Vec<DType> = spec.attr("dtypes")?;
            ensure!(dtypes.len() == spec.attr::<usize>("N")?, InvalidArgument, "each variable needs one type");
            kernel(move |context| {
                (0..dtypes.len()).try_for_each(|at| read(context, at, dtypes[at]).map(|it| context.set_output(at, it)))
            })
        },
    );
    for signature in [
        "stateful VarIsInitializedOp(resource: resource) -> (is_initialized: bool)",
        "stateful IsVariableInitialized(ref: ref dtype) -> (is_initialized: bool) { dtype: type }",
    ] {
        ops.define(signature, |_| {
            single(|context| Ok(context.variable(0)?.lock().is_initialized().into()))
        });
    }
    ops.define(
        "stateful VariableShape(input: resource) -> (output: out_type) { out_type: type = int32 }",
        |spec| {
            let dtype = spec.attr("out_type")?;
            single(move |context| {
                args::size_vector(context, dtype, context.variable(0)?.read()?.dims())
            })
        },
    );
    let tail =
        "(resource: resource, indices: Tindices) -> (output: dtype) { dtype: type, Tindices: type";
    ops.define(
        &format!(
            "stateful ResourceGather{tail}, batch_dims: int = 0, validate_indices: bool = true }}"
        ),
        |spec| {
            let dtype = spec.attr("dtype")?;
            let batch_dims = spec.attr("batch_dims")?;
            single(move |context| {
                gather(context, &read(context, 0, dtype)?, context.input(1), None, batch_dims)
            })
        },
    );
    ops.define(&format!("stateful ResourceGatherNd{tail} }}"), |spec| {
        let dtype = spec.attr("dtype")?;
        single(move |context| {
            gather_points(context, &read(context, 0, dtype)?, context.input(1), false)
        })
    });
}

/// Passes input 0 on if the op is of the reference kind, which has an output.
#[inline]
pub(super) fn forward_reference(context: &mut Context) {
    if context.output_count() > 0 {
        let reference = context.take_input(0);
        context.set_output(0, reference);
    }
}

/// A kernel that changes the value of the variable behind input 0.
fn update(change: impl Fn(&Context, &mut Tensor) -> Result<()> + Send + Sync + 'static) -> Made {
    kernel(move |context| {
        change(context, context.lock_variables([0])?[0].value_mut()?)?;
        forward_reference(context);
        Ok(())
    })
}

fn assign(spec: &KernelSpec) -> Made {
    let validate: bool = spec.attr("validate_shape")?;
    kernel(move |context| {
        let value = context.take_input(1);
        let variable = context.variable(0)?;
        check_type(variable, value.dtype())?;
        let mut guard = variable.lock();
        if validate && guard.is_initialized() {
            let name = variable.name();
            let old = guard.value()?.shape();
            let new = value.shape();
            ensure!(
                old == new,
                InvalidArgument,
                "the variable '{name}' has the shape {old}, but the value has {new}"
            );
        }
        guard.set(value);
        drop(guard);
        forward_reference(context);
        Ok(())
    })
}

fn assignments(ops: &mut Registry) {
    let by_handle = "VariableOp(resource: resource, value: dtype) { dtype: type";
    let by_reference = "(ref: ref T, value: T) -> (output_ref: ref T) { T: type";
    ops.define(&format!("stateful Assign{by_handle}, validate_shape: bool = false }}"), assign);
    ops.define(
        &format!("stateful Assign{by_reference}, validate_shape: bool = true, use_locking: bool = true }}"),
        assign,
    );
    for (kind, combine) in [("Add", Combine::Add), ("Sub", Combine::Sub)] {
        let make = move |_: &KernelSpec| {
            update(move |context, value| combine_all(combine, value, context.input(1)))
        };
        ops.define(&format!("stateful Assign{kind}{by_handle} }}"), make);
        ops.define(
            &format!("stateful Assign{kind}{by_reference}, use_locking: bool = false }}"),
            make,
        );
    }
    let bounds = Masks::BOUNDS;
    let attrs = Masks::ATTRS;
    for signature in [
        format!("stateful ResourceStridedSliceAssign(ref: resource, {bounds}, value: T) {attrs}"),
        format!(
            "stateful StridedSliceAssign(ref: ref T, {bounds}, value: T) -> (output_ref: ref T) {attrs}"
        ),
    ] {
        ops.define(&signature, |spec| {
            let masks = Masks::new(spec)?;
            update(move |context, value| masks.assign(context, value))
        });
    }
    ops.define("stateful DisableCopyOnRead(resource: resource)", |_| kernel(|_| Ok(())));
    ops.define(
        "stateful DestroyResourceOp(resource: resource) { ignore_lookup_error: bool = true }",
        |_| {
            kernel(|context| {
                context.variable(0).into_iter().for_each(rondel_device::Resource::reset);
                Ok(())
            })
        },
    );
}

fn scatters(ops: &mut Registry) {
    let by_reference = "(ref: ref T, indices: Tindices, updates: T) -> (output_ref: ref T)";
    let attrs = |locking: bool, more| {
        format!("{{ T: type, Tindices: type, use_locking: bool = {locking}{more} }}")
    };
    for (kind, combine) in
        POINT_KINDS.into_iter().chain([("Mul", Combine::Mul), ("Div", Combine::Div)])
    {
        let make = move |_: &KernelSpec| {
            update(move |context, value| scatter_rows(context, value, combine))
        };
        let by_handle = "(resource: resource, indices: Tindices, updates: dtype) { dtype: type, Tindices: type }";
        ops.define(&format!("stateful ResourceScatter{kind}{by_handle}"), make);
        ops.define(
            &format!("stateful Scatter{kind}{by_reference} {}", attrs(kind == "Update", "")),
            make,
        );
    }
    for (kind, combine) in POINT_KINDS {
        let make = move |spec: &KernelSpec| {
            let lenient = Points::lenient(spec)?;
            update(move |context, value| {
                scatter_points(value, context.input(1), context.input(2), combine, lenient)
            })
        };
        let by_handle = "(ref: resource, indices: Tindices, updates: T)";
        let policy = ", bad_indices_policy: string = ''";
        ops.define(
            &format!("stateful ResourceScatterNd{kind}{by_handle} {}", attrs(true, policy)),
            make,
        );
        ops.define(
            &format!("stateful ScatterNd{kind}{by_reference} {}", attrs(kind == "Update", policy)),
            make,
        );
    }
}
