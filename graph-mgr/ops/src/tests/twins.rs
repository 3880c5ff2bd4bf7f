//! The fast kernels against their definitions, at sizes that take all their paths.

use proptest::prelude::*;
use rondel_device::Client;
use rondel_graph::Attrs;

use super::{OPS, noise};
use crate::support::prelude::*;

/// Runs an op on one thread, and then three times on three, by when its weights are packed.
fn run_always(op: &str, attrs: &Attrs, inputs: &[Tensor]) -> Tensor {
    let [one, three] = [1, 3].map(|threads| Client::builder().threads(threads).build().unwrap());
    let on = |client: &Client| OPS.evaluate(&client.devices()[0], op, attrs.clone(), inputs.into());
    let first = on(&one).unwrap().remove(0);
    for _ in 0..3 {
        assert!(on(&three).unwrap()[0] == first, "{op} gave other bits");
    }
    first
}

/// Multiples of a quarter, whose sums of products are exact in any order.
fn quarters(shape: impl Into<Shape>) -> Tensor {
    let mut tensor = noise(shape);
    for value in tensor.as_mut_slice::<f32>().unwrap() {
        *value = (*value * 4.0).round() / 4.0;
    }
    tensor
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    input: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    margins: [usize; 2],
}

impl Axis {
    fn output(self) -> Option<usize> {
        let room = self.input + self.margins[0] + self.margins[1];
        Some(room.checked_sub((self.taps - 1) * self.dilation + 1)? / self.stride + 1)
    }

    fn source(self, position: usize, tap: usize) -> Option<usize> {
        let place = position * self.stride + tap * self.dilation;
        place.checked_sub(self.margins[0]).filter(|&place| place < self.input)
    }
}

fn axis() -> impl Strategy<Value = Axis> {
    let margin = || prop_oneof![9 => 0..3usize, 1 => Just(25)];
    let axis = (1..12usize, 1..5usize, 1..3usize, 1..3usize, [margin(), margin()]).prop_map(
        |(input, taps, stride, dilation, margins)| Axis { input, taps, stride, dilation, margins },
    );
    axis.prop_filter("the window must fit", |axis| axis.output().is_some())
}

fn winograd_axis() -> impl Strategy<Value = Axis> {
    let axis = |(input, margins)| Axis { input, taps: 3, stride: 1, dilation: 1, margins };
    (6..12usize, [0..3usize, 0..3usize]).prop_map(axis)
}

