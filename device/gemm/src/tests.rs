use proptest::collection::vec;
use proptest::prelude::*;

use super::dispatch::Dispatch;
use super::*;

/// Checks each instruction set against the definition, on operands and an output that are blocks of
/// wider matrices. The values are small integers, so every order of summation is exact.
fn check<T: Float + Copy + PartialEq + std::fmt::Debug + From<i16>>(
    [m, k, n]: [usize; 3],
    flags: [bool; 3],
    margin: usize,
) {
    let value = |at: usize| (at * at % 13) as i16 - 6;
    let whole = Vec::from_iter((0..(m.max(n) + margin) * (k + margin)).map(value));
    let numbers = Vec::from_iter(whole.iter().map(|&value| T::from(value)));
    fn operand<T>(
        data: &[T],
        rows: usize,
        columns: usize,
        margin: usize,
        transposed: bool,
    ) -> Matrix<'_, T> {
        let block = |rows, columns| {
            Matrix::new(data, rows, columns + margin).slice_columns(margin..columns + margin)
        };
        if transposed { block(columns, rows).transposed() } else { block(rows, columns) }
    }
    let a = operand(&whole, m, k, margin, flags[0]);
    let b = operand(&whole, k, n, margin, flags[1]);
    let expected = |at: usize| match (at / (n + margin), at % (n + margin)) {
        (i, j) if i < m && j < n => {
            (0..k).map(|p| a.get(i, p) * b.get(p, j)).sum::<i16>() + i16::from(flags[2])
        }
        _ => 1,
    };
    let expected = Vec::from_iter((0..(m + 1) * (n + margin)).map(|at| T::from(expected(at))));

    for level in Simd::available() {
        let left = operand(&numbers, m, k, margin, flags[0]).into();
        let b = operand(&numbers, k, n, margin, flags[1]);
        let mut packed = vec![T::from(7); Packed::<T>::room(k, n)];
        T::pack(level, b, &mut packed);
        for right in [Right::Matrix(b), Right::Packed(Packed::new(&packed, k, n))] {
            let mut found = vec![T::from(1); expected.len()];
            let mut rows = MatrixMut::new(&mut found, m + 1, n + margin).split_off_rows(m);
            let product = Product { left, right, steps: &[] };
            T::product(level, &product, &mut rows.split_off_columns(n), flags[2]);
            assert_eq!(found, expected, "{level:?}");
        }
    }
}

/// Small integers, and a NaN.
fn values(len: usize) -> Vec<f32> {
    Vec::from_iter(
        (0..len).map(|at| if at == 1500 { f32::NAN } else { (at * at % 13) as f32 - 6.0 }),
    )
}

/// Checks each instruction set's `write` against the sums that `term` gives and some steps.
fn check_steps(
    [rows, terms, columns]: [usize; 3],
    kinds: &[usize],
    term: impl Fn(usize, usize, usize) -> f32,
    write: impl Fn(Simd, &[Step<f32>], &mut MatrixMut<f32>),
) {
    let operands = values((rows + 1) * (columns + 2));
    let all = [
        Step::Shift(&operands),
        Step::Scale(&operands[1..]),
        Step::Add(Matrix::new(&operands, rows + 1, columns + 2)).at(1, 2),
        Step::Clamp(0.0, 60.0),
    ];
    let steps = Vec::from_iter(kinds.iter().map(|&kind| all[kind]));
    let element = |row, column| {
        let sum = (0..terms).map(|at| term(row, at, column)).sum();
        steps.iter().fold(sum, |x: f32, step| match *step {
            Step::Shift(terms) => x + terms[column],
            Step::Scale(factors) => x * factors[column],
            Step::Add(terms) => x + terms.get(row, column),
            Step::Clamp(least, most) => x.clamp(least, most),
        })
    };
    for level in Simd::available() {
        let mut found = vec![1.0; rows * columns];
        write(level, &steps, &mut MatrixMut::new(&mut found, rows, columns));
        for (at, found) in found.into_iter().enumerate() {
            let expected = element(at / columns, at % columns);
            assert!(found == expected || found.is_nan() && expected.is_nan(), "{level:?} at {at}");
        }
    }
}

