//! Collectives that stay in the memory of GPUs.

mod nccl;
mod ring;

use std::fmt;
use std::sync::{Arc, OnceLock};

use rondel_cuda::{Compiler, Function, Gpu};
use rondel_device::Streams;
use rondel_nccl::Cliques;
use rondel_status::{Result, status};
use rondel_tensor::{DType, Shape, Tensor, bf16, f16};

use self::nccl::Launcher;
use crate::{Algorithm, Backend, Collective, Meeting, Member, Request, direct};

type Report = Arc<dyn Fn(&str) + Send + Sync>;

/// Runs collectives among GPUs: by NCCL when each has a card of its own, and otherwise on the ring,
/// or by plain copies where nothing is reduced. [`Algorithm::Ring`] rules NCCL out, and
/// [`Algorithm::Reproducible`] reduces on the host.
///
/// Across processes, each must have this backend. They share NCCL's id through the executor's
/// cluster, and all do without NCCL if one cannot use it.
#[derive(Default)]
pub struct GpuBackend {
    cliques: Option<Cliques>,
    report: Option<Report>,
    launcher: OnceLock<Result<Launcher>>,
}

impl GpuBackend {
    /// A backend that loads NCCL when it first has a use for it.
    pub fn new() -> Self {
        Self::default()
    }

    /// A backend that uses `cliques`.
    pub fn with_cliques(cliques: Cliques) -> Self {
        Self { cliques: Some(cliques), ..Self::default() }
    }

    /// Calls `report` with the reason when a set of GPUs turns out to be unable to use NCCL.
    #[must_use]
    pub fn on_fallback(self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { report: Some(Arc::new(report)), ..self }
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
        if !may_use_nccl(&meeting, &gpus) {
            return without_nccl(meeting, &gpus);
        }
        let start = || Launcher::start(self.cliques.clone(), self.report.clone());
        match self.launcher.get_or_init(start) {
            Ok(launcher) => launcher.submit(meeting, gpus),
            Err(cause) => meeting.fail(cause),
        }
        None
    }
}

impl fmt::Debug for GpuBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuBackend").field("cliques", &self.cliques).finish_non_exhaustive()
    }
}

/// All processes of a meeting come to the same answer.
fn may_use_nccl(meeting: &Meeting, gpus: &[Arc<Gpu>]) -> bool {
    if meeting.algorithm() != Algorithm::Auto
        || meeting.request().signature.collective == Collective::AllToAll
    {
        return false;
    }
    if let Some(peers) = meeting.peers() {
        let all_gpus = peers.iter().all(|peer| peer.name.kind.as_deref() == Some("GPU"));
        return all_gpus && !meeting.includes_tensorflow();
    }
    let shares =
        |index: usize| gpus[..index].iter().any(|other| other.card() == gpus[index].card());
    gpus.len() > 1 && !(0..gpus.len()).any(shares) && is_on_device(meeting)
}

fn is_on_device(meeting: &Meeting) -> bool {
    let mut inputs = meeting.members.iter().filter_map(|member| member.request.input());
    inputs.any(|input| input.device_buffer().is_some())
}

/// Runs a meeting in the GPUs' memory, or gives it back for the host.
fn without_nccl(meeting: Meeting, gpus: &[Arc<Gpu>]) -> Option<Meeting> {
    if !is_on_device(&meeting) {
        return Some(meeting);
    }
    if meeting.request().signature.reduces() {
        let widen = !meeting.includes_tensorflow();
        meeting.run_ring(|member| ring::GpuBuffer::open(member, widen));
    } else if meeting.peers.is_none() {
        exchange(meeting.into_members(), gpus);
    } else {
        return Some(meeting);
    }
    None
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
