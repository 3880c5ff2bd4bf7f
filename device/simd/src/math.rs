//! Elementary functions of `f32`, within 3 ulp over the whole range, but for [`erfc`].
//!
//! The scalar forms have no branches and no calls, so a loop over them inside
//! [`vectorize`](crate::vectorize) becomes vector code. They use fused multiply-add, which is slow
//! outside such a loop on x86.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use crate::Simd;

/// ln 2 in two parts. The first has few enough bits that its multiples by an exponent are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Adding this rounds a small number to an integer, which then stands in the sum's low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Evaluates a polynomial, highest coefficient first.
#[inline(always)]
fn horner<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// Returns `n` and `p` with `exp(x) = 2^n (1 + p)`.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let series = horner(r, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5]);
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, (r * r).mul_add(series, r))
}

/// e to the power `x`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (n, p) = split_exp(x.clamp(-104.0, 89.0));
    // Two factors reach both the subnormals and infinity.
    (1.0 + p) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

/// [`exp`] of a number that is not positive, in fewer steps.
#[inline(always)]
fn exp_of_negative(x: f32) -> f32 {
    let (n, p) = split_exp(if x < -104.0 { -104.0 } else { x });
    // The second factor reaches the subnormals.
    let scale = power_of_two(n.wrapping_add(32));
    scale.mul_add(p, scale) * power_of_two(-32)
}

/// The natural logarithm.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let (normal, bias) = if x < f32::MIN_POSITIVE { (x * power_of_two(23), 23) } else { (x, 0) };
    // x = 2^n (1 + f), with 1 + f between the roots of 1/2 and 2.
    let n = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub((n << 23) as u32)) - 1.0;
    // ln(1 + f) = 2 atanh(s) = 2s + s * tail, and 2s = f - s * f.
    let s = f / (2.0 + f);
    let tail = s * s * horner(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let n = (n - bias) as f32;
    let finite = n.mul_add(LN_2_HIGH, s.mul_add(tail - f, n * LN_2_LOW) + f);
    let at_most_zero = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let positive = if x == f32::INFINITY { x } else { finite };
    if x > 0.0 { positive } else { at_most_zero }
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (n, p) = split_exp(2.0 * x.abs().clamp(0.0, 10.0));
    let exp_minus_one = power_of_two(n).mul_add(p, power_of_two(n) - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

/// The logistic function, `1 / (1 + exp(-x))`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp_of_negative(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// The error function.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    /// The Chebyshev interpolant of `erf(x) / x - 1` in x², from 0 to 1.
    const NEAR: [f32; 7] = [
        7.875875e-05,
        -0.00080168643,
        0.0051890872,
        -0.026854211,
        0.11283594,
        -0.37612626,
        0.12837917,
    ];
    /// The Chebyshev interpolant of `ln(erfc(1 + t))` in t, from 0 to 3.
    const FAR: [f32; 9] = [
        1.6371514e-06,
        -3.296083e-05,
        0.00032023957,
        -0.0020543009,
        0.010077808,
        -0.04157574,
        -0.8431047,
        -2.6389678,
        -1.8496056,
    ];
    let a = x.abs().clamp(0.0, 4.0);
    let near = a.mul_add(horner(a * a, NEAR), a);
    let (n, p) = split_exp(horner(a - 1.0, FAR));
    let far = (1.0 + p).mul_add(-power_of_two(n), 1.0);
    (if a < 1.0 { near } else { far }).copysign(x)
}

/// The complementary error function, of which exact GELU is made. Its relative error grows to 1e-5
/// in the far tail.
#[inline(always)]
pub fn erfc(x: f32) -> f32 {
    /// The Chebyshev interpolant of `exp(a²) erfc(a) / t` in `t = 1 / (1 + a / 2.5)`, up to
    /// `a = 10.2`.
    const SERIES: [f32; 9] = [
        0.038923115,
        -0.1295054,
        0.062799565,
        0.11077085,
        0.06506127,
        0.19917572,
        0.2005351,
        0.2266146,
        0.22562522,
    ];
    let t = 1.0 / x.abs().mul_add(0.4, 1.0);
    let tail = t * horner(t, SERIES) * exp_of_negative(-x * x);
    if x < 0.0 { 2.0 - tail } else { tail }
}

/// A function for [`Simd::map`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Function {
    /// [`exp`]
    Exp,
    /// [`ln`]
    Ln,
    /// [`tanh`]
    Tanh,
    /// [`sigmoid`]
    Sigmoid,
    /// [`erf`]
    Erf,
}

