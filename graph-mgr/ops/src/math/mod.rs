//! Arithmetic.

mod binary;
mod count;
mod einsum;
pub(crate) mod elementwise;
pub(crate) mod formula;
pub(crate) mod gemm;
mod logic;
pub(crate) mod matmul;
pub(crate) mod reduce;
mod search;
mod segment;
mod sorted;
mod unary;
pub(crate) mod weights;

pub(crate) fn define(ops: &mut rondel_kernel::Registry) {
    unary::define(ops);
    binary::define(ops);
    logic::define(ops);
    reduce::define(ops);
    segment::define(ops);
    search::define(ops);
    sorted::define(ops);
    count::define(ops);
    matmul::define(ops);
    einsum::define(ops);
    formula::define(ops);
}
