//! Drawing boxes on images, and cutting windows out of them.

use std::hash::{BuildHasher, RandomState};

use rondel_ops::support::philox::{normals_f32, unit_f32};
use rondel_ops::support::prelude::*;

/// TensorFlow's, as RGBA.
const COLOURS: [[f32; 4]; 10] = [
    [1.0, 1.0, 0.0, 1.0],
    [0.0, 0.0, 1.0, 1.0],
    [1.0, 0.0, 0.0, 1.0],
    [0.0, 1.0, 0.0, 1.0],
    [0.5, 0.0, 0.5, 1.0],
    [0.5, 0.5, 0.0, 1.0],
    [0.5, 0.0, 0.0, 1.0],
    [0.0, 0.0, 0.5, 1.0],
    [0.0, 1.0, 1.0, 1.0],
    [1.0, 0.0, 1.0, 1.0],
];

pub fn define(ops: &mut Registry) {
    for signature in [
        "DrawBoundingBoxes(images: T, boxes: float32) -> (output: T) { T: type = float32 }",
        "DrawBoundingBoxesV2(images: T, boxes: float32, colors: float32) -> (output: T) \
         { T: type = float32 }",
    ] {
        ops.define(signature, |_| single(|context| draw(context)));
    }
    for signature in [
        "ExtractGlimpse(input: float32, size: int32, offsets: float32) -> (glimpse: float32) \
         { centered: bool = true, normalized: bool = true, uniform_noise: bool = true, \
         noise: string = 'uniform' }",
        "ExtractGlimpseV2(input: float32, size: int32, offsets: float32) -> (glimpse: float32) \
         { centered: bool = true, normalized: bool = true, uniform_noise: bool = true, \
         noise: string = 'uniform' }",
    ] {
        ops.define(signature, |spec| {
            let glimpses = Glimpses::new(spec)?;
            single(move |context| glimpses.extract(context))
        });
    }
}

fn draw(context: &Context) -> Result<Tensor> {
    let images = context.input(0);
    let [batch, height, width, channels] = args::dims(images, "the images")?;
    ensure!([1, 3, 4].contains(&channels), InvalidArgument, "images must have 1, 3 or 4 channels");
    let [_, count, _] = args::dims(context.input(1), "the boxes")?;
    args::expect_shape(context.input(1), "the boxes", &[batch, count, 4])?;
    let mut colours = Vec::from_iter(COLOURS.iter().map(|colour| &colour[..]));
    if channels == 1 {
        colours = vec![&[1.0]];
    }
    if let Some(given) = context.inputs().nth(2).filter(|given| !given.is_empty()) {
        let [_, depth] = args::dims(given, "the colours")?;
        ensure!(depth >= channels, InvalidArgument, "a colour must have the images' channels");
        colours = given.as_slice()?.chunks(depth).collect();
    }
    let mut levels = values::read::<f32>(context, images)?;
    let boxes = context.input(1).as_slice::<f32>()?.as_chunks::<4>().0;
    for (index, edges) in boxes.iter().enumerate().filter(|_| !images.is_empty()) {
        let sides = [height, width, height, width];
        let [top, left, bottom, right] =
            std::array::from_fn(|at| (edges[at] * (sides[at] - 1) as f32) as i64);
        for y in top.max(0)..=bottom.min(height as i64 - 1) {
            let columns = left.max(0)..=right.min(width as i64 - 1);
            for x in columns.filter(|&x| [top, bottom].contains(&y) || [left, right].contains(&x)) {
                let pixel = (index / count * height + y as usize) * width + x as usize;
                levels[pixel * channels..][..channels]
                    .copy_from_slice(&colours[index % count % colours.len()][..channels]);
            }
        }
    }
    values::tensor_as(context, images.dtype(), images.shape(), &levels)
}

/// What a glimpse shows outside its image.
#[derive(Clone, Copy)]
enum Noise {
    Zero,
    Uniform,
    Gaussian,
}

struct Glimpses {
    is_centred: bool,
    is_normalised: bool,
    is_first_version: bool,
    noise: Noise,
}

impl Glimpses {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let noise = match spec.attr("noise")? {
            "zero" => Noise::Zero,
            "uniform" => Noise::Uniform,
            "" if spec.attr("uniform_noise")? => Noise::Uniform,
            "gaussian" | "" => Noise::Gaussian,
            other => bail!(InvalidArgument, "there is no noise {other:?}"),
        };
        Ok(Self {
            is_centred: spec.attr("centered")?,
            is_normalised: spec.attr("normalized")?,
            is_first_version: !spec.node().op().ends_with("V2"),
            noise,
        })
    }

    fn start(&self, offset: f32, side: usize, len: usize) -> i64 {
        let mut place = if self.is_normalised { offset * side as f32 } else { offset };
        if self.is_centred {
            place = if self.is_first_version || self.is_normalised { place / 2.0 } else { place };
            place += side as f32 / 2.0;
        }
        if self.is_first_version || self.is_normalised && self.is_centred {
            place -= len as f32 / 2.0;
        }
        i64::from(place as i32)
    }

    fn extract(&self, context: &Context) -> Result<Tensor> {
        let [batch, height, width, channels] = args::dims(context.input(0), "the images")?;
        args::expect_shape(context.input(1), "the size", &[2])?;
        args::expect_shape(context.input(2), "the offsets", &[batch, 2])?;
        let size = args::shape(context.input(1))?;
        let shape = args::joined(&[&[batch], &size, &[channels]])?;
        let mut levels = values::zeros::<f32>(context, &shape)?;
        let images = context.input(0).as_slice::<f32>()?;
        let offsets = context.input(2).as_slice::<f32>()?;
        let image_len = height * width * channels;
        for (index, glimpse) in
            levels.chunks_mut((shape.elements() / batch.max(1)).max(1)).enumerate()
        {
            let image = &images[index * image_len..][..image_len];
            let top = self.start(offsets[2 * index], height, size[0]);
            let left = self.start(offsets[2 * index + 1], width, size[1]);
            let mut noise = self.noise.like(image);
            for (at, level) in glimpse.iter_mut().enumerate() {
                let y = (top + (at / channels / size[1]) as i64) as usize;
                let x = (left + (at / channels % size[1]) as i64) as usize;
                *level = if y < height && x < width {
                    image[(y * width + x) * channels + at % channels]
                } else {
                    noise()
                };
            }
        }
        values::tensor(context, shape, &levels)
    }
}

impl Noise {
    /// Noise with the range, or the mean and the deviation, of an image.
    fn like(self, image: &[f32]) -> impl FnMut() -> f32 {
        let least = image.iter().copied().fold(f32::MAX, f32::min);
        let most = image.iter().copied().fold(f32::MIN, f32::max);
        let mean = image.iter().sum::<f32>() / image.len() as f32;
        let variance =
            image.iter().map(|level| (level - mean).powi(2)).sum::<f32>() / image.len() as f32;
        let entropy = RandomState::new();
        let mut drawn = 0u64;
        move || {
            drawn += 1;
            let bits = entropy.hash_one(drawn);
            match self {
                Self::Zero => 0.0,
                Self::Uniform => least + unit_f32(bits as u32) * (most - least),
                Self::Gaussian => {
                    let [normal, _] = normals_f32(bits as u32, (bits >> 32) as u32);
                    (mean + normal * variance.sqrt()).max(least).min(most)
                }
            }
        }
    }
}