/// Softmax takes whole rows up to this many elements at a time, so short rows share vectors and
/// stay in cache.
const SOFTMAX_BLOCK: usize = 2048;
/// Shorter rows fill no vector, and are not worth a dispatch.
const SHORT_ROW: usize = 16;

#[expect(
    clippy::redundant_closure,
    reason = "the closures carry the attribute that forces inlining"
)]
impl Simd {
    /// Writes `function` of each input.
    pub fn map(self, function: Function, input: &[f32], output: &mut [f32]) {
        match function {
            Function::Exp => self.each(
                input,
                output,
                #[inline(always)]
                |x| exp(x),
            ),
            Function::Ln => self.each(
                input,
                output,
                #[inline(always)]
                |x| ln(x),
            ),
            Function::Tanh => self.each(
                input,
                output,
                #[inline(always)]
                |x| tanh(x),
            ),
            Function::Sigmoid => self.each(
                input,
                output,
                #[inline(always)]
                |x| sigmoid(x),
            ),
            Function::Erf => self.each(
                input,
                output,
                #[inline(always)]
                |x| erf(x),
            ),
        }
    }

    /// Replaces each value by `function` of it.
    pub fn map_in_place(self, function: Function, values: &mut [f32]) {
        match function {
            Function::Exp => self.each_in_place(
                values,
                #[inline(always)]
                |x| exp(x),
            ),
            Function::Ln => self.each_in_place(
                values,
                #[inline(always)]
                |x| ln(x),
            ),
            Function::Tanh => self.each_in_place(
                values,
                #[inline(always)]
                |x| tanh(x),
            ),
            Function::Sigmoid => self.each_in_place(
                values,
                #[inline(always)]
                |x| sigmoid(x),
            ),
            Function::Erf => self.each_in_place(
                values,
                #[inline(always)]
                |x| erf(x),
            ),
        }
    }

    /// Writes the softmax of each row of `row_len` inputs. A row with a NaN, with +∞ or with only
    /// -∞ gives NaNs.
    pub fn softmax(self, input: &[f32], output: &mut [f32], row_len: usize) {
        assert_eq!(input.len(), output.len());
        let block = softmax_block(input.len(), row_len);
        for (input, output) in input.chunks(block).zip(output.chunks_mut(block)) {
            output.copy_from_slice(input);
            self.softmax_in_place(output, row_len);
        }
    }

    /// As [`softmax`](Self::softmax), in place.
    pub fn softmax_in_place(self, values: &mut [f32], row_len: usize) {
        for block in values.chunks_mut(softmax_block(values.len(), row_len)) {
            for row in block.chunks_exact_mut(row_len) {
                if row_len < SHORT_ROW {
                    // This maximum skips a NaN, which still reaches the row's sum.
                    let max =
                        row.iter().fold(f32::NEG_INFINITY, |max, &x| if x > max { x } else { max });
                    for x in row.iter_mut() {
                        *x -= max;
                    }
                } else {
                    let max = self.max(row);
                    self.each_in_place(row, move |x| x - max);
                }
            }
            self.map_in_place(Function::Exp, block);
            for row in block.chunks_exact_mut(row_len) {
                if row_len < SHORT_ROW {
                    let scale = 1.0 / row.iter().sum::<f32>();
                    for x in row.iter_mut() {
                        *x *= scale;
                    }
                } else {
                    let scale = 1.0 / self.sum(row);
                    self.each_in_place(row, move |x| x * scale);
                }
            }
        }
    }
}

fn softmax_block(len: usize, row_len: usize) -> usize {
    assert!(len.is_multiple_of(row_len), "{len} elements are not whole rows of {row_len}");
    SOFTMAX_BLOCK.next_multiple_of(row_len.max(1))
}
