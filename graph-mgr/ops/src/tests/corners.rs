//! Rare arguments, with the answers of TensorFlow 2.22. `tests/conformance/corners.py` draws more
//! of them.

use super::*;

fn ints(shape: impl Into<Shape>, values: &[i32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

fn refusal(op: &str, attrs: Attrs, inputs: Vec<Tensor>) -> Option<Code> {
    run_with(&Services::default(), op, attrs, inputs).err().map(|error| error.code())
}

#[test]
fn arguments_that_are_slightly_wrong_are_refused() {
    let none = Attrs::new;
    let image = || noise([1, 2, 2, 1]);
    let backwards_index = vec![noise([3]), [1].into(), [0].into(), [-1].into()];
    for (op, attrs, inputs) in [
        ("StridedSlice", none().with("shrink_axis_mask", 1), backwards_index),
        ("MirrorPad", none().with("mode", "REFLECT"), vec![noise([0]), ints([1, 2], &[0, 0])]),
        ("Sum", none(), vec![noise([3]), [0, -1].into()]),
        ("ReverseV2", none(), vec![noise([5, 3, 0]), [0, 0].into()]),
        (
            "StridedSliceGrad",
            none(),
            vec![[2].into(), [0].into(), [0].into(), [1].into(), noise([3])],
        ),
        ("ConcatV2", none(), vec![1.into(), 2.into(), 0.into()]),
        ("MatrixBandPart", none(), vec![noise([2, 2]), 3.into(), 0.into()]),
        ("Reverse", none(), vec![noise([2, 2]), [true].into()]),
        (
            "SpaceToBatch",
            none().with("block_size", 2),
            vec![noise([1, 2, 2]), ints([2, 2], &[0; 4])],
        ),
        ("ClipByValue", none(), vec![noise([2, 3]), noise([3]), noise([3])]),
        ("Select", none(), vec![true.into(), noise([2]), noise([3])]),
        ("BatchMatMul", none(), vec![noise([2, 3, 3]), noise([1, 3, 3])]),
        ("ResizeBilinear", none(), vec![noise([1, 2, 2, 0]), [2, 2].into()]),
        ("ResizeBilinearGrad", none(), vec![noise([1, 0, 2, 1]), image()]),
    ] {
        assert_eq!(refusal(op, attrs, inputs), Some(Code::InvalidArgument), "{op}");
    }
}

#[test]
fn inputs_without_elements_leave_the_background() {
    let no_diagonal = vec![noise([0]), 1.into(), (-1).into(), (-1).into(), 7.0f32.into()];
    assert_eq!(
        run("MatrixDiagV3", Attrs::new(), no_diagonal),
        Tensor::from_slice([1, 1], &[7.0f32]).unwrap()
    );
    let gradient =
        run("ResizeNearestNeighborGrad", Attrs::new(), vec![noise([1, 0, 2, 1]), [2, 2].into()]);
    assert_eq!(gradient, Tensor::zeros(DType::F32, [1, 2, 2, 1]).unwrap());
    assert_eq!(
        run("UnsortedSegmentSum", Attrs::new(), vec![noise([1, 0]), [5].into(), 2.into()]),
        noise([2, 0])
    );
}

#[test]
fn a_window_that_lacks_less_than_two_strides_gives_no_output() {
    let inputs = |taps| vec![noise([1, 2, 2, 1]), noise([taps, 1, 1, 1])];
    assert_eq!(run("Conv2D", sliding(2, "VALID"), inputs(5)), noise([1, 0, 1, 1]));
    assert_eq!(refusal("Conv2D", sliding(2, "VALID"), inputs(6)), Some(Code::InvalidArgument));
}

#[test]
fn a_band_of_diagonals_is_packed_as_it_is_aligned() {
    let matrix = ints([3, 3], &[1, 2, 0, 4, 5, 6, 0, 8, 9]);
    let band = Tensor::from([-1, 1]);
    for (align, packed) in [
        ("RIGHT_LEFT", [0, 2, 6, 1, 5, 9, 4, 8, 0]),
        ("LEFT_RIGHT", [2, 6, 0, 1, 5, 9, 0, 4, 8]),
        ("LEFT_LEFT", [2, 6, 0, 1, 5, 9, 4, 8, 0]),
    ] {
        let packed = ints([3, 3], &packed);
        let run = |op, inputs| run(op, Attrs::new().with("align", align), inputs);
        assert_eq!(run("MatrixDiagPartV3", vec![matrix.clone(), band.clone(), 0.into()]), packed);
        assert_eq!(
            run("MatrixSetDiagV3", vec![ints([3, 3], &[0; 9]), packed.clone(), band.clone()]),
            matrix
        );
        assert_eq!(
            run("MatrixDiagV3", vec![packed, band.clone(), (-1).into(), (-1).into(), 0.into()]),
            matrix
        );
    }
}

#[test]
fn sparse_indices_must_rise_unless_that_is_waived() {
    let inputs = || vec![[2, 0].into(), [3].into(), [7, 8].into(), 1.into()];
    assert_eq!(refusal("SparseToDense", Attrs::new(), inputs()), Some(Code::InvalidArgument));
    assert_eq!(
        run("SparseToDense", Attrs::new().with("validate_indices", false), inputs()),
        [8, 1, 7].into()
    );
}

#[test]
fn gradients_treat_infinity_and_nan_as_tensorflow_does() {
    let of = |op, first: f32, second: f32| {
        run(op, Attrs::new(), vec![first.into(), second.into()]).as_scalar::<f32>()
    };
    assert_eq!(of("ReciprocalGrad", f32::INFINITY, 0.0), Some(0.0));
    assert!(of("SeluGrad", 1.0, f32::NAN).is_some_and(f32::is_nan));
}

#[test]
fn a_convolution_takes_several_axes_of_batches() {
    let convolve = |x, axes| {
        run("Conv", sliding(1, "SAME").with("batch_dims", axes), vec![x, noise([2, 2, 3, 4])])
    };
    let expected = convolve(noise([6, 5, 5, 3]), 1).reshape([2, 3, 5, 5, 4]).unwrap();
    assert_eq!(convolve(noise([2, 3, 5, 5, 3]), 2), expected);
}

#[test]
fn a_mean_of_integers_is_right_where_their_sum_overflows() {
    let mean = |x| run("Mean", Attrs::new(), vec![x, 0.into()]);
    assert_eq!(mean([i32::MIN, -7, -5, -4].into()), (-536_870_916).into());
    assert_eq!(
        mean(Tensor::from_slice([70_000], &vec![u16::MAX; 70_000]).unwrap()),
        u16::MAX.into()
    );
    let segment = vec![[200_u8; 256].into(), [0; 256].into()];
    assert_eq!(run("SegmentMean", Attrs::new(), segment), [200_u8].into());
}

#[test]
fn the_open_size_of_an_empty_reshape_rounds_down() {
    let empty = Tensor::from_slice::<u8>([3, 3, 0, 2], &[]).unwrap();
    assert_eq!(
        run("Reshape", Attrs::new(), vec![empty, [-1, 4, 2, 0].into()]).dims(),
        [2, 4, 2, 0]
    );
}

#[test]
fn an_argument_with_nothing_to_act_on_may_have_any_shape() {
    assert_eq!(run("Reverse", Attrs::new(), vec![2.into(), [false; 3].into()]), 2.into());
    let empty_slice = vec![[1, 2].into(), [0].into(), [0].into(), [1].into(), [7, 8, 9].into()];
    assert_eq!(run("TensorStridedSliceUpdate", Attrs::new(), empty_slice), [1, 2].into());
}
