//! The maximum or the mean of each window, and their gradients. Padding counts for neither.

use rondel_device::Pool;
use rondel_tensor::Element;

use super::sliding::Sliding;
use super::window::Window;
use crate::math::reduce::Fold;
use crate::support::number::{Number, Real, as_doubles, floats, numbers, typed, vectorize};
use crate::support::prelude::*;
use crate::support::{pieces, rows_piece};

pub(super) fn define(ops: &mut Registry) {
    let attrs = |format| {
        format!(
            "ksize: list(int), strides: list(int), padding: string, data_format: string = '{format}'"
        )
    };
    let planar = attrs("NHWC");
    let solid = attrs("NDHWC");
    let explicit = format!("{planar}, explicit_paddings: list(int) = []");
    let fed = "padding: string, data_format: string = 'NHWC'";
    let mut define = |head: &str, attrs: &str, types: &str, make: fn(&KernelSpec) -> Made| {
        ops.define(&format!("{head} -> (output: T) {{ {attrs}, T: type{types} }}"), make);
    };
    let single = " = float32";
    let original = "orig_input: T, orig_output: T, grad: T";
    define("MaxPool(input: T)", &explicit, single, max);
    define("MaxPoolV2(input: T, ksize: int32, strides: int32)", fed, single, max);
    define("MaxPool3D(input: T)", &solid, "", max);
    define(&format!("MaxPoolGrad({original})"), &explicit, single, max_gradient);
    define(
        &format!("MaxPoolGradV2({original}, ksize: int32, strides: int32)"),
        fed,
        single,
        max_gradient,
    );
    let head = "MaxPool3DGrad(orig_input: TInput, orig_output: TInput, grad: T)";
    define(head, &solid, " = float32, TInput: type = float32", max_gradient);
    for (form, attrs) in [("", &planar), ("3D", &solid)] {
        define(
            &format!("AvgPool{form}({}: T)", if form.is_empty() { "value" } else { "input" }),
            attrs,
            "",
            mean,
        );
        define(
            &format!("AvgPool{form}Grad(orig_input_shape: int32, grad: T)"),
            attrs,
            "",
            mean_gradient,
        );
    }
}

struct Pooling {
    sliding: Sliding,
    /// The window's sizes, unless they and the strides are the last two inputs.
    taps: Option<[usize; 3]>,
}

impl Pooling {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let sliding = Sliding::new(spec, if spec.node().op().contains("3D") { 3 } else { 2 })?;
        let fed = spec.node().op().ends_with("V2");
        Ok(Self {
            sliding,
            taps: (!fed)
                .then(|| sliding.spatial("ksize", &spec.attr::<Vec<i64>>("ksize")?))
                .transpose()?,
        })
    }

    fn over(&self, context: &Context, dims: &[usize]) -> Result<Window> {
        let Some(taps) = self.taps else {
            let fed = |back, what| {
                self.sliding
                    .spatial(what, &args::ints(context.input(context.input_count() - back), what)?)
            };
            let mut sliding = self.sliding;
            sliding.strides = fed(1, "strides")?;
            return sliding.over(dims, &fed(2, "ksize")?);
        };
        ensure!(
            self.sliding.pads_less_than(taps),
            InvalidArgument,
            "each padding must be smaller than the window"
        );
        self.sliding.over(dims, &taps)
    }

    /// A kernel that folds the pixels under each window, then finishes each result given their
    /// number.
    fn forward<T: Number>(
        self,
        start: T,
        fold: impl Fn(T, T) -> T + Send + Sync + 'static,
        finish: Option<fn(&mut [T], usize)>,
    ) -> Made {
        single(move |context| {
            let x = self.sliding.format.read(context, 0)?;
            let window = self.over(context, x.dims())?;
            let x = x.as_slice::<T>()?;
            let channels = window.channels;
            let mut output = context.allocate(T::DTYPE, window.output_shape(channels)?)?;
            pieces(
                context.pool(),
                output.as_mut_slice()?,
                rows_piece(channels, window.taps() / 2),
                &|first, y| {
                    let first = first / channels;
                    vectorize::<T>(
                        #[inline(always)]
                        || window.fold(x, first, y, start, &fold),
                    );
                    if let Some(finish) = finish {
                        window.spans(first, y.len() / channels, |at, position, len| {
                            finish(
                                &mut y[at * channels..][..len * channels],
                                window.taps_inside(position),
                            );
                        });
                    }
                },
            );
            self.sliding.format.restore(context, output)
        })
    }

    /// The window over an input of `shape`, the output's gradient from input `index`, and zeros for
    /// the input's.
    fn backward(
        &self,
        context: &Context,
        shape: Shape,
        index: usize,
    ) -> Result<(Window, Tensor, Tensor)> {
        let window = self.over(context, &shape)?;
        let dy = self.sliding.format.read(context, index)?;
        args::expect_shape(&dy, "the output's gradient", &window.output_shape(window.channels)?)?;
        let dx = context.zeros(dy.dtype(), shape)?;
        Ok((window, dy, dx))
    }
}

