//! Projective transforms of images, by which Keras rotates, shifts and zooms its training data.

use crate::support::cast::cast;
use crate::support::prelude::*;

/// What lies beyond an image's edge.
#[derive(Clone, Copy)]
enum Outside {
    Constant,
    Nearest,
    Reflect,
    Wrap,
}

pub(super) fn define(ops: &mut Registry) {
    for (version, fill) in [("V2", ""), ("V3", ", fill_value: float32")] {
        let signature = format!(
            "ImageProjectiveTransform{version}(images: dtype, transforms: float32, output_shape: int32{fill}) \
             -> (transformed_images: dtype) {{ dtype: type, interpolation: string, fill_mode: string = 'CONSTANT' }}"
        );
        ops.define(&signature, |spec| {
            let bilinear = match spec.attr("interpolation")? {
                "NEAREST" => false,
                "BILINEAR" => true,
                other => bail!(
                    InvalidArgument,
                    "the interpolation must be NEAREST or BILINEAR, not {other:?}"
                ),
            };
            let outside = match spec.attr("fill_mode")? {
                "CONSTANT" => Outside::Constant,
                "NEAREST" => Outside::Nearest,
                "REFLECT" => Outside::Reflect,
                "WRAP" => Outside::Wrap,
                other => {
                    bail!(
                        InvalidArgument,
                        "the fill mode must be CONSTANT, NEAREST, REFLECT or WRAP, not {other:?}"
                    )
                }
            };
            single(move |context| warp(context, bilinear, outside))
        });
    }
}

impl Outside {
    /// Brings a coordinate into an axis of `size` pixels, by TensorFlow's arithmetic.
    fn fold(self, at: f32, size: usize) -> f32 {
        let size = size as f32;
        let last = size - 1.0;
        let folded = match self {
            Self::Constant => return at,
            Self::Reflect if at < 0.0 => {
                let near = at + 2.0 * size * (-at / (2.0 * size)).trunc();
                if near < -size { near + 2.0 * size } else { -near - 1.0 }
            }
            Self::Reflect if at > last => {
                let near = at % (2.0 * size);
                if near >= size { 2.0 * size - near - 1.0 } else { near }
            }
            Self::Wrap if at < 0.0 => at + size * ((-at / last).trunc() + 1.0),
            Self::Wrap if at > last => at - size * (at / last).trunc(),
            _ => at,
        };
        folded.min(last).max(0.0)
    }
}

fn warp(context: &Context, bilinear: bool, outside: Outside) -> Result<Tensor> {
    let images = context.input(0);
    let transforms = context.input(1);
    let [batch, height, width, channels] = args::dims(images, "the images")?;
    let [count, numbers] = args::dims(transforms, "the transforms")?;
    let fits = numbers == 8 && (count == batch || count == 1);
    ensure!(
        fits,
        InvalidArgument,
        "the transforms must be 1 or {batch} rows of 8, not {}",
        transforms.shape()
    );
    let sizes = Shape::from_signed(&args::per_axis(context.input(2), "output_shape", 2)?)?;
    ensure!(!sizes.contains(&0), InvalidArgument, "the output's sizes {sizes} must be positive");
    let fill: f32 = context.inputs().nth(3).map_or(Ok(0.0), Tensor::item)?;

    let input = cast(context, images.clone(), DType::F32)?;
    let mut output = context.allocate(DType::F32, [batch, sizes[0], sizes[1], channels])?;
    let input = input.as_slice::<f32>()?;
    let transforms = transforms.as_slice::<f32>()?.as_chunks::<8>().0;
    for (at, pixel) in output.as_mut_slice::<f32>()?.chunks_exact_mut(channels.max(1)).enumerate() {
        let item = at / sizes[1] / sizes[0];
        let y = (at / sizes[1] % sizes[0]) as f32;
        let x = (at % sizes[1]) as f32;
        let [a0, a1, a2, b0, b1, b2, c0, c1] = transforms[item % count];
        let depth = c0 * x + c1 * y + 1.0;
        let (x, y) = (
            outside.fold((a0 * x + a1 * y + a2) / depth, width),
            outside.fold((b0 * x + b1 * y + b2) / depth, height),
        );
        for (channel, value) in pixel.iter_mut().enumerate() {
            let read = |y: f32, x: f32| match (usize::try_from(y as i64), usize::try_from(x as i64))
            {
                (Ok(y), Ok(x)) if y < height && x < width => {
                    input[((item * height + y) * width + x) * channels + channel]
                }
                _ => fill,
            };
            let top = y.floor();
            let left = x.floor();
            let row = |y| (left + 1.0 - x) * read(y, left) + (x - left) * read(y, left + 1.0);
            *value = match bilinear {
                _ if depth == 0.0 => fill,
                true => (top + 1.0 - y) * row(top) + (y - top) * row(top + 1.0),
                false => read(y.round(), x.round()),
            };
        }
    }
    cast(context, output, images.dtype())
}
