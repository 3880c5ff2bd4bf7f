//! A group's collectives on tensors in a GPU's memory.

mod set_up;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use rondel_cuda::Gpu;
use rondel_device::Streams;
use rondel_nccl::{Clique, Collective, IdRequest, Nccl, Running, UniqueId};
use rondel_status::{Result, bail, status};
use rondel_sync::{Deadline, Mutex, spin_until};
use rondel_tensor::{DType, Shape, Tensor};

use crate::{Element, Fault, Group, ReduceOp, bf16, f16};

impl Group {
    /// Gives every rank the leader's new NCCL id. All ranks call this, and each is one process of
    /// the clique.
    pub fn nccl_id(&mut self, request: &IdRequest<'_>) -> Result<UniqueId> {
        // Only the leader's bytes are not zeros, so nobody needs to know its rank.
        let made =
            if request.is_leader { request.nccl.unique_id() } else { Ok(UniqueId([0; 128])) };
        let mut id = made.inspect_err(|error| self.abort(error))?;
        self.all_reduce(&mut id.0, ReduceOp::Max).map(|()| id)
    }

    /// [`nccl_id`](Self::nccl_id) as a callback for [`Cliques::with_id_callback`](rondel_nccl::Cliques::with_id_callback). The processes
    /// must set up their cliques in the same order, one at a time. A [`subgroup`](Self::subgroup)
    /// of all ranks is a group to spare.
    pub fn into_id_callback(
        self,
    ) -> impl Fn(&IdRequest<'_>) -> Result<UniqueId> + Send + Sync + 'static {
        let group = Mutex::new(self);
        move |request| {
            let mut group = group.lock();
            group.set_timeout(request.deadline.remaining().unwrap_or(Duration::MAX));
            group.nccl_id(request)
        }
    }
}

/// A [`Group`] whose ranks each have a GPU. Calls are checked and timed as the group's are, and
/// return when done.
///
/// ```no_run
/// use rondel_collectives::{GpuGroup, Group, ReduceOp};
/// use rondel_cuda::Platform;
/// use rondel_device::Streams;
/// use rondel_tensor::Tensor;
///
/// let group = Group::from_env()?;
/// let platform = Platform::open()?;
/// let gpu = platform.gpu(group.rank() % platform.cards(), "gpu")?;
/// let mut gradients = gpu.upload(&Tensor::from([1.0f32; 1000]))?;
/// GpuGroup::new(group, gpu)?.all_reduce(&mut gradients, ReduceOp::Mean)?;
/// # Ok::<(), rondel_collectives::Status>(())
/// ```
#[derive(Debug)]
pub struct GpuGroup {
    group: Group,
    gpu: Arc<Gpu>,
    /// Or why there is none.
    clique: Result<Clique, String>,
}

impl GpuGroup {
    /// All ranks call this. They use NCCL if each can, and has a card of its own. Otherwise they go
    /// through the host, and [say why](Self::fallback).
    pub fn new(group: Group, gpu: Arc<Gpu>) -> Result<Self> {
        let nccl = match group.size() {
            1 => Err(status!(FailedPrecondition, "it is the only rank")),
            _ => Nccl::open_for(&gpu),
        };
        Self::set_up(group, gpu, nccl)
    }

    /// Like [`new`](Self::new), with a library of the caller's choice, or none.
    pub fn with_nccl(group: Group, gpu: Arc<Gpu>, nccl: Option<Nccl>) -> Result<Self> {
        Self::set_up(group, gpu, nccl.ok_or_else(|| status!(NotFound, "it was given no NCCL")))
    }

    fn set_up(mut group: Group, gpu: Arc<Gpu>, nccl: Result<Nccl>) -> Result<Self> {
        let clique = set_up::connect(&mut group, &gpu, nccl)?;
        Ok(Self { group, gpu, clique })
    }

    /// Whether tensors travel by NCCL.
    pub fn uses_nccl(&self) -> bool {
        self.clique.is_ok()
    }

    /// Why tensors travel through the host, if they do. All ranks give the same reason.
    pub fn fallback(&self) -> Option<&str> {
        self.clique.as_ref().err().map(String::as_str)
    }

    /// The group, for its settings and for collectives on slices.
    pub fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    /// Replaces `values` on every rank by the reduction of all ranks' values, in place unless
    /// another holds them.
    pub fn all_reduce(&mut self, values: &mut Tensor, op: ReduceOp) -> Result<()> {
        self.run_in_place(Collective::AllReduce(op), values)
    }

    /// Replaces `values` on every rank by those of `root`.
    pub fn broadcast(&mut self, values: &mut Tensor, root: usize) -> Result<()> {
        self.run_in_place(Collective::Broadcast(Some(root)), values)
    }

    /// Every rank's `mine`, in rank order along a new first dimension.
    pub fn all_gather(&mut self, mine: &Tensor) -> Result<Tensor> {
        let mut shape = mine.shape().clone();
        shape.insert(0, self.group.size());
        self.run(Collective::AllGather, mine, Output::New(shape))
    }

    /// This rank's part, along the first dimension, of the reduction of every rank's `all`.
    pub fn reduce_scatter(&mut self, all: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let mut shape = all.shape().clone();
        if let Some(rows) = shape.first_mut() {
            *rows /= self.group.size();
        }
        self.run(Collective::ReduceScatter(op), all, Output::New(shape))
    }

    fn run_in_place(&mut self, collective: Collective, values: &mut Tensor) -> Result<()> {
        let is_ours = values.is_unique() && values.device_buffer().is_some();
        let output = if is_ours { Output::Input } else { Output::New(values.shape().clone()) };
        *values = self.run(collective, values, output)?;
        Ok(())
    }

