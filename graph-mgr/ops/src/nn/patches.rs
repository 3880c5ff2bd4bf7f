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
        let taps = spatial("ksizes")?;
        let rates = spatial("rates")?;
        sliding.dilations = rates;
        single(move |context| {
            let x = context.input(0);
            let window = sliding.over(context.input(0).dims(), &taps)?;
            let channels = window.channels;
            let patch = window.taps().saturating_mul(window.channels);
            let mut output = zeros(context, x.dtype(), window.output_shape(patch)?)?;
            if !output.is_empty() {
                let pixels = output.len() / patch;
                let mut mover = Mover::new(&mut output, x)?;
                window.each_pixel(0, pixels, |at, position| {
                    window.each_tap(position, |tap, pixel| {
                        mover.run(at * patch + tap * channels, pixel * channels, channels);
                    });
                });
            }
            Ok(output)
        })
    });
}
