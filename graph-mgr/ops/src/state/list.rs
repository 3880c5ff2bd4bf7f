//! TensorLists: values that hold tensors. An op changes a list in place when nothing else holds it.

use rondel_tensor::PartialShape;

use super::check_items;
use super::variant::{Optional, depth_around};
use crate::array::join::{concat, stack};
use crate::support::args::Ints;
use crate::support::copy::{narrow, row, zeros};
use crate::support::prelude::*;

#[derive(Clone)]
pub(super) struct TensorList {
    pub dtype: DType,
    pub shape: PartialShape,
    /// `None` was never written, and reads as zeros.
    pub items: Vec<Option<Tensor>>,
    pub depth: usize,
    pub capacity: Option<usize>,
}

/// A shape with -1 for unknown sizes, or the scalar -1 for an unknown rank.
fn partial_shape(tensor: &Tensor) -> Result<PartialShape> {
    if tensor.rank() == 0 {
        ensure!(
            args::int(tensor, "the element shape")? == -1,
            InvalidArgument,
            "a scalar element shape must be -1"
        );
        return Ok(PartialShape::UNKNOWN);
    }
    Ok(PartialShape::from_signed(&args::ints(tensor, "the element shape")?))
}

impl TensorList {
    fn new(dtype: DType, shape: &Tensor, len: usize) -> Result<Self> {
        Ok(Self {
            dtype,
            shape: partial_shape(shape)?,
            items: vec![None; check_items(len)?],
            depth: 0,
            capacity: None,
        })
    }

    /// The list in input 0, which must hold `dtype`.
    fn input<'a>(context: &'a Context, dtype: DType) -> Result<&'a Self> {
        let list: &Self = context.input(0).as_object()?;
        ensure!(list.dtype == dtype, InvalidArgument, "the list holds {}, not {dtype}", list.dtype);
        Ok(list)
    }

    fn item(&self, index: i64) -> Result<&Option<Tensor>> {
        let outside = || {
            status!(
                InvalidArgument,
                "the index {index} lies outside a list of {}",
                self.items.len()
            )
        };
        self.items.get(index as usize).ok_or_else(outside)
    }

    /// Writes an element, growing the list to hold it.
    fn set(&mut self, index: usize, item: Tensor) -> Result<()> {
        let dtype = item.dtype();
        let shape = item.shape();
        let fits = dtype == self.dtype && self.shape.admits(shape);
        ensure!(
            fits,
            InvalidArgument,
            "a list of {}{} cannot hold {dtype}{shape}",
            self.dtype,
            self.shape
        );
        self.depth = self.depth.max(depth_around(&item)?);
        if index >= self.items.len() {
            self.items.resize(check_items(index + 1)?, None);
        }
        self.items[index] = Some(item);
        Ok(())
    }

    fn scatter(&mut self, rows: &Tensor, indices: &Tensor) -> Result<()> {
        args::expect_rank(rows, "the tensor", 1)?;
        args::expect_shape(indices, "the indices", &rows.dims()[..1])?;
        let indices = Ints::of(indices)?;
        (0..indices.len())
            .try_for_each(|at| self.set(indices.index(at, i32::MAX as usize)?, row(rows, at)?))
    }

    /// The shape of an element, from the list, from `hint` or from the elements that are there.
    fn element_shape(&self, hint: &Tensor) -> Result<Shape> {
        let shape = self.shape.merge(&partial_shape(hint)?)?;
        let found = shape
            .to_shape()
            .or_else(|| self.items.iter().flatten().next().map(|item| item.shape().clone()));
        found.ok_or_else(|| {
            status!(
                InvalidArgument,
                "the list has no element, and their shape is only known as {shape}"
            )
        })
    }

    /// What an element that was never written reads as.
    fn missing(&self, context: &Context, hint: &Tensor) -> Result<Tensor> {
        match self.dtype {
            DType::Variant => Ok(Tensor::variant(Optional::default())),
            dtype => zeros(context, dtype, self.element_shape(hint)?),
        }
    }

    fn stack(
        &self,
        context: &Context,
        items: Vec<&Option<Tensor>>,
        hint: &Tensor,
    ) -> Result<Tensor> {
        if items.is_empty() {
            return zeros(context, self.dtype, args::joined(&[&[0], &self.element_shape(hint)?])?);
        }
        let blank = items
            .iter()
            .any(|item| item.is_none())
            .then(|| self.missing(context, hint))
            .transpose()?;
        stack(
            context,
            &items
                .into_iter()
                .filter_map(|item| item.as_ref().or(blank.as_ref()))
                .collect::<Vec<_>>(),
            0,
        )
    }
}

