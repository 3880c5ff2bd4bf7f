//! Making, reshaping and moving tensors of any type.

mod band;
mod blocks;
mod diagonal;
mod dynamic;
mod fill;
pub(crate) mod gather;
pub(crate) mod join;
mod pad;
mod reorder;
pub(crate) mod scatter;
mod shape;
pub(crate) mod slice;
mod source;

pub(crate) fn define(ops: &mut rondel_kernel::Registry) {
    source::define(ops);
    shape::define(ops);
    dynamic::define(ops);
    fill::define(ops);
    slice::define(ops);
    join::define(ops);
    reorder::define(ops);
    pad::define(ops);
    gather::define(ops);
    scatter::define(ops);
    blocks::define(ops);
    band::define(ops);
    diagonal::define(ops);
}
