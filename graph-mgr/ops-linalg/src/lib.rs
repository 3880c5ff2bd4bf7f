//! TensorFlow's linear algebra, on batches of real or complex matrices.
//!
//! Every kernel computes in double precision, and rounds once. Eigenvectors and singular vectors
//! are unique only up to their signs, so those may differ from TensorFlow's.
#![forbid(unsafe_code)]

mod batch;
mod factor;
mod functions;
mod solve;
mod spectral;
#[cfg(test)]
mod tests;

/// The ops that took batches under another name before TensorFlow 1.
const ONCE_BATCHED: &str = "Cholesky CholeskyGrad MatrixDeterminant MatrixInverse MatrixSolve \
    MatrixSolveLs MatrixTriangularSolve SelfAdjointEig SelfAdjointEigV2 Svd";

/// Adds the ops. `ops` must have those of `rondel-ops`.
pub fn define(ops: &mut rondel_kernel::Registry) {
    solve::define(ops);
    factor::define(ops);
    spectral::define(ops);
    functions::define(ops);
    for op in ONCE_BATCHED.split(' ') {
        ops.alias(&format!("Batch{op}"), op);
    }
}
