//! TensorFlow's lookup tables: static, mutable and dense.
//!
//! All three kinds are one hash map here. They differ only in who may write to them,
//! and in how they are exported.
#![forbid(unsafe_code)]

mod buckets;
mod column;
mod handles;
mod table;
#[cfg(test)]
mod tests;
mod text_file;

use rondel_ops::support::prelude::*;

use crate::handles::with_table;

/// Adds the ops.
pub fn define(ops: &mut Registry) {
    handles::define(ops);
    text_file::define(ops);
    for signature in [
        "LookupTableFind(table_handle: ref string, keys: Tin, default_value: Tout) \
         -> (values: Tout) { Tin: type, Tout: type }",
        "stateful LookupTableFindV2(table_handle: resource, keys: Tin, default_value: Tout) \
         -> (values: Tout) { Tin: type, Tout: type }",
    ] {
        ops.define(signature, |spec| {
            with_table(spec, |context, table| {
                Ok(vec![table.find(context, context.input(1), context.input(2))?])
            })
        });
    }
    for signature in [
        "LookupTableSize(table_handle: ref string) -> (size: int64)",
        "stateful LookupTableSizeV2(table_handle: resource) -> (size: int64)",
    ] {
        ops.define(signature, |spec| {
            with_table(spec, |_, table| Ok(vec![(table.len() as i64).into()]))
        });
    }
    for signature in [
        "LookupTableExport(table_handle: ref string) -> (keys: Tkeys, values: Tvalues) \
         { Tkeys: type, Tvalues: type }",
        "stateful LookupTableExportV2(table_handle: resource) -> (keys: Tkeys, \
         values: Tvalues) { Tkeys: type, Tvalues: type }",
    ] {
        ops.define(signature, |spec| {
            let types = [spec.attr("Tkeys")?, spec.attr("Tvalues")?];
            with_table(spec, move |context, table| {
                table.check_types(types)?;
                table.export(context).map(Vec::from)
            })
        });
    }
    for signature in [
        "LookupTableInsert(table_handle: ref string, keys: Tin, values: Tout) { Tin: type, \
         Tout: type }",
        "stateful LookupTableInsertV2(table_handle: resource, keys: Tin, values: Tout) \
         { Tin: type, Tout: type }",
    ] {
        ops.define(signature, |spec| {
            with_table(spec, |context, table| {
                table.insert(context.input(1), context.input(2)).map(|()| Vec::new())
            })
        });
    }
    for signature in [
        "LookupTableImport(table_handle: ref string, keys: Tin, values: Tout) { Tin: type, \
             Tout: type }",
        "stateful LookupTableImportV2(table_handle: resource, keys: Tin, values: Tout) \
             { Tin: type, Tout: type }",
        "InitializeTable(table_handle: ref string, keys: Tkey, values: Tval) { Tkey: type, \
             Tval: type }",
        "stateful InitializeTableV2(table_handle: resource, keys: Tkey, values: Tval) \
             { Tkey: type, Tval: type }",
    ] {
        ops.define(signature, |spec| {
            with_table(spec, |context, table| {
                table.import(context.input(1), context.input(2)).map(|()| Vec::new())
            })
        });
    }
    ops.define(
        "stateful LookupTableRemoveV2(table_handle: resource, keys: Tin) { Tin: type }",
        |spec| {
            with_table(spec, |context, table| table.remove(context.input(1)).map(|()| Vec::new()))
        },
    );
}
