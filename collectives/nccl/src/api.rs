//! What cliques need of NCCL, or of its double.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rondel_cuda::{Fake, Gpu, RawStream};
use rondel_status::Result;
use rondel_tensor::DType;

use crate::double::Double;
use crate::real::Real;

/// NCCL's `ncclUniqueId`, by which the processes of a clique find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub [u8; 128]);

/// How the ranks' elements become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ReduceOp {
    Sum,
    Mean,
    Product,
    Min,
    Max,
}

/// What a clique can run. Parts are joined and split in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce(ReduceOp),
    /// Each rank gets its part of that reduction.
    ReduceScatter(ReduceOp),
    /// Every rank gets all inputs.
    AllGather,
    /// Every rank gets the input of this one.
    Broadcast(usize),
}

impl Collective {
    /// Whether NCCL can run it on `dtype`. It reduces only real numbers, and no integers of 16
    /// bits.
    pub fn supports(self, dtype: DType) -> bool {
        let reduces = matches!(self, Self::AllReduce(_) | Self::ReduceScatter(_));
        let is_reducible =
            dtype.is_float() || dtype.is_integer() && !matches!(dtype, DType::I16 | DType::U16);
        if reduces { is_reducible } else { dtype.size().is_some() }
    }
}

pub(crate) trait Api: Send + Sync + 'static {
    fn describe(&self) -> String;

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
    /// Loads NCCL 2.18 or later, and resolves every function that is used. It needs no GPU.
    pub fn open() -> Result<Self> {
        Ok(Self(Arc::new(Real::open()?)))
    }

    /// A double for tests, which runs on the streams of `fake`. Its ranks meet through files in
    /// `folder`, so they may be in several processes. Like NCCL, it refuses two ranks on one card,
    /// and waits for ever for one that is absent.
    pub fn double(fake: &Fake, folder: &Path) -> Self {
        Self(Arc::new(Double { fake: fake.clone(), folder: folder.into() }))
    }

    /// A new id. The process that makes it takes part in the clique's set-up.
    pub fn unique_id(&self) -> Result<UniqueId> {
        self.0.unique_id()
    }
}

/// The name and the version.
impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.describe())
    }
}
