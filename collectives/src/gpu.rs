//! A group's collectives on tensors in a GPU's memory.

use std::sync::Arc;
use std::time::Duration;

use rondel_cuda::Gpu;
use rondel_device::{GlobalDeviceId, Streams};
use rondel_nccl::{Clique, CliqueKey, Cliques, Collective, IdRequest, Nccl, UniqueId};
use rondel_status::{Result, bail, ensure};
use rondel_sync::{CancelToken, Deadline, Mutex, spin_until};
use rondel_tensor::{DType, Shape, Tensor};

use crate::{Element, Group, ReduceOp, bf16, f16};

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

    /// [`nccl_id`](Self::nccl_id) as a callback for [`Cliques::with_id_callback`]. The processes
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
/// ```
/// use rondel_collectives::{GpuGroup, Group, ReduceOp};
/// use rondel_cuda::{Fake, Platform};
/// use rondel_device::Streams;
/// use rondel_tensor::Tensor;
///
/// let group = Group::from_env()?;
/// let platform = Platform::open().unwrap_or_else(|_| Fake::new(1, 0).platform());
/// let gpu = platform.gpu(group.rank() % platform.cards(), "gpu")?;
/// let mut gradients = gpu.upload(&Tensor::from([1.0f32; 1000]))?;
/// GpuGroup::new(group, gpu)?.all_reduce(&mut gradients, ReduceOp::Mean)?;
/// # Ok::<(), rondel_collectives::Status>(())
/// ```
#[derive(Debug)]
pub struct GpuGroup {
    group: Group,
    gpu: Arc<Gpu>,
    clique: Option<Clique>,
}

impl GpuGroup {
    /// All ranks call this. If each has NCCL and a card of its own they use NCCL, and otherwise go
    /// through the host.
    pub fn new(group: Group, gpu: Arc<Gpu>) -> Result<Self> {
        let nccl = (group.size() > 1).then(|| Nccl::open().ok()).flatten();
        Self::with_nccl(group, gpu, nccl)
    }

    /// Like [`new`](Self::new), with a library of the caller's choice, or none.
    pub fn with_nccl(mut group: Group, gpu: Arc<Gpu>, nccl: Option<Nccl>) -> Result<Self> {
        let mut offers = vec![[0u8; 17]; group.size()];
        group.all_gather(
            &[&gpu.uuid()[..], &[nccl.is_some().into()]].concat(),
            offers.as_flattened_mut(),
        )?;
        offers.sort_unstable();
        let suits = offers.iter().all(|offer| offer[16] == 1)
            && offers.windows(2).all(|pair| pair[0] != pair[1]);
        let Some(nccl) = nccl.filter(|_| suits) else {
            return Ok(Self { group, gpu, clique: None });
        };

        let key = CliqueKey::new((0..group.size() as u32).map(GlobalDeviceId))?;
        let local = [(GlobalDeviceId(group.rank() as u32), gpu.clone())];
        let deadline = Deadline::after(group.settings.timeout);
        let clique =
            Cliques::new(nccl).acquire_with(key, local, deadline, &CancelToken::new(), |request| {
                group.nccl_id(request)
            });
        let clique = clique.inspect_err(|error| group.abort(error))?;
        group.barrier().map(|()| Self { group, gpu, clique: Some(clique) })
    }

    /// Whether tensors travel by NCCL.
    pub fn uses_nccl(&self) -> bool {
        self.clique.is_some()
    }

    /// The group, for its settings and for collectives on slices.
    pub fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    /// Replaces `values` on every rank by the reduction of all ranks' values, in place unless
    /// another holds them.
    pub fn all_reduce(&mut self, values: &mut Tensor, op: ReduceOp) -> Result<()> {
        *values = self.run(
            Collective::AllReduce(translate(op)),
            op,
            values,
            values.shape().clone(),
            values.is_unique(),
        )?;
        Ok(())
    }

    /// Replaces `values` on every rank by those of `root`.
    pub fn broadcast(&mut self, values: &mut Tensor, root: usize) -> Result<()> {
        *values = self.run(
            Collective::Broadcast(root),
            ReduceOp::Sum,
            values,
            values.shape().clone(),
            values.is_unique(),
        )?;
        Ok(())
    }

    /// Every rank's `mine`, in rank order along a new first dimension.
    pub fn all_gather(&mut self, mine: &Tensor) -> Result<Tensor> {
        let mut shape = mine.shape().clone();
        shape.insert(0, self.group.size());
        self.run(Collective::AllGather, ReduceOp::Sum, mine, shape, false)
    }

    /// This rank's part, along the first dimension, of the reduction of every rank's `all`.
    pub fn reduce_scatter(&mut self, all: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let mut shape = all.shape().clone();
        shape.iter_mut().take(1).for_each(|rows| *rows /= self.group.size());
        self.run(Collective::ReduceScatter(translate(op)), op, all, shape, false)
    }

