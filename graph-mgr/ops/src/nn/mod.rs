//! The layers of neural networks, with their gradients.

mod bias;
pub(crate) mod fused;
mod softmax;

pub(crate) fn define(ops: &mut rondel_kernel::Registry) {
    bias::define(ops);
    softmax::define(ops);
}
