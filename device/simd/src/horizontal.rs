//! Reductions of one slice to one number.

use crate::{Accumulator, Element, Simd};

/// Partial results kept side by side: one AVX-512 register of f32.
const LANES: usize = 16;
/// Independent sets of lanes, which hide the latency of an addition.
const SETS: usize = 4;
/// Longer sums are split in halves, so that their rounding error grows with the logarithm of the
/// length.
const PAIRWISE_ABOVE: usize = 8192;

/// Folds `term(a[i], b[i])` in an order that depends on the length alone.
#[inline(always)]
fn fold<T: Copy, W: Copy>(
    a: &[T],
    b: &[T],
    start: W,
    term: impl Fn(T, T) -> W,
    op: impl Fn(W, W) -> W,
) -> W {
    let (a_rows, a_tail) = a.as_chunks::<LANES>();
    let (b_rows, b_tail) = b.as_chunks::<LANES>();
    let mut total = start;
    if !a_rows.is_empty() {
        let (a_sets, a_rows) = a_rows.as_chunks::<SETS>();
        let (b_sets, b_rows) = b_rows.as_chunks::<SETS>();
        let mut lanes = [start; LANES];
        if !a_sets.is_empty() {
            let mut sets = [start; SETS * LANES];
            for (a, b) in a_sets.iter().zip(b_sets) {
                let a = a.as_flattened();
                let b = b.as_flattened();
                for i in 0..SETS * LANES {
                    sets[i] = op(sets[i], term(a[i], b[i]));
                }
            }
            for i in 0..LANES {
                lanes[i] =
                    op(op(sets[i], sets[i + LANES]), op(sets[i + 2 * LANES], sets[i + 3 * LANES]));
            }
        }
        for (a, b) in a_rows.iter().zip(b_rows) {
            for i in 0..LANES {
                lanes[i] = op(lanes[i], term(a[i], b[i]));
            }
        }
        // Without this barrier the optimiser narrows the loops above to suit the tree below.
        let mut lanes = std::hint::black_box(lanes);
        for width in [8, 4, 2, 1] {
            for i in 0..width {
                lanes[i] = op(lanes[i], lanes[i + width]);
            }
        }
        total = lanes[0];
    }
    for (&a, &b) in a_tail.iter().zip(b_tail) {
        total = op(total, term(a, b));
    }
    total
}

impl Simd {
    /// The sum; zero for no elements.
    pub fn sum<T: Element>(self, values: &[T]) -> T::Wide {
        if values.len() > PAIRWISE_ABOVE {
            let (left, right) = values.split_at((values.len() / 2).next_multiple_of(SETS * LANES));
            return self.sum(left).plus(self.sum(right));
        }
        self.run(
            #[inline(always)]
            || fold(values, values, T::Wide::ZERO, |x, _| x.widen(), T::Wide::plus),
        )
    }

    /// The sum of products.
    pub fn dot<T: Element>(self, a: &[T], b: &[T]) -> T::Wide {
        assert_eq!(a.len(), b.len());
        if a.len() > PAIRWISE_ABOVE {
            let half = (a.len() / 2).next_multiple_of(SETS * LANES);
            return self.dot(&a[..half], &b[..half]).plus(self.dot(&a[half..], &b[half..]));
        }
        self.run(
            #[inline(always)]
            || fold(a, b, T::Wide::ZERO, |x, y| x.widen().times(y.widen()), T::Wide::plus),
        )
    }

    /// The maximum: NaN if there is one, and the type's least value for no elements.
    pub fn max<T: Element>(self, values: &[T]) -> T::Wide {
        self.run(
            #[inline(always)]
            || fold(values, values, T::Wide::LEAST, |x, _| x.widen(), T::Wide::greater).canonical(),
        )
    }

    /// The minimum: NaN if there is one, and the type's greatest value for no elements.
    pub fn min<T: Element>(self, values: &[T]) -> T::Wide {
        self.run(
            #[inline(always)]
            || {
                fold(values, values, T::Wide::GREATEST, |x, _| x.widen(), T::Wide::lesser)
                    .canonical()
            },
        )
    }
}
