use proptest::prelude::*;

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

    for level in rondel_simd::Simd::available() {
        let mut found = vec![T::from(1); expected.len()];
        let mut block =
            MatrixMut::new(&mut found, m + 1, n + margin).split_off_rows(m).split_off_columns(n);
        let a = operand(&numbers, m, k, margin, flags[0]);
        let b = operand(&numbers, k, n, margin, flags[1]);
        T::multiply(level, &mut block, a, b, flags[2]);
        assert_eq!(found, expected, "{level:?}");
    }
}

proptest! {
    #[test]
    fn products_equal_their_definition(
        m in 0..20usize, k in prop_oneof![0..40usize, 250..600usize], n in 0..140usize, flags: [bool; 3], margin in 0..3usize,
    ) {
        check::<f32>([m, k, n], flags, margin);
        check::<f64>([m, k, n], flags, margin);
    }

    #[test]
    fn splitting_the_output_changes_no_bit(rows in 0..=13usize, columns in 0..=70usize) {
        let values = Vec::from_iter((0..300 * 70).map(|at| (at as f32).sin()));
        let a = Matrix::new(&values, 13, 300);
        let b = Matrix::new(&values, 300, 70);
        let mut whole = [0.0; 13 * 70];
        let mut parts = [0.0; 13 * 70];
        multiply(&mut MatrixMut::new(&mut whole, 13, 70), a, b, false);

        let mut rest = MatrixMut::new(&mut parts, 13, 70);
        multiply(&mut rest.split_off_rows(rows), a.slice_rows(0..rows), b, false);
        multiply(&mut rest.split_off_columns(columns), a.slice_rows(rows..13), b.slice_columns(0..columns), false);
        multiply(&mut rest, a.slice_rows(rows..13), b.slice_columns(columns..70), false);
        prop_assert_eq!(whole, parts);
    }
}
