//! The geometry of a sliding window, over a tensor with three spatial axes and its channels last.

use std::ops::Range;

use crate::support::prelude::*;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub input: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub output: usize,
}

impl Axis {
    /// The taps of the window at `position` that fall inside the input.
    #[inline(always)]
    pub fn inside(&self, position: usize) -> Range<usize> {
        let origin = position * self.stride;
        let taps = |distance: usize| {
            if self.dilation == 1 { distance } else { distance.div_ceil(self.dilation) }
        };
        let end = taps((self.input + self.before).saturating_sub(origin)).min(self.taps);
        taps(self.before.saturating_sub(origin)).min(end)..end
    }

    /// How far the windows reach, from the start of the margin before the input.
    fn reach(&self) -> usize {
        let starts = self.output.saturating_sub(1).saturating_mul(self.stride);
        starts.saturating_add((self.taps - 1).saturating_mul(self.dilation)).saturating_add(1)
    }

    /// Where a tap that falls inside the input lies.
    #[inline(always)]
    pub fn source(&self, position: usize, tap: usize) -> usize {
        position * self.stride + tap * self.dilation - self.before
    }
}

/// A window over one input. A *pixel* is a position in the batch and in space, and a *tap* one
/// within the window; both are counted in row-major order.
pub(super) struct Window {
    pub batch: usize,
    pub axes: [Axis; 3],
    pub channels: usize,
    /// How many of the axes, from the last, the tensor really has.
    pub rank: usize,
}

impl Window {
    pub fn output_shape(&self, channels: usize) -> Result<Shape> {
        args::joined(&[
            &[self.batch],
            &self.axes.map(|axis| axis.output)[3 - self.rank..],
            &[channels],
        ])
    }

    /// The output's pixels for one item of the batch.
    pub fn outputs(&self) -> usize {
        self.axes.iter().map(|axis| axis.output).product()
    }

    pub fn inputs(&self) -> usize {
        self.axes.iter().fold(1, |pixels, axis| axis.input.saturating_mul(pixels))
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().fold(1, |taps, axis| axis.taps.saturating_mul(taps))
    }

    /// How many taps of the window at a position fall inside the input.
    pub fn taps_inside(&self, position: [usize; 4]) -> usize {
        self.axes.iter().zip(&position[1..]).map(|(axis, &at)| axis.inside(at).len()).product()
    }

