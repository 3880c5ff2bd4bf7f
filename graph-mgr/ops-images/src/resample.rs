//! Resizing by areas and by filters. Both are separable: along each axis, an output pixel is a
//! weighted sum of a *span* of input pixels.

use std::f32::consts::PI;

use rondel_ops::support::cast::cast;
use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    ops.define(
        "ResizeArea(images: T, size: int32) -> (resized_images: float32) { T: type, \
         align_corners: bool = false }",
        |spec| {
            let aligns_corners = spec.attr("align_corners")?;
            single(move |context| {
                let spans = per_axis(context, sizes(context)?, |_, from, to| {
                    areas(from, to, aligns_corners)
                })?;
                resample(context, &spans)
            })
        },
    );
    ops.define(
        "ScaleAndTranslate(images: T, size: int32, scale: float32, translation: float32) \
         -> (resized_images: float32) { T: type, kernel_type: string = 'lanczos3', \
         antialias: bool = true }",
        |spec| {
            let filter = Filter::new(spec)?;
            single(move |context| resample(context, &filter.spans(context, sizes(context)?)?))
        },
    );
    ops.define(
        "ScaleAndTranslateGrad(grads: T, original_image: T, scale: float32, \
         translation: float32) -> (output: T) { T: type, kernel_type: string = 'lanczos3', \
         antialias: bool = true }",
        |spec| {
            let filter = Filter::new(spec)?;
            let dtype = spec.attr("T")?;
            single(move |context| {
                let [_, height, width, _] = args::dims(context.input(0), "the gradient")?;
                let [_, old_height, old_width, _] =
                    args::dims(context.input(1), "the original image")?;
                let sizes = [[old_height, height], [old_width, width]];
                let [rows, columns] = filter.spans(context, sizes)?;
                let spans = [transposed(&rows, old_height), transposed(&columns, old_width)];
                cast(context, resample(context, &spans)?, dtype)
            })
        },
    );
}

/// The input pixels of one output pixel, each with its weight.
type Span = Vec<(usize, f32)>;

/// The old and the new size along each axis.
type Sizes = [[usize; 2]; 2];

fn sizes(context: &Context) -> Result<Sizes> {
    let [_, height, width, _] = args::dims(context.input(0), "the images")?;
    args::expect_shape(context.input(1), "the size", &[2])?;
    let new = args::shape(context.input(1))?;
    Ok([[height, new[0]], [width, new[1]]])
}

fn per_axis(
    context: &Context,
    sizes: Sizes,
    spans: impl Fn(usize, usize, usize) -> Vec<Span>,
) -> Result<[Vec<Span>; 2]> {
    let has_pixels = !sizes.as_flattened().contains(&0) && context.input(0).dims()[3] > 0;
    ensure!(has_pixels, InvalidArgument, "images must have pixels, before and after");
    for [from, to] in sizes {
        values::check_room(context, from.max(to), 256)?;
    }
    Ok([0, 1].map(|axis| spans(axis, sizes[axis][0], sizes[axis][1])))
}

fn areas(from: usize, to: usize, aligns_corners: bool) -> Vec<Span> {
    let corner = usize::from(aligns_corners && from.min(to) > 1);
    let scale = (from - corner) as f32 / (to - corner) as f32;
    let span = |at: usize| {
        let [start, end] = [at, at + 1].map(|edge| edge as f32 * scale);
        let overlap =
            |pixel: usize| (end.min(pixel as f32 + 1.0) - start.max(pixel as f32)) / scale;
        let pixels = start as usize..(end.ceil() as usize).max(1);
        pixels.map(|pixel| (pixel.min(from - 1), overlap(pixel))).collect()
    };
    (0..to).map(span).collect()
}

fn transposed(spans: &[Span], len: usize) -> Vec<Span> {
    let mut transposed = vec![Span::new(); len];
    for (at, span) in spans.iter().enumerate() {
        span.iter().for_each(|&(pixel, weight)| transposed[pixel].push((at, weight)));
    }
    transposed
}

struct Filter {
    radius: f32,
    /// The weight at a distance within the radius.
    weight: fn(f32) -> f32,
    antialiases: bool,
}

fn lanczos(x: f32, radius: f32) -> f32 {
    if x <= 1e-3 {
        1.0
    } else {
        radius * (PI * x).sin() * (PI * x / radius).sin() / (PI * PI * x * x)
    }
}