fn max(spec: &KernelSpec) -> Made {
    if let Ok([1, 1, 1, size @ (2..)]) = spec.attr::<Vec<i64>>("ksize").as_deref()
        && spec.attr("data_format") == Ok("NHWC")
    {
        return max_of_channels(spec, *size as usize);
    }
    let pooling = Pooling::new(spec)?;
    typed!(spec, spec.attr("T")?, T:
        f32 | f64 => pooling.forward(T::MIN, |max: T, x| if x > max || x.is_nan() { x } else { max }, None),
        i32 | i64 | u64 => pooling.forward(T::MIN, T::max, None),
    )
}

/// The maximum of each `size` neighbouring channels.
fn max_of_channels(spec: &KernelSpec, size: usize) -> Made {
    let apart = spec.attr::<Vec<i64>>("strides")? == [1, 1, 1, size as i64];
    ensure!(apart, Unimplemented, "a window along the channels must move by its own size");
    let padded = spec
        .attr::<Vec<i64>>("explicit_paddings")
        .is_ok_and(|pads| pads.iter().any(|&pad| pad != 0));
    ensure!(!padded, InvalidArgument, "a window along the channels takes no padding");
    ensure!(
        spec.attr("padding") != Ok("EXPLICIT"),
        Unimplemented,
        "a window along the channels needs SAME or VALID"
    );
    numbers!(spec, T => single(move |context| {
        let x = context.take_input(0);
        let [batch, height, width, channels] = args::dims(&x, "the input")?;
        ensure!(channels % size == 0, Unimplemented, "a window of {size} must divide the {channels} channels");
        let rows = x.len() / size;
        let shape = [batch, height, width, channels / size];
        Fold::<T>::max(T::DTYPE).apply(context, x.reshape([rows, size])?, &[false, true], shape.into())
    }))
}

fn mean(spec: &KernelSpec) -> Made {
    floats!(spec, T => {
        let divide = |sums: &mut [T], count| sums.iter_mut().for_each(|sum| *sum /= count as T);
        Pooling::new(spec)?.forward(0.0, |sum: T, x| sum + x, Some(divide))
    })
}

/// Calls `spread` with each output pixel's position and gradient, and the part of `dx` from some
/// start that its window lies in.
fn each_output<T: Real>(
    pool: &Pool,
    window: &Window,
    dy: &[T],
    dx: &mut [T],
    spread: impl Fn([usize; 4], &[T], usize, &mut [T]) + Sync,
) {
    let channels = window.channels;
    let outputs = window.outputs();
    let item = window.inputs() * channels;
    pieces(pool, if dy.is_empty() { &mut [] } else { dx }, rows_piece(item, 4), &|start, dx| {
        let first = start / item * outputs;
        window.each_pixel(first, dx.len() / item * outputs, |at, position| {
            spread(position, &dy[(first + at) * channels..][..channels], start, dx);
        });
    });
}

fn max_gradient(spec: &KernelSpec) -> Made {
    let pooling = Pooling::new(spec)?;
    if spec.attr::<DType>("T")?.is_integer() {
        as_doubles(spec, max_gradient_of::<f64>(pooling))
    } else {
        floats!(spec, T => max_gradient_of::<T>(pooling))
    }
}

fn max_gradient_of<T: Real>(pooling: Pooling) -> Made {
    single(move |context| {
        let x = pooling.sliding.format.read(context, 0)?;
        args::expect_shape(context.input(1), "the original output", context.input(2).dims())?;
        let (window, dy, mut dx) = pooling.backward(context, x.shape().clone(), 2)?;
        route_to_maxima::<T>(
            context.pool(),
            &window,
            x.as_slice()?,
            dy.as_slice()?,
            dx.as_mut_slice()?,
        );
        pooling.sliding.format.restore(context, dx)
    })
}

/// Of equal maxima, the first gets the gradient.
fn route_to_maxima<T: Real>(pool: &Pool, window: &Window, x: &[T], dy: &[T], dx: &mut [T]) {
    each_output(pool, window, dy, dx, |position, dy, start, dx| {
        let mut sources = smallvec::SmallVec::<[usize; 32]>::new();
        window.each_tap(position, |_, pixel| sources.push(pixel * window.channels));
        for (channel, &dy) in dy.iter().enumerate() {
            let sources = sources.iter().map(|source| (source + channel, x[source + channel]));
            let best = sources
                .reduce(|best, next| std::hint::select_unpredictable(next.1 > best.1, next, best));
            if let Some((at, _)) = best {
                dx[at - start] += dy;
            }
        }
    });
}

fn mean_gradient(spec: &KernelSpec) -> Made {
    let pooling = Pooling::new(spec)?;
    floats!(spec, T => single(move |context| {
            let mut shape = args::shape(context.input(0))?;
            pooling.sliding.format.reorder(&mut shape);
            let (window, dy, mut dx) = pooling.backward(context, shape, 1)?;
            each_output::<T>(context.pool(), &window, dy.as_slice()?, dx.as_mut_slice()?, |position, dy, start, dx| {
                let share = (window.taps_inside(position) as T).recip();
                window.each_tap(position, |_, pixel| {
                    for (dx, dy) in dx[pixel * dy.len() - start..].iter_mut().zip(dy) {
    *dx += dy * share;
    }
                });
            });
            pooling.sliding.format.restore(context, dx)
        }))
}
