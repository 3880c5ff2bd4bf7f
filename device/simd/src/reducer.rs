//! Elementwise reductions of several slices into one.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::{Accumulator, Element, ElementType, Simd};

/// Elements folded at a time when there are more than two operands. The partial results stay in the
/// first cache.
const BLOCK: usize = 512;

/// How two elements become one. Each is commutative to the bit: every NaN that results is the
/// standard one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Merge {
    /// Addition. Integers wrap around.
    Sum,
    /// Multiplication. Integers wrap around.
    Product,
    /// The minimum. A NaN wins.
    Min,
    /// The maximum. A NaN wins.
    Max,
}

/// A [`Merge`] on one element type, with an optional final division.
///
/// It works on bytes, so code that moves data need not be generic. Slices must be aligned for the
/// element type. Operands are folded from left to right; `f16` and `bf16` are folded and divided in
/// `f32`, then rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reducer {
    simd: Simd,
    element: ElementType,
    merge: Merge,
    divisor: u32,
}

/// Calls a generic method with the type of `self.element`; the second method serves `f16` and
/// `bf16`.
macro_rules! typed {
    ($self:ident . $native:ident | $half:ident ($($argument:expr),*)) => {
        match $self.element {
            ElementType::U8 => $self.$native::<u8>($($argument),*),
            ElementType::U16 => $self.$native::<u16>($($argument),*),
            ElementType::U32 => $self.$native::<u32>($($argument),*),
            ElementType::U64 => $self.$native::<u64>($($argument),*),
            ElementType::I8 => $self.$native::<i8>($($argument),*),
            ElementType::I16 => $self.$native::<i16>($($argument),*),
            ElementType::I32 => $self.$native::<i32>($($argument),*),
            ElementType::I64 => $self.$native::<i64>($($argument),*),
            ElementType::F32 => $self.$native::<f32>($($argument),*),
            ElementType::F64 => $self.$native::<f64>($($argument),*),
            ElementType::F16 => $self.$half::<f16>($($argument),*),
            ElementType::Bf16 => $self.$half::<bf16>($($argument),*),
        }
    };
}

/// The operands in order. The output's old contents may be one of them.
#[derive(Clone, Copy)]
struct Operands<'a> {
    others: &'a [&'a [u8]],
    output_at: Option<usize>,
}

impl<'a> Operands<'a> {
    fn len(self) -> usize {
        self.others.len() + usize::from(self.output_at.is_some())
    }

    /// Part of operand `i`, or `None` for the output.
    fn get<T: Element>(self, i: usize, range: Range<usize>) -> Option<&'a [T]> {
        let i = match self.output_at {
            Some(at) if i == at => return None,
            Some(at) if i > at => i - 1,
            _ => i,
        };
        Some(&cast_slice(self.others[i])[range])
    }
}

impl Reducer {
    /// A reducer on the best instruction set, with no division.
    #[inline]
    pub fn new(element: ElementType, merge: Merge) -> Self {
        Self { simd: Simd::best(), element, merge, divisor: 1 }
    }

    /// Divides every result by `count`, which must be positive. Integers round towards zero.
    #[inline]
    #[must_use]
    pub fn divide_by(self, count: u32) -> Self {
        assert!(count > 0);
        Self { divisor: count, ..self }
    }

    /// Uses the given instruction set.
    #[must_use]
    pub fn with_simd(self, simd: Simd) -> Self {
        Self { simd, ..self }
    }

    /// Uses another element type.
    #[must_use]
    pub fn with_element(self, element: ElementType) -> Self {
        Self { element, ..self }
    }

    /// The element type.
    #[inline]
    pub fn element(self) -> ElementType {
        self.element
    }

    /// Merges `other` into `values`.
    #[inline]
    pub fn merge(self, values: &mut [u8], other: &[u8]) {
        self.fold_in_place(values, 0, &[other]);
    }

    /// Only divides.
    pub fn finalize(self, values: &mut [u8]) {
        if self.divisor != 1 {
            self.fold_in_place(values, 0, &[]);
        }
    }

    /// Writes the fold of one or more `inputs` to `output`.
    #[inline]
    pub fn fold(self, output: &mut [u8], inputs: &[&[u8]]) {
        assert!(!inputs.is_empty());
        self.apply(output, Operands { others: inputs, output_at: None });
    }

