//! Comparisons, logic, bits and selection.

use super::elementwise::{binary, unary};
use crate::support::copy::{Mover, expand};
use crate::support::number::{numbers, typed};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    let order = |name| format!("{name}(x: T, y: T) -> (z: bool) {{ T: type }}");
    ops.define(&order("Less"), |spec| numbers!(spec, T => binary(|x: T, y: T| x < y)));
    ops.define(&order("LessEqual"), |spec| numbers!(spec, T => binary(|x: T, y: T| x <= y)));
    ops.define(&order("Greater"), |spec| numbers!(spec, T => binary(|x: T, y: T| x > y)));
    ops.define(&order("GreaterEqual"), |spec| numbers!(spec, T => binary(|x: T, y: T| x >= y)));
    for (name, equal) in [("Equal", true), ("NotEqual", false)] {
        let signature = format!(
            "{name}(x: T, y: T) -> (z: bool) {{ T: type, incompatible_shape_error: bool = true }}"
        );
        ops.define(&signature, move |spec| equality(spec, equal));
    }
    ops.define("LogicalNot(x: bool) -> (y: bool)", |_| unary(|x: bool| !x));
    ops.define("LogicalAnd(x: bool, y: bool) -> (z: bool)", |_| binary(|x: bool, y: bool| x & y));
    ops.define("LogicalOr(x: bool, y: bool) -> (z: bool)", |_| binary(|x: bool, y: bool| x | y));

    macro_rules! bits {
        ($($name:literal, |$x:ident, $y:ident, $last:pat_param| $result:expr;)*) => {$(
            ops.define(concat!($name, "(x: T, y: T) -> (z: T) { T: type }"), |spec| {
                let dtype: DType = spec.attr("T")?;
                let $last = 8 * dtype.size().unwrap_or(1) as u8 - 1;
                typed!(spec, dtype, T: i32 | i64 | u64 => binary(move |$x: T, $y: T| $result))
            });
        )*};
    }
    bits! {
        "BitwiseAnd", |x, y, _| x & y;
        "BitwiseOr", |x, y, _| x | y;
        "BitwiseXor", |x, y, _| x ^ y;
        "LeftShift", |x, y, last| x << y.clamp(0, last.into());
        "RightShift", |x, y, last| x >> y.clamp(0, last.into());
    }

    ops.define("Select(condition: bool, t: T, e: T) -> (output: T) { T: type }", |_| {
        single(|context| {
            let [condition, t, e] = [0, 1, 2].map(|index| context.take_input(index));
            args::expect_shape(&e, "the second branch", t.dims())?;
            if let Some(holds) = condition.as_scalar() {
                return Ok(if holds { t } else { e });
            }
            let covered = if condition.rank() == 1 { t.rank().min(1) } else { t.rank() }; // A vector picks whole rows.
            args::expect_shape(&condition, "the condition", &t.dims()[..covered])?;
            select(&condition, t, e)
        })
    });
    ops.define("SelectV2(condition: bool, t: T, e: T) -> (output: T) { T: type }", |_| {
        single(|context| {
            let [condition, t, e] = [0, 1, 2].map(|index| context.take_input(index));
            let shape = args::broadcast(condition.dims(), &args::broadcast(t.dims(), e.dims())?)?;
            let full =
                |x: Tensor| if *x.shape() == shape { Ok(x) } else { expand(context, &x, &shape) };
            match condition.as_slice()? {
                &[holds] => full(if holds { t } else { e }),
                _ => select(&full(condition)?, full(t)?, full(e)?),
            }
        })
    });
}

fn equality(spec: &KernelSpec, equal: bool) -> Made {
    let compare = match spec.attr("T")? {
        DType::Bool => binary(move |x: bool, y: bool| (x == y) == equal),
        DType::String => single(move |context| {
            let shape = args::broadcast(context.input(0).dims(), context.input(1).dims())?;
            // A single string is not copied for each comparison.
            let spread =
                |x: &Tensor| if x.len() == 1 { Ok(x.clone()) } else { expand(context, x, &shape) };
            let x = spread(context.input(0))?;
            let y = spread(context.input(1))?;
            let mut output = context.allocate(DType::Bool, shape)?;
            let pairs = x.as_strings()?.iter().cycle().zip(y.as_strings()?.iter().cycle());
            for (z, (x, y)) in output.as_mut_slice()?.iter_mut().zip(pairs) {
                *z = (x == y) == equal;
            }
            Ok(output)
        }),
        _ => numbers!(spec, T => binary(move |x: T, y: T| (x == y) == equal)),
    }?;
    if spec.attr("incompatible_shape_error")? {
        return Ok(compare);
    }
    kernel(move |context| {
        if args::broadcast(context.input(0).dims(), context.input(1).dims()).is_ok() {
            return compare.compute(context);
        }
        context.set_output(0, Tensor::scalar(!equal));
        Ok(())
    })
}

/// Each element of `condition` picks for an equal share of two tensors of one shape.
fn select(condition: &Tensor, t: Tensor, e: Tensor) -> Result<Tensor> {
    let condition: &[bool] = condition.as_slice()?;
    let run = t.len() / condition.len().max(1);
    let (mut output, other, when) = if t.is_unique() { (t, e, false) } else { (e, t, true) };
    match Mover::new(&mut output, &other)? {
        Mover::Four(to, from) if run == 1 => rondel_simd::vectorize(
            #[inline(always)]
            || {
                for ((to, &from), &holds) in to.iter_mut().zip(from).zip(condition) {
                    *to = if holds == when { from } else { *to };
                }
            },
        ),
        mut mover => (0..condition.len())
            .filter(|&at| condition[at] == when)
            .for_each(|at| mover.run(at * run, at * run, run)),
    }
    Ok(output)
}