/// Defines `TensorList...`, whose kernel gets the attribute `element_dtype`.
fn typed(
    ops: &mut Registry,
    head: &str,
    attrs: &str,
    compute: fn(&mut Context, DType) -> Result<Tensor>,
) {
    ops.define(&format!("{head} {{ element_dtype: type, {attrs} }}"), move |spec| {
        let dtype = spec.attr("element_dtype")?;
        single(move |context| compute(context, dtype))
    });
}

/// Takes the list in input 0, changes it and returns it.
fn change(
    context: &mut Context,
    apply: impl FnOnce(&mut Context, &mut TensorList) -> Result<()>,
) -> Result<Tensor> {
    let mut handle = context.take_input(0);
    apply(context, handle.as_mut_object()?).map(|()| handle)
}

pub(super) fn define(ops: &mut Registry) {
    making(ops);
    changing(ops);
    reading(ops);
}

fn making(ops: &mut Registry) {
    let shape = "element_shape: shape_type";
    let output = "-> (output_handle: variant)";
    let mut make = |head: String, compute| typed(ops, &head, "shape_type: type", compute);
    make(
        format!("EmptyTensorList({shape}, max_num_elements: int32) -> (handle: variant)"),
        |context, dtype| {
            let capacity = usize::try_from(args::int(context.input(1), "max_num_elements")?).ok();
            Ok(Tensor::variant(TensorList {
                capacity,
                ..TensorList::new(dtype, context.input(0), 0)?
            }))
        },
    );
    make(
        format!("TensorListReserve({shape}, num_elements: int32) -> (handle: variant)"),
        |context, dtype| {
            TensorList::new(dtype, context.input(0), args::size(context.input(1), "num_elements")?)
                .map(Tensor::variant)
        },
    );
    make(
        format!("TensorListFromTensor(tensor: element_dtype, {shape}) {output}"),
        |context, dtype| {
            let rows = context.input(0);
            args::expect_rank(rows, "the tensor", 1)?;
            let mut list = TensorList::new(dtype, context.input(1), rows.dims()[0])?;
            (0..rows.dims()[0])
                .try_for_each(|at| list.set(at, row(rows, at)?))
                .map(|()| Tensor::variant(list))
        },
    );
    for (version, count) in [("", ""), ("V2", ", num_elements: int32")] {
        let head = format!(
            "TensorListScatter{version}(tensor: element_dtype, indices: int32, {shape}{count}) {output}"
        );
        make(head, |context, dtype| {
            let len =
                context.inputs().nth(3).map_or(Ok(0), |count| args::int(count, "num_elements"))?;
            let mut list = TensorList::new(dtype, context.input(2), len.max(0) as usize)?;
            list.scatter(context.input(0), context.input(1)).map(|()| Tensor::variant(list))
        });
    }
    make(
        format!("TensorListSplit(tensor: element_dtype, {shape}, lengths: int64) {output}"),
        |context, dtype| {
            let items =
                split(context, context.input(0), context.input(2))?.into_iter().map(Some).collect();
            Ok(Tensor::variant(TensorList {
                items,
                ..TensorList::new(dtype, context.input(1), 0)?
            }))
        },
    );
}

