//! Reductions and running totals along axes.

use rondel_device::Pool;
use rondel_simd::{Accumulator, Simd};
use rondel_tensor::Element;

use crate::support::args::{Ints, List};
use crate::support::number::{Number, computed_in, floats, numbers, summed_in, typed, vectorize};
use crate::support::prelude::*;
use crate::support::{GRAIN, pieces, rows_piece};

/// Sums of more rows than this are taken in halves, so that rounding errors grow with the logarithm
/// of the count. So are long ones, whose halves can go to two threads.
const PAIRWISE_ROWS: usize = 256;

/// Rows shorter than this would not fill the vectors, so [`ROWS_ABREAST`] of them are first taken
/// as one.
const SHORT_ROW: usize = 32;
const ROWS_ABREAST: usize = 16;

/// The loops of one reduction.
#[derive(Clone, Copy)]
pub(crate) struct Fold<T> {
    start: T,
    /// Reduces a run.
    along: fn(&[T]) -> T,
    /// Combines each of several rows into one.
    across: fn(&mut [T], &[T]),
}

#[inline(always)]
fn across<T: Element>(totals: &mut [T], rows: &[T], combine: impl Fn(T, T) -> T) {
    vectorize::<T>(
        #[inline(always)]
        || {
            for row in rows.chunks_exact(totals.len()) {
                for at in 0..totals.len().min(row.len()) {
                    totals[at] = combine(totals[at], row[at]);
                }
            }
        },
    );
}

impl<T: Number> Fold<T> {
    pub fn sum() -> Self {
        Self {
            start: T::ZERO,
            along: |run| Simd::best().sum(run),
            across: |a, b| across(a, b, T::plus),
        }
    }

    fn product() -> Self {
        let along = |run: &[T]| run.iter().copied().fold(T::ONE, T::times);
        Self { start: T::ONE, along, across: |a, b| across(a, b, T::times) }
    }

    pub fn max(dtype: DType) -> Self {
        Self {
            start: extremes(dtype).0,
            along: |run| Simd::best().max(run),
            across: |a, b| across(a, b, T::greater),
        }
    }

    fn min(dtype: DType) -> Self {
        Self {
            start: extremes(dtype).1,
            along: |run| Simd::best().min(run),
            across: |a, b| across(a, b, T::lesser),
        }
    }
}

impl<T: Element> Fold<T> {
    /// Overwrites `totals` by the reduction of rows of its length, which is not zero.
    fn rows(&self, pool: &Pool, totals: &mut [T], rows: &[T]) {
        let count = rows.len() / totals.len();
        if totals.len() < SHORT_ROW && count >= 4 * ROWS_ABREAST {
            let mut abreast = [self.start; SHORT_ROW * ROWS_ABREAST];
            let abreast = &mut abreast[..totals.len() * ROWS_ABREAST];
            let (whole, rest) = rows.split_at(rows.len() - rows.len() % abreast.len());
            self.pairwise(pool, abreast, whole);
            self.pairwise(pool, totals, abreast);
            return (self.across)(totals, rest);
        }
        self.pairwise(pool, totals, rows);
    }

    fn pairwise(&self, pool: &Pool, totals: &mut [T], rows: &[T]) {
        let count = rows.len() / totals.len();
        let is_long = count > 1 && rows.len() > GRAIN / 2;
        if count <= PAIRWISE_ROWS && !is_long {
            totals.fill(self.start);
            return (self.across)(totals, rows);
        }
        let (first, second) = rows.split_at(count / 2 * totals.len());
        let mut rest = smallvec::SmallVec::<[T; 64]>::from_elem(self.start, totals.len());
        let halves = &mut [(&mut *totals, first), (&mut rest, second)];
        pieces(pool, halves, if is_long { 1 } else { 2 }, &|_, halves| {
            for (totals, rows) in halves {
                self.pairwise(pool, totals, rows);
            }
        });
        (self.across)(totals, &rest);
    }

