use std::sync::Arc;

use rondel_functions::{CompileOptions, Program, Runtime};
use rondel_graph::{Node, Signatures, TensorName};
use rondel_partition::Source;
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, PartialShape, Tensor};

use super::request;
use crate::StepOptions;
use crate::manager::dead_fetch;

/// One combination of feeds, fetches and targets, planned. It is cheap to clone, and may outlive its session.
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
    name: String,
    dtype: DType,
    shape: PartialShape,
}

impl Callable {
    pub(super) fn new(
        runtime: &Runtime,
        source: &Source,
        options: &CompileOptions,
        feeds: &[(&str, DType)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Self> {
        let declared =
            feeds.iter().map(|&(name, dtype)| Feed::new(runtime, source, name, dtype)).collect::<Result<_>>()?;
        let mut request = request(feeds, fetches, targets);
        if runtime.remote().is_some() {
            request = request.fetch_on(runtime.targets()[0].full_name());
        }
        let program = runtime.compile(source.extract(&request, runtime.ops())?, options)?;
        let fetches = fetches.iter().map(|name| name.to_string()).collect();
        Ok(Self(Arc::new(Planned { runtime: runtime.clone(), program, feeds: declared, fetches })))
    }

    /// Runs one step, with the feeds' values in the order in which they were named.
    ///
    /// In a job of several processes, the one with the first device gets the fetches, and the others get none.
    #[inline]
    pub fn call(&self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        self.call_with(feeds, &StepOptions::default())
    }

    /// Like [`call`](Self::call), with a time-out, a cancellation token or a collector.
    pub fn call_with(&self, feeds: &[Tensor], options: &StepOptions) -> Result<Vec<Tensor>> {
        let Planned { runtime, program, feeds: declared, fetches } = &*self.0;
        ensure!(
            feeds.len() == declared.len(),
            InvalidArgument,
            "{} values were given for {} feeds",
            feeds.len(),
            declared.len()
        );
        declared.iter().zip(feeds).try_for_each(|(declared, value)| declared.check(value))?;

        // Nobody else can know of a step in one process, so its rendezvous is its own and ends with it.
        let id = runtime.next_step_id();
        let mut step = options.step(id);
        if let Some(remote) = runtime.remote() {
            step = step.rendezvous(remote.find(id));
        }
        let fetched = program.executor().run(step.build(), feeds, options.run());
        if let Some(remote) = runtime.remote() {
            remote.clean_up(id);
        }

        let open = |(index, value): (usize, Option<Tensor>)| {
            let value = value.ok_or_else(|| dead_fetch(&fetches[index]))?;
            match &program.fetches()[index].device {
                Some(device) => device.read(value, options.deadline()),
                None => Ok(value),
            }
        };
        fetched?.into_iter().enumerate().map(open).collect()
    }
}

impl Feed {
    fn new(runtime: &Runtime, source: &Source, name: &str, given: DType) -> Result<Self> {
        let (def, output) = (source.producer(name, "feed")?, TensorName::parse(name).output);
        // The node may have an unknown op, or types that only its inputs show. Then its consumers do the checking.
        let node = runtime
            .ops()
            .find(&def.op)
            .and_then(|op| Node::new(def.name.clone(), op.clone(), def.attrs.clone(), &[]).ok());
        if let Some(node) = node.filter(|_| !def.attrs.is_empty()) {
            let outputs = node.output_types();
            ensure!(
                output < outputs.len(),
                InvalidArgument,
                "cannot feed '{name}': {node} has {} outputs",
                outputs.len()
            );
            let wanted = outputs[output];
            ensure!(wanted == given, InvalidArgument, "the feed '{name}' holds {given}, but the graph wants {wanted}");
        }
        let shape = def.op.starts_with("Placeholder").then(|| def.attrs.get("shape").ok()).flatten();
        Ok(Self { name: name.into(), dtype: given, shape: shape.unwrap_or_default() })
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
