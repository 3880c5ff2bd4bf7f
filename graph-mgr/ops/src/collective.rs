//! The collective ops. They hand their calls to the runtime's [`CollectiveExecutor`].
//!
//! The first versions take the group's size and the keys as attributes, and the second as inputs.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use rondel_collective_executor::{
    Collective, CollectiveExecutor, Key, ReduceOp, Request, Subdivisions,
};
use rondel_kernel::{Context, Kernel, KernelSpec, Memory, Registry, Step, kernel};
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, ResultExt, bail, ensure, status};
use rondel_tensor::{DType, PartialShape, Shape, Tensor};

const COMMON: &str = "T: type, communication_hint: string = 'auto', timeout_seconds: float = 0";
const KEY_ATTRS: &str = "group_size: int, group_key: int, instance_key: int";
const KEY_INPUTS: &str = "group_size: int32, group_key: int32, instance_key: int32";
const ORDERED: &str = "is_stateless: bool = false, Nordering_token: int = 0";
const OPS: &str = "merge_op: string, final_op: string";

pub(crate) fn register(ops: &mut Registry) {
    type Read = fn(&KernelSpec<'_>) -> Result<Work>;
    let mut define = |name: &str, inputs: &str, attrs: &str, read: Read| {
        let signature = format!("stateful {name}({inputs}) -> (data: T) {{ {COMMON}{attrs} }}");
        let sends = inputs.starts_with("input");
        ops.define(&signature, move |spec| CollectiveKernel::create(spec, read(spec)?, sends));
    };
    let gather: Read = |_| Ok(Work::plain(Collective::AllGather));
    let all_to_all: Read = |_| Ok(Work::plain(Collective::AllToAll));
    let broadcast: Read = |_| Ok(Work::plain(Collective::Broadcast(None)));

    let attrs =
        format!(", {KEY_ATTRS}, {OPS}, subdiv_offsets: list(int), wait_for: list(int) = []");
    define("CollectiveReduce", "input: T", &attrs, |spec| {
        Work::reduction(spec, Collective::AllReduce, offsets(spec)?)
    });
    let attrs = format!(", {KEY_ATTRS}, shape: shape");
    define("CollectiveGather", "input: T", &attrs, gather);
    define("CollectiveBcastSend", "input: T", &attrs, broadcast);
    define("CollectiveBcastRecv", "", &attrs, broadcast);

    let inputs = format!("input: T, {KEY_INPUTS}, ordering_token: Nordering_token*resource");
    let attrs = format!(", {ORDERED}, {OPS}, max_subdivs_per_device: int = -1");
    define("CollectiveReduceV2", &inputs, &attrs, |spec| {
        Work::reduction(spec, Collective::AllReduce, per_device(spec)?)
    });
    define("CollectiveReduceScatterV2", &inputs, &attrs, |spec| {
        Work::reduction(spec, Collective::ReduceScatter, per_device(spec)?)
    });
    define("CollectiveGatherV2", &inputs, &format!(", {ORDERED}"), gather);
    define("CollectiveAllToAllV2", &inputs, &format!(", {ORDERED}"), all_to_all);
    define("CollectiveBcastSendV2", &format!("input: T, {KEY_INPUTS}"), "", broadcast);
    let inputs = format!("{KEY_INPUTS}, shape: Tshape");
    define("CollectiveBcastRecvV2", &inputs, ", Tshape: type = int32", broadcast);

    ops.define(
        "stateful CollectiveAssignGroupV2(group_assignment: int32, device_index: int32, base_key: int32) \
         -> (group_size: int32, group_key: int32)",
        |_| kernel(assign_group),
    );
}

/// The parts of a request that a node's op and attributes decide.
struct Work {
    collective: Collective,
    divides: bool,
    subdivisions: Subdivisions,
}

impl Work {
    fn plain(collective: Collective) -> Self {
        Self { collective, divides: false, subdivisions: Subdivisions::One }
    }

    fn reduction(
        spec: &KernelSpec<'_>,
        kind: fn(ReduceOp) -> Collective,
        subdivisions: Subdivisions,
    ) -> Result<Self> {
        let divides = match spec.attr("final_op")? {
            "Id" => false,
            "Div" => true,
            other => bail!(InvalidArgument, "final_op is {other:?}, not Id or Div"),
        };
        let op = match spec.attr("merge_op")? {
            "Add" if divides => ReduceOp::Mean,
            "Add" => ReduceOp::Sum,
            "Mul" => ReduceOp::Product,
            "Min" => ReduceOp::Min,
            "Max" => ReduceOp::Max,
            other => bail!(InvalidArgument, "merge_op is {other:?}, not Add, Mul, Min or Max"),
        };
        Ok(Self { collective: kind(op), divides: divides && op != ReduceOp::Mean, subdivisions })
    }
}

fn offsets(spec: &KernelSpec<'_>) -> Result<Subdivisions> {
    let offsets: Vec<i64> = spec.attr("subdiv_offsets")?;
    Ok(if offsets.is_empty() { Subdivisions::One } else { Subdivisions::Offsets(offsets.into()) })
}

fn per_device(spec: &KernelSpec<'_>) -> Result<Subdivisions> {
    Ok(match spec.attr::<i64>("max_subdivs_per_device")? {
        ..0 => Subdivisions::One,
        0 => Subdivisions::PerDevice(2), // TensorFlow's default.
        limit => Subdivisions::PerDevice(limit as usize),
    })
}

/// Finds the row of `group_assignment` that holds the device.
fn assign_group(context: &mut Context<'_>) -> Result<()> {
    let groups = context.input(0);
    let device = context.input(1).item::<i32>()?;
    let base = context.input(2).item::<i32>()?;
    let &[_, size] = groups.dims() else {
        bail!(
            InvalidArgument,
            "group_assignment has the shape {}, not that of a matrix",
            groups.shape()
        );
    };
    let Some(position) = groups.as_slice::<i32>()?.iter().position(|&member| member == device)
    else {
        bail!(InvalidArgument, "device {device} is in no group of group_assignment");
    };
    let key = base.wrapping_add((position / size) as i32);
    ensure!(key != 0, InvalidArgument, "the group key 0 is reserved; use another base_key");
    context.set_output(0, Tensor::scalar(size as i32));
    context.set_output(1, Tensor::scalar(key));
    Ok(())
}

struct CollectiveKernel {
    executor: Arc<CollectiveExecutor>,
    work: Work,
    /// Whether input 0 is the tensor. Only the receiver of a broadcast has none.
    sends: bool,
    /// The group's size, the group key and the instance key, if they are attributes.
    keys: Option<[i64; 3]>,
    /// Added to the group key, so that each replica of a graph has groups of its own.
    group_offset: i64,
    dtype: DType,
    /// The shape that a first version's broadcast declares.
    declared: Option<PartialShape>,
    timeout: Option<Duration>,
    /// The keys of the latest run, to explain a time-out.
    latest: [AtomicI64; 2],
}

impl CollectiveKernel {
    fn create(spec: &KernelSpec<'_>, work: Work, sends: bool) -> Result<Box<dyn Kernel>> {
        let executor = spec.service().ok_or_else(|| {
            status!(FailedPrecondition, "this runtime has no collective executor")
        })?;
        let first_version = !spec.node().op().ends_with("V2");
        let keys = || {
            Result::<_>::Ok([
                spec.attr("group_size")?,
                spec.attr("group_key")?,
                spec.attr("instance_key")?,
            ])
        };
        Ok(Box::new(Self {
            executor,
            sends,
            keys: first_version.then(keys).transpose()?,
            group_offset: (spec.node().replica().unwrap_or(0) as i64) << 32,
            dtype: spec.attr("T")?,
            declared: (first_version && work.collective == Collective::Broadcast(None))
                .then(|| spec.attr("shape"))
                .transpose()?,
            timeout: Duration::try_from_secs_f32(spec.attr("timeout_seconds")?)
                .ok()
                .filter(|timeout| !timeout.is_zero()),
            latest: Default::default(),
            work,
        }))
    }

    fn keys(&self, context: &Context<'_>) -> Result<[i64; 3]> {
        let read = |index: usize, name: &'static str| {
            context
                .input(usize::from(self.sends) + index)
                .item::<i32>()
                .map(i64::from)
                .context(|| name)
        };
        self.keys.map_or_else(
            || Ok([read(0, "group_size")?, read(1, "group_key")?, read(2, "instance_key")?]),
            Ok,
        )
    }

    fn received_shape(&self, context: &Context<'_>) -> Result<Shape> {
        if let Some(declared) = &self.declared {
            return declared.to_shape().ok_or_else(|| {
                status!(InvalidArgument, "the shape {declared} is not fully known")
            });
        }
        let dims = context.input(3);
        ensure!(
            dims.rank() <= 1,
            InvalidArgument,
            "shape must be a vector, but has the shape {}",
            dims.shape()
        );
        match dims.dtype() {
            DType::I64 => Shape::from_signed(dims.as_slice()?),
            _ => Shape::from_signed(
                &dims.as_slice::<i32>()?.iter().map(|&dim| dim.into()).collect::<Vec<_>>(),
            ),
        }
    }
}

