//! The products of a list's items with one matrix, made together before the loop that wants them
//! one by one.
//!
//! `_ListProducts` only guesses what the loop will ask for, so it never fails. `_HoistedMatMul` is a
//! `MatMul` that takes the guess if its operands are the very tensors that were multiplied.

use super::list::TensorList;
use crate::array::join::concat;
use crate::math::matmul::product;
use crate::support::is_same;
use crate::support::prelude::*;

/// Items with more rows than this use the weights well enough alone.
const MAX_ROWS: usize = 24;
/// The most elements in all the products.
const MAX_ELEMENTS: usize = 1 << 22;

/// It holds the operands, so that no one writes to them.
struct Products {
    items: Vec<Tensor>,
    weights: Tensor,
    /// The rows of all the products.
    rows: Tensor,
}

impl Products {
    fn of(context: &Context) -> Option<Self> {
        let list: &TensorList = context.input(0).as_object().ok()?;
        let items: Vec<Tensor> = list.items.iter().cloned().collect::<Option<_>>()?;
        let weights = match context.input(1) {
            handle if handle.dtype() == DType::Resource => context.variable(1).ok()?.read().ok()?,
            weights => weights.clone(),
        };
        let (&[rows, _], &[_, columns]) = (items.first()?.dims(), weights.dims()) else {
            return None;
        };
        let elements = items.len().saturating_mul(rows).saturating_mul(columns);
        let is_even = items.iter().all(|item| item.shape() == items[0].shape());
        if rows > MAX_ROWS || elements > MAX_ELEMENTS || !is_even {
            return None;
        }
        let all = concat(context, &Vec::from_iter(&items), 0).ok()?;
        let rows = product::<f32>(context, &all, &weights, [false; 2]).ok()?;
        Some(Self { items, weights, rows })
    }

    fn find(&self, index: usize, item: &Tensor, weights: &Tensor) -> Option<Tensor> {
        if !is_same(self.items.get(index)?, item) || !is_same(&self.weights, weights) {
            return None;
        }
        let shape = [item.dims()[0], weights.dims()[1]];
        self.rows.view(index * shape[0] * shape[1], shape).ok()
    }
}

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "_ListProducts(list: variant, weights: T) -> (products: variant) { T: type }",
        |_| single(|context| Ok(Tensor::variant(Products::of(context)))),
    );
    let signature = "_HoistedMatMul(a: float32, b: float32, products: variant, index: int32) -> (product: float32)";
    ops.define(signature, |_| {
        single(|context| {
            let [item, weights] = [0, 1].map(|index| context.input(index));
            let products: &Option<Products> = context.input(2).as_object()?;
            let index = usize::try_from(args::int(context.input(3), "the index")?).ok();
            match products.as_ref().and_then(|products| products.find(index?, item, weights)) {
                Some(known) => Ok(known),
                None => product::<f32>(context, item, weights, [false; 2]),
            }
        })
    });
}
