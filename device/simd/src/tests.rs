use bytemuck::{cast_slice, cast_slice_mut};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::*;

const SPECIAL: [f32; 12] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    f32::NAN,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::MAX,
    f32::MIN,
    1e-45,
    88.72,
    -103.9,
];

/// A sample of every sign and exponent.
fn all_kinds_of_f32() -> Vec<f32> {
    (0..=u32::MAX).step_by(8191).map(f32::from_bits).chain(SPECIAL).collect()
}

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

#[test]
fn functions_are_within_three_ulp_and_equal_on_every_instruction_set() {
    let input = all_kinds_of_f32();
    for (function, reference) in [
        (Function::Exp, f64::exp as fn(f64) -> f64),
        (Function::Ln, f64::ln),
        (Function::Tanh, f64::tanh),
        (Function::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (Function::Erf, libm::erf),
    ] {
        let mut first = input.clone();
        Simd::best().map_in_place(function, &mut first);
        for (&x, &y) in input.iter().zip(&first) {
            let exact = reference(x.into()) as f32;
            let close =
                exact.is_finite() && y.is_finite() && y.to_bits().abs_diff(exact.to_bits()) <= 3;
            assert!(close || same(y, exact), "{function:?}({x:e}) is {exact:e}, not {y:e}");
        }
        for simd in Simd::available() {
            let mut output = vec![0.0; input.len()];
            simd.map(function, &input, &mut output);
            assert!(
                output.iter().zip(&first).all(|(&a, &b)| same(a, b)),
                "{function:?} on {simd:?}"
            );
        }
    }
}

#[test]
fn functions_hit_their_limits_exactly() {
    assert_eq!(
        [math::exp(0.0), math::exp(f32::NEG_INFINITY), math::exp(-200.0), math::ln(1.0)],
        [1.0, 0.0, 0.0, 0.0]
    );
    assert_eq!(
        [math::tanh(1e9), math::erf(-1e9), math::sigmoid(1e9), math::sigmoid(-1e9)],
        [1.0, -1.0, 1.0, 0.0]
    );
}

#[test]
fn half_conversions_equal_the_half_crates() {
    fn check<T: Element<Wide = f32>>(to: fn(T) -> f32, from: fn(f32) -> T) {
        let bits: Vec<u16> = (0..=u16::MAX).collect();
        let halves: &[T] = cast_slice(&bits);
        let ties = halves.windows(2).map(|pair| to(pair[0]) / 2.0 + to(pair[1]) / 2.0);
        let floats: Vec<f32> = ties.chain(all_kinds_of_f32()).chain([65519.9, 65520.0]).collect();
        for simd in Simd::available() {
            let mut wide = vec![0.0; halves.len()];
            let mut narrow = vec![T::zeroed(); floats.len()];
            simd.widen(halves, &mut wide);
            simd.narrow(&floats, &mut narrow);
            assert!(halves.iter().zip(wide).all(|(&x, y)| same(to(x), y)));
            assert!(floats.iter().zip(narrow).all(|(&x, y)| same(to(from(x)), to(y))));
        }
    }
    check(f16::to_f32, f16::from_f32);
    check(bf16::to_f32, bf16::from_f32);
}

#[test]
fn halves_accumulate_in_f32() {
    let mut mine = [bf16::from_f32(256.0)];
    let one = [bf16::ONE];
    Reducer::new(ElementType::Bf16, Merge::Sum).fold_in_place(
        cast_slice_mut(&mut mine),
        0,
        &[cast_slice(&one); 7],
    );
    assert_eq!(mine[0].to_f32(), 264.0);
}

#[test]
fn merges_commute_to_the_bit() {
    let values: Vec<f32> =
        SPECIAL.into_iter().chain([0x7fc0_0001, 0xffc1_0000].map(f32::from_bits)).collect();
    let (a, b): (Vec<f32>, Vec<f32>) =
        values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).unzip();
    for simd in Simd::available() {
        for merge in [Merge::Sum, Merge::Product, Merge::Min, Merge::Max] {
            let reducer = Reducer::new(ElementType::F32, merge).with_simd(simd);
            let mut ab = a.clone();
            let mut ba = b.clone();
            reducer.merge(cast_slice_mut(&mut ab), cast_slice(&b));
            reducer.merge(cast_slice_mut(&mut ba), cast_slice(&a));
            assert_eq!(cast_slice::<_, u32>(&ab), cast_slice::<_, u32>(&ba));
            assert!((0..a.len()).all(|i| ab[i].is_nan() || !(a[i].is_nan() || b[i].is_nan())));
        }
    }
}

