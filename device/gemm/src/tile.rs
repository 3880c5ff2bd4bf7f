//! A block of the output that is summed in registers, and what happens to it before it is stored.

use crate::vector::Vector;
use crate::{Matrix, MatrixMut};

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// What is done to each element of a result. It rounds as a loop of its own would.
#[derive(Clone, Copy, Debug)]
pub enum Step<'a, T> {
    /// Adds a number for each column.
    Shift(&'a [T]),
    /// Multiplies by a number for each column.
    Scale(&'a [T]),
    /// Adds a row-major matrix.
    Add(Matrix<'a, T>),
    /// Keeps it between two numbers. A NaN stays.
    Clamp(T, T),
}

impl<T> Step<'_, T> {
    /// The step for the block of the result that starts at a row and a column. Panics unless the
    /// result reaches that far.
    #[inline]
    pub fn at(self, row: usize, column: usize) -> Self {
        match self {
            Self::Shift(terms) => Self::Shift(&terms[column..]),
            Self::Scale(factors) => Self::Scale(&factors[column..]),
            Self::Add(terms) => {
                Self::Add(terms.slice_rows(row..terms.rows).slice_columns(column..terms.columns))
            }
            Self::Clamp(..) => self,
        }
    }

    pub(crate) fn covers(&self, output: &MatrixMut<T>) -> bool {
        match self {
            Self::Shift(values) | Self::Scale(values) => values.len() >= output.columns,
            Self::Add(terms) => {
                terms.strides[1] == 1
                    && terms.rows >= output.rows
                    && terms.columns >= output.columns
            }
            Self::Clamp(..) => true,
        }
    }
}

/// Repeats `$body` for each `$index` below `$count`. The compiler would not unroll loops this long,
/// and would then keep the sums in memory.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:block) => {
        $crate::tile::unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:block, $($value:literal)*) => {{
        const { assert!($count <= [$($value),*].len()) };
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })*
    }};
}
pub(crate) use unrolled;

/// The columns of the output that a panel's tiles fall in.
pub(crate) struct Strip<'a, T> {
    /// The first element of the whole output, which the steps cover.
    pub output: *mut T,
    pub stride: usize,
    pub column: usize,
    pub columns: usize,
    /// Whether the sums are added to what the output holds.
    pub accumulate: bool,
    pub steps: &'a [Step<'a, T>],
}

/// The sums of `ROWS` rows from `first` on. Those from `end` on repeat the row before it, and are
/// not stored.
///
/// Every method requires `V`'s instruction set, and those with a strip that it has the rows below
/// `end` and reaches into the last of `VECTORS`.
pub(crate) struct Tile<V, const ROWS: usize, const VECTORS: usize> {
    pub sums: [[V; VECTORS]; ROWS],
    first: usize,
    end: usize,
}

#[allow(unsafe_op_in_unsafe_fn)] // All accesses are to the strip's columns, in rows below `end`.
impl<V: Vector, const ROWS: usize, const VECTORS: usize> Tile<V, ROWS, VECTORS> {
    #[inline(always)]
    pub unsafe fn new(first: usize, end: usize) -> Self {
        Self { sums: [[V::splat(V::Lane::default()); VECTORS]; ROWS], first, end }
    }

    /// The output's row for one of the tile's.
    #[inline(always)]
    pub fn row(&self, index: usize) -> usize {
        (self.first + index).min(self.end - 1)
    }

    /// A strip's worth of elements. Requires that many.
    #[inline(always)]
    pub unsafe fn load(from: *const V::Lane, columns: usize) -> [V; VECTORS] {
        let mut vectors = [V::splat(V::Lane::default()); VECTORS];
        unrolled!(at in VECTORS => {
            let from = from.add(at * V::LANES);
            vectors[at] = if at + 1 < VECTORS { V::load(from) } else { V::load_first(from, columns - at * V::LANES) };
        });
        vectors
    }

    /// Requires `VECTORS` whole vectors.
    #[inline(always)]
    pub unsafe fn load_whole(from: *const V::Lane) -> [V; VECTORS] {
        from.cast::<[V; VECTORS]>().read_unaligned()
    }

    /// Asks for the matrices that [`finish`](Self::finish) adds, so that they come during the sums.
    #[inline(always)]
    pub fn fetch(&self, strip: &Strip<V::Lane>) {
        for step in strip.steps {
            if let Step::Add(terms) = step {
                unrolled!(index in ROWS => {
                    let start = self.row(index) * terms.strides[0] + strip.column;
                    for offset in (0..VECTORS * size_of::<V>()).step_by(LINE) {
                        fetch(terms.data.as_ptr().wrapping_add(start).wrapping_byte_add(offset));
                    }
                });
            }
        }
    }

    #[inline(always)]
    unsafe fn add_rows(&mut self, matrix: *const V::Lane, stride: usize, strip: &Strip<V::Lane>) {
        unrolled!(index in ROWS => {
            let terms = Self::load(matrix.add(self.row(index) * stride + strip.column), strip.columns);
            unrolled!(at in VECTORS => { self.sums[index][at] = self.sums[index][at].add(terms[at]) });
        });
    }

    /// Applies the steps and stores the result.
    #[inline(always)]
    pub unsafe fn finish(mut self, strip: &Strip<V::Lane>) {
        macro_rules! each {
            (|$sum:ident, $at:ident| $value:expr) => {
                unrolled!(index in ROWS => {
                    unrolled!($at in VECTORS => {
                        let $sum = self.sums[index][$at];
                        self.sums[index][$at] = $value;
                    });
                })
            };
        }
        if strip.accumulate {
            self.add_rows(strip.output, strip.stride, strip);
        }
        for step in strip.steps {
            match *step {
                Step::Shift(terms) => {
                    let terms = Self::load(terms.as_ptr().add(strip.column), strip.columns);
                    each!(|sum, at| sum.add(terms[at]));
                }
                Step::Scale(factors) => {
                    let factors = Self::load(factors.as_ptr().add(strip.column), strip.columns);
                    each!(|sum, at| sum.mul(factors[at]));
                }
                Step::Add(terms) => self.add_rows(terms.data.as_ptr(), terms.strides[0], strip),
                Step::Clamp(least, most) => {
                    let least = V::splat(least);
                    let most = V::splat(most);
                    each!(|sum, at| sum.clamp(least, most));
                }
            }
        }
        let last = strip.columns - (VECTORS - 1) * V::LANES;
        unrolled!(index in ROWS => {
            if self.first + index < self.end {
                let row = strip.output.add((self.first + index) * strip.stride + strip.column);
                unrolled!(at in VECTORS => {
                    if at + 1 < VECTORS || last == V::LANES {
                        self.sums[index][at].store(row.add(at * V::LANES));
                    } else {
                        self.sums[index][at].store_first(row.add(at * V::LANES), last);
                    }
                });
            }
        });
    }
}

/// The rows of the tiles in the widest strips. Their sums, a row of the other operand and one
/// factor fill the registers.
pub(crate) const TALLEST: usize = 6;

/// How many of `rows` go into tiles of `height`. One or two more take less time alone than in a
/// tile that repeats them.
#[inline(always)]
pub(crate) fn tiled(rows: usize, height: usize) -> usize {
    if rows % height <= 2 { rows - rows % height } else { rows }
}

/// Asks for a line in the second cache.
#[inline(always)]
pub(crate) fn fetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has SSE, and a prefetch takes any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