fn key(group: i64, instance: i64, step: &Step, frame: FrameIter) -> Key {
    Key::new(group, instance).in_scope(step.id(), frame.frame, frame.iteration)
}

impl Kernel for CollectiveKernel {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let [size, group, instance] = self.keys(context)?;
        let size = usize::try_from(size)
            .map_err(|_| status!(InvalidArgument, "group_size is {size}, not positive"))?;
        let group = group.wrapping_add(self.group_offset);
        self.latest[0].store(group, Relaxed);
        self.latest[1].store(instance, Relaxed);
        let key = key(group, instance, context.step(), context.frame());
        let mut request = if self.sends {
            let input = context.take_input(0);
            if let Some(declared) =
                self.declared.as_ref().filter(|declared| !declared.admits(input.dims()))
            {
                bail!(
                    InvalidArgument,
                    "the input has the shape {}, but {declared} was declared",
                    input.shape()
                );
            }
            let Work { collective, divides, subdivisions } = &self.work;
            Request::new(key, size, *collective, input)
                .divides(*divides)
                .subdivisions(subdivisions.clone())
        } else {
            Request::receive(key, size, self.dtype, self.received_shape(context)?)
        };
        if let Some(timeout) = self.timeout {
            request = request.timeout(timeout);
        }
        let completion = context.defer();
        let done = |result| completion.finish_with(result);
        let step = context.step();
        self.executor.start_holding(
            context.device(),
            request,
            step.cancel_token(),
            step.block(),
            done,
        );
        Ok(())
    }

    fn input_memory(&self, index: usize) -> Memory {
        if self.sends && index == 0 { Memory::Any } else { Memory::Host }
    }

    fn output_memory(&self, _: usize) -> Memory {
        Memory::Any
    }

    fn waits_for(&self, step: &Step, frame: FrameIter) -> Option<String> {
        let key = key(self.latest[0].load(Relaxed), self.latest[1].load(Relaxed), step, frame);
        self.executor.waits_for(key).or_else(|| Some(format!("the other members of {key}")))
    }
}
