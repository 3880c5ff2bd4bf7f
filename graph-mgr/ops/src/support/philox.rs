//! The Philox4x32-10 generator (Salmon et al., 2011), and TensorFlow's ways from its words to
//! numbers.

use std::f64::consts::TAU;

use rondel_tensor::{Element, bf16, f16};

use crate::support::prelude::*;

/// A stream of blocks of four words. Any position in it can be reached at once.
#[derive(Clone, Copy, Debug)]
pub struct Philox {
    pub(crate) key: u64,
    pub(crate) counter: u128,
}

impl Philox {
    /// The generator of a stateless op, whose seeds are scrambled by one block.
    pub fn from_seeds(seeds: [i64; 2]) -> Self {
        let counter = u128::from(seeds[0] as u64) | u128::from(seeds[1] as u64) << 64;
        let [a, b, c, d] = Self { key: 0x0246_1e29_3ec8_f720, counter }.block();
        Self { key: join(a, b), counter: u128::from(join(c, d)) << 64 }
    }

    /// Another stream for each replica. The first keeps this one.
    pub fn for_replica(self, replica: usize) -> Self {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        Self { key: self.key ^ GOLDEN_RATIO.wrapping_mul(replica as u64), ..self }
    }

    /// The stream from a later block on.
    #[must_use]
    pub fn skip(self, blocks: u64) -> Self {
        Self { counter: self.counter.wrapping_add(blocks.into()), ..self }
    }

    /// The first block.
    #[inline]
    pub fn block(self) -> [u32; 4] {
        let mut words = [0, 32, 64, 96].map(|shift| (self.counter >> shift) as u32);
        let mut key = [self.key as u32, (self.key >> 32) as u32];
        for _ in 0..10 {
            let low = 0xd251_1f53 * u64::from(words[0]);
            let high = 0xcd9e_8d57 * u64::from(words[2]);
            words = [
                (high >> 32) as u32 ^ words[1] ^ key[0],
                high as u32,
                (low >> 32) as u32 ^ words[3] ^ key[1],
                low as u32,
            ];
            key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
        }
        words
    }

    /// The words, one at a time.
    pub fn words(self) -> impl FnMut() -> u32 {
        let mut words = (0..).flat_map(move |block| self.skip(block).block());
        move || words.next().unwrap_or(0)
    }
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// A number in `[0, 1)`.
pub fn unit_f32(word: u32) -> f32 {
    f32::from_bits(127 << 23 | word & 0x7f_ffff) - 1.0
}

/// A number in `[0, 1)`.
pub fn unit_f64(high: u32, low: u32) -> f64 {
    f64::from_bits(1023 << 52 | join(low, high & 0xf_ffff)) - 1.0
}

/// The Box-Muller transform.
pub fn normals_f32(a: u32, b: u32) -> [f32; 2] {
    let radius = (-2.0 * unit_f32(a).max(1e-7).ln()).sqrt();
    let angle = (TAU * f64::from(unit_f32(b))) as f32;
    [angle.sin() * radius, angle.cos() * radius]
}

/// The Box-Muller transform.
pub fn normals_f64([a, b, c, d]: [u32; 4]) -> [f64; 2] {
    let radius = (-2.0 * unit_f64(a, b).max(1e-7).ln()).sqrt();
    let angle = TAU * unit_f64(c, d);
    [angle.sin() * radius, angle.cos() * radius]
}

/// The first `N` draws that lie within two deviations. Each group of outputs has 256 words for each
/// set aside.
fn truncated<T: Copy + Default + Into<f64>, const N: usize>(
    from: Philox,
    group: u64,
    draw: impl Fn(&mut dyn FnMut() -> u32) -> [T; 2],
) -> [T; N] {
    let mut words = from.skip(group * 64 * N as u64).words();
    let mut inside =
        std::iter::repeat_with(|| draw(&mut words)).flatten().filter(|&x| x.into().abs() < 2.0);
    std::array::from_fn(|_| inside.next().unwrap_or_default())
}

#[derive(Clone, Copy)]
pub(crate) enum Distribution {
    Uniform,
    Normal,
    TruncatedNormal,
    /// Integers from a start, over a span of values. A span of 0 is the type's whole range.
    Integers(i64, u64),
}

/// Draws a tensor. Halves and bfloat16s of the normal distributions come as `f32`, to be rounded.
pub(crate) fn sample(
    context: &Context,
    from: Philox,
    distribution: Distribution,
    dtype: DType,
    shape: Shape,
) -> Result<Tensor> {
    fn fill<T: Element, const N: usize>(
        context: &Context,
        shape: Shape,
        group: impl Fn(u64) -> [T; N],
    ) -> Result<Tensor> {
        let mut output = context.allocate(T::DTYPE, shape)?;
        for (slots, at) in output.as_mut_slice()?.chunks_mut(N).zip(0..) {
            slots.copy_from_slice(&group(at)[..slots.len()]);
        }
        Ok(output)
    }
    use Distribution::*;
    let block = |at| from.skip(at).block();
    match (distribution, dtype) {
        (Uniform, DType::F32) => fill(context, shape, |at| block(at).map(unit_f32)),
        (Uniform, DType::F64) => fill(context, shape, |at| {
            let [a, b, c, d] = block(at);
            [unit_f64(a, b), unit_f64(c, d)]
        }),
        (Uniform, DType::F16) => fill(context, shape, |at| {
            block(at).map(|word| f16::from_f32((word & 0x3ff) as f32 / 1024.0))
        }),
        (Uniform, DType::BF16) => fill(context, shape, |at| {
            block(at).map(|word| bf16::from_f32((word & 0x7f) as f32 / 128.0))
        }),
        (Normal, DType::F64) => fill(context, shape, |at| normals_f64(block(at))),
        (Normal, _) if dtype.is_float() => fill(context, shape, |at| {
            let [a, b, c, d] = block(at);
            let [w, x] = normals_f32(a, b);
            let [y, z] = normals_f32(c, d);
            [w, x, y, z]
        }),
        (TruncatedNormal, DType::F64) => fill::<f64, 2>(context, shape, |at| {
            truncated(from, at, |next| normals_f64([next(), next(), next(), next()]))
        }),
        (TruncatedNormal, _) if dtype.is_float() => fill::<f32, 4>(context, shape, |at| {
            truncated(from, at, |next| normals_f32(next(), next()))
        }),
        (Integers(start, span), DType::I32 | DType::U32) => {
            let reduce = |word: u32| {
                word.checked_rem(span as u32).unwrap_or(word).wrapping_add(start as u32)
            };
            fill(context, shape, |at| block(at).map(reduce))?.bitcast(dtype)
        }
        (Integers(start, span), DType::I64 | DType::U64) => {
            let reduce =
                |word: u64| word.checked_rem(span).unwrap_or(word).wrapping_add(start as u64);
            let pair = |[a, b, c, d]: [u32; 4]| [join(a, b), join(c, d)];
            fill(context, shape, |at| pair(block(at)).map(reduce))?.bitcast(dtype)
        }
        _ => bail!(Unimplemented, "this distribution is not implemented for {dtype}"),
    }
}

/// A whole number below `count`, which must be positive, with no bias.
pub fn below(count: u32, next: &mut impl FnMut() -> u32) -> u32 {
    let least = if count.is_power_of_two() { 0 } else { u32::MAX % count + 1 };
    std::iter::repeat_with(next).find(|&word| word >= least).unwrap_or(0) % count
}