proptest! {
    #[test]
    fn products_equal_their_definition(
        m in 0..20usize, k in prop_oneof![0..40usize, 380..800usize], n in 0..140usize, flags: [bool; 3], margin in 0..3usize,
    ) {
        check::<f32>([m, k, n], flags, margin);
        check::<f64>([m, k, n], flags, margin);
    }

    #[test]
    fn windows_and_steps_equal_their_definition(
        starts in vec(0..900usize, 0..16), runs in vec(0..900usize, 0..6), run_len in 0..180usize,
        columns in 0..90usize, kinds in vec(0..4usize, 0..4),
    ) {
        let inner = runs.len() * run_len;
        let data = values(2000.max(inner * columns));
        let left = Left::windows(&data, &starts, &runs, run_len);
        let b = Matrix::new(&data, inner, columns);
        check_steps(
            [starts.len(), inner, columns],
            &kinds,
            |row, at, column| data[starts[row] + runs[at / run_len] + at % run_len] * b.get(at, column),
            |level, steps, output| f32::product(level, &Product { left, right: Right::Matrix(b), steps }, output, false),
        );
    }

    #[test]
    fn stencils_equal_their_definition(
        [rows, pixels, taps, stride] in [0..20usize, 0..30usize, 0..9usize, 1..4usize],
        [dilation, margin, first] in [1..3usize, 0..5usize, 0..3usize],
        lines in vec([0..900usize, 0..900usize], 0..4), columns in 0..80usize, kinds in vec(0..4usize, 0..4),
    ) {
        let data = values(4000);
        let lines = Vec::from_iter(lines.into_iter().map(|[input, weights]| Line { input, weights }));
        let slide = Slide { pixels, taps, stride, dilation, margin, first };
        let stencil = Stencil { input: &data, weights: &data, lines: &lines, slide, steps: &[] };
        check_steps(
            [rows, lines.len() * taps, columns],
            &kinds,
            |row, at, column| {
                let Line { input, weights } = lines[at / taps];
                let pixel = ((first + row) * stride + at % taps * dilation).checked_sub(margin);
                pixel.filter(|&pixel| pixel < pixels).map_or(0.0, |pixel| {
                    data[input + pixel * columns + column] * data[weights + at % taps * columns + column]
                })
            },
            |level, steps, output| f32::stencil(level, &Stencil { steps, ..stencil }, output),
        );
    }

    #[test]
    fn splitting_the_output_changes_no_bit(rows in 0..=13usize, columns in 0..=70usize) {
        let values = Vec::from_iter((0..900 * 70).map(|at| (at as f32).sin()));
        let a = Matrix::new(&values, 13, 900);
        let b = Matrix::new(&values, 900, 70);
        let mut whole = [0.0; 13 * 70];
        let mut parts = [0.0; 13 * 70];
        multiply(&mut MatrixMut::new(&mut whole, 13, 70), a, b, false);

        let mut rest = MatrixMut::new(&mut parts, 13, 70);
        multiply(&mut rest.split_off_rows(rows), a.slice_rows(0..rows), b, false);
        multiply(&mut rest.split_off_columns(columns), a.slice_rows(rows..13), b.slice_columns(0..columns), false);
        multiply(&mut rest, a.slice_rows(rows..13), b.slice_columns(columns..70), false);
        prop_assert_eq!(whole, parts);

        let mut packed = vec![0.0; Packed::<f32>::room(900, 70)];
        Packed::pack(b, &mut packed);
        let right = Right::Packed(Packed::new(&packed, 900, 70));
        let mut rest = MatrixMut::new(&mut parts, 13, 70);
        for columns in [0..PANEL_COLUMNS, PANEL_COLUMNS..70] {
            let mut block = rest.split_off_columns(columns.len());
            Product { left: a.into(), right: right.slice_columns(columns), steps: &[] }.write(&mut block);
        }
        prop_assert_eq!(whole, parts);
    }
}
