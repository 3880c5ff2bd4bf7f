//! From a request by name to a registered graph.

use std::sync::Arc;

use rondel_graph::{Node, Signatures, TensorName};
use rondel_partition::{Request, Source};
use rondel_status::{Result, ensure};
use rondel_tensor::DType;

use super::{Callable, Session};
use crate::manager::Feed;
use crate::options::StepOptions;

impl Session {
    /// Plans a request on the session's devices. `source` is the session's, or shares its state.
    pub(super) fn plan(
        &self,
        source: &Source,
        mut request: Request,
        options: &StepOptions,
    ) -> Result<Callable> {
        let runtime = self.runtime();
        if runtime.remote().is_some() {
            request = request.fetch_on(runtime.targets()[0].full_name());
        }
        let handle = self.graphs.together(options, |_| {
            let mut feeds = Vec::new();
            for (tensor, dtype) in request.feeds() {
                feeds.push(self.declare_feed(source, tensor, *dtype)?);
            }
            let nodes = source.extract(&request, runtime.ops())?;
            self.check_inputs_are_fed(&nodes)?;
            self.graphs.register_typed(nodes, feeds, request.fetches().to_vec(), &self.options)
        })?;
        Ok(Callable(Arc::new(handle)))
    }

    fn declare_feed(&self, source: &Source, tensor: &str, dtype: DType) -> Result<Feed> {
        let producer = source.producer(tensor, "feed")?;
        let name = self.input_key(tensor).map_or(tensor, |(_, key)| key);
        // The node may have an unknown op, or types that only its inputs show. Then its consumers
        // do the checking.
        if let Some(op) = self.runtime().ops().find(&producer.op)
            && !producer.attrs.is_empty()
            && let Ok(node) =
                Node::new(producer.name.clone(), op.clone(), producer.attrs.clone(), &[])
        {
            let output = TensorName::parse(tensor).output;
            let outputs = node.output_types();
            ensure!(
                output < outputs.len(),
                InvalidArgument,
                "cannot feed '{tensor}': {node} has {} outputs",
                outputs.len()
            );
            let wanted = outputs[output];
            ensure!(
                wanted == dtype,
                InvalidArgument,
                "the feed '{name}' holds {dtype}, but the graph wants {wanted}"
            );
        }
        let declared = producer.attrs.get("shape").ok();
        let shape = declared.filter(|_| producer.op.starts_with("Placeholder")).unwrap_or_default();
        Ok(Feed { name: name.into(), dtype, shape })
    }
}
