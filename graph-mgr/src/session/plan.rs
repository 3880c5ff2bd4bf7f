//! From a request by name to a registered graph.

use std::sync::Arc;

use rondel_graph::{Node, NodeDef, Signatures, TensorName};
use rondel_partition::{Request, Source};
use rondel_runtime::CompileOptions;
use rondel_status::{Result, ensure};
use rondel_tensor::DType;

use super::dealer::Dealer;
use super::replicas::Feeding;
use super::{Callable, Session};
use crate::manager::Feed;
use crate::options::StepOptions;

/// A request's part of the graph, and how it is to be compiled and fed.
pub(super) struct Extract {
    pub nodes: Vec<NodeDef>,
    pub options: CompileOptions,
    feeds: Vec<Feed>,
    dealer: Option<Dealer>,
}

impl Session {
    /// Plans a request whose feeds are no batch. `source` is the session's, or shares its state.
    pub(super) fn plan(
        &self,
        source: &Source,
        request: Request,
        options: &StepOptions,
    ) -> Result<Callable> {
        self.plan_feeding(source, request, Feeding::Settings, options)
    }

    pub(super) fn plan_feeding(
        &self,
        source: &Source,
        mut request: Request,
        feeding: Feeding<'_>,
        options: &StepOptions,
    ) -> Result<Callable> {
        let runtime = self.runtime();
        if runtime.remote().is_some() {
            request = request.fetch_on(runtime.targets()[0].full_name());
        }
        self.graphs.together(options, |_| {
            let Extract { nodes, feeds, options, dealer } =
                self.extract(source, &request, feeding)?;
            self.check_inputs_are_fed(&nodes)?;
            let fetches = request.fetches().to_vec();
            let graph = self.graphs.register_typed(nodes, feeds, fetches, &options)?;
            Ok(Callable { graph: Arc::new(graph), dealer: dealer.map(Arc::new) })
        })
    }

    pub(super) fn extract(
        &self,
        source: &Source,
        request: &Request,
        feeding: Feeding<'_>,
    ) -> Result<Extract> {
        let mut feeds = Vec::new();
        for (tensor, dtype) in request.feeds() {
            feeds.push(self.declare_feed(source, tensor, *dtype)?);
        }
        let nodes = source.extract(request, self.runtime().ops())?;
        let mut options = self.options.clone();
        let Some(assignment) = &self.assignment else {
            return Ok(Extract { nodes, feeds, options, dealer: None });
        };
        let (replication, dealer) =
            self.replicate(assignment, &nodes, &feeds, request.fetches(), feeding)?;
        options.replication = Some(replication);
        Ok(Extract { nodes, feeds: dealer.declare(), options, dealer: Some(dealer) })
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
        Ok(Feed { name: name.into(), tensor: tensor.into(), dtype, shape })
    }
}
