//! Ops whose every element depends on the same element of their broadcast inputs.

use rondel_cuda::{Function, Strided, broadcast_shape};
use rondel_kernel::Memory::Device;
use rondel_status::Result;
use rondel_tensor::{DType, Shape};

use crate::kernels::{Call, Kernels, body, floats, require};

const BROADCASTING: &[(&str, Function)] = &[
    ("Neg", Function::Neg),
    ("Abs", Function::Abs),
    ("Square", Function::Square),
    ("Sqrt", Function::Sqrt),
    ("Rsqrt", Function::Rsqrt),
    ("Reciprocal Inv", Function::Reciprocal),
    ("Exp", Function::Exp),
    ("Log", Function::Log),
    ("Log1p", Function::Log1p),
    ("Tanh", Function::Tanh),
    ("Sigmoid", Function::Sigmoid),
    ("Erf", Function::Erf),
    ("Erfc", Function::Erfc),
    ("Sin", Function::Sin),
    ("Cos", Function::Cos),
    ("Floor", Function::Floor),
    ("Relu", Function::Relu),
    ("Add AddV2", Function::Add),
    ("Sub", Function::Sub),
    ("Mul", Function::Mul),
    ("Div RealDiv", Function::Div),
    ("Minimum", Function::Min),
    ("Maximum", Function::Max),
    ("SquaredDifference", Function::SquaredDifference),
    ("Pow", Function::Pow),
    ("Equal", Function::Equal),
    ("NotEqual", Function::NotEqual),
    ("Less", Function::Less),
    ("LessEqual", Function::LessEqual),
    ("Greater", Function::Greater),
    ("GreaterEqual", Function::GreaterEqual),
];

const GRADIENTS: &[(&str, Function)] = &[
    ("ReluGrad", Function::ReluGrad),
    ("TanhGrad", Function::TanhGrad),
    ("SigmoidGrad", Function::SigmoidGrad),
    ("SqrtGrad", Function::SqrtGrad),
    ("RsqrtGrad", Function::RsqrtGrad),
];

pub fn define(kernels: &mut Kernels<'_>) {
    for &(names, function) in BROADCASTING {
        kernels.define(names, &[Device], move |spec| {
            // Predictions from ArgMax are compared with labels where they are.
            let is_labels = spec.attr::<DType>("T")? == DType::I64
                && matches!(function, Function::Equal | Function::NotEqual);
            require(is_labels).or_else(|_| floats(spec, "T"))?;
            body(move |call| apply(call, function))
        });
    }
    for &(names, function) in GRADIENTS {
        kernels.define(names, &[Device], move |spec| {
            floats(spec, "T")?;
            body(move |call| {
                require(call.raw(0).dims() == call.raw(1).dims())
                    .and_then(|()| apply(call, function))
            })
        });
    }
    kernels.define("AddN", &[Device], |spec| floats(spec, "T").and_then(|()| body(add_n)));
    kernels.define("Select SelectV2", &[Device], |spec| {
        let broadcasts = spec.node().op() == "SelectV2";
        floats(spec, "T").and_then(|()| body(move |call| select(call, broadcasts)))
    });
    kernels.define("BiasAdd", &[Device], |spec| {
        let channels_first = spec.attr::<&str>("data_format")? == "NCHW";
        floats(spec, "T").and_then(|()| body(move |call| bias_add(call, channels_first)))
    });
    kernels.define("Cast", &[Device], |spec| {
        let from: DType = spec.attr("SrcT")?;
        let to: DType = spec.attr("DstT")?;
        require(
            to.is_float()
                && from.size().is_some()
                && from.part() == from
                && !spec.attr::<bool>("Truncate")?,
        )?;
        body(move |call| {
            let result = call.reuse(0..1, to, call.raw(0).shape())?;
            call.gpu.apply(Function::Cast, &result, &[&*call.input(0)?])?;
            call.finish(result)
        })
    });
}

fn joint_shape(call: &Call<'_, '_>) -> Result<Shape> {
    broadcast_shape(call.context.inputs().map(|input| input.dims()))
}

fn apply(call: &mut Call<'_, '_>, function: Function) -> Result<()> {
    let dtype = if function.compares() { DType::Bool } else { call.raw(0).dtype() };
    let result = call.reuse(0..function.arity(), dtype, &joint_shape(call)?)?;
    match function.arity() {
        1 => call.gpu.apply(function, &result, &[&*call.operand(0)?]),
        _ => call.gpu.apply(function, &result, &[&*call.operand(0)?, &*call.operand(1)?]),
    }?;
    call.finish(result)
}

fn add_n(call: &mut Call<'_, '_>) -> Result<()> {
    let first = call.raw(0);
    let count = call.context.input_count();
    require(call.context.inputs().all(|input| input.dims() == first.dims()))?;
    if count == 1 {
        return call.finish(first.clone());
    }
    let result = call.reuse(0..2, first.dtype(), first.shape())?;
    call.gpu.apply(Function::Add, &result, &[&*call.operand(0)?, &*call.operand(1)?])?;
    (2..count).try_for_each(|index| {
        call.gpu.apply(Function::Add, &result, &[&result, &*call.operand(index)?])
    })?;
    call.finish(result)
}

fn select(call: &mut Call<'_, '_>, broadcasts: bool) -> Result<()> {
    let [condition, then, otherwise] = [0, 1, 2].map(|index| call.raw(index).dims());
    require(broadcasts || (then == otherwise && (condition == then || condition.is_empty())))?;
    let result = call.reuse(1..3, call.raw(1).dtype(), &joint_shape(call)?)?;
    call.gpu.apply(
        Function::Select,
        &result,
        &[&*call.operand(1)?, &*call.operand(2)?, &*call.operand(0)?],
    )?;
    call.finish(result)
}

/// The axis of the channels in a tensor of `rank`.
pub fn channel_axis(rank: usize, channels_first: bool) -> Result<usize> {
    require(rank >= 2).map(|()| if channels_first { 1 } else { rank - 1 })
}

fn bias_add(call: &mut Call<'_, '_>, channels_first: bool) -> Result<()> {
    let dims = call.raw(0).dims();
    let bias = call.operand(1)?;
    let channels = channel_axis(dims.len(), channels_first)?;
    require(bias.dims() == [dims[channels]])?;
    let result = call.reuse(0..1, bias.dtype(), call.raw(0).shape())?;
    let value = call.operand(0)?;
    let along_channels =
        Strided::new(&bias, 0, (0..dims.len()).map(|axis| (axis == channels).into()).collect());
    call.gpu.map(
        Function::Add,
        dims,
        &Strided::dense(&result, dims),
        &[Strided::dense(&value, dims), along_channels],
    )?;
    call.finish(result)
}
