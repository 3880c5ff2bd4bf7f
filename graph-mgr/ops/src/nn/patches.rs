//! The windows of images as channels, with which vision transformers begin.

use super::sliding::Sliding;
use crate::support::copy::{Mover, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    let attrs =
        "{ ksizes: list(int), strides: list(int), rates: list(int), T: type, padding: string }";
    ops.define(&format!("ExtractImagePatches(images: T) -> (patches: T) {attrs}"), |spec| {
        let mut sliding = Sliding::new(spec, 2)?;
        let spatial = |name| sliding.spatial(name, &spec.attr::<Vec<i64>>(name)?);
        let (taps, rates) = (spatial("ksizes")?, spatial("rates")?);
        sliding.dilations = rates;
        single(move |context| {
            let (x, window) = (context.input(0), sliding.over(context.input(0).dims(), &taps)?);
            let (channels, patch) =
                (window.channels, window.taps().saturating_mul(window.channels));
            let mut output = zeros(context, x.dtype(), window.output_shape(patch)?)?;
            if !output.is_empty() {
                let (pixels, mut mover) = (output.len() / patch, Mover::new(&mut output, x)?);
                window.each_pixel(0, pixels, |at, position| {
                    window.each_tap(position, |tap, pixel| {
                        mover.run(at * patch + tap * channels, pixel * channels, channels)
                    });
                });
            }
            Ok(output)
        })
    });
}
