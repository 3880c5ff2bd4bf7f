//! Variables, their optimisers, and the containers that loops fill.

mod container;
mod list;
mod optimizer;
pub(crate) mod parts;
mod products;
mod stack;
mod tensor_array;
pub(crate) mod variable;
pub(crate) mod variant;

/// The most elements in a stack, a TensorArray or a TensorList.
const MAX_ITEMS: usize = 1 << 22;

fn check_items(count: usize) -> rondel_status::Result<usize> {
    rondel_status::ensure!(
        count <= MAX_ITEMS,
        ResourceExhausted,
        "{count} elements exceed the limit of {MAX_ITEMS}"
    );
    Ok(count)
}

pub(crate) fn define(ops: &mut rondel_kernel::Registry) {
    variable::define(ops);
    optimizer::define(ops);
    stack::define(ops);
    tensor_array::define(ops);
    list::define(ops);
    variant::define(ops);
    products::define(ops);
}
