//! Random numbers. Seeded and stateless ops draw the same sequences as TensorFlow's on a CPU.

use std::hash::{BuildHasher, RandomState};

use crate::support::cast::cast;
use crate::support::copy::take_rows;
use crate::support::philox::{Distribution, Philox, sample, unit_f64};
use crate::support::prelude::*;
use crate::support::source::{PHILOX, Source, advance_generator, check_algorithm, from_seeds};

/// Without a distribution, it draws integers between its last two inputs.
fn draw(spec: &KernelSpec, distribution: Option<Distribution>) -> Made {
    let source = Source::new(spec)?;
    let dtype = spec.node().output_types()[0];
    let inputs = &spec.node().signature().inputs;
    let shape_input = inputs.iter().position(|input| input.name == "shape").unwrap_or(0);
    single(move |context| {
        let shape = args::shape(context.input(shape_input))?;
        let last = context.input_count() - 1;
        let distribution = match distribution {
            Some(distribution) => distribution,
            None => {
                let low = args::int(context.input(last - 1), "minval")?;
                let high = args::int(context.input(last), "maxval")?;
                ensure!(
                    low < high || shape.elements() == 0,
                    InvalidArgument,
                    "minval {low} must be below maxval {high}"
                );
                Distribution::Integers(low, high.abs_diff(low))
            }
        };
        let from = source.take(context, shape.elements().wrapping_mul(256))?;
        cast(context, sample(context, from, distribution, dtype, shape)?, dtype)
    })
}

pub(crate) fn define(ops: &mut Registry) {
    let seeds = "seed: int = 0, seed2: int = 0";
    let keyed = "key: uint64, counter: uint64, alg: int32";
    let bounds = ", minval: dtype, maxval: dtype";
    for (stateful, stateless, inputs, default, distribution) in [
        ("RandomUniform", "RandomUniform", "", " = float32", Some(Distribution::Uniform)),
        ("RandomStandardNormal", "RandomNormal", "", " = float32", Some(Distribution::Normal)),
        (
            "TruncatedNormal",
            "TruncatedNormal",
            "",
            " = float32",
            Some(Distribution::TruncatedNormal),
        ),
        ("", "RandomUniformFullInt", "", " = uint64", Some(Distribution::Integers(0, 0))),
        ("", "RandomUniformInt", bounds, "", None),
    ] {
        let mut define =
            |signature: String| ops.define(&signature, move |spec| draw(spec, distribution));
        if !stateful.is_empty() {
            define(format!(
                "stateful {stateful}(shape: T) -> (output: dtype) {{ {seeds}, dtype: type, T: type }}"
            ));
        }
        let tail = format!("-> (output: dtype) {{ dtype: type{default}");
        let size = if inputs.is_empty() { " = int32" } else { "" };
        define(format!(
            "Stateless{stateless}(shape: T, seed: Tseed{inputs}) {tail}, T: type{size}, Tseed: type = int64 }}"
        ));
        define(format!(
            "Stateless{stateless}V2(shape: Tshape, {keyed}{inputs}) {tail}, Tshape: type = int32 }}"
        ));
    }
    let head = "stateful RandomUniformInt(shape: T, minval: Tout, maxval: Tout) -> (output: Tout)";
    ops.define(&format!("{head} {{ {seeds}, Tout: type, T: type }}"), |spec| draw(spec, None));

    for (signature, distribution) in [
        (
            "stateful StatefulUniform(resource: resource, algorithm: int64, \
             shape: shape_dtype) -> (output: dtype) { dtype: type = float32, \
             shape_dtype: type = int64 }",
            Some(Distribution::Uniform),
        ),
        (
            "stateful StatefulStandardNormal(resource: resource, shape: shape_dtype) \
             -> (output: dtype) { dtype: type = float32, shape_dtype: type = int64 }",
            Some(Distribution::Normal),
        ),
        (
            "stateful StatefulStandardNormalV2(resource: resource, algorithm: int64, \
             shape: shape_dtype) -> (output: dtype) { dtype: type = float32, \
             shape_dtype: type = int64 }",
            Some(Distribution::Normal),
        ),
        (
            "stateful StatefulTruncatedNormal(resource: resource, algorithm: int64, \
             shape: shape_dtype) -> (output: dtype) { dtype: type = float32, \
             shape_dtype: type = int64 }",
            Some(Distribution::TruncatedNormal),
        ),
        (
            "stateful StatefulUniformFullInt(resource: resource, algorithm: int64, \
             shape: shape_dtype) -> (output: dtype) { dtype: type = uint64, \
             shape_dtype: type = int64 }",
            Some(Distribution::Integers(0, 0)),
        ),
        (
            "stateful StatefulUniformInt(resource: resource, algorithm: int64, \
             shape: shape_dtype, minval: dtype, maxval: dtype) -> (output: dtype) \
             { dtype: type = int64, shape_dtype: type = int64 }",
            None,
        ),
    ] {
        ops.define(signature, move |spec| draw(spec, distribution));
    }
    ops.define("stateful RngSkip(resource: resource, algorithm: int64, delta: int64)", |_| {
        kernel(|context| {
            check_algorithm(context.input(1))?;
            let blocks = context.input(2).item::<i64>()?.cast_unsigned().wrapping_mul(256);
            advance_generator(context, blocks).map(drop)
        })
    });
    ops.define(
        "stateful NonDeterministicInts(shape: shape_dtype) -> (output: dtype) \
         { dtype: type = int64, shape_dtype: type = int64 }",
        |spec| {
            let dtype = spec.attr("dtype")?;
            single(move |context| {
                let from = Philox { key: RandomState::new().hash_one(0), counter: 0 };
                sample(
                    context,
                    from,
                    Distribution::Integers(0, 0),
                    dtype,
                    args::shape(context.input(0))?,
                )
            })
        },
    );

    ops.define(
        &format!("stateful RandomShuffle(value: T) -> (output: T) {{ {seeds}, T: type }}"),
        shuffle,
    );
    ops.define(
        &format!("StatelessShuffle(value: T, {keyed}) -> (output: T) {{ T: type }}"),
        shuffle,
    );
    let inputs = "logits: T, num_samples: int32";
    let tail = "-> (output: output_dtype) { T: type, output_dtype: type = int64";
    ops.define(&format!("stateful Multinomial({inputs}) {tail}, {seeds} }}"), multinomial);
    ops.define(
        &format!("StatelessMultinomial({inputs}, seed: Tseed) {tail}, Tseed: type = int64 }}"),
        multinomial,
    );

    ops.define("stateful StatelessRandomGetAlg() -> (alg: int32)", |_| {
        single(|_| Ok((PHILOX[0] as i32).into()))
    });
    for (name, algorithm) in [("", ""), ("Alg", ", alg: int32")] {
        let outputs =
            format!("(key: uint64, counter: uint64{algorithm}) {{ Tseed: type = int64 }}");
        ops.define(
            &format!("StatelessRandomGetKeyCounter{name}(seed: Tseed) -> {outputs}"),
            |_| {
                single(|context| {
                    let Philox { key, counter } = from_seeds(context.input(0))?;
                    context.set_output(1, [counter as u64, (counter >> 64) as u64].into());
                    for output in 2..context.output_count() {
                        context.set_output(output, (PHILOX[0] as i32).into());
                    }
                    Ok([key].into())
                })
            },
        );
    }
    ops.define(
        "stateful RngReadAndSkip(resource: resource, alg: int32, delta: uint64) -> (value: int64)",
        |_| {
            single(|context| {
                check_algorithm(context.input(1))?;
                let blocks = context.input(2).item::<u64>()?.wrapping_mul(256);
                let Philox { key, counter } = advance_generator(context, blocks)?;
                Ok([counter as i64, (counter >> 64) as i64, key as i64].into())
            })
        },
    );
}

