//! Making tables, and finding them again.
//!
//! A resource handle holds its table. The older ops pass a reference to the table's container and
//! name instead.

use std::sync::Arc;

use rondel_kernel::Variable;
use rondel_ops::support::prelude::*;

use crate::buckets::Buckets;
use crate::table::{Kind, Part, Table};

pub fn define(ops: &mut Registry) {
    for signature in [
        "stateful HashTable() -> (table_handle: ref string) { container: string = '', \
             shared_name: string = '', use_node_name_sharing: bool = false, key_dtype: type, \
             value_dtype: type }",
        "stateful HashTableV2() -> (table_handle: resource) { container: string = '', \
             shared_name: string = '', use_node_name_sharing: bool = false, key_dtype: type, \
             value_dtype: type }",
        "stateful AnonymousHashTable() -> (table_handle: resource) { key_dtype: type, \
             value_dtype: type }",
        "stateful MutableHashTable() -> (table_handle: ref string) \
             { container: string = '', shared_name: string = '', \
             use_node_name_sharing: bool = false, key_dtype: type, value_dtype: type }",
        "stateful MutableHashTableV2() -> (table_handle: resource) \
             { container: string = '', shared_name: string = '', \
             use_node_name_sharing: bool = false, key_dtype: type, value_dtype: type }",
        "stateful AnonymousMutableHashTable() -> (table_handle: resource) \
             { key_dtype: type, value_dtype: type }",
        "stateful MutableHashTableOfTensors() -> (table_handle: ref string) \
             { container: string = '', shared_name: string = '', \
             use_node_name_sharing: bool = false, key_dtype: type, value_dtype: type, \
             value_shape: shape = [] }",
        "stateful MutableHashTableOfTensorsV2() -> (table_handle: resource) \
             { container: string = '', shared_name: string = '', \
             use_node_name_sharing: bool = false, key_dtype: type, value_dtype: type, \
             value_shape: shape = [] }",
        "stateful AnonymousMutableHashTableOfTensors() -> (table_handle: resource) \
             { key_dtype: type, value_dtype: type, value_shape: shape = [] }",
        "stateful MutableDenseHashTable(empty_key: key_dtype) \
             -> (table_handle: ref string) { container: string = '', shared_name: string = '', \
             use_node_name_sharing: bool = false, key_dtype: type, value_dtype: type, \
             value_shape: shape = [], initial_num_buckets: int = 131072, \
             max_load_factor: float = 0.8 }",
        "stateful MutableDenseHashTableV2(empty_key: key_dtype, deleted_key: key_dtype) \
             -> (table_handle: resource) { container: string = '', shared_name: string = '', \
             use_node_name_sharing: bool = false, key_dtype: type, value_dtype: type, \
             value_shape: shape = [], initial_num_buckets: int = 131072, \
             max_load_factor: float = 0.8 }",
        "stateful AnonymousMutableDenseHashTable(empty_key: key_dtype, \
             deleted_key: key_dtype) -> (table_handle: resource) { key_dtype: type, \
             value_dtype: type, value_shape: shape = [], initial_num_buckets: int = 131072, \
             max_load_factor: float = 0.8 }",
    ] {
        ops.define(signature, handle);
    }
}

fn handle(spec: &KernelSpec) -> Made {
    let node = spec.node();
    let shared: &str = spec.attr("shared_name").unwrap_or("");
    let name = if shared.is_empty() { node.name.clone() } else { shared.into() };
    let types = [spec.attr::<DType>("key_dtype")?, spec.attr("value_dtype")?];
    let is_storable = |dtype: &DType| dtype.size().is_some() || *dtype == DType::String;
    if let Some(&other) = types.iter().find(|dtype| !is_storable(dtype)) {
        return Err(spec.unsupported(other));
    }
    let value_shape: Shape = node.attrs.optional("value_shape")?.unwrap_or(Shape::SCALAR);
    value_shape.checked_elements()?;
    let is_mutable = node.op().contains("Mutable");
    let sizing = node.attrs.optional("initial_num_buckets")?.zip(spec.attr("max_load_factor").ok());
    let create = move |context: &Context, name: &str| {
        let mut key = Part { dtype: types[0], shape: Shape::SCALAR };
        let mut kind = if is_mutable { Kind::Mutable } else { Kind::Static };
        if let Some((least, max_load)) = sizing {
            let empty_key = context.input(0);
            let deleted_key = context.inputs().nth(1);
            kind = Kind::Dense(Buckets::new(empty_key, deleted_key, least, max_load)?);
            key.shape = empty_key.shape().clone();
        }
        Ok(Table::new(name, kind, key, Part { dtype: types[1], shape: value_shape.clone() }))
    };
    if node.op().starts_with("Anonymous") {
        return single(move |context| Ok(Tensor::resource(Arc::new(create(context, &name)?))));
    }

    let container: String = spec.attr("container")?;
    let resources = spec.resources().clone();
    let is_reference = node.is_ref_output(0);
    single(move |context| {
        let table = resources.get_or_create(&container, &name, || create(context, &name))?;
        table.check_types(types)?;
        if !is_reference {
            return Ok(Tensor::resource(table));
        }
        let reference = Variable::new(&name, DType::String);
        let parts = [&container, &name].map(|part| part.as_bytes().into());
        reference.lock().set(Tensor::from_strings([2], parts.into())?);
        Ok(Tensor::resource(Arc::new(reference)))
    })
}

/// A kernel on the table that its first input refers to.
pub fn with_table(
    spec: &KernelSpec,
    compute: impl Fn(&Context, &Table) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Made {
    if !spec.node().is_ref_input(0) {
        return several(move |context| compute(context, context.input(0).as_object()?));
    }
    let resources = spec.resources().clone();
    several(move |context| {
        let handle = context.variable(0)?.read()?;
        let [container, name] = handle.as_strings()? else {
            bail!(InvalidArgument, "a table's handle must have two strings")
        };
        let [container, name] = [container, name].map(|part| String::from_utf8_lossy(part));
        let table = resources.get::<Table>(&container, &name)?;
        compute(context, &*table.ok_or_else(|| status!(NotFound, "there is no table '{name}'"))?)
    })
}
