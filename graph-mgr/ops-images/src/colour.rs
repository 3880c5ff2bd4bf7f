//! Colour spaces, and adjustments of hue, saturation and contrast.

use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    ops.define("RGBToHSV(images: T) -> (output: T) { T: type = float32 }", |_| {
        single(|context| each_pixel(context, 1, to_hsv))
    });
    ops.define("HSVToRGB(images: T) -> (output: T) { T: type = float32 }", |_| {
        single(|context| each_pixel(context, 1, to_rgb))
    });
    ops.define("AdjustHue(images: T, delta: float32) -> (output: T) { T: type = float32 }", |_| {
        single(|context| {
            let delta = values::scalar::<f64>(context, 1, "delta")?;
            each_pixel(context, 3, |rgb| {
                let (hue, [least, most]) = hue_and_range(rgb);
                of_hue((hue + delta).rem_euclid(1.0)).map(|level| least + level * (most - least))
            })
        })
    });
    ops.define(
        "AdjustSaturation(images: T, scale: float32) -> (output: T) { T: type = float32 }",
        |_| {
            single(|context| {
                let scale = values::scalar::<f64>(context, 1, "scale")?;
                each_pixel(context, 3, |rgb| {
                    let [hue, saturation, value] = to_hsv(rgb);
                    to_rgb([hue, (saturation * scale).clamp(0.0, 1.0), value])
                })
            })
        },
    );
    for signature in [
        "AdjustContrast(images: T, contrast_factor: float32, min_value: float32, \
         max_value: float32) -> (output: float32) { T: type }",
        "AdjustContrastv2(images: T, contrast_factor: float32) -> (output: T) \
         { T: type = float32 }",
    ] {
        ops.define(signature, |spec| {
            let dtype = spec.node().output_types()[0];
            single(move |context| adjust_contrast(context, dtype))
        });
    }
}

fn each_pixel(
    context: &Context,
    least_rank: usize,
    change: impl Fn([f64; 3]) -> [f64; 3],
) -> Result<Tensor> {
    let images = context.input(0);
    args::expect_rank(images, "the images", least_rank)?;
    if !images.dims().ends_with(&[3]) {
        // The codes are TensorFlow's, for an adjustment and for a conversion.
        let code = if context.input_count() > 1 {
            Code::InvalidArgument
        } else {
            Code::FailedPrecondition
        };
        return Err(Status::new(code, format!("{} lacks 3 channels", images.shape())));
    }
    let mut levels = values::read::<f64>(context, images)?;
    levels.as_chunks_mut().0.iter_mut().for_each(|pixel| *pixel = change(*pixel));
    values::tensor_as(context, images.dtype(), images.shape(), &levels)
}

/// The hue, in turns, and the least and the greatest level.
fn hue_and_range([red, green, blue]: [f64; 3]) -> (f64, [f64; 2]) {
    let most = red.max(green).max(blue);
    let least = red.min(green).min(blue);
    let sixths = match most - least {
        0.0 => 0.0,
        range if red == most => (green - blue) / range,
        range if green == most => (blue - red) / range + 2.0,
        range => (red - green) / range + 4.0,
    };
    ((sixths / 6.0).rem_euclid(1.0), [least, most])
}

/// The fully saturated colour.
fn of_hue(hue: f64) -> [f64; 3] {
    let from = |sixth: f64| (6.0 * hue - sixth).abs();
    [from(3.0) - 1.0, 2.0 - from(2.0), 2.0 - from(4.0)].map(|level| level.clamp(0.0, 1.0))
}

fn to_hsv(rgb: [f64; 3]) -> [f64; 3] {
    let (hue, [least, most]) = hue_and_range(rgb);
    [hue, if most > 0.0 { (most - least) / most } else { 0.0 }, most]
}

fn to_rgb([hue, saturation, value]: [f64; 3]) -> [f64; 3] {
    of_hue(hue).map(|level| (1.0 - saturation + saturation * level) * value)
}

/// Scales each channel of each image about its mean. The first version also clips.
fn adjust_contrast(context: &Context, dtype: DType) -> Result<Tensor> {
    let images = context.input(0);
    args::expect_rank(images, "the images", 3)?;
    let factor = values::scalar::<f64>(context, 1, "contrast_factor")?;
    let bound = |input, none| {
        if input < context.input_count() {
            values::scalar(context, input, "a bound")
        } else {
            Ok(none)
        }
    };
    let [least, most] = [bound(2, f64::NEG_INFINITY)?, bound(3, f64::INFINITY)?];
    let mut levels = values::read::<f64>(context, images)?;
    let dims = &images.dims()[images.rank() - 3..];
    for image in levels.chunks_mut(dims.iter().product::<usize>().max(1)) {
        for channel in 0..dims[2] {
            let mean =
                image[channel..].iter().step_by(dims[2]).sum::<f64>() / (dims[0] * dims[1]) as f64;
            for level in image[channel..].iter_mut().step_by(dims[2]) {
                let scaled = (*level - mean) * factor + mean;
                *level = if scaled.is_nan() { scaled } else { scaled.min(most).max(least) };
            }
        }
    }
    values::tensor_as(context, dtype, images.shape(), &levels)
}
