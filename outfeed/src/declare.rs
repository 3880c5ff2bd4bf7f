//! Adding outfeeds to graphs.

use std::collections::HashMap;

use rondel_graph::{GraphBuilder, Output};
use rondel_status::{Result, ensure};
use rondel_sync::Mutex;
use rondel_tensor::{DType, PartialShape};

use crate::Receiver;

type Layout = Vec<(DType, PartialShape)>;

/// The layout of each consumer's tuples, as its first use fixed it.
#[derive(Default)]
pub(crate) struct Consumers(Mutex<HashMap<u32, Layout>>);

/// A tensor to send, with its declared type and shape.
#[derive(Clone, Debug)]
pub struct Value {
    tensor: String,
    dtype: DType,
    shape: PartialShape,
}

impl Value {
    /// Declares `tensor`. Any dimension may be unknown.
    pub fn new(tensor: &str, dtype: DType, shape: impl Into<PartialShape>) -> Self {
        Self { tensor: tensor.into(), dtype, shape: shape.into() }
    }
}

impl Receiver {
    /// Adds a token that orders nothing: the start of a chain of outfeeds.
    pub fn create_token(builder: &mut GraphBuilder) -> Output {
        builder.constant(0)
    }

    /// Adds a node, on the builder's current device, that sends `values` to `consumer` as one tuple
    /// once `token` is there. Returns the next token; a step sends the tuple if it runs that
    /// token's node.
    ///
    /// A consumer's first use fixes its types and shapes, which are checked again when the node
    /// runs.
    pub fn add_outfeed(
        &self,
        builder: &mut GraphBuilder,
        token: &str,
        consumer: u32,
        values: &[Value],
    ) -> Result<Output> {
        ensure!(consumer != 0, InvalidArgument, "Consumer ID cannot be a reserved value");
        let layout: Layout =
            values.iter().map(|value| (value.dtype, value.shape.clone())).collect();
        let previous =
            self.consumers.0.lock().entry(consumer).or_insert_with(|| layout.clone()).clone();
        let new = describe(&layout);
        let old = describe(&previous);
        ensure!(
            layout == previous,
            InvalidArgument,
            "Shape {new} does not match previous shape element_type: {old} of consumer {consumer}"
        );

        let (dtypes, shapes): (Vec<_>, Vec<_>) = layout.into_iter().unzip();
        let node =
            builder.op("Outfeed").input(token).inputs(values.iter().map(|value| &value.tensor));
        Ok(node
            .attr("consumer", i64::from(consumer))
            .attr("dtypes", dtypes)
            .attr("shapes", shapes)
            .finish())
    }
}

fn describe(layout: &Layout) -> String {
    format!(
        "({})",
        layout
            .iter()
            .map(|(dtype, shape)| format!("{dtype}{shape}"))
            .collect::<Vec<_>>()
            .join(", ")
    )
}
