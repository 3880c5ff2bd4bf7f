//! A reduction that some ranks have contributed to. Halves are kept as `f32`, so that they are
//! rounded only once.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use rondel_collective_call::Arithmetic;
use rondel_simd::{ElementType, Reducer};

/// Reusable memory, aligned for every element type.
#[derive(Default)]
pub struct Area(Vec<u64>);

impl Area {
    pub fn bytes(&mut self, len: usize) -> &mut [u8] {
        self.0.resize(self.0.len().max(len.div_ceil(8)), 0);
        &mut cast_slice_mut(&mut self.0)[..len]
    }
}

#[derive(Default)]
pub struct Scratch {
    pub partial: Area,
    /// A rank's values on their way into the partial result, or the result on its way out.
    pub spare: Area,
}

/// How many times as large as its values a partial result is.
pub fn widening(element: ElementType) -> usize {
    if element.is_half() { 2 } else { 1 }
}

pub struct Partial<'a> {
    arithmetic: Arithmetic,
    bytes: &'a mut [u8],
    spare: &'a mut Area,
}

impl<'a> Partial<'a> {
    /// That of one rank's `values`.
    pub fn of(values: &[u8], arithmetic: Arithmetic, scratch: &'a mut Scratch) -> Self {
        let element = arithmetic.element();
        let bytes = scratch.partial.bytes(values.len() * widening(element));
        if element.is_half() && !values.is_empty() {
            element.widen(values, bytes);
        } else {
            bytes.copy_from_slice(values);
        }
        Self { arithmetic, bytes, spare: &mut scratch.spare }
    }

    /// As it travels.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// Merges two partial results.
    pub fn merger(&self) -> Reducer {
        self.widened(self.arithmetic.merge)
    }

    /// Takes in another rank's values.
    pub fn add_values(&mut self, values: &[u8]) {
        let element = self.arithmetic.element();
        let merger = self.merger();
        if element.is_half() {
            let wide = self.spare.bytes(self.bytes.len());
            element.widen(values, wide);
            merger.merge(self.bytes, wide);
        } else {
            merger.merge(self.bytes, values);
        }
    }

    /// The bytes in `range` of the result, once every rank has contributed.
    pub fn finish(self, range: Range<usize>) -> &'a [u8] {
        let element = self.arithmetic.element();
        let finalizer = self.widened(self.arithmetic.complete());
        let wide = &mut self.bytes[range.start * widening(element)..range.end * widening(element)];
        finalizer.finalize(wide);
        if !element.is_half() || range.is_empty() {
            return wide;
        }
        let result = self.spare.bytes(range.len());
        element.narrow(wide, result);
        result
    }

    fn widened(&self, reducer: Reducer) -> Reducer {
        if reducer.element().is_half() { reducer.with_element(ElementType::F32) } else { reducer }
    }
}