fn shuffle(spec: &KernelSpec) -> Made {
    let source = Source::new(spec)?;
    single(move |context| {
        let x = context.take_input(0);
        let Some(&rows) = x.dims().first().filter(|&&rows| rows > 1 && !x.is_empty()) else {
            return Ok(x);
        };
        let mut next = source.take(context, (rows - 1).div_ceil(4))?.words();
        let mut order = Vec::from_iter(0..rows);
        for at in 0..rows - 1 {
            order.swap(at, at + next() as usize % (rows - at));
        }
        take_rows(context, &x, &order)
    })
}

fn multinomial(spec: &KernelSpec) -> Made {
    let source = Source::new(spec)?;
    let dtype = spec.node().output_types()[0];
    single(move |context| {
        let [batch, classes] = args::dims(context.input(0), "the logits")?;
        let count = args::size(context.input(1), "num_samples")?;
        ensure!(classes > 0, InvalidArgument, "the logits have no classes");
        let mut output = context.allocate(DType::I64, [batch, count])?;
        let mut next = source
            .take(context, batch.wrapping_mul(count.next_multiple_of(4) * 2).wrapping_mul(256))?
            .words();
        let mut logits = cast(context, context.input(0).clone(), DType::F64)?;
        for (picks, row) in output
            .as_mut_slice::<i64>()?
            .chunks_mut(count.max(1))
            .zip(logits.as_mut_slice::<f64>()?.chunks_mut(classes))
        {
            let max = row.iter().copied().filter(|x| x.is_finite()).fold(f64::MIN, f64::max);
            let mut total = 0.0;
            for x in &mut *row {
                total += if x.is_finite() { (*x - max).exp() } else { 0.0 };
                *x = total;
            }
            for pick in picks {
                let point = unit_f64(next(), next()) * total;
                *pick = row.partition_point(|&below| below <= point) as i64;
            }
        }
        cast(context, output, dtype)
    })
}
