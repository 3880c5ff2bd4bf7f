//! What cliques need of NCCL, or of its double.

use std::fmt;
use std::sync::Arc;

use rondel_collective_call::Collective;
use rondel_cuda::{Gpu, RawStream};
use rondel_status::Result;
use rondel_tensor::DType;

use crate::Release;

/// NCCL's `ncclUniqueId`, by which the processes of a clique find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub [u8; 128]);

pub(crate) trait Api: Send + Sync + 'static {
    fn release(&self) -> Release;

    fn unique_id(&self) -> Result<UniqueId>;

    /// Starts to set up this process's ranks of a clique of `size`.
    fn connect(
        self: Arc<Self>,
        id: &UniqueId,
        size: usize,
        ranks: &[(usize, Arc<Gpu>)],
    ) -> Result<Box<dyn Communicators>>;
}

/// One process's communicators of a clique. No method waits for a peer. Dropping them aborts
/// whatever they are doing.
pub(crate) trait Communicators: Send {
    /// Whether the set-up has finished, or the last collective is on its streams. It also reports
    /// later failures.
    fn poll(&mut self) -> Result<bool>;

    /// Starts to queue a collective for each rank. `count` is the length of the shorter of input
    /// and output.
    fn launch(
        &mut self,
        collective: Collective,
        dtype: DType,
        count: usize,
        streams: &[RawStream],
    ) -> Result<()>;
}

/// The library.
#[derive(Clone)]
pub struct Nccl(pub(crate) Arc<dyn Api>);

impl Nccl {
    /// Whether NCCL can run a collective on `dtype`. It has no all-to-all, must know the root of a
    /// broadcast, and reduces only real numbers, but no integers of 16 bits.
    pub fn supports(collective: Collective, dtype: DType) -> bool {
        match collective {
            Collective::AllReduce(_) | Collective::ReduceScatter(_) => {
                dtype.is_float() || dtype.is_integer() && !matches!(dtype, DType::I16 | DType::U16)
            }
            Collective::AllGather | Collective::Broadcast(Some(_)) => dtype.size().is_some(),
            Collective::AllToAll | Collective::Broadcast(None) => false,
        }
    }

    /// Fails unless this NCCL can run on `gpu`.
    pub fn suits(&self, gpu: &Gpu) -> Result<()> {
        self.0.release().check(gpu.driver_version())
    }

    /// A new id. The process that makes it takes part in the clique's set-up.
    pub fn unique_id(&self) -> Result<UniqueId> {
        self.0.unique_id()
    }
}

/// The name and the version.
impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.release(), f)
    }
}
