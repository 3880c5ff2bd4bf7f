//! The mutable lookup tables that no saver covers. A static table is not saved, since its
//! initialiser fills it.

use std::sync::Arc;

use rondel_formats::{Checkpoint, CheckpointWriter};
use rondel_graph::{Attr, GraphBuilder, GraphDef, NodeDef, Signatures};
use rondel_partition::{Request, Source};
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Tensor};

use super::by_name::ancestors;
use crate::StepOptions;
use crate::session::Session;
use crate::session::setup::path_tensor;

struct Table<'a> {
    node: &'a NodeDef,
    /// The checkpoint's names for its keys and its values, as with `tf.compat.v1.train.Saver`.
    entries: [String; 2],
    types: [DType; 2],
}

impl Session {
    pub(super) fn add_tables(
        &self,
        writer: &mut CheckpointWriter,
        options: &StepOptions,
    ) -> Result<()> {
        let tables = self.uncovered_tables()?;
        if tables.is_empty() {
            return Ok(());
        }
        let mut builder = self.graph_of_tables(&tables);
        let mut request = Request::new();
        for table in &tables {
            let export = builder.op(&table.op("Export")).input(&table.node.name);
            let export = export.attr("Tkeys", table.types[0]).attr("Tvalues", table.types[1]);
            let export = export.finish();
            request = request.fetch(&export).fetch(&export.output(1));
        }
        let step = self.plan(&Source::new(builder.finish())?, request, options)?;
        let columns = step.call_allowing_dead(&self.transfer_options(options))?;
        for (entry, column) in tables.iter().flat_map(|table| &table.entries).zip(columns) {
            if let Some(column) = column {
                writer.add(entry, column)?;
            }
        }
        Ok(())
    }

    /// A table that the checkpoint lacks stays as it is.
    pub(super) fn restore_tables(
        &self,
        checkpoint: &Arc<Checkpoint>,
        options: &StepOptions,
    ) -> Result<()> {
        let mut tables = self.uncovered_tables()?;
        tables.retain(|table| checkpoint.contains(&table.entries[0]));
        if tables.is_empty() {
            return Ok(());
        }
        self.graphs
            .together(options, |_| tables.iter().try_for_each(|it| it.verify(checkpoint)))?;

        let mut builder = self.graph_of_tables(&tables);
        let mut request = Request::new();
        for table in &tables {
            builder.on(&table.node.device);
            let names = table.entries.iter().map(|entry| entry.as_bytes().into()).collect();
            let inputs = [
                builder.constant(path_tensor(checkpoint.prefix())),
                builder.constant(Tensor::from_strings([2], names)?),
                builder.constant(Tensor::zeros(DType::String, [2])?),
            ];
            let dtypes = Attr::List(table.types.map(Attr::from).into());
            let columns = builder.op("RestoreV2").inputs(inputs).attr("dtypes", dtypes).finish();
            let inputs = [&*table.node.name, &columns, &columns.output(1)];
            request = request.target(&builder.apply(&table.op("Import"), &inputs));
        }
        let step = self.plan(&Source::new(builder.finish())?, request, options)?;
        let _pin = self.checkpoints.pin(checkpoint);
        step.call_with(&[], &self.transfer_options(options)).map(drop)
    }

    fn uncovered_tables(&self) -> Result<Vec<Table<'_>>> {
        // Without its op, no step can have filled a table.
        let is_table = |node: &NodeDef| {
            matches!(node.op.strip_prefix("Mutable"), Some(kind) if kind.contains("HashTable"))
                && self.runtime().ops().find(&node.op).is_some()
        };
        let mut tables = Vec::new();
        for (node, key) in self.uncovered(is_table) {
            tables.push(Table {
                node,
                entries: [format!("{key}-keys"), format!("{key}-values")],
                types: [node.attrs.get("key_dtype")?, node.attrs.get("value_dtype")?],
            });
        }
        Ok(tables)
    }

    /// The tables' nodes, and those that give a dense table its reserved keys.
    fn graph_of_tables(&self, tables: &[Table]) -> GraphBuilder {
        let needed = ancestors(self.graph(), tables.iter().map(|table| &*table.node.name));
        let mut graph = GraphDef::default();
        graph
            .nodes
            .extend(self.graph().nodes.iter().filter(|it| needed.contains(&*it.name)).cloned());
        graph.into()
    }
}

impl Table<'_> {
    /// The version of an op that takes this table's kind of handle.
    fn op(&self, action: &str) -> String {
        format!("LookupTable{action}{}", if self.node.op.ends_with("V2") { "V2" } else { "" })
    }

    fn verify(&self, checkpoint: &Checkpoint) -> Result<()> {
        for (entry, dtype) in self.entries.iter().zip(self.types) {
            let (saved, _) = checkpoint.describe(entry)?;
            ensure!(
                saved == dtype,
                InvalidArgument,
                "its '{entry}' is {saved}, but the table holds {dtype}"
            );
            checkpoint.verify(entry, None)?;
        }
        Ok(())
    }
}