    /// Reduces the marked axes of `x`, giving a tensor of `shape`.
    pub fn apply(
        &self,
        context: &Context,
        mut x: Tensor,
        reduced: &[bool],
        shape: Shape,
    ) -> Result<Tensor> {
        if x.is_empty() {
            let mut output = context.allocate(T::DTYPE, shape)?;
            output.as_mut_slice()?.fill(self.start);
            return Ok(output);
        }
        // One pass for each run of reduced axes, from the innermost.
        let dims = x.shape().clone();
        let mut inner = 1;
        let mut len = 1;
        for (size, reduced) in
            dims.iter().zip(reduced).rev().filter(|(size, _)| **size > 1).chain([(&1, &false)])
        {
            if *reduced {
                len *= size;
                continue;
            }
            if len > 1 {
                x = self.pass(context, x.as_slice()?, len, inner)?;
            }
            inner *= size;
            len = 1;
        }
        x.reshape(shape)
    }

    /// Reduces the axes that a tensor lists. Also returns how many elements went into each result.
    pub fn along(
        &self,
        context: &Context,
        x: Tensor,
        axes: &Tensor,
        keep_dims: bool,
    ) -> Result<(Tensor, usize)> {
        let (reduced, shape, count) = plan(x.dims(), axes, keep_dims)?;
        Ok((self.apply(context, x, &reduced, shape)?, count))
    }

    fn pass(&self, context: &Context, x: &[T], len: usize, inner: usize) -> Result<Tensor> {
        let mut output = context.allocate(T::DTYPE, [x.len() / len])?;
        let pool = context.pool();
        pieces(pool, output.as_mut_slice()?, rows_piece(inner, len), &|start, totals| {
            for (totals, x) in
                totals.chunks_exact_mut(inner).zip(x[start * len..].chunks_exact(len * inner))
            {
                if inner == 1 { totals[0] = (self.along)(x) } else { self.rows(pool, totals, x) }
            }
        });
        Ok(output)
    }

    /// `finish` gets the results and how many elements went into each.
    fn kernel_with(self, spec: &KernelSpec, finish: Option<fn(&mut [T], usize)>) -> Made {
        let keep_dims = spec.attr("keep_dims")?;
        single(move |context| {
            let x = context.take_input(0);
            let (mut output, count) = self.along(context, x, context.input(1), keep_dims)?;
            if let Some(finish) = finish.filter(|_| count != 1) {
                finish(output.as_mut_slice()?, count);
            }
            Ok(output)
        })
    }

    fn kernel(self, spec: &KernelSpec) -> Made {
        self.kernel_with(spec, None)
    }
}

/// Which axes are reduced, the result's shape, and how many elements go into each result.
fn plan(dims: &[usize], axes: &Tensor, keep_dims: bool) -> Result<(List<bool>, Shape, usize)> {
    let reduced = args::axis_set(Ints::of(axes)?.iter(), dims.len())?;
    let mut shape = Shape::SCALAR;
    let mut count = 1;
    for (&size, &reduced) in dims.iter().zip(&reduced) {
        count *= if reduced { size } else { 1 };
        if keep_dims || !reduced {
            shape.push(if reduced { 1 } else { size });
        }
    }
    Ok((reduced, shape, count))
}