/// The cubic filters of Mitchell and Netravali.
fn cubic(x: f32, b: f32, c: f32) -> f32 {
    let coefficients = match x < 1.0 {
        true => [12.0 - 9.0 * b - 6.0 * c, -18.0 + 12.0 * b + 6.0 * c, 0.0, 6.0 - 2.0 * b],
        false => [-b - 6.0 * c, 6.0 * b + 30.0 * c, -12.0 * b - 48.0 * c, 8.0 * b + 24.0 * c],
    };
    coefficients.iter().fold(0.0, |sum, coefficient| sum * x + coefficient) / 6.0
}

impl Filter {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let (radius, weight): (f32, fn(f32) -> f32) =
            match &*spec.attr::<&str>("kernel_type")?.to_lowercase() {
                "lanczos1" => (1.0, |x| lanczos(x, 1.0)),
                "lanczos3" => (3.0, |x| lanczos(x, 3.0)),
                "lanczos5" => (5.0, |x| lanczos(x, 5.0)),
                "gaussian" => (1.5, |x| (-2.0 * x * x).exp()),
                "box" => (1.0, |x| if x == 0.5 { 0.5 } else { f32::from(x < 0.5) }),
                "triangle" => (1.0, |x| 1.0 - x),
                "keyscubic" => (2.0, |x| cubic(x, 0.0, 0.5)),
                "mitchellcubic" => (2.0, |x| cubic(x, 1.0 / 3.0, 1.0 / 3.0)),
                other => bail!(InvalidArgument, "there is no kernel_type {other:?}"),
            };
        Ok(Self { radius, weight, antialiases: spec.attr("antialias")? })
    }

    /// Inputs 2 and 3 have the scale and the translation along each axis.
    fn spans(&self, context: &Context, sizes: Sizes) -> Result<[Vec<Span>; 2]> {
        args::expect_shape(context.input(2), "the scale", &[2])?;
        args::expect_shape(context.input(3), "the translation", &[2])?;
        let scales = context.input(2).as_slice::<f32>()?;
        let shifts = context.input(3).as_slice::<f32>()?;
        ensure!(
            scales.iter().all(|&scale| scale > 0.0),
            InvalidArgument,
            "the scale must be positive"
        );
        per_axis(context, sizes, |axis, from, to| {
            let step = scales[axis].recip();
            let width = if self.antialiases { step.max(1.0) } else { 1.0 };
            let centre = |at: usize| (at as f32 + 0.5) * step + -step * shifts[axis];
            (0..to).map(|at| self.span(centre(at), width, from)).collect()
        })
    }

    fn span(&self, centre: f32, width: f32, len: usize) -> Span {
        if !(0.0..=len as f32).contains(&centre) {
            return Span::new();
        }
        let reach = self.radius * width;
        let [first, last] = [(centre - reach - 0.5).ceil(), centre + reach - 0.5]
            .map(|it| (it as usize).min(len - 1));
        let weigh = |pixel: usize| {
            let distance = ((pixel as f32 + 0.5 - centre) * width.recip()).abs();
            (pixel, if distance < self.radius { (self.weight)(distance) } else { 0.0 })
        };
        let mut span = Span::from_iter((first..=last).map(weigh));
        let total: f32 = span.iter().map(|(_, weight)| weight).sum();
        let factor = if total.abs() >= 1e3 * f32::MIN_POSITIVE { total.recip() } else { 0.0 };
        span.iter_mut().for_each(|(_, weight)| *weight *= factor);
        span
    }
}

fn resample(context: &Context, [rows, columns]: &[Vec<Span>; 2]) -> Result<Tensor> {
    let images = cast(context, context.input(0).clone(), DType::F32)?;
    let [batch, height, width, channels] = args::dims(&images, "the images")?;
    let mut output = context
        .zeros(DType::F32, args::joined(&[&[batch, rows.len(), columns.len(), channels]])?)?;
    if output.is_empty() {
        return Ok(output);
    }
    let images = images.as_slice::<f32>()?;
    let add = |sums: &mut [f32], source: &[f32], span: &Span| {
        for &(pixel, weight) in span {
            let terms = &source[pixel * sums.len()..];
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
        }
    };
    let line_len = columns.len() * channels;
    context.pool().for_each_chunk(output.as_mut_slice::<f32>()?, line_len * 16, |start, lines| {
        let mut mixed = vec![0.0; width * channels];
        for (line, index) in lines.chunks_mut(line_len).zip(start / line_len..) {
            mixed.fill(0.0);
            add(
                &mut mixed,
                &images[index / rows.len() * height * width * channels..],
                &rows[index % rows.len()],
            );
            line.chunks_mut(channels)
                .zip(columns)
                .for_each(|(pixel, span)| add(pixel, &mixed, span));
        }
    });
    Ok(output)
}