    /// Folds `others`, with `values` as the operand at index `position` among them, into `values`.
    #[inline]
    pub fn fold_in_place(self, values: &mut [u8], position: usize, others: &[&[u8]]) {
        assert!(position <= others.len());
        self.apply(values, Operands { others, output_at: Some(position) });
    }

    fn apply(self, output: &mut [u8], operands: Operands<'_>) {
        assert!(
            operands.others.iter().all(|other| other.len() == output.len()),
            "operands differ in length"
        );
        // An empty slice of bytes need not be aligned.
        if !output.is_empty() {
            typed!(self.fold_native | fold_half(output, operands));
        }
    }

    fn fold_native<T: Accumulator>(self, output: &mut [u8], operands: Operands<'_>) {
        let output: &mut [T] = cast_slice_mut(output);
        match (operands.others, operands.output_at) {
            (&[other], Some(_)) if self.divisor == 1 => self.pair(output, None, cast_slice(other)),
            (&[a, b], None) if self.divisor == 1 => {
                self.pair(output, Some(cast_slice(a)), cast_slice(b));
            }
            _ => self.fold_blocks(output, operands),
        }
    }

    #[inline(never)]
    fn fold_blocks<T: Accumulator>(self, output: &mut [T], operands: Operands<'_>) {
        let mut partial = [T::ZERO; BLOCK];
        let last = operands.len() - 1;
        for (index, output) in output.chunks_mut(BLOCK).enumerate() {
            let range = index * BLOCK..index * BLOCK + output.len();
            let get = |i| operands.get::<T>(i, range.clone());
            let partial = &mut partial[..output.len()];
            for i in 1..last {
                self.pair(
                    partial,
                    (i == 1).then(|| get(0).unwrap_or(output)),
                    get(i).unwrap_or(output),
                );
            }
            match (if last > 1 { Some(&*partial) } else { get(0) }, get(last)) {
                (Some(only), _) if last == 0 => output.copy_from_slice(only),
                (left, Some(right)) => self.pair(output, left, right),
                (Some(left), None) => self.pair(output, None, left),
                (None, None) => {}
            }
            self.divide(output);
        }
    }

    #[inline(never)]
    fn fold_half<T: Element<Wide = f32>>(self, output: &mut [u8], operands: Operands<'_>) {
        let mut partial = [0.0; BLOCK];
        let mut operand = [0.0; BLOCK];
        for (index, output) in cast_slice_mut::<u8, T>(output).chunks_mut(BLOCK).enumerate() {
            let range = index * BLOCK..index * BLOCK + output.len();
            let partial = &mut partial[..output.len()];
            let operand = &mut operand[..output.len()];
            self.simd.widen(operands.get(0, range.clone()).unwrap_or(output), partial);
            for i in 1..operands.len() {
                self.simd.widen(operands.get(i, range.clone()).unwrap_or(output), operand);
                self.pair(partial, None, operand);
            }
            self.divide(partial);
            self.simd.narrow(partial, output);
        }
    }

    fn divide<T: Accumulator>(self, values: &mut [T]) {
        let divisor = self.divisor;
        if divisor != 1 {
            self.simd.each_in_place(values, move |x| x.over(divisor));
        }
    }

    /// `output = left merge right`, where no `left` means the output itself.
    #[inline(never)]
    fn pair<T: Accumulator>(self, output: &mut [T], left: Option<&[T]>, right: &[T]) {
        match self.merge {
            Merge::Sum => pair_with(self.simd, output, left, right, T::plus),
            Merge::Product => pair_with(self.simd, output, left, right, T::times),
            Merge::Min => pair_with(self.simd, output, left, right, T::lesser),
            Merge::Max => pair_with(self.simd, output, left, right, T::greater),
        }
    }
}

#[inline(always)]
fn pair_with<T: Accumulator>(
    simd: Simd,
    output: &mut [T],
    left: Option<&[T]>,
    right: &[T],
    op: impl Fn(T, T) -> T,
) {
    simd.run(
        #[inline(always)]
        || match left {
            None => {
                for (x, &y) in output.iter_mut().zip(right) {
                    *x = op(*x, y).canonical();
                }
            }
            Some(left) => {
                for ((z, &x), &y) in output.iter_mut().zip(left).zip(right) {
                    *z = op(x, y).canonical();
                }
            }
        },
    );
}
