//! `CropAndResize`, and its gradients.

use rondel_ops::support::args::Ints;
use rondel_ops::support::cast::cast;
use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    ops.define(
        "CropAndResize(image: T, boxes: float32, box_ind: int32, crop_size: int32) \
         -> (crops: float32) { T: type, method: string = 'bilinear', \
         extrapolation_value: float = 0 }",
        |spec| {
            let is_nearest = is_nearest(spec)?;
            let outside: f32 = spec.attr("extrapolation_value")?;
            single(move |context| {
                args::expect_shape(context.input(3), "crop_size", &[2])?;
                let crops = Crops::new(
                    context,
                    1,
                    context.input(0).shape(),
                    &args::shape(context.input(3))?,
                    is_nearest,
                )?;
                let image = cast(context, context.input(0).clone(), DType::F32)?;
                let image = image.as_slice::<f32>()?;
                let mut output = context.allocate(DType::F32, crops.shape()?)?;
                let values = output.as_mut_slice::<f32>()?;
                values.fill(outside);
                crops.each_value(|value, sample| {
                    let [top, bottom] =
                        sample.corners.map(|row| mix(row.map(|at| image[at]), sample.fractions[1]));
                    values[value] = mix([top, bottom], sample.fractions[0]);
                });
                Ok(output)
            })
        },
    );
    ops.define(
        "CropAndResizeGradImage(grads: float32, boxes: float32, box_ind: int32, \
         image_size: int32) -> (output: T) { T: type, method: string = 'bilinear' }",
        |spec| {
            let is_nearest = is_nearest(spec)?;
            let dtype = spec.attr("T")?;
            single(move |context| {
                let shape = args::shape(context.input(3))?;
                let (crops, gradient) = Crops::of_gradient(context, 1, &shape, is_nearest)?;
                let mut sums = values::zeros::<f32>(context, &shape)?;
                crops.each_value(|value, sample| {
                    let [down, right] = sample.fractions.map(|fraction| [1.0 - fraction, fraction]);
                    for (row, share) in sample.corners.iter().zip(down) {
                        row.iter()
                            .zip(right)
                            .for_each(|(&at, part)| sums[at] += gradient[value] * share * part);
                    }
                });
                values::tensor_as(context, dtype, shape, &sums)
            })
        },
    );
    ops.define(
        "CropAndResizeGradBoxes(grads: float32, image: T, boxes: float32, box_ind: int32) \
         -> (output: float32) { T: type, method: string = 'bilinear' }",
        |_| {
            single(|context| {
                let (crops, gradient) =
                    Crops::of_gradient(context, 2, context.input(1).shape(), false)?;
                let image = values::read::<f32>(context, context.input(1))?;
                let mut sums = vec![0.0f32; 4 * crops.boxes.len()];
                crops.each_value(|value, sample| {
                    let [[a, b], [c, d]] = sample.corners.map(|row| row.map(|at| image[at]));
                    let slopes = [
                        mix([c - a, d - b], sample.fractions[1]),
                        mix([b - a, d - c], sample.fractions[0]),
                    ];
                    for axis in 0..2 {
                        let pull =
                            gradient[value] * slopes[axis] * (crops.image[1 + axis] - 1) as f32;
                        sums[4 * sample.crop + axis] += pull * (1.0 - sample.progress[axis]);
                        sums[4 * sample.crop + 2 + axis] += pull * sample.progress[axis];
                    }
                });
                values::tensor(context, [crops.boxes.len(), 4], &sums)
            })
        },
    );
}

fn is_nearest(spec: &KernelSpec) -> Result<bool> {
    match spec.attr("method")? {
        "bilinear" => Ok(false),
        "nearest" => Ok(true),
        other => bail!(InvalidArgument, "the method must be bilinear or nearest, not {other:?}"),
    }
}

fn mix([from, to]: [f32; 2], fraction: f32) -> f32 {
    from + (to - from) * fraction
}

struct Crops<'a> {
    image: [usize; 4],
    size: [usize; 2],
    boxes: &'a [[f32; 4]],
    /// The image of each box.
    sources: Vec<usize>,
    is_nearest: bool,
}

