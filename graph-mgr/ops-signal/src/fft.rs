//! Discrete Fourier transforms along one or several axes.

use std::sync::{Arc, Mutex, PoisonError};

use num_complex::Complex64;
use rondel_ops::support::copy::{Layout, Mover, zeros};
use rondel_ops::support::prelude::*;
use rustfft::{Fft, FftDirection, FftPlanner};

use crate::complex::{read, write};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Forward,
    Inverse,
    /// The result holds only the frequencies that are not negative, along its last axis.
    FromReal,
    ToReal,
}

pub fn define(ops: &mut Registry) {
    let complex = "Tcomplex: type = complex64";
    let real = format!("Treal: type = float32, {complex}");
    for (prefix, kind, input, output, types) in [
        ("", Kind::Forward, "Tcomplex", "Tcomplex", complex),
        ("I", Kind::Inverse, "Tcomplex", "Tcomplex", complex),
        ("R", Kind::FromReal, "Treal", "Tcomplex", &real),
        ("IR", Kind::ToReal, "Tcomplex", "Treal", &real),
    ] {
        for (suffix, rank) in [("", Some(1)), ("2D", Some(2)), ("3D", Some(3)), ("ND", None)] {
            let more = match rank {
                None => ", fft_length: int32, axes: int32",
                Some(_) if input == output => "",
                Some(_) => ", fft_length: int32",
            };
            let head = format!("{prefix}FFT{suffix}(input: {input}{more}) -> (output: {output})");
            ops.define(&format!("{head} {{ {types} }}"), move |spec| {
                let transform = Transform {
                    kind,
                    rank,
                    dtype: spec.node().output_types()[0],
                    plans: Plans::default(),
                };
                single(move |context| transform.apply(context))
            });
            if input == output && rank.is_some() {
                ops.alias(&format!("Batch{prefix}FFT{suffix}"), &format!("{prefix}FFT{suffix}"));
            }
        }
    }
}

/// The plans that a kernel has used last, all in one direction.
#[derive(Default)]
pub struct Plans(Mutex<Vec<Arc<dyn Fft<f64>>>>);

impl Plans {
    const KEPT: usize = 4;

    pub fn get(&self, len: usize, direction: FftDirection) -> Arc<dyn Fft<f64>> {
        let mut plans = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = plans.iter().find(|plan| plan.len() == len) {
            return plan.clone();
        }
        plans.truncate(Self::KEPT - 1);
        plans.insert(0, FftPlanner::new().plan_fft(len, direction));
        plans[0].clone()
    }
}

struct Transform {
    kind: Kind,
    /// The number of axes, counted from the last, unless an input names them.
    rank: Option<usize>,
    dtype: DType,
    plans: Plans,
}

impl Transform {
    fn apply(&self, context: &Context) -> Result<Tensor> {
        let x = context.input(0);
        let axes = self.axes(context)?;
        let Some(&last) = axes.last() else {
            bail!(InvalidArgument, "there is no axis to transform")
        };
        // The signal's shape, and that of its spectrum.
        let mut full = x.shape().clone();
        if let Some(lengths) = context.inputs().nth(1) {
            args::expect_shape(lengths, "fft_length", &[axes.len()])?;
            axes.iter()
                .zip(args::shape(lengths)?.iter())
                .for_each(|(&axis, &len)| full[axis] = len);
        }
        full.checked_elements()?;
        let mut half = full.clone();
        if matches!(self.kind, Kind::FromReal | Kind::ToReal) && full[last] > 0 {
            half[last] = full[last] / 2 + 1;
        }
        let (mut from, mut to) =
            if self.kind == Kind::ToReal { (half, full.clone()) } else { (full.clone(), half) };
        for &axis in axes.iter().filter(|_| self.rank.is_some()) {
            let own = x.dims()[axis];
            ensure!(
                own == 0 || own >= from[axis],
                InvalidArgument,
                "the axis {axis} of {} is shorter than {}",
                x.shape(),
                from[axis]
            );
            if own == 0 {
                from[axis] = 0;
                to[axis] =
                    if self.kind == Kind::FromReal && axis == last { to[axis] } else { full[axis] };
            }
        }
        if from.elements() == 0 || to.elements() == 0 {
            return zeros(context, self.dtype, to);
        }

        values::check_room(context, full.elements(), 4 * size_of::<Complex64>())?;
        let mut values = read(context, &resized(context, x, &from)?)?;
        let mut dims = from;
        let mut order = axes.clone();
        if self.kind == Kind::FromReal {
            order.rotate_right(1);
        }
        for axis in order {
            values = self.along(&values, args::around(&dims, axis), full[axis], to[axis]);
            dims[axis] = to[axis];
        }
        write(context, self.dtype, to, &values)
    }

    fn axes(&self, context: &Context) -> Result<Vec<usize>> {
        let x = context.input(0);
        if let Some(rank) = self.rank {
            args::expect_rank(x, "the input", rank)?;
            return Ok((x.rank() - rank..x.rank()).collect());
        }
        let axes = args::ints(context.input(2), "the axes")?;
        args::axis_set(axes.iter().copied(), x.rank())?;
        axes.into_iter().map(|axis| args::axis(axis, x.rank())).collect()
    }

    /// Transforms each line along an axis, and keeps its first `kept` values. A line that is
    /// shorter than `len` is half of a real signal's spectrum.
    fn along(
        &self,
        values: &[Complex64],
        [outer, given, inner]: [usize; 3],
        len: usize,
        kept: usize,
    ) -> Vec<Complex64> {
        let is_inverse = matches!(self.kind, Kind::Inverse | Kind::ToReal);
        let plan = self
            .plans
            .get(len, if is_inverse { FftDirection::Inverse } else { FftDirection::Forward });
        let scale = if is_inverse { (len as f64).recip() } else { 1.0 };
        let mut output = vec![Complex64::ZERO; outer * kept * inner];
        let mut line = vec![Complex64::ZERO; len];
        let mut scratch = vec![Complex64::ZERO; plan.get_inplace_scratch_len()];
        for (from, to) in values.chunks(given * inner).zip(output.chunks_mut(kept * inner)) {
            for column in 0..inner {
                for (at, slot) in line.iter_mut().enumerate() {
                    *slot = if at < given {
                        from[at * inner + column]
                    } else {
                        from[(len - at) * inner + column].conj()
                    };
                }
                plan.process_with_scratch(&mut line, &mut scratch);
                to[column..]
                    .iter_mut()
                    .step_by(inner)
                    .zip(&line)
                    .for_each(|(slot, value)| *slot = value * scale);
            }
        }
        output
    }
}

/// `x`, cut or padded with zeros.
fn resized(context: &Context, x: &Tensor, shape: &Shape) -> Result<Tensor> {
    if x.shape() == shape {
        return Ok(x.clone());
    }
    let mut output = zeros(context, x.dtype(), shape.clone())?;
    let shared = Vec::from_iter(x.dims().iter().zip(shape.iter()).map(|(a, b)| *a.min(b)));
    Mover::new(&mut output, x)?.copy(&Layout::dense(shape), &Layout::dense(x.dims()), &shared);
    Ok(output)
}