    /// Whether each output pixel sees just its own input pixel.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|axis| axis.taps == 1 && axis.stride == 1 && axis.input == axis.output)
    }

    /// Whether every tap of every window falls inside the input.
    pub fn is_inside(&self) -> bool {
        self.axes.iter().all(|axis| axis.before == 0 && axis.reach() <= axis.input)
    }

    /// The same window over an input that includes the margins.
    pub fn padded(&self) -> Self {
        let widen = |axis: Axis| Axis {
            input: axis.reach().max(axis.before + axis.input),
            before: 0,
            ..axis
        };
        Self { axes: self.axes.map(widen), ..*self }
    }

    /// Where an output pixel lies in the batch and along each axis.
    #[inline(always)]
    pub fn position(&self, pixel: usize) -> [usize; 4] {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        let line = pixel / width;
        [line / height / depth, line / height % depth, line % height, pixel % width]
    }

    /// The input pixel under the first tap at a position, where that falls inside the input.
    #[inline(always)]
    pub fn origin(&self, [n, z, y, x]: [usize; 4]) -> usize {
        let axes = self.axes.iter().zip([z, y, x]);
        axes.fold(n, |pixel, (axis, at)| pixel * axis.input + axis.source(at, 0))
    }

    /// Cuts `pixels` output pixels from `first` on into *spans*: neighbours in a row whose windows
    /// have the same taps inside the input. Visits each with its index among those pixels, its
    /// first position and its length. From one pixel of a span to the next, each tap moves on by
    /// [`step`](Self::step).
    #[inline(always)]
    pub fn spans(
        &self,
        first: usize,
        pixels: usize,
        mut visit: impl FnMut(usize, [usize; 4], usize),
    ) {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        let axis = &self.axes[2];
        let room = (axis.input + axis.before + axis.stride)
            .saturating_sub((axis.taps - 1) * axis.dilation + 1);
        let whole = axis.before.div_ceil(axis.stride)..(room / axis.stride).min(width);
        let [mut n, mut z, mut y, mut x] = self.position(first);
        let mut done = 0;
        while done < pixels {
            let len = if whole.contains(&x) { (whole.end - x).min(pixels - done) } else { 1 };
            visit(done, [n, z, y, x], len);
            done += len;
            x += len;
            [n, z, y, x] = match (z + 1 < depth, y + 1 < height, x < width) {
                (_, _, true) => [n, z, y, x],
                (_, true, _) => [n, z, y + 1, 0],
                (true, _, _) => [n, z + 1, 0, 0],
                _ => [n + 1, 0, 0, 0],
            };
        }
    }

    /// Visits the output pixels one by one, each with its index among those and its position.
    #[inline(always)]
    pub fn each_pixel(
        &self,
        first: usize,
        pixels: usize,
        mut visit: impl FnMut(usize, [usize; 4]),
    ) {
        self.spans(
            first,
            pixels,
            #[inline(always)]
            |index, [n, z, y, x], len| {
                for at in 0..len {
                    visit(index + at, [n, z, y, x + at]);
                }
            },
        );
    }

    /// The input's elements between the windows of neighbours in a row.
    pub fn step(&self) -> usize {
        self.axes[2].stride.saturating_mul(self.channels)
    }

    /// Visits the taps at a position that fall inside the input, a line at a time: the first tap,
    /// the input pixel under it, and their number. The pixels of a line lie the last axis's
    /// dilation apart.
    #[inline(always)]
    pub fn lines(&self, [n, z, y, x]: [usize; 4], mut visit: impl FnMut(usize, usize, usize)) {
        let width = &self.axes[2];
        let along = width.inside(x);
        if !along.is_empty() {
            let first = width.source(x, along.start);
            self.rows(
                [n, z, y],
                #[inline(always)]
                |tap, pixel| visit(tap + along.start, pixel + first, along.len()),
            );
        }
    }

    /// Visits the rows of the filter that fall on rows of the input, for a row of the output: the
    /// first tap of the one, and the first pixel of the other.
    #[inline(always)]
    pub fn rows(&self, [n, z, y]: [usize; 3], mut visit: impl FnMut(usize, usize)) {
        let [depth, height, width] = &self.axes;
        for i in depth.inside(z) {
            for j in height.inside(y) {
                let row =
                    (n * depth.input + depth.source(z, i)) * height.input + height.source(y, j);
                visit((i * height.taps + j) * width.taps, row * width.input);
            }
        }
    }

    /// Visits each tap at a position that falls inside the input, with the input pixel under it.
    #[inline(always)]
    pub fn each_tap(&self, position: [usize; 4], mut visit: impl FnMut(usize, usize)) {
        self.lines(
            position,
            #[inline(always)]
            |tap, pixel, count| {
                for step in 0..count {
                    visit(tap + step, pixel + step * self.axes[2].dilation);
                }
            },
        );
    }

    /// Sets each channel of the output's pixels in `y`, from `first` on, by folding the input's
    /// values under its taps into `start`.
    ///
    /// A block of channels at a time stays in registers. The last block may overlap the one before
    /// it.
    #[inline(always)]
    pub fn fold<T: Copy>(
        &self,
        x: &[T],
        first: usize,
        y: &mut [T],
        start: T,
        fold: impl Fn(T, T) -> T,
    ) {
        let channels = self.channels;
        let step = self.step();
        let mut taps = smallvec::SmallVec::<[usize; 32]>::new();
        self.spans(
            first,
            y.len() / channels,
            #[inline(always)]
            |index, position, len| {
                taps.clear();
                self.each_tap(position, |_, pixel| taps.push(pixel * channels));
                let taps = &taps[..];
                for at in 0..len {
                    let y = &mut y[(index + at) * channels..][..channels];
                    let mut done = 0;
                    macro_rules! block {
                        ($len:literal) => {{
                            let channel = done.min(channels - $len);
                            let mut folded = [start; $len];
                            for &pixel in taps {
                                let from = pixel + at * step + channel;
                                let x = &x[from..from + $len];
                                for lane in 0..$len {
                                    folded[lane] = fold(folded[lane], x[lane]);
                                }
                            }
                            y[channel..channel + $len].copy_from_slice(&folded);
                            $len
                        }};
                    }
                    while done < channels {
                        done += match (channels, channels - done) {
                            (64.., 49..) => block!(64),
                            (32.., 17..) => block!(32),
                            (16.., _) => block!(16),
                            (8.., _) => block!(8),
                            _ => block!(1),
                        };
                    }
                }
            },
        );
    }
}
