//! TensorArrays, whose elements are each written once, and the arrays that gather their gradients.

use std::collections::BTreeMap;
use std::sync::Arc;

use rondel_sync::Mutex;
use rondel_tensor::PartialShape;

use super::check_items;
use super::container::{handles, with};
use super::list::{concat_outputs, split};
use crate::array::join::stack;
use crate::support::args::Ints;
use crate::support::combine::{Combine, combine_all};
use crate::support::copy::{row, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    for (version, handle) in [("V3", "resource"), ("V2", "string")] {
        arrays(ops, version, handle);
        array_access(ops, &|name, rest| {
            format!("stateful TensorArray{name}{version}(handle: {handle}{rest}")
        });
    }
}

#[derive(Clone)]
enum Slot {
    /// Reads as zeros. A gradient's slots know their shape from the forward array.
    Unwritten(Option<Shape>),
    Written(Tensor),
    Cleared(Shape),
}

#[derive(Clone)]
struct TensorArray {
    dtype: DType,
    shape: PartialShape,
    slots: Vec<Slot>,
    dynamic: bool,
    clear_after_read: bool,
    identical_shapes: bool,
    /// Whether a second write adds to the first, as in a gradient.
    accumulates: bool,
    gradients: BTreeMap<String, Arc<Mutex<TensorArray>>>,
}

impl TensorArray {
    fn write(&mut self, index: i64, value: Tensor) -> Result<()> {
        let dtype = value.dtype();
        let shape = value.shape();
        let accumulates = self.accumulates;
        let fits = dtype == self.dtype && self.shape.admits(shape);
        ensure!(
            fits,
            InvalidArgument,
            "a TensorArray of {}{} cannot hold {dtype}{shape}",
            self.dtype,
            self.shape
        );
        if self.identical_shapes && self.shape.dims().is_none_or(|dims| dims.contains(&None)) {
            self.shape = shape.into();
        }
        if self.dynamic && index >= self.slots.len() as i64 {
            self.slots.resize(check_items(index as usize + 1)?, Slot::Unwritten(None));
        }
        match self.slot(index)? {
            slot @ Slot::Unwritten(_) => *slot = Slot::Written(value),
            Slot::Written(sum) if accumulates => combine_all(Combine::Add, sum, &value)?,
            _ => bail!(
                InvalidArgument,
                "the index {index} of the TensorArray has already been written"
            ),
        }
        Ok(())
    }

    fn slot(&mut self, index: i64) -> Result<&mut Slot> {
        let len = self.slots.len();
        let outside =
            || status!(InvalidArgument, "the index {index} lies outside a TensorArray of {len}");
        self.slots.get_mut(index as usize).ok_or_else(outside)
    }

    fn read(&mut self, context: &Context, dtype: DType, index: i64) -> Result<Tensor> {
        ensure!(
            dtype == self.dtype,
            InvalidArgument,
            "the TensorArray holds {}, not {dtype}",
            self.dtype
        );
        let value = match self.slot(index)?.clone() {
            Slot::Written(value) => value,
            Slot::Unwritten(shape) => match shape.or_else(|| self.shape.to_shape()) {
                Some(shape) => zeros(context, dtype, shape)?,
                None => bail!(
                    InvalidArgument,
                    "the index {index} was never written, and its shape is unknown"
                ),
            },
            Slot::Cleared(_) => {
                bail!(InvalidArgument, "the index {index} was cleared by an earlier read")
            }
        };
        if self.clear_after_read {
            *self.slot(index)? = Slot::Cleared(value.shape().clone());
        }
        Ok(value)
    }

    fn read_all(
        &mut self,
        context: &Context,
        dtype: DType,
        indices: impl Iterator<Item = i64>,
    ) -> Result<Vec<Tensor>> {
        indices.map(|index| self.read(context, dtype, index)).collect()
    }

    /// The array that gathers the gradients of this one for `source`, with `prefix` before each
    /// element's shape.
    fn gradient(&mut self, source: &str, prefix: &[usize]) -> Result<Arc<Mutex<Self>>> {
        if let Some(found) = self.gradients.get(source) {
            return Ok(found.clone());
        }
        self.dynamic = false;
        let blank = |slot: &Slot| {
            let shape = match slot {
                Slot::Written(value) => Some(value.shape()),
                Slot::Cleared(shape) => Some(shape),
                Slot::Unwritten(shape) => shape.as_ref(),
            };
            shape.map(|shape| args::joined(&[prefix, shape])).transpose().map(Slot::Unwritten)
        };
        let slots = self.slots.iter().map(blank).collect::<Result<_>>()?;
        let prefixed = |dims: &[_]| {
            PartialShape::new(prefix.iter().copied().map(Some).chain(dims.iter().copied()))
        };
        let shape = self.shape.dims().map_or(PartialShape::UNKNOWN, prefixed);
        let gradient = Self {
            slots,
            shape,
            accumulates: true,
            clear_after_read: true,
            gradients: BTreeMap::new(),
            ..*self
        };
        Ok(self.gradients.entry(source.into()).or_insert(Arc::new(Mutex::new(gradient))).clone())
    }
}

