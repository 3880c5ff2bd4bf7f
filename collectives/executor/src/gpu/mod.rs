//! Collectives that stay in the memory of GPUs.

mod nccl;
mod ring;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use rondel_cuda::{Compiler, Function, Gpu};
use rondel_device::Streams;
use rondel_nccl::{CliqueKey, Cliques, Nccl};
use rondel_status::{Result, status};
use rondel_sync::Mutex;
use rondel_tensor::{DType, Shape, Tensor, bf16, f16};

use crate::{Algorithm, Backend, Collective, Meeting, Member, Request, direct};

/// Runs collectives among GPUs: by NCCL when each has a card of its own, and otherwise on the ring,
/// or by plain copies where nothing is reduced. [`Algorithm::Ring`] rules NCCL out, and
/// [`Algorithm::Reproducible`] reduces on the host.
#[derive(Default)]
pub struct GpuBackend {
    /// `None` if NCCL is not installed.
    cliques: OnceLock<Option<Cliques>>,
    queues: Mutex<HashMap<CliqueKey, nccl::CliqueQueue>>,
}

impl GpuBackend {
    /// A backend that loads NCCL when it first has a use for it, and does without if that fails.
    pub fn new() -> Self {
        Self::default()
    }

    /// A backend that uses `cliques`. If they have an id callback, groups across processes use NCCL
    /// too: every process must then have one, and every device a card of its own.
    pub fn with_cliques(cliques: Cliques) -> Self {
        Self { cliques: Some(cliques).into(), queues: Mutex::default() }
    }

    /// The cliques, if NCCL suits the meeting. All of its processes come to the same answer.
    fn cliques_for(&self, meeting: &Meeting, gpus: &[Arc<Gpu>]) -> Option<&Cliques> {
        if meeting.algorithm() != Algorithm::Auto
            || meeting.request().signature.collective == Collective::AllToAll
        {
            return None;
        }
        if let Some(peers) = meeting.peers() {
            let all_gpus = peers.iter().all(|peer| peer.name.kind.as_deref() == Some("GPU"));
            let cliques = self.cliques.get()?.as_ref()?;
            return (all_gpus && cliques.has_id_callback() && !meeting.includes_tensorflow())
                .then_some(cliques);
        }
        let shares =
            |index: usize| gpus[..index].iter().any(|other| other.card() == gpus[index].card());
        if gpus.len() < 2 || (0..gpus.len()).any(shares) {
            return None;
        }
        self.cliques.get_or_init(|| Nccl::open().ok().map(Cliques::new)).as_ref()
    }
}

impl Backend for GpuBackend {
    fn take(&self, meeting: Meeting) -> Option<Meeting> {
        let reduces = meeting.request().signature.reduces();
        if reduces && meeting.algorithm() == Algorithm::Reproducible {
            return Some(meeting);
        }
        let gpus: Option<Vec<_>> =
            meeting.members.iter().map(|member| Gpu::shared(&member.device)).collect();
        let Some(gpus) = gpus
            .filter(|_| !reduces || Compiler::TYPES.contains(&meeting.request().signature.dtype))
        else {
            return Some(meeting);
        };
        let on_device = |member: &Member| {
            member.request.input().is_some_and(|input| input.device_buffer().is_some())
        };
        let is_local = meeting.peers.is_none();
        let is_on_device = meeting.members.iter().any(on_device);
        if is_local && !is_on_device {
            return Some(meeting);
        }
        if let Some(cliques) = self.cliques_for(&meeting, &gpus) {
            match nccl::CliqueQueue::of(&self.queues, cliques, &meeting, gpus) {
                Ok(queue) => queue.submit(meeting),
                Err(status) => meeting.fail(&status),
            }
        } else if reduces && is_on_device {
            let widen = !meeting.includes_tensorflow();
            meeting.run_ring(|member| ring::GpuBuffer::open(member, widen));
        } else if is_local {
            exchange(meeting.into_members(), &gpus);
        } else {
            return Some(meeting);
        }
        None
    }
}

impl std::fmt::Debug for GpuBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GpuBackend").field("cliques", &self.cliques.get()).finish_non_exhaustive()
    }
}

/// The shape of each member's result.
fn result_shape(request: &Request) -> Shape {
    let mut shape = request.signature.shape.clone();
    match request.signature.collective {
        Collective::AllGather => shape[0] = shape[0].saturating_mul(request.signature.size),
        Collective::ReduceScatter(_) => shape[0] /= request.signature.size,
        _ => {}
    }
    shape
}

/// The final op.
fn divide(gpu: &Gpu, values: &Tensor, divisor: u32) -> Result<()> {
    let divisor = match values.dtype() {
        _ if divisor == 1 => return Ok(()),
        DType::F16 => Tensor::scalar(f16::from_f32(divisor as f32)),
        DType::BF16 => Tensor::scalar(bf16::from_f32(divisor as f32)),
        DType::F32 => Tensor::scalar(divisor as f32),
        DType::F64 => Tensor::scalar(f64::from(divisor)),
        DType::I32 => Tensor::scalar(divisor as i32),
        DType::I64 => Tensor::scalar(i64::from(divisor)),
        _ => Tensor::scalar(
            u8::try_from(divisor)
                .map_err(|_| status!(Unimplemented, "a mean of {divisor} bytes"))?,
        ),
    };
    gpu.apply(Function::Div, values, &[values, &divisor])
}

/// A gather, an all-to-all or a broadcast within the process: each member copies the parts that it
/// needs.
fn exchange(mut members: Vec<Member>, gpus: &[Arc<Gpu>]) {
    let inputs: Vec<_> = members.iter_mut().filter_map(Member::take_input).collect();
    let collect = |(member, gpu): (&Member, &Arc<Gpu>)| {
        let result = gpu.allocate(member.request.signature.dtype, result_shape(&member.request))?;
        for (index, input) in inputs.iter().enumerate() {
            let splits = member.request.signature.collective == Collective::AllToAll;
            let part = if splits {
                direct::part(input, member.rank, inputs.len())?
            } else {
                input.clone()
            };
            gpu.copy(&result.view(index * part.len(), [part.len()])?, &part)?;
        }
        Ok(result)
    };
    let results: Vec<_> = members.iter().zip(gpus).map(collect).collect();
    for (member, result) in members.into_iter().zip(results) {
        member.finish(result);
    }
}
