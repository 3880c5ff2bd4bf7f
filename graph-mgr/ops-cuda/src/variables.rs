//! Resource variables of floats, whose values live on the device.
//!
//! An op that falls back to the CPU leaves a variable's value on the host, and the next of these
//! brings it back.

use rondel_cuda::Function;
use rondel_kernel::Memory::{Device, Host};
use rondel_kernel::VariableGuard;
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

use crate::kernels::{Call, Kernels, body, floats, require};

pub fn define(kernels: &mut Kernels<'_>) {
    kernels.define("ReadVariableOp", &[Host], |spec| {
        let dtype: DType = spec.attr("dtype")?;
        floats(spec, "dtype")?;
        body(move |call| {
            let mut variable = call.context.variable(0)?.lock();
            require(variable.value().is_ok_and(|value| value.dtype() == dtype))?;
            let value = resident(call, &mut variable)?.clone();
            drop(variable);
            call.finish(value)
        })
    });
    kernels.define("AssignVariableOp", &[Host, Device], |spec| {
        let keeps_shape = spec.node().attrs.optional("validate_shape")?.unwrap_or(false);
        floats(spec, "dtype")?;
        body(move |call| {
            let variable = call.context.variable(0)?;
            let value = call.input(1)?.into_owned();
            require(variable.dtype() == value.dtype())?;
            let mut variable = variable.lock();
            require(
                !keeps_shape || variable.value().ok().is_none_or(|old| old.dims() == value.dims()),
            )?;
            variable.set(value);
            Ok(())
        })
    });
    for (name, function) in
        [("AssignAddVariableOp", Function::Add), ("AssignSubVariableOp", Function::Sub)]
    {
        kernels.define(name, &[Host, Device], move |spec| {
            floats(spec, "dtype")?;
            body(move |call| {
                let [mut variable] = lock(call, [0], 1, &[])?;
                update(call, &mut variable, function, &[&*call.operand(1)?]).map(drop)
            })
        });
    }
    kernels.define("ResourceApplyGradientDescent", &[Host, Device], |spec| {
        floats(spec, "T")?;
        body(|call| {
            let [mut variable] = lock(call, [0], 2, &[1])?;
            update(call, &mut variable, Function::SubMul, &[call.raw(1), &*call.operand(2)?])
                .map(drop)
        })
    });
    kernels.define("ResourceApplyMomentum", &[Host, Host, Device], |spec| {
        let nesterov = spec.attr("use_nesterov")?;
        floats(spec, "T").and_then(|()| body(move |call| momentum(call, nesterov)))
    });
}

/// The value, moved to the device if it was not there.
fn resident<'a>(call: &Call<'_, '_>, variable: &'a mut VariableGuard<'_>) -> Result<&'a Tensor> {
    if variable.value()?.device_buffer().is_none() {
        variable.set(call.gpu.duplicate(variable.value()?)?);
    }
    variable.value()
}

/// Locks variables that must have the type and shape of the input `like`, and checks that `scalars`
/// are.
fn lock<'a, const N: usize>(
    call: &'a Call<'_, '_>,
    variables: [usize; N],
    like: usize,
    scalars: &[usize],
) -> Result<[VariableGuard<'a>; N]> {
    let guards = call.context.lock_variables_in_place(variables)?;
    let like = call.raw(like);
    let fits = |value: &Tensor| (value.dtype(), value.dims()) == (like.dtype(), like.dims());
    require(guards.iter().all(|guard| guard.value().is_ok_and(fits)))?;
    require(scalars.iter().all(|&index| call.raw(index).rank() == 0)).map(|()| guards)
}

/// Replaces the value by `function` of it and one or two others: in place, unless a read of it is
/// still held.
fn update(
    call: &Call<'_, '_>,
    variable: &mut VariableGuard<'_>,
    function: Function,
    others: &[&Tensor],
) -> Result<Tensor> {
    let old = resident(call, variable)?;
    let new = if old.is_unique() {
        old.clone()
    } else {
        call.allocate(old.dtype(), old.shape().clone())?
    };
    call.gpu.apply(function, &new, &[old, others[0], others[others.len() - 1]][..=others.len()])?;
    variable.set(new.clone());
    Ok(new)
}

fn momentum(call: &mut Call<'_, '_>, nesterov: bool) -> Result<()> {
    let [mut variable, mut velocity] = lock(call, [0, 1], 3, &[2, 4])?;
    let rate = call.raw(2);
    let gradient = &*call.operand(3)?;
    let momentum = call.raw(4);
    let mut step = update(call, &mut velocity, Function::MulAdd, &[momentum, gradient])?;
    if nesterov {
        let ahead = call.allocate(step.dtype(), step.shape().clone())?;
        call.gpu.apply(Function::MulAdd, &ahead, &[&step, momentum, gradient])?;
        step = ahead;
    }
    update(call, &mut variable, Function::SubMul, &[rate, &step]).map(drop)
}