pub(super) fn define(ops: &mut Registry) {
    let attrs = "keep_dims: bool = false, Tidx: type = int32";
    let numeric = |name| {
        format!("{name}(input: T, reduction_indices: Tidx) -> (output: T) {{ T: type, {attrs} }}")
    };
    ops.define(&numeric("Sum"), |spec| numbers!(spec, T => Fold::<T>::sum().kernel(spec)));
    ops.define(&numeric("Prod"), |spec| numbers!(spec, T => Fold::<T>::product().kernel(spec)));
    ops.define(
        &numeric("Max"),
        |spec| numbers!(spec, T => Fold::<T>::max(spec.attr("T")?).kernel(spec)),
    );
    ops.define(
        &numeric("Min"),
        |spec| numbers!(spec, T => Fold::<T>::min(spec.attr("T")?).kernel(spec)),
    );
    ops.define(&numeric("Mean"), mean);
    let logical = |name| {
        format!("{name}(input: bool, reduction_indices: Tidx) -> (output: bool) {{ {attrs} }}")
    };
    ops.define(&logical("All"), |spec| {
        Fold {
            start: true,
            along: |run| !run.contains(&false),
            across: |a, b| across(a, b, |a, b| a & b),
        }
        .kernel(spec)
    });
    ops.define(&logical("Any"), |spec| {
        Fold {
            start: false,
            along: |run| run.contains(&true),
            across: |a, b| across(a, b, |a, b| a | b),
        }
        .kernel(spec)
    });
    ops.define("L2Loss(t: T) -> (output: T) { T: type }", |spec| {
        floats!(spec, T => single(|context| {
            let values: &[T] = context.input(0).as_slice()?;
            Ok(Tensor::scalar(Simd::best().dot(values, values) / 2.0))
        }))
    });

    let attrs = "exclusive: bool = false, reverse: bool = false, T: type, Tidx: type = int32";
    let running = |name| format!("{name}(x: T, axis: Tidx) -> (out: T) {{ {attrs} }}");
    ops.define(&running("Cumsum"), |spec| numbers!(spec, T => scan(spec, T::ZERO, T::plus)));
    ops.define(&running("Cumprod"), |spec| numbers!(spec, T => scan(spec, T::ONE, T::times)));
    ops.define(&running("CumulativeLogsumexp"), |spec| {
        floats!(spec, T => scan(spec, T::NEG_INFINITY, |a: T, b: T| {
            let (low, high) = if a < b { (a, b) } else { (b, a) };
            if low == T::NEG_INFINITY { high } else { high + (low - high).exp().ln_1p() }
        }))
    });
}

fn mean(spec: &KernelSpec) -> Made {
    let dtype = spec.attr("T")?;
    let inner = typed!(spec, summed_in(dtype), T:
            f32 | f64 => Fold::<T>::sum().kernel_with(spec, Some(|sums, count| {
                for sum in sums.iter_mut() {
    *sum /= count as T;
    }
            })),
            i64 | u64 => Fold::<T>::sum().kernel_with(spec, Some(|sums, count| {
                for sum in sums.iter_mut() {
    *sum /= count.max(1) as T;
    }
            })),
        );
    computed_in(spec, dtype, summed_in(dtype), inner)
}

/// The least and the greatest value of `dtype`, which may be narrower than `T`.
pub(super) fn extremes<T: Number>(dtype: DType) -> (T, T) {
    let (least, greatest) = match dtype {
        DType::I8 => (i8::MIN.into(), i8::MAX.into()),
        DType::I16 => (i16::MIN.into(), i16::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::U8 => (0.0, u8::MAX.into()),
        DType::U16 => (0.0, u16::MAX.into()),
        DType::U32 => (0.0, u32::MAX.into()),
        _ => return (T::LEAST, T::GREATEST),
    };
    (T::from_f64(least), T::from_f64(greatest))
}

fn scan<T: Number>(spec: &KernelSpec, start: T, combine: fn(T, T) -> T) -> Made {
    let exclusive: bool = spec.attr("exclusive")?;
    let reverse: bool = spec.attr("reverse")?;
    single(move |context| {
        let mut x = context.take_input(0);
        let axis = args::axis(args::int(context.input(1), "the axis")?, x.rank())?;
        let [_, len, inner] = args::around(x.dims(), axis);
        for block in x.as_mut_slice::<T>()?.chunks_mut((len * inner).max(1)) {
            for column in 0..inner {
                let mut total = start;
                for step in 0..len {
                    let slot =
                        &mut block[if reverse { len - 1 - step } else { step } * inner + column];
                    let next = combine(total, *slot);
                    *slot = if exclusive { total } else { next };
                    total = next;
                }
            }
        }
        Ok(x)
    })
}