#[test]
fn a_long_sum_stays_accurate() {
    assert!((Simd::best().sum(&vec![0.1f32; 1 << 22]) / (1 << 22) as f32 - 0.1).abs() < 1e-6);
}

#[test]
fn softmax_on_special_rows() {
    let mut rows = [f32::NEG_INFINITY, 1e30, f32::NAN, 1.0, f32::INFINITY, 0.0];
    Simd::best().softmax_in_place(&mut rows, 2);
    assert_eq!(rows[..2], [0.0, 1.0]);
    assert!(rows[2..].iter().all(|x| x.is_nan()));
    Simd::best().softmax_in_place(&mut [], 0);
}

fn check_fold<T: Element>(rows: &[Vec<u64>], merge: Merge, position: usize, divisor: u32) {
    let rows: Vec<&[T]> = rows.iter().map(|row| &cast_slice(row)[..row.len()]).collect();
    let op = match merge {
        Merge::Sum => T::Wide::plus,
        Merge::Product => T::Wide::times,
        Merge::Min => T::Wide::lesser,
        Merge::Max => T::Wide::greater,
    };
    let column = |i: usize| {
        rows.iter().map(|row| row[i].widen()).reduce(op).unwrap().canonical().over(divisor)
    };
    let expected: Vec<T> = (0..rows[0].len()).map(|i| T::narrow(column(i))).collect();
    let mut others: Vec<&[u8]> = rows.iter().map(|row| cast_slice(row)).collect();
    let reducers = Simd::available()
        .map(|simd| Reducer::new(T::TYPE, merge).divide_by(divisor).with_simd(simd));
    for reducer in reducers {
        let mut output = vec![T::zeroed(); expected.len()];
        reducer.fold(cast_slice_mut(&mut output), &others);
        assert_eq!(cast_slice::<T, u8>(&output), cast_slice(&expected));
        let mine = others.remove(position);
        output.copy_from_slice(rows[position]);
        reducer.fold_in_place(cast_slice_mut(&mut output), position, &others);
        assert_eq!(cast_slice::<T, u8>(&output), cast_slice(&expected));
        others.insert(position, mine);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn folds_equal_a_scalar_loop(
        rows in (2..6usize, 0..1200usize).prop_flat_map(|(n, len)| vec(vec(any::<u64>(), len), n)),
        merge in prop::sample::select(vec![Merge::Sum, Merge::Product, Merge::Min, Merge::Max]),
        position: prop::sample::Index,
        divisor in prop::sample::select(vec![1, 3, 300]),
    ) {
        for check in [check_fold::<u8>, check_fold::<i16>, check_fold::<i32>, check_fold::<u64>, check_fold::<f16>,
                      check_fold::<bf16>, check_fold::<f32>, check_fold::<f64>] {
            check(&rows, merge, position.index(rows.len()), divisor);
        }
    }

    #[test]
    fn horizontal_reductions_equal_a_scalar_loop(integers in vec(-20..20i32, 0..20_000)) {
        let floats: Vec<f32> = integers.iter().map(|&x| x as f32).collect();
        for simd in Simd::available() {
            prop_assert_eq!(simd.sum(&floats), integers.iter().sum::<i32>() as f32);
            prop_assert_eq!(simd.dot(&floats, &floats), integers.iter().map(|x| x * x).sum::<i32>() as f32);
            let few = &floats[..floats.len() % 100];
            prop_assert_eq!(simd.max(few), few.iter().copied().fold(f32::NEG_INFINITY, f32::max));
            prop_assert_eq!(simd.min(few), few.iter().copied().fold(f32::INFINITY, f32::min));
        }
    }

    #[test]
    fn softmax_equals_its_definition((row_len, input) in (1..300usize, 0..20usize)
        .prop_flat_map(|(len, rows)| (Just(len), vec(-30.0..30.0f32, len * rows))))
    {
        for simd in Simd::available() {
            let mut output = vec![0.0; input.len()];
            simd.softmax(&input, &mut output, row_len);
            for (xs, ys) in input.chunks(row_len).zip(output.chunks(row_len)) {
                let total: f64 = xs.iter().map(|&x| f64::from(x).exp()).sum();
                prop_assert!(xs.iter().zip(ys).all(|(&x, &y)| (f64::from(y) * total / f64::from(x).exp() - 1.0).abs() < 1e-5));
            }
        }
    }
}