    /// Any failure fails the group, so that no other rank is left waiting.
    fn run(
        &mut self,
        collective: Collective,
        op: ReduceOp,
        input: &Tensor,
        shape: Shape,
        in_place: bool,
    ) -> Result<Tensor> {
        let deadline = Deadline::after(self.group.settings.timeout);
        let mut attempt = || {
            self.agree(&format!("{collective:?} of {}[{}]", input.dtype(), input.len()))?;
            let output = if in_place && input.device_buffer().is_some() {
                input.clone()
            } else {
                self.gpu.allocate(input.dtype(), shape.clone())?
            };
            let Some(clique) = self.clique.as_ref().filter(|_| collective.supports(input.dtype()))
            else {
                let input = if input.device_buffer().is_some() {
                    self.gpu.read(input, deadline)?
                } else {
                    input.clone()
                };
                return self
                    .gpu
                    .copy(&output, &on_host(&mut self.group, collective, op, input, &shape)?)
                    .map(|()| output);
            };
            let mut running =
                clique.start(collective, &[(&*self.gpu.reach(input)?, &output)], deadline)?;
            let group = self.group.handle();
            while !spin_until(Duration::from_micros(200), || running.poll().unwrap_or(true))
                && !deadline.has_passed()
            {
                if let Some(cause) = group.failure() {
                    return Err(cause);
                }
                std::thread::sleep(Duration::from_micros(50));
            }
            running.wait(deadline).map(|()| output)
        };
        attempt().inspect_err(|error| {
            self.group.abort(error);
            self.clique.iter().for_each(|clique| _ = clique.abort(error.clone()));
        })
    }

    /// NCCL hangs on calls that differ, and on ranks that stay away. The group names both.
    fn agree(&mut self, call: &str) -> Result<()> {
        const WIDTH: usize = 72;
        let mine = format!("{call:WIDTH$.WIDTH$}");
        let mut all = vec![0; WIDTH * self.group.size()];
        self.group.all_gather(mine.as_bytes(), &mut all)?;
        if let Some((rank, theirs)) =
            all.chunks(WIDTH).enumerate().find(|(_, theirs)| *theirs != mine.as_bytes())
        {
            let me = self.group.rank();
            let theirs = String::from_utf8_lossy(theirs.trim_ascii_end());
            bail!(
                InvalidArgument,
                "the calls differ: rank {me} called {call}, but rank {rank} called {theirs}"
            );
        }
        Ok(())
    }
}

fn translate(op: ReduceOp) -> rondel_nccl::ReduceOp {
    match op {
        ReduceOp::Sum => rondel_nccl::ReduceOp::Sum,
        ReduceOp::Mean => rondel_nccl::ReduceOp::Mean,
        ReduceOp::Product => rondel_nccl::ReduceOp::Product,
        ReduceOp::Min => rondel_nccl::ReduceOp::Min,
        ReduceOp::Max => rondel_nccl::ReduceOp::Max,
    }
}

fn on_host(
    group: &mut Group,
    collective: Collective,
    op: ReduceOp,
    mut input: Tensor,
    shape: &Shape,
) -> Result<Tensor> {
    fn reduce<T: Element>(
        group: &mut Group,
        op: ReduceOp,
        input: &mut [u8],
        part: Option<&mut [u8]>,
    ) -> Result<()> {
        match part {
            Some(part) => group.reduce_scatter::<T>(
                bytemuck::cast_slice(input),
                bytemuck::cast_slice_mut(part),
                op,
            ),
            None => group.all_reduce::<T>(bytemuck::cast_slice_mut(input), op),
        }
    }
    let reduce = match input.dtype() {
        DType::F16 => reduce::<f16>,
        DType::BF16 => reduce::<bf16>,
        DType::F32 => reduce::<f32>,
        DType::F64 => reduce::<f64>,
        DType::I8 => reduce::<i8>,
        DType::I16 => reduce::<i16>,
        DType::I32 => reduce::<i32>,
        DType::I64 => reduce::<i64>,
        DType::U16 => reduce::<u16>,
        DType::U32 => reduce::<u32>,
        DType::U64 => reduce::<u64>,
        _ => reduce::<u8>,
    };
    let reduces = matches!(collective, Collective::AllReduce(_) | Collective::ReduceScatter(_));
    let dtype = input.dtype();
    ensure!(
        !reduces || dtype.is_float() || dtype.is_integer(),
        InvalidArgument,
        "tensors of {dtype} cannot be reduced"
    );
    match collective {
        Collective::AllReduce(_) => reduce(group, op, input.as_bytes_mut()?, None).map(|()| input),
        Collective::Broadcast(root) => group.broadcast(input.as_bytes_mut()?, root).map(|()| input),
        _ => {
            let mut output = Tensor::zeros(input.dtype(), shape.clone())?;
            match reduces {
                true => reduce(group, op, input.as_bytes_mut()?, Some(output.as_bytes_mut()?)),
                false => group.all_gather(input.as_bytes()?, output.as_bytes_mut()?),
            }
            .map(|()| output)
        }
    }
}