/// Cuts the first axis into parts of the given lengths.
pub(super) fn split(context: &Context, x: &Tensor, lengths: &Tensor) -> Result<Vec<Tensor>> {
    args::expect_rank(x, "the tensor", 1)?;
    let lengths = Ints::of(lengths)?;
    let mut start = 0;
    let mut parts = Vec::new();
    for at in 0..check_items(lengths.len())? {
        let len = lengths.index(at, x.dims()[0] - start + 1)?;
        parts.push(narrow(context, x, 0, start, len)?);
        start += len;
    }
    ensure!(
        start == x.dims()[0],
        InvalidArgument,
        "the lengths add up to {start}, but the shape is {}",
        x.shape()
    );
    Ok(parts)
}

/// Sets the outputs of an op that joins elements: the tensor, and the length of each.
pub(super) fn concat_outputs(
    context: &mut Context,
    items: &[Tensor],
    dtype: DType,
    rest: Option<Shape>,
) -> Result<()> {
    items.iter().try_for_each(|item| args::expect_rank(item, "each element", 1))?;
    let joined = match (items, rest) {
        ([], Some(rest)) => zeros(context, dtype, args::joined(&[&[0], &rest])?)?,
        _ => concat(context, &Vec::from_iter(items), 0)?,
    };
    let lengths: Vec<usize> = items.iter().map(|item| item.dims()[0]).collect();
    context.set_output(0, joined);
    context.set_output(1, args::size_vector(context, DType::I64, &lengths)?);
    Ok(())
}

fn changing(ops: &mut Registry) {
    let head = |name, inputs| {
        format!("TensorList{name}(input_handle: variant, {inputs}) -> (output_handle: variant)")
    };
    typed(ops, &head("PushBack", "tensor: element_dtype"), "", |context, _| {
        change(context, |context, list| {
            let len = list.items.len();
            ensure!(
                list.capacity.is_none_or(|most| len < most),
                InvalidArgument,
                "the list is full at {len} elements"
            );
            list.set(len, context.take_input(1))
        })
    });
    let pop = "TensorListPopBack(input_handle: variant, element_shape: int32) \
               -> (output_handle: variant, tensor: element_dtype)";
    typed(ops, pop, "", |context, dtype| {
        TensorList::input(context, dtype)?;
        change(context, |context, list| {
            let Some(last) = list.items.pop() else {
                bail!(InvalidArgument, "cannot pop from an empty list")
            };
            last.map_or_else(|| list.missing(context, context.input(1)), Ok)
                .map(|last| context.set_output(1, last))
        })
    });
    let attrs = " { element_dtype: type, resize_if_index_out_of_bounds: bool = false }";
    ops.define(&(head("SetItem", "index: int32, item: element_dtype") + attrs), |spec| {
        let grow: bool = spec.attr("resize_if_index_out_of_bounds")?;
        single(move |context| {
            change(context, |context, list| {
                let index = args::size(context.input(1), "the index")?;
                if !grow {
                    list.item(index as i64)?;
                }
                list.set(index, context.take_input(2))
            })
        })
    });
    typed(
        ops,
        &head("ScatterIntoExistingList", "tensor: element_dtype, indices: int32"),
        "",
        |context, _| {
            change(context, |context, list| list.scatter(context.input(1), context.input(2)))
        },
    );
    ops.define(&head("Resize", "size: int32"), |_| {
        single(|context| {
            let len = args::size(context.input(1), "the size")?;
            change(context, |_, list| check_items(len).map(|len| list.items.resize(len, None)))
        })
    });
}

