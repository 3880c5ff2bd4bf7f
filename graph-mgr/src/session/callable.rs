use std::sync::Arc;

use rondel_graph::{Node, Signatures, TensorName};
use rondel_partition::{Request, Source};
use rondel_runtime::{Program, Runtime};
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, PartialShape, Tensor};

use super::Session;
use crate::StepOptions;
use crate::manager::dead_fetch;

/// One combination of feeds, fetches and targets, planned. It is cheap to clone, and may outlive
/// its session.
#[derive(Clone)]
pub struct Callable(Arc<Planned>);

struct Planned {
    runtime: Runtime,
    program: Program,
    feeds: Vec<Feed>,
    fetches: Vec<String>,
}

/// What the graph declares of a fed tensor.
struct Feed {
    /// Its key in a signature, or else its name in the graph.
    name: String,
    dtype: DType,
    shape: PartialShape,
}

impl Session {
    /// Plans a request on the session's devices. `source` is the session's, or shares its state.
    pub(super) fn plan(
        &self,
        source: &Source,
        mut request: Request,
        options: &StepOptions,
    ) -> Result<Callable> {
        let runtime = &self.runtime;
        if runtime.remote().is_some() {
            request = request.fetch_on(runtime.targets()[0].full_name());
        }
        self.together(options, || {
            let mut feeds = Vec::new();
            for (tensor, dtype) in request.feeds() {
                feeds.push(Feed::new(self, source, tensor, *dtype)?);
            }
            let nodes = source.extract(&request, runtime.ops())?;
            self.check_inputs_are_fed(&nodes)?;
            let program = runtime.compile(nodes, &self.options)?;
            let fetches = request.fetches().to_vec();
            Ok(Callable(Arc::new(Planned { runtime: runtime.clone(), program, feeds, fetches })))
        })
    }
}

impl Callable {
    /// Runs one step, with the feeds' values in the order in which they were named.
    ///
    /// In a job of several processes, the one with the first device gets the fetches, and the
    /// others get none.
    #[inline]
    pub fn call(&self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        self.call_with(feeds, &StepOptions::default())
    }

    /// Like [`call`](Self::call), with a time-out, a cancellation token or a collector.
    pub fn call_with(&self, feeds: &[Tensor], options: &StepOptions) -> Result<Vec<Tensor>> {
        let open = |(index, value): (usize, Option<Tensor>)| {
            value.ok_or_else(|| dead_fetch(&self.0.fetches[index]))
        };
        self.step(feeds, options, |fetched| fetched.into_iter().enumerate().map(open).collect())
    }

    /// Runs one step. `open` gets the fetches in host memory, with `None` for a dead one.
    #[inline]
    pub(super) fn step<T>(
        &self,
        feeds: &[Tensor],
        options: &StepOptions,
        open: impl FnOnce(Vec<Option<Tensor>>) -> Result<T>,
    ) -> Result<T> {
        let Planned { runtime, program, feeds: declared, .. } = &*self.0;
        // Nobody else can know of a step in one process, so its rendezvous is its own and ends with
        // it.
        let id = runtime.next_step_id();
        runtime.run_step(id, options.step(id, !runtime.shares_collectives()), |step| {
            let given = feeds.len();
            let wanted = declared.len();
            ensure!(
                given == wanted,
                InvalidArgument,
                "{given} values were given for {wanted} feeds"
            );
            declared.iter().zip(feeds).try_for_each(|(declared, value)| declared.check(value))?;
            let mut fetched = program.executor().run(step, feeds, options.run())?;
            for (slot, fetch) in fetched.iter_mut().zip(program.fetches()) {
                if let Some(device) = &fetch.device {
                    *slot = slot
                        .take()
                        .map(|value| device.read(value, options.deadline()))
                        .transpose()?;
                }
            }
            open(fetched)
        })
    }
}

impl Feed {
    fn new(session: &Session, source: &Source, name: &str, given: DType) -> Result<Self> {
        let def = source.producer(name, "feed")?;
        let output = TensorName::parse(name).output;
        // The node may have an unknown op, or types that only its inputs show. Then its consumers
        // do the checking.
        let label = session.input_key(name).map_or(name, |(_, key)| key);
        let node =
            session.runtime.ops().find(&def.op).and_then(|op| {
                Node::new(def.name.clone(), op.clone(), def.attrs.clone(), &[]).ok()
            });
        if let Some(node) = node.filter(|_| !def.attrs.is_empty()) {
            let outputs = node.output_types();
            ensure!(
                output < outputs.len(),
                InvalidArgument,
                "cannot feed '{name}': {node} has {} outputs",
                outputs.len()
            );
            let wanted = outputs[output];
            ensure!(
                wanted == given,
                InvalidArgument,
                "the feed '{label}' holds {given}, but the graph wants {wanted}"
            );
        }
        let shape =
            def.op.starts_with("Placeholder").then(|| def.attrs.get("shape").ok()).flatten();
        Ok(Self { name: label.into(), dtype: given, shape: shape.unwrap_or_default() })
    }

    #[inline]
    fn check(&self, value: &Tensor) -> Result<()> {
        let Self { name, dtype, shape } = self;
        let fits = value.dtype() == *dtype && shape.admits(value.dims());
        ensure!(
            fits,
            InvalidArgument,
            "the feed '{name}' is {}{}, but the graph wants {dtype}{shape}",
            value.dtype(),
            value.shape()
        );
        Ok(())
    }
}
