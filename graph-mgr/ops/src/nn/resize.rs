//! Resizing images, and its gradients.
//!
//! Every method is linear and works on one axis at a time: an output takes a few weighted inputs.
//! The gradient sends the same weights the other way.

use crate::array::gather::gather;
use crate::support::cast::cast;
use crate::support::prelude::*;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Nearest,
    Bilinear,
    Bicubic,
}

#[derive(Clone, Copy)]
struct Resize {
    method: Method,
    align_corners: bool,
    half_pixel_centers: bool,
}

pub(super) fn define(ops: &mut Registry) {
    let attrs = "{ T: type, align_corners: bool = false, half_pixel_centers: bool = false }";
    let weighted = "grads: float32, original_image: T";
    for (name, method, result, gradient) in [
        ("NearestNeighbor", Method::Nearest, "T", "grads: T, size: int32"),
        ("Bilinear", Method::Bilinear, "float32", weighted),
        ("Bicubic", Method::Bicubic, "float32", weighted),
    ] {
        let forward =
            format!("Resize{name}(images: T, size: int32) -> (resized_images: {result}) {attrs}");
        for (signature, backward) in [
            (forward, false),
            (format!("Resize{name}Grad({gradient}) -> (output: T) {attrs}"), true),
        ] {
            ops.define(&signature, move |spec| {
                let align_corners = spec.attr("align_corners")?;
                let half_pixel_centers = spec.attr("half_pixel_centers")?;
                ensure!(
                    !(align_corners && half_pixel_centers),
                    InvalidArgument,
                    "align_corners excludes half_pixel_centers"
                );
                let resize = Resize { method, align_corners, half_pixel_centers };
                let dtype = spec.node().output_types()[0];
                single(move |context| {
                    resize.run(context, backward).and_then(|resized| cast(context, resized, dtype))
                })
            });
        }
    }
}

impl Resize {
    fn run(&self, context: &mut Context, backward: bool) -> Result<Tensor> {
        let mut x = context.take_input(0);
        let [batch, height, width, channels] = args::dims(&x, "the images")?;
        let sizes = match context.input(1) {
            original if backward && self.method != Method::Nearest => {
                args::dims::<4>(original, "the image")?[1..3].into()
            }
            sizes => Shape::from_signed(&args::per_axis(sizes, "the size", 2)?)?,
        };
        let shape = args::joined(&[&[batch], &sizes, &[channels]])?;
        // These are the sizes that TensorFlow does not let be zero.
        let needed: &[usize] = match (backward, self.method) {
            (false, _) => &[height, width, channels],
            (true, Method::Nearest) => &[],
            (true, _) => &[height, width],
        };
        let fits = !sizes.contains(&0) && !needed.contains(&0);
        ensure!(fits, InvalidArgument, "cannot resize {} to {shape}", x.shape());
        if x.is_empty() {
            return context.zeros(x.dtype(), shape);
        }
        for axis in [2, 1] {
            let [_, from, inner] = args::around(x.dims(), axis);
            let to = sizes[axis - 1];
            let mut shape = x.shape().clone();
            shape[axis] = to;
            if self.method == Method::Nearest && !backward {
                let sources = &mut (0..to).map(|at| self.taps(at, from, to)[0].0 as i64);
                x = gather(
                    context,
                    &x,
                    &args::int_tensor(context, DType::I64, [to].into(), sources)?,
                    Some(axis),
                    0,
                )?;
                continue;
            }
            let input = cast(context, x, DType::F32)?;
            let mut output = context.zeros(DType::F32, shape)?;
            let sources = input.as_slice::<f32>()?;
            let targets = output.as_mut_slice::<f32>()?;
            for (sources, targets) in
                sources.chunks_exact(from * inner).zip(targets.chunks_exact_mut(to * inner))
            {
                let (original, resized) = if backward { (to, from) } else { (from, to) };
                for at in 0..resized {
                    for (tap, weight) in
                        self.taps(at, original, resized).into_iter().filter(|tap| tap.1 != 0.0)
                    {
                        let (source, target) = if backward { (at, tap) } else { (tap, at) };
                        let pairs = targets[target * inner..][..inner]
                            .iter_mut()
                            .zip(&sources[source * inner..]);
                        for (sum, term) in pairs {
                            *sum += weight * term;
                        }
                    }
                }
            }
            x = output;
        }
        Ok(x)
    }

    /// The inputs of output `at` with their weights, of which the unused are zero.
    fn taps(&self, at: usize, from: usize, to: usize) -> [(usize, f32); 4] {
        let ends = usize::from(self.align_corners && to > 1);
        let scale = (from - ends) as f32 / (to - ends) as f32;
        let half = if self.half_pixel_centers { 0.5 } else { 0.0 };
        let centre = (at as f32 + half) * scale;
        let floor = (centre - half).floor();
        let inside = |index: f32| (index as usize).min(from - 1);
        let t = centre - half - floor;
        match self.method {
            Method::Nearest => [1.0, 0.0, 0.0, 0.0].map(|weight| {
                (inside(if self.align_corners { centre.round() } else { centre }), weight)
            }),
            Method::Bilinear => {
                [(inside(floor), 1.0 - t), (inside(floor + 1.0), t), (0, 0.0), (0, 0.0)]
            }
            Method::Bicubic => {
                // Keys' kernel, which TensorFlow tabulates at 1024 points. The newer mode leaves
                // out what lies outside.
                let t = (t * 1024.0).round_ties_even() / 1024.0;
                let a = if self.half_pixel_centers { -0.5 } else { -0.75 };
                let taps = [-1.0f32, 0.0, 1.0, 2.0].map(|step| {
                    let x = (t - step).abs();
                    let index = floor + step;
                    let weight = if x <= 1.0 {
                        ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0
                    } else {
                        a * (((x - 5.0) * x + 8.0) * x - 4.0)
                    };
                    (
                        inside(index),
                        if self.half_pixel_centers && inside(index) as f32 != index {
                            0.0
                        } else {
                            weight
                        },
                    )
                });
                let total: f32 = taps.iter().map(|tap| tap.1).sum();
                taps.map(|(index, weight)| (index, weight / total))
            }
        }
    }
}