fn arrays(ops: &mut Registry, version: &str, handle: &str) {
    let modern = |text| if version == "V3" { text } else { "" };
    let flow = modern(", flow: float32");
    let identical = modern(", identical_element_shapes: bool = false");
    let signature = format!(
        "stateful TensorArray{version}(size: int32) -> (handle: {handle}{flow}) {{ dtype: type, \
         element_shape: shape = ?, dynamic_size: bool = false, clear_after_read: bool = true, \
         tensor_array_name: string = ''{identical} }}"
    );
    ops.define(&signature, |spec| {
        let template = TensorArray {
            dtype: spec.attr("dtype")?,
            shape: spec.attr("element_shape")?,
            slots: Vec::new(),
            dynamic: spec.attr("dynamic_size")?,
            clear_after_read: spec.attr("clear_after_read")?,
            identical_shapes: spec
                .node()
                .attrs
                .optional("identical_element_shapes")?
                .unwrap_or(false),
            accumulates: false,
            gradients: BTreeMap::new(),
        };
        handles(spec, move |context| {
            let slots = vec![
                Slot::Unwritten(None);
                check_items(args::size(context.input(0), "the size")?)?
            ];
            Ok(Arc::new(Mutex::new(TensorArray { slots, ..template.clone() })))
        })
    });
    for (name, prefix) in [(version, ""), (modern("WithShape"), ", shape_to_prepend: int32")] {
        let outputs = format!(
            "(grad_handle: {handle}{}) {{ source: string }}",
            modern(", flow_out: float32")
        );
        let signature = format!(
            "stateful TensorArrayGrad{name}(handle: {handle}, flow_in: float32{prefix}) -> {outputs}"
        );
        if !name.is_empty() {
            ops.define(&signature, |spec| {
                let source: String = spec.attr("source")?;
                handles(spec, move |context| {
                    let prefix = context.inputs().nth(2).map_or(Ok(Shape::SCALAR), args::shape)?;
                    with(context, |array: &mut TensorArray| array.gradient(&source, &prefix))
                })
            });
        }
    }
}

/// `signature` takes an op's name and what follows its handle.
fn array_access(ops: &mut Registry, signature: &dyn Fn(&str, &str) -> String) {
    let mut writes = |name, inputs, write: fn(&Context, &mut TensorArray) -> Result<()>| {
        let rest = format!(", {inputs}, flow_in: float32) -> (flow_out: float32) {{ T: type }}");
        ops.define(&signature(name, &rest), move |_| {
            single(move |context| {
                with(context, |array| write(context, array)).map(|()| context.take_input(3))
            })
        });
    };
    writes("Write", "index: int32, value: T", |context, array| {
        array.write(args::int(context.input(1), "the index")?, context.input(2).clone())
    });
    writes("Scatter", "indices: int32, value: T", |context, array| {
        let indices = context.input(1);
        let rows = context.input(2);
        args::expect_rank(rows, "the value", 1)?;
        args::expect_shape(indices, "the indices", &rows.dims()[..1])?;
        Ints::of(indices)?
            .iter()
            .enumerate()
            .try_for_each(|(at, index)| array.write(index, row(rows, at)?))
    });
    writes("Split", "value: T, lengths: int64", |context, array| {
        let parts = split(context, context.input(1), context.input(2))?;
        parts.into_iter().zip(0..).try_for_each(|(part, index)| array.write(index, part))
    });

    ops.define(&signature("Size", ", flow_in: float32) -> (size: int32)"), |_| {
        single(|context| {
            with(context, |array: &mut TensorArray| Ok((array.slots.len() as i32).into()))
        })
    });
    ops.define(&signature("Close", ")"), |_| {
        kernel(|context| {
            with(context, |array: &mut TensorArray| Ok(std::mem::take(&mut array.slots))).map(drop)
        })
    });
    ops.define(
        &signature("Read", ", index: int32, flow_in: float32) -> (value: dtype) { dtype: type }"),
        |spec| {
            let dtype = spec.attr("dtype")?;
            single(move |context| {
                with(context, |array: &mut TensorArray| {
                    array.read(context, dtype, args::int(context.input(1), "the index")?)
                })
            })
        },
    );
    let rest = ", indices: int32, flow_in: float32) -> (value: dtype) { dtype: type, element_shape: shape = ? }";
    ops.define(&signature("Gather", rest), |spec| {
        let dtype = spec.attr("dtype")?;
        let hint: PartialShape = spec.attr("element_shape")?;
        single(move |context| {
            with(context, |array: &mut TensorArray| {
                array.shape = array.shape.merge(&hint)?;
                match (
                    &array.read_all(context, dtype, Ints::of(context.input(1))?.iter())?[..],
                    array.shape.to_shape(),
                ) {
                    ([], Some(shape)) => zeros(context, dtype, args::joined(&[&[0], &shape])?),
                    (items, _) => stack(context, &Vec::from_iter(items), 0),
                }
            })
        })
    });
    let rest = ", flow_in: float32) -> (value: dtype, lengths: int64) { dtype: type, element_shape_except0: shape = ? }";
    ops.define(&signature("Concat", rest), |spec| {
        let dtype = spec.attr("dtype")?;
        let rest = spec.attr::<PartialShape>("element_shape_except0")?.to_shape();
        kernel(move |context| {
            let items = with(context, |array: &mut TensorArray| {
                array.read_all(context, dtype, 0..array.slots.len() as i64)
            })?;
            concat_outputs(context, &items, dtype, rest.clone())
        })
    });
}
