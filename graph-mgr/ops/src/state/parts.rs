//! Lists and optionals as plain lists of tensors, which is how they travel between processes.
//!
//! The first part says what the value is, the second which of its places are filled, and the rest
//! fill those.

use rondel_tensor::PartialShape;

use super::check_items;
use super::list::TensorList;
use super::variant::{Optional, depth_around};
use crate::support::prelude::*;

const NONE: i64 = 0;
const SOME: i64 = 1;
/// It is followed by the type, the capacity or -1, whether the rank is known, and the sizes.
const LIST: i64 = 2;

/// Takes a TensorList or an optional apart, for [`variant_from_parts`]. A part may itself be a
/// variant.
pub fn variant_parts(variant: &Tensor) -> Result<Vec<Tensor>> {
    let (head, items): (Vec<i64>, Vec<Option<&Tensor>>) = match variant.as_object::<TensorList>() {
        Ok(list) => {
            let number = |size: &Option<usize>| size.map_or(-1, |size| size as i64);
            let dtype = list.dtype.number().into();
            let dims = list.shape.dims();
            let head = [LIST, dtype, number(&list.capacity), dims.is_some().into()].into_iter();
            (
                head.chain(dims.into_iter().flatten().map(number)).collect(),
                list.items.iter().map(Option::as_ref).collect(),
            )
        }
        Err(_) => match &variant.as_object::<Optional>()?.values {
            Some(values) => (vec![SOME], values.iter().map(Some).collect()),
            None => (vec![NONE], Vec::new()),
        },
    };
    let filled = Tensor::vector(&Vec::from_iter(items.iter().map(Option::is_some)));
    Ok([Tensor::vector(&head), filled]
        .into_iter()
        .chain(items.into_iter().flatten().cloned())
        .collect())
}

/// The inverse of [`variant_parts`].
pub fn variant_from_parts(parts: &[Tensor]) -> Result<Tensor> {
    let [head, filled, values @ ..] = parts else {
        bail!(InvalidArgument, "a variant has at least two parts")
    };
    let filled = filled.as_slice::<bool>()?;
    check_items(filled.len())?;
    let fits = filled.iter().filter(|&&is_filled| is_filled).count() == values.len();
    ensure!(fits, InvalidArgument, "the parts of a variant do not fill its places");
    let depth =
        values.iter().try_fold(0, |depth, value| depth_around(value).map(|own| own.max(depth)))?;
    Ok(match *head.as_slice::<i64>()? {
        [NONE] => Tensor::variant(Optional::default()),
        [SOME] => Tensor::variant(Optional { values: Some(values.to_vec()), depth }),
        [LIST, dtype, capacity, has_rank, ref dims @ ..] => {
            let dtype = DType::from_number(dtype as i32);
            let mut values = values.iter();
            ensure!(
                values.clone().all(|value| value.dtype() == dtype),
                InvalidArgument,
                "a list of {dtype} holds another type"
            );
            let shape =
                if has_rank == 0 { PartialShape::UNKNOWN } else { PartialShape::from_signed(dims) };
            let items = filled
                .iter()
                .map(|is_filled| is_filled.then(|| values.next().cloned()).flatten())
                .collect();
            Tensor::variant(TensorList {
                dtype,
                shape,
                items,
                depth,
                capacity: capacity.try_into().ok(),
            })
        }
        _ => bail!(InvalidArgument, "the parts are those of no list or optional"),
    })
}
