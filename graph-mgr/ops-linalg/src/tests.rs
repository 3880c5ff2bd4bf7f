use nalgebra::DMatrix;
use proptest::prelude::*;
use rondel_graph::Attrs;
use rondel_tensor::Tensor;

/// The outputs, each as a matrix. A vector becomes a column.
fn run(op: &str, attrs: Attrs, input: &DMatrix<f64>) -> Vec<DMatrix<f64>> {
    let input = Tensor::from_slice([input.nrows(), input.ncols()], input.transpose().as_slice());
    let outputs =
        rondel_ops::support::evaluate(crate::define, op, attrs, [input.unwrap()]).unwrap();
    let matrix = |it: &Tensor| {
        DMatrix::from_row_slice(it.dims()[0], it.len() / it.dims()[0], it.as_slice().unwrap())
    };
    outputs.iter().map(matrix).collect()
}

fn is_close(a: DMatrix<f64>, b: &DMatrix<f64>) -> bool {
    (a - b).norm() < 1e-10
}

fn is_orthonormal(columns: &DMatrix<f64>) -> bool {
    is_close(columns.transpose() * columns, &DMatrix::identity(columns.ncols(), columns.ncols()))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// Small whole entries make many matrices singular, or give them equal eigenvalues.
    #[test]
    fn factors_multiply_to_their_matrix(
        (rows, columns) in (1..6usize, 1..6usize),
        entries in prop::collection::vec(-1..=1i8, 25),
        is_full: bool,
    ) {
        let matrix =
            DMatrix::from_fn(rows, columns, |row, column| f64::from(entries[5 * row + column]));
        let attrs = Attrs::new().with("full_matrices", is_full);
        let qr = run("Qr", attrs.clone(), &matrix);
        prop_assert!(is_close(&qr[0] * &qr[1], &matrix) && is_orthonormal(&qr[0]));

        let svd = run("Svd", attrs, &matrix);
        let middle =
            DMatrix::from_partial_diagonal(svd[1].ncols(), svd[2].ncols(), svd[0].as_slice());
        prop_assert!(is_close(&svd[1] * middle * svd[2].transpose(), &matrix));
        prop_assert!(is_orthonormal(&svd[1]) && is_orthonormal(&svd[2]));

        let gram = &matrix * matrix.transpose() + DMatrix::identity(rows, rows);
        let eigen = run("SelfAdjointEigV2", Attrs::new(), &gram);
        let middle = DMatrix::from_partial_diagonal(rows, rows, eigen[0].as_slice());
        prop_assert!(is_close(&eigen[1] * middle * eigen[1].transpose(), &gram));
        let root = run("MatrixSquareRoot", Attrs::new(), &gram).remove(0);
        prop_assert!(is_close(&root * &root, &gram));
    }
}