    /// Any failure fails the group, so that no other rank is left waiting.
    fn run(&mut self, collective: Collective, input: &Tensor, output: Output) -> Result<Tensor> {
        let outcome = self.try_run(collective, input, output);
        if let Err(error) = &outcome {
            self.group.abort(error);
            if let Ok(clique) = &self.clique {
                clique.abort(error.clone());
            }
        }
        outcome
    }

    fn try_run(
        &mut self,
        collective: Collective,
        input: &Tensor,
        output: Output,
    ) -> Result<Tensor> {
        let deadline = Deadline::after(self.group.settings.timeout);
        // All ranks have allocated before any holds back allocations for its launch.
        let uses_nccl = self.uses_nccl() && Nccl::supports(collective, input.dtype());
        let input = &*if uses_nccl { self.gpu.reach(input)? } else { Cow::Borrowed(input) };
        let output = match output {
            Output::Input => input.clone(),
            Output::New(shape) => self.gpu.allocate(input.dtype(), shape)?,
        };
        self.agree(Signature { collective, dtype: input.dtype(), len: input.len() as u64 })?;
        match &self.clique {
            Ok(clique) if uses_nccl => {
                let barrier = || self.group.barrier();
                let running =
                    clique.start_after(barrier, collective, &[(input, &output)], deadline)?;
                self.await_nccl(running, deadline)?;
            }
            _ => {
                let input = match input.device_buffer() {
                    Some(_) => self.gpu.read(input, deadline)?,
                    None => input.clone(),
                };
                let result = on_host(&mut self.group, collective, input, output.shape())?;
                self.gpu.copy(&output, &result)?;
            }
        }
        Ok(output)
    }

    /// NCCL does not notice a rank that has died, so this watches the group meanwhile.
    fn await_nccl(&self, mut running: Running, deadline: Deadline) -> Result<()> {
        let group = self.group.handle();
        while !spin_until(Duration::from_micros(200), || running.poll().unwrap_or(true))
            && !deadline.has_passed()
        {
            if let Some(cause) = group.failure() {
                return Err(cause);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        running.wait(deadline)
    }

    /// NCCL hangs on calls that differ, and on ranks that stay away. The group names both.
    fn agree(&mut self, ours: Signature) -> Result<()> {
        let mut all = vec![[0; 4]; self.group.size()];
        self.group.all_gather(&ours.to_words(), all.as_flattened_mut())?;
        for (other, words) in all.into_iter().enumerate() {
            let theirs = Signature::from_words(words)?;
            if theirs != ours {
                let rank = self.group.rank();
                let error = status!(
                    InvalidArgument,
                    "the calls differ: rank {rank} called {ours}, but rank {other} called {theirs}"
                );
                return Err(error.with_cause(Fault::CallsDiffer(rank, other)));
            }
        }
        Ok(())
    }
}

/// Where a call puts its result.
enum Output {
    Input,
    New(Shape),
}

/// What the ranks' calls must have in common.
#[derive(Clone, Copy, PartialEq)]
struct Signature {
    collective: Collective,
    dtype: DType,
    len: u64,
}

impl Signature {
    fn to_words(self) -> [u64; 4] {
        let [kind, parameter] = self.collective.to_words();
        [kind, parameter, self.dtype.number() as u64, self.len]
    }

    fn from_words([kind, parameter, dtype, len]: [u64; 4]) -> Result<Self> {
        let collective = Collective::from_words([kind, parameter])
            .ok_or_else(|| status!(InvalidArgument, "a rank made a call that is no GPU's"))?;
        Ok(Self { collective, dtype: DType::from_number(dtype as i32), len })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}[{}]", self.collective, self.dtype, self.len)
    }
}

fn on_host(
    group: &mut Group,
    collective: Collective,
    mut input: Tensor,
    shape: &Shape,
) -> Result<Tensor> {
    let dtype = input.dtype();
    if let Collective::Broadcast(Some(root)) = collective {
        group.broadcast(input.as_bytes_mut()?, root)?;
        return Ok(input);
    }
    let Some(op) = collective.reduce_op() else {
        let mut all = Tensor::zeros(dtype, shape.clone())?;
        group.all_gather(input.as_bytes()?, all.as_bytes_mut()?)?;
        return Ok(all);
    };
    let reduce = match dtype {
        DType::F16 => reduce::<f16>,
        DType::BF16 => reduce::<bf16>,
        DType::F32 => reduce::<f32>,
        DType::F64 => reduce::<f64>,
        DType::I8 => reduce::<i8>,
        DType::I16 => reduce::<i16>,
        DType::I32 => reduce::<i32>,
        DType::I64 => reduce::<i64>,
        DType::U8 => reduce::<u8>,
        DType::U16 => reduce::<u16>,
        DType::U32 => reduce::<u32>,
        DType::U64 => reduce::<u64>,
        _ => bail!(InvalidArgument, "tensors of {dtype} cannot be reduced"),
    };
    if let Collective::AllReduce(_) = collective {
        reduce(group, op, input.as_bytes_mut()?, None)?;
        return Ok(input);
    }
    let mut part = Tensor::zeros(dtype, shape.clone())?;
    reduce(group, op, input.as_bytes_mut()?, Some(part.as_bytes_mut()?))?;
    Ok(part)
}

/// Reduces `values` in place, or scatters their reduction into `part`.
fn reduce<T: Element>(
    group: &mut Group,
    op: ReduceOp,
    values: &mut [u8],
    part: Option<&mut [u8]>,
) -> Result<()> {
    match part {
        Some(part) => group.reduce_scatter::<T>(cast_slice(values), cast_slice_mut(part), op),
        None => group.all_reduce::<T>(cast_slice_mut(values), op),
    }
}
