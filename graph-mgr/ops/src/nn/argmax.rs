//! Windows whose maximum is wanted with its place: pooling with argmax, and morphological dilation.

use super::sliding::Sliding;
use super::window::Window;
use crate::support::args::Ints;
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "MaxPoolWithArgmax(input: T) -> (output: T, argmax: Targmax) { ksize: list(int), \
         strides: list(int), Targmax: type = int64, padding: string, \
         include_batch_in_index: bool = false, T: type }",
        |spec| {
            let pooling = Pooling::new(spec)?;
            let index = spec.attr("Targmax")?;
            several(move |context| {
                let x = context.input(0);
                let window = pooling.over(x)?;
                let maxima = maxima(context, &window, None)?;
                let shape = window.output_shape(window.channels)?;
                let period =
                    if pooling.counts_batch { x.len() } else { window.inputs() * window.channels };
                let mut places = maxima.iter().map(|maximum| (maximum.element % period) as i64);
                let places = args::int_tensor(context, index, shape.clone(), &mut places)?;
                Ok([values_of(context, shape, &maxima)?, places])
            })
        },
    );
    ops.define(
        "MaxPoolGradWithArgmax(input: T, grad: T, argmax: Targmax) -> (output: T) \
         { ksize: list(int), strides: list(int), padding: string, \
         include_batch_in_index: bool = false, Targmax: type, T: type }",
        |spec| {
            let pooling = Pooling::new(spec)?;
            single(move |context| pooling.gradient(context))
        },
    );

    ops.define(
        "Dilation2D(input: T, filter: T) -> (output: T) { T: type, strides: list(int), \
         rates: list(int), padding: string }",
        |spec| {
            let sliding = dilating(spec)?;
            single(move |context| {
                let (window, maxima) = dilate(context, &sliding)?;
                values_of(context, window.output_shape(window.channels)?, &maxima)
            })
        },
    );
    for (signature, input) in [
        (
            "Dilation2DBackpropInput(input: T, filter: T, out_backprop: T) -> (in_backprop: T) \
         { T: type, strides: list(int), rates: list(int), padding: string }",
            0,
        ),
        (
            "Dilation2DBackpropFilter(input: T, filter: T, out_backprop: T) \
         -> (filter_backprop: T) { T: type, strides: list(int), rates: list(int), \
         padding: string }",
            1,
        ),
    ] {
        ops.define(signature, move |spec| {
            let sliding = dilating(spec)?;
            single(move |context| {
                let (window, maxima) = dilate(context, &sliding)?;
                let shape = window.output_shape(window.channels)?;
                args::expect_shape(context.input(2), "the output's gradient", &shape)?;
                let places = maxima.iter().map(|it| [it.element, it.weight][input]);
                route(context, context.input(input), context.input(2), places)
            })
        });
    }
}

#[derive(Clone, Copy, Default)]
struct Maximum {
    value: f64,
    /// Its place in the input, and in the filter.
    element: usize,
    weight: usize,
}

/// The first maximum of each window and channel of input 0, to which `filter` is added.
fn maxima(context: &Context, window: &Window, filter: Option<&[f64]>) -> Result<Vec<Maximum>> {
    let x = values::read::<f64>(context, context.input(0))?;
    let channels = window.channels;
    let mut maxima = values::zeros::<Maximum>(context, &window.output_shape(channels)?)?;
    if maxima.is_empty() {
        return Ok(maxima);
    }
    ensure!(!x.is_empty(), InvalidArgument, "an empty input has no maxima");
    window.each_pixel(0, maxima.len() / channels, |at, position| {
        for (channel, best) in maxima[at * channels..][..channels].iter_mut().enumerate() {
            let mut found = None::<Maximum>;
            window.each_tap(position, |tap, pixel| {
                let element = pixel * channels + channel;
                let weight = tap * channels + channel;
                let value = x[element] + filter.map_or(0.0, |filter| filter[weight]);
                if found.is_none_or(|best| value > best.value) {
                    found = Some(Maximum { value, element, weight });
                }
            });
            *best = found.unwrap_or(Maximum { value: f32::MIN.into(), ..*best });
        }
    });
    Ok(maxima)
}

fn values_of(context: &Context, shape: Shape, maxima: &[Maximum]) -> Result<Tensor> {
    let values = Vec::from_iter(maxima.iter().map(|maximum| maximum.value));
    values::tensor_as(context, context.input(0).dtype(), shape, &values)
}

/// A tensor like `target`, to whose `places` the gradient's elements are added.
fn route(
    context: &Context,
    target: &Tensor,
    gradient: &Tensor,
    places: impl Iterator<Item = usize>,
) -> Result<Tensor> {
    let mut sums = vec![0.0; target.len()];
    for (place, term) in places.zip(values::read::<f64>(context, gradient)?) {
        let outside = || status!(InvalidArgument, "the index {place} lies outside the input");
        *sums.get_mut(place).ok_or_else(outside)? += term;
    }
    values::tensor_as(context, target.dtype(), target.shape(), &sums)
}

struct Pooling {
    sliding: Sliding,
    taps: [usize; 3],
    /// Whether places are counted from the start of the batch, and not of each image.
    counts_batch: bool,
}

impl Pooling {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let sliding = Sliding::new(spec, 2)?;
        let taps = sliding.spatial("ksize", &spec.attr::<Vec<i64>>("ksize")?)?;
        Ok(Self { sliding, taps, counts_batch: spec.attr("include_batch_in_index")? })
    }

    fn over(&self, x: &Tensor) -> Result<Window> {
        self.sliding.over(x.dims(), &self.taps)
    }

    fn gradient(&self, context: &Context) -> Result<Tensor> {
        let window = self.over(context.input(0))?;
        let shape = window.output_shape(window.channels)?;
        args::expect_shape(context.input(1), "the gradient", &shape)?;
        args::expect_shape(context.input(2), "argmax", &shape)?;
        let argmax = Ints::of(context.input(2))?;
        let places = argmax.iter().enumerate().map(|(at, place)| {
            let image =
                if self.counts_batch { 0 } else { at / (window.outputs() * window.channels) };
            (place as usize).saturating_add(image * window.inputs() * window.channels)
        });
        route(context, context.input(0), context.input(1), places)
    }
}

fn dilating(spec: &KernelSpec) -> Result<Sliding> {
    let mut sliding = Sliding::new(spec, 2)?;
    sliding.dilations = sliding.spatial("rates", &spec.attr::<Vec<i64>>("rates")?)?;
    Ok(sliding)
}

fn dilate(context: &Context, sliding: &Sliding) -> Result<(Window, Vec<Maximum>)> {
    let [height, width, channels] = args::dims(context.input(1), "the filter")?;
    let window = sliding.over(context.input(0).dims(), &[1, height, width])?;
    ensure!(channels == window.channels, InvalidArgument, "the filter must have the input's depth");
    let filter = values::read(context, context.input(1))?;
    let maxima = maxima(context, &window, Some(&filter))?;
    Ok((window, maxima))
}
