//! The layers of neural networks, with their gradients.

mod argmax;
mod bias;
mod conv;
pub(crate) mod fused;
mod norm;
mod patches;
mod pool;
mod resize;
pub(crate) mod sliding;
mod softmax;
mod warp;
mod window;

pub(crate) fn define(ops: &mut rondel_kernel::Registry) {
    bias::define(ops);
    softmax::define(ops);
    conv::define(ops);
    pool::define(ops);
    argmax::define(ops);
    norm::define(ops);
    resize::define(ops);
    warp::define(ops);
    patches::define(ops);
}