fn reading(ops: &mut Registry) {
    let head = |name, inputs, outputs| {
        format!("TensorList{name}(input_handle: variant{inputs}) -> ({outputs})")
    };
    ops.define(&head("Length", "", "length: int32"), |_| {
        single(
            |context| Ok((context.input(0).as_object::<TensorList>()?.items.len() as i32).into()),
        )
    });
    ops.define(
        &(head("ElementShape", "", "element_shape: shape_type") + " { shape_type: type }"),
        |spec| {
            let dtype = spec.attr("shape_type")?;
            single(move |context| {
                let dims = context.input(0).as_object::<TensorList>()?.shape.dims();
                let mut sizes =
                    dims.unwrap_or(&[None]).iter().map(|dim| dim.map_or(-1, |size| size as i64));
                args::int_tensor(
                    context,
                    dtype,
                    dims.iter().map(|dims| dims.len()).collect(),
                    &mut sizes,
                )
            })
        },
    );
    let get = head("GetItem", ", index: int32, element_shape: Tshape", "item: element_dtype");
    typed(ops, &get, "Tshape: type = int32", |context, dtype| {
        let list = TensorList::input(context, dtype)?;
        list.item(args::int(context.input(1), "the index")?)?
            .clone()
            .map_or_else(|| list.missing(context, context.input(2)), Ok)
    });
    typed(
        ops,
        &head("Gather", ", indices: int32, element_shape: int32", "values: element_dtype"),
        "",
        |context, dtype| {
            let list = TensorList::input(context, dtype)?;
            let items = Ints::of(context.input(1))?
                .iter()
                .map(|index| list.item(index))
                .collect::<Result<_>>()?;
            list.stack(context, items, context.input(2))
        },
    );
    let attrs = " { element_dtype: type, num_elements: int = -1 }";
    ops.define(
        &(head("Stack", ", element_shape: int32", "tensor: element_dtype") + attrs),
        |spec| {
            let dtype = spec.attr("element_dtype")?;
            let wanted: i64 = spec.attr("num_elements")?;
            single(move |context| {
                let list = TensorList::input(context, dtype)?;
                let len = list.items.len();
                ensure!(
                    wanted < 0 || wanted == len as i64,
                    InvalidArgument,
                    "the list has {len} elements, not {wanted}"
                );
                list.stack(context, list.items.iter().collect(), context.input(1))
            })
        },
    );
    let outputs = "tensor: element_dtype, lengths: int64";
    ops.define(
        &(head("Concat", "", outputs) + " { element_dtype: type, element_shape: shape = ? }"),
        |spec| {
            let dtype = spec.attr("element_dtype")?;
            let hint: PartialShape = spec.attr("element_shape")?;
            kernel(move |context| concat_list(context, dtype, &hint, &[]))
        },
    );
    let inputs = ", element_shape: shape_type, leading_dims: int64";
    ops.define(
        &(head("ConcatV2", inputs, outputs) + " { element_dtype: type, shape_type: type }"),
        |spec| {
            let dtype = spec.attr("element_dtype")?;
            kernel(move |context| {
                concat_list(
                    context,
                    dtype,
                    &partial_shape(context.input(1))?,
                    &args::ints(context.input(2), "leading_dims")?,
                )
            })
        },
    );
}

/// `leading` gives the lengths of the elements that were never written, where their shape does not.
fn concat_list(
    context: &mut Context,
    dtype: DType,
    hint: &PartialShape,
    leading: &[i64],
) -> Result<()> {
    let list = TensorList::input(context, dtype)?;
    let declared = list.shape.merge(hint)?;
    let declared = declared.dims().and_then(<[_]>::split_first);
    let seen = || {
        list.items.iter().flatten().next().and_then(|item| item.dims().get(1..)).map(Shape::from)
    };
    let rest = declared.and_then(|(_, rest)| rest.iter().copied().collect()).or_else(seen);
    let missing = |at: usize| match (
        declared.and_then(|(len, _)| *len).or(leading.get(at).map(|&len| len as usize)),
        &rest,
    ) {
        (Some(len), Some(rest)) => zeros(context, dtype, args::joined(&[&[len], rest])?),
        _ => bail!(InvalidArgument, "element {at} was never written, and its shape is unknown"),
    };
    let items = list
        .items
        .iter()
        .enumerate()
        .map(|(at, item)| item.clone().map_or_else(|| missing(at), Ok));
    let items: Vec<Tensor> = items.collect::<Result<_>>()?;
    concat_outputs(context, &items, dtype, rest)
}
