//! Drawing a crop that shows enough of some object. It draws TensorFlow's numbers, in its order.

use rondel_ops::support::philox::{below, unit_f32};
use rondel_ops::support::prelude::*;
use rondel_ops::support::source::Source;

const MAX_ATTEMPTS: usize = 1 << 16;

pub fn define(ops: &mut Registry) {
    for signature in [
        "stateful SampleDistortedBoundingBox(image_size: T, bounding_boxes: float32) \
             -> (begin: T, size: T, bboxes: float32) { T: type, seed: int = 0, seed2: int = 0, \
             min_object_covered: float = 0.1, aspect_ratio_range: list(float) = [0.75, 1.33], \
             area_range: list(float) = [0.05, 1], max_attempts: int = 100, \
             use_image_if_no_bounding_boxes: bool = false }",
        "stateful SampleDistortedBoundingBoxV2(image_size: T, bounding_boxes: float32, \
             min_object_covered: float32) -> (begin: T, size: T, bboxes: float32) { T: type, \
             seed: int = 0, seed2: int = 0, aspect_ratio_range: list(float) = [0.75, 1.33], \
             area_range: list(float) = [0.05, 1], max_attempts: int = 100, \
             use_image_if_no_bounding_boxes: bool = false }",
        "StatelessSampleDistortedBoundingBox(image_size: T, bounding_boxes: float32, \
             min_object_covered: float32, seed: Tseed) -> (begin: T, size: T, bboxes: float32) \
             { T: type, Tseed: type, aspect_ratio_range: list(float) = [0.75, 1.33], \
             area_range: list(float) = [0.05, 1], max_attempts: int = 100, \
             use_image_if_no_bounding_boxes: bool = false }",
    ] {
        ops.define(signature, |spec| {
            let sampler = Sampler::new(spec)?;
            several(move |context| sampler.sample(context))
        });
    }
}

/// Its top, left, bottom and right edges, in pixels.
type Rectangle = [i64; 4];

fn area([top, left, bottom, right]: Rectangle) -> f32 {
    (bottom - top).max(0) as f32 * (right - left).max(0) as f32
}

struct Sampler {
    source: Source,
    least_cover: Option<f32>,
    aspects: [f32; 2],
    areas: [f32; 2],
    attempts: usize,
    needs_boxes: bool,
}

impl Sampler {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let range = |name, most: f32| match spec.attr::<Vec<f32>>(name)?[..] {
            [low, high] if low.min(high) > 0.0 && low.max(high) <= most => Ok([low, high]),
            _ => bail!(InvalidArgument, "{name} must be two positive numbers, up to {most}"),
        };
        let attempts = spec.attr("max_attempts")?;
        ensure!(
            (1..=MAX_ATTEMPTS).contains(&attempts),
            InvalidArgument,
            "max_attempts must be from 1 to {MAX_ATTEMPTS}"
        );
        Ok(Self {
            source: Source::new(spec)?,
            least_cover: spec.attr("min_object_covered").ok(),
            aspects: range("aspect_ratio_range", f32::INFINITY)?,
            areas: range("area_range", 1.0)?,
            attempts,
            needs_boxes: !spec.attr("use_image_if_no_bounding_boxes")?,
        })
    }

    fn sample(&self, context: &Context) -> Result<[Tensor; 3]> {
        let size = args::per_axis(context.input(0), "image_size", 3)?;
        let [height, width] = [size[0], size[1]];
        ensure!(
            [height, width].iter().all(|it| (1..1 << 31).contains(it)),
            InvalidArgument,
            "{size:?} is no image's size"
        );
        let least_cover = self
            .least_cover
            .map_or_else(|| values::scalar(context, 2, "min_object_covered"), Ok)?;
        let edges = context.input(1).as_slice::<f32>()?;
        let [_, _, 4] = args::dims(context.input(1), "the boxes")? else {
            bail!(InvalidArgument, "a box must have four edges")
        };
        ensure!(
            edges.iter().all(|it| (0.0..=1.0).contains(it)),
            InvalidArgument,
            "the boxes' edges must be from 0 to 1"
        );
        ensure!(!(edges.is_empty() && self.needs_boxes), InvalidArgument, "there are no boxes");
        let whole = [0, 0, height, width];
        let sides = [height, width, height, width].map(|side| side as f32);
        let in_pixels = |edges: &[f32; 4]| std::array::from_fn(|at| (edges[at] * sides[at]) as i64);
        let mut objects = Vec::<Rectangle>::from_iter(edges.as_chunks().0.iter().map(in_pixels));
        objects.extend(edges.is_empty().then_some(whole));

        let shows_enough = |crop: &Rectangle| {
            objects.iter().any(|&object| {
                let shared = std::array::from_fn(|at| {
                    if at < 2 { crop[at].max(object[at]) } else { crop[at].min(object[at]) }
                });
                area(object) >= 1.0 && area(shared) / area(object) >= least_cover
            })
        };
        let mut next = self.source.take(context, self.attempts)?.words();
        let mut crops = (0..self.attempts).filter_map(|_| self.draw(height, width, &mut next));
        let crop @ [top, left, bottom, right] = crops.find(shows_enough).unwrap_or(whole);
        let dtype = context.input(0).dtype();
        let fractions: [f32; 4] = std::array::from_fn(|at| crop[at] as f32 / sides[at]);
        Ok([
            values::tensor_as(context, dtype, [3], &[top, left, 0])?,
            values::tensor_as(context, dtype, [3], &[bottom - top, right - left, -1])?,
            values::tensor(context, [1, 1, 4], &fractions)?,
        ])
    }

    fn draw(
        &self,
        image_height: i64,
        image_width: i64,
        next: &mut impl FnMut() -> u32,
    ) -> Option<Rectangle> {
        let aspect = unit_f32(next()) * (self.aspects[1] - self.aspects[0]) + self.aspects[0];
        let [least, most] =
            self.areas.map(|share| share * image_width as f32 * image_height as f32);
        let round = |value: f32| i64::from(value.round_ties_even() as i32);
        let width_at = |height: i64| round(height as f32 * aspect);
        let area_at = |height: i64| (height * width_at(height)) as f32;
        let mut pick = |count: i64| if count > 0 { below(count as u32, next).into() } else { 0i64 };

        let mut highest = round((most / aspect).sqrt());
        if width_at(highest) > image_width {
            highest = i64::from(((image_width as f64 + 0.5 - 1e-7) / f64::from(aspect)) as i32);
            highest -= i64::from(width_at(highest) > image_width);
        }
        highest = highest.min(image_height);
        let mut height = round((least / aspect).sqrt()).min(highest);
        if height < highest {
            height += pick(highest - height + 1);
        }
        height += i64::from(area_at(height) < least);
        height -= i64::from(area_at(height) > most);
        let width = width_at(height);
        let fits = (1..=image_height).contains(&height) && (1..=image_width).contains(&width);
        if !fits || !(least..=most).contains(&area_at(height)) {
            return None;
        }
        let top = pick(image_height - height);
        let left = pick(image_width - width);
        Some([top, left, top + height, left + width])
    }
}
