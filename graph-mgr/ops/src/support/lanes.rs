//! Loops over runs that may be only a few vectors long. The compiler's own loop takes several
//! vectors at a time, and is slow on what is left.

/// The elements in the widest vector.
pub(crate) const LANES: usize = 16;

/// Sets each element of `output` to a function of those of the inputs, which are at least as long.
#[inline(always)]
pub(crate) fn zip<const N: usize>(
    output: &mut [f32],
    inputs: [&[f32]; N],
    f: impl Fn([f32; N]) -> f32,
) {
    update(
        output,
        inputs,
        #[inline(always)]
        |_, operands| f(operands),
    );
}

/// The same with a function that also takes the element itself.
#[inline(always)]
pub(crate) fn update<const N: usize>(
    output: &mut [f32],
    mut inputs: [&[f32]; N],
    f: impl Fn(f32, [f32; N]) -> f32,
) {
    let len = output.len();
    for input in &mut inputs {
        *input = &input[..len];
    }
    let mut start = 0;
    while start < len && len - start >= 4 * LANES {
        span::<N, { 4 * LANES }>(output, inputs, start, &f);
        start += 4 * LANES;
    }
    while start < len && len - start >= LANES {
        span::<N, LANES>(output, inputs, start, &f);
        start += LANES;
    }
    while start < len && len - start >= 4 {
        span::<N, 4>(output, inputs, start, &f);
        start += 4;
    }
    for at in start..len {
        span::<N, 1>(output, inputs, at, &f);
    }
}

#[inline(always)]
fn span<const N: usize, const LEN: usize>(
    output: &mut [f32],
    inputs: [&[f32]; N],
    start: usize,
    f: &impl Fn(f32, [f32; N]) -> f32,
) {
    let mut vectors = [[0.0; LEN]; N];
    for (vector, input) in vectors.iter_mut().zip(inputs) {
        vector.copy_from_slice(&input[start..][..LEN]);
    }
    for (lane, result) in output[start..][..LEN].iter_mut().enumerate() {
        let mut operands = [0.0; N];
        for (operand, vector) in operands.iter_mut().zip(&vectors) {
            *operand = vector[lane];
        }
        *result = f(*result, operands);
    }
    // Without this barrier the optimiser vectorises across spans, with gathers.
    std::hint::black_box(());
}