/// Where a value of a crop comes from. Pairs are for rows and for columns.
struct Sample {
    crop: usize,
    /// The four elements of the image around it.
    corners: [[usize; 2]; 2],
    fractions: [f32; 2],
    /// How far it is from the box's first edge to its last.
    progress: [f32; 2],
}

impl<'a> Crops<'a> {
    /// The boxes are an input, and their images the next.
    fn new(
        context: &'a Context,
        input: usize,
        image: &Shape,
        size: &[usize],
        is_nearest: bool,
    ) -> Result<Self> {
        let wrong = || status!(InvalidArgument, "{image} is no shape of images with pixels");
        let image = <[usize; 4]>::try_from(&image[..])
            .ok()
            .filter(|it| it[1].min(it[2]) > 0)
            .ok_or_else(wrong)?;
        ensure!(!size.contains(&0), InvalidArgument, "a crop must have pixels");
        let sources = Ints::of(context.input(input + 1))?;
        if !(sources.is_empty() && context.input(input).is_empty()) {
            args::expect_shape(context.input(input), "the boxes", &[sources.len(), 4])?;
        }
        let boxes = context.input(input).as_slice::<f32>()?;
        ensure!(
            boxes.iter().all(|edge| edge.is_finite()),
            InvalidArgument,
            "the boxes must be finite"
        );
        let sources =
            (0..sources.len()).map(|at| sources.index(at, image[0])).collect::<Result<_>>();
        let sources =
            sources.map_err(|error| status!(OutOfRange, "box_ind: {}", error.message()))?;
        Ok(Self {
            image,
            size: [size[0], size[1]],
            boxes: boxes.as_chunks().0,
            sources,
            is_nearest,
        })
    }

    fn of_gradient(
        context: &'a Context,
        input: usize,
        image: &Shape,
        is_nearest: bool,
    ) -> Result<(Self, &'a [f32])> {
        let [_, height, width, _] = args::dims(context.input(0), "the gradient")?;
        let crops = Self::new(context, input, image, &[height, width], is_nearest)?;
        args::expect_shape(context.input(0), "the gradient", &crops.shape()?)?;
        Ok((crops, context.input(0).as_slice()?))
    }

    fn shape(&self) -> Result<Shape> {
        args::joined(&[&[self.boxes.len()], &self.size, &[self.image[3]]])
    }

    /// The two pixels around a position of a crop, the fraction between them, and its progress.
    fn locate(&self, edges: [f32; 4], axis: usize, at: usize) -> Option<([usize; 2], f32, f32)> {
        let last = (self.image[1 + axis] - 1) as f32;
        let [start, end] = [edges[axis], edges[axis + 2]];
        let (place, progress) = match (self.size[axis] - 1) as f32 {
            0.0 => (0.5 * (start + end) * last, 0.5),
            steps => (start * last + at as f32 * ((end - start) * last / steps), at as f32 / steps),
        };
        let pixel = if self.is_nearest { place.round() } else { place };
        let around =
            [pixel.floor(), pixel.ceil()].map(|it| (it as usize).min(self.image[1 + axis] - 1));
        (0.0..=last).contains(&place).then_some((around, pixel.fract(), progress))
    }

    /// Visits the values of the crops that lie inside their images.
    fn each_value(&self, mut visit: impl FnMut(usize, &Sample)) {
        let [_, height, width, channels] = self.image;
        for (crop, (&edges, source)) in
            self.boxes.iter().zip(&self.sources).enumerate().filter(|_| channels > 0)
        {
            for y in 0..self.size[0] {
                let Some((rows, down, along_y)) = self.locate(edges, 0, y) else { continue };
                for x in 0..self.size[1] {
                    let Some((columns, right, along_x)) = self.locate(edges, 1, x) else {
                        continue;
                    };
                    let first = ((crop * self.size[0] + y) * self.size[1] + x) * channels;
                    let pixels = rows.map(|row| {
                        columns.map(|column| ((source * height + row) * width + column) * channels)
                    });
                    for channel in 0..channels {
                        let corners = pixels.map(|row| row.map(|pixel| pixel + channel));
                        visit(
                            first + channel,
                            &Sample {
                                crop,
                                corners,
                                fractions: [down, right],
                                progress: [along_y, along_x],
                            },
                        );
                    }
                }
            }
        }
    }
}