fn check_convolution(batch: usize, axes: [Axis; 2], [groups, depth, width]: [usize; 3]) {
    let [down, along] = axes;
    let [rows, columns] = axes.map(|axis| axis.output().unwrap());
    let filters = groups * width;
    let x = quarters([batch, down.input, along.input, groups * depth]);
    let filter = quarters([down.taps, along.taps, depth, filters]);
    let list = |of: fn(Axis) -> usize| vec![1, of(down), of(along), 1];
    let attrs = Attrs::new()
        .with("strides", list(|axis| axis.stride))
        .with("dilations", list(|axis| axis.dilation))
        .with("padding", "EXPLICIT")
        .with("explicit_paddings", [[0; 2], down.margins, along.margins, [0; 2]].concat());
    let found = run_always("Conv2D", &attrs, &[x.clone(), filter.clone()]);
    assert_eq!(found.dims(), [batch, rows, columns, filters]);

    let [x, filter, found] = [&x, &filter, &found].map(|it| it.as_slice::<f32>().unwrap());
    // One element in seven is enough, and all channels get their turn.
    for at in (0..found.len()).step_by(7) {
        let [pixel, channel] = [at / filters, at % filters];
        let mut sum = 0.0;
        for tap in 0..down.taps * along.taps {
            let y = down.source(pixel / columns % rows, tap / along.taps);
            let Some((y, z)) = y.zip(along.source(pixel % columns, tap % along.taps)) else {
                continue;
            };
            let source = (pixel / columns / rows * down.input + y) * along.input + z;
            for inner in 0..depth {
                sum += x[(source * groups + channel / width) * depth + inner]
                    * filter[(tap * depth + inner) * filters + channel];
            }
        }
        assert_eq!(found[at], sum, "at {at}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]
    #[test]
    fn convolutions_equal_their_definition(
        batch in 1..3usize, axes in [axis(), axis()], channels in [1..3usize, 1..30usize, 1..80usize],
    ) {
        check_convolution(batch, axes, channels);
    }

    #[test]
    fn depthwise_convolutions_equal_their_definition(
        batch in 1..3usize, axes in [axis(), axis()], groups in 2..110usize, width in 1..3usize,
    ) {
        check_convolution(batch, axes, [groups, 1, width]);
    }

    #[test]
    fn winograd_equals_the_definition(
        batch in 2..4usize, axes in [winograd_axis(), winograd_axis()], depth in 32..50usize, width in 32..70usize,
    ) {
        check_convolution(batch, axes, [1, depth, width]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4))]
    #[test]
    fn copies_in_parallel_equal_their_definition([a, b, c] in [1..3usize, 90..120usize, 300..400usize]) {
        let x = noise([a, b, c]);
        let values = x.as_slice::<f32>().unwrap();
        let at = |[i, j, k]: [usize; 3]| values[(i * b + j) * c + k];
        let check = |op, other: Vec<Tensor>, expected: &dyn Fn([usize; 3]) -> f32| {
            let found = run_always(op, &Attrs::new(), &[vec![x.clone()], other].concat());
            let [_, rows, columns] = found.dims().try_into().unwrap();
            let mut values = found.as_slice::<f32>().unwrap().iter().enumerate();
            values.all(|(at, &value)| value == expected([at / columns / rows, at / columns % rows, at % columns]))
        };
        prop_assert!(check("Transpose", vec![[1, 0, 2].into()], &|[j, i, k]| at([i, j, k])));
        let backwards = Tensor::vector(&Vec::from_iter((0..b as i32).rev()));
        prop_assert!(check("GatherV2", vec![backwards, 1.into()], &|[i, j, k]| at([i, b - 1 - j, k])));
        let margins = Tensor::from_slice([3, 2], &[0, 0, 70, 1, 0, 2]).unwrap();
        let padded = |[i, j, k]: [usize; 3]| if (70..70 + b).contains(&j) && k < c { at([i, j - 70, k]) } else { 0.0 };
        prop_assert!(check("Pad", vec![margins], &padded));
    }
}

#[test]
fn winograd_takes_a_large_image_in_rounds() {
    let axis = |input| Axis { input, taps: 3, stride: 1, dilation: 1, margins: [1, 1] };
    check_convolution(3, [axis(41), axis(37)], [1, 32, 33]);
}

#[test]
fn weights_are_packed_at_their_second_use_and_until_they_are_written() {
    let client = Client::builder().threads(1).build().unwrap();
    let device = &client.devices()[0];
    let mut weights = quarters([64, 64]);
    let ones = Tensor::from_slice([1, 64], &[1f32; 64]).unwrap();
    for value in [1.0f32, 2.0] {
        weights.as_mut_slice().unwrap().fill(value);
        for copies in [0, 1, 1] {
            let product =
                OPS.evaluate(device, "MatMul", Attrs::new(), vec![ones.clone(), weights.clone()]);
            assert_eq!(product.unwrap()[0].as_slice::<f32>().unwrap(), [64.0 * value; 64]);
            assert_eq!(device.memory_stats().bytes_in_use, copies * weights.byte_len());
        }
    }
}

#[test]
fn weights_are_not_packed_when_memory_is_short() {
    let client = Client::builder().threads(1).memory_limit(48 << 10).build().unwrap();
    let device = &client.devices()[0];
    let inputs = vec![noise([1, 64]), noise([64, 64])];
    for _ in 0..3 {
        OPS.evaluate(device, "MatMul", Attrs::new(), inputs.clone()).unwrap();
    }
    assert_eq!(device.memory_stats().bytes_in_use, 0);
}
