//! Finding a clique, or setting it up.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rondel_cuda::Gpu;
use rondel_device::GlobalDeviceId;
use rondel_refmap::RefMap;
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{CancelToken, Deadline, Mutex};

use crate::CliqueKey;
use crate::clique::Shared;
use crate::{Clique, Nccl, UniqueId};

/// Asks each process of a clique for the same [`UniqueId`]: the leader makes one, and shares it by
/// any means.
#[derive(Debug)]
#[non_exhaustive]
pub struct IdRequest<'a> {
    /// The clique.
    pub key: &'a CliqueKey,
    /// Whether this process holds rank 0.
    pub is_leader: bool,
    /// Makes the id.
    pub nccl: &'a Nccl,
    /// When to give up.
    pub deadline: Deadline,
}

type IdCallback = Arc<dyn Fn(&IdRequest<'_>) -> Result<UniqueId> + Send + Sync>;

/// The cliques of a process. It keeps none alive. Clones share them.
#[derive(Clone)]
pub struct Cliques {
    nccl: Nccl,
    callback: Option<IdCallback>,
    live: Arc<RefMap<CliqueKey, Shared>>,
    /// Held while a collective is queued: cliques that share a card must not be called at once, and
    /// every card must see their collectives in one order.
    turn: Arc<Mutex<()>>,
}

impl Cliques {
    /// For cliques within this process.
    pub fn new(nccl: Nccl) -> Self {
        Self { nccl, callback: None, live: Arc::default(), turn: Arc::default() }
    }

    /// Lets cliques have devices in other processes. `callback` runs once in each process for each
    /// set-up of those.
    #[must_use]
    pub fn with_id_callback(
        self,
        callback: impl Fn(&IdRequest<'_>) -> Result<UniqueId> + Send + Sync + 'static,
    ) -> Self {
        Self { callback: Some(Arc::new(callback)), ..self }
    }

    /// The library.
    pub fn nccl(&self) -> &Nccl {
        &self.nccl
    }

    /// The number of cliques in use.
    pub fn live(&self) -> usize {
        self.live.len()
    }

    /// The clique of `key`, of which `local` are this process's devices. Racing callers share one
    /// set-up, and its failure. Once all who hold a failed clique have dropped it, the next call
    /// sets up another.
    pub fn acquire(
        &self,
        key: CliqueKey,
        local: impl IntoIterator<Item = (GlobalDeviceId, Arc<Gpu>)>,
        deadline: Deadline,
    ) -> Result<Clique> {
        self.acquire_with(key, local, deadline, &CancelToken::new(), |request| {
            self.request_id(request)
        })
    }

    /// Like [`acquire`](Self::acquire), with a token that can abort the set-up, and a callback for
    /// this call alone.
    pub fn acquire_with(
        &self,
        key: CliqueKey,
        local: impl IntoIterator<Item = (GlobalDeviceId, Arc<Gpu>)>,
        deadline: Deadline,
        cancel: &CancelToken,
        callback: impl FnOnce(&IdRequest<'_>) -> Result<UniqueId>,
    ) -> Result<Clique> {
        let rank = |(id, gpu)| {
            Ok((key.rank(id).ok_or_else(|| status!(InvalidArgument, "{id} is not in {key}"))?, gpu))
        };
        let mut ranks = local.into_iter().map(rank).collect::<Result<Vec<_>>>()?;
        ranks.sort_by_key(|(rank, _)| *rank);
        let is_distinct = !ranks.is_empty() && ranks.windows(2).all(|pair| pair[0].0 != pair[1].0);
        ensure!(
            is_distinct,
            InvalidArgument,
            "{key} needs one or more distinct devices in this process"
        );

        ranks.iter().try_for_each(|(_, gpu)| self.nccl.suits(gpu))?;

        let clique = self.entry(key.clone(), &ranks)?;
        let is_same = clique.local_ranks().eq(ranks.iter().map(|(rank, _)| *rank));
        ensure!(is_same, InvalidArgument, "{key} is in use with other local devices");
        clique.set_up(deadline, cancel, || {
            let request =
                IdRequest { key: &key, is_leader: ranks[0].0 == 0, nccl: &self.nccl, deadline };
            let id = if ranks.len() == key.ids().len() {
                self.nccl.unique_id()
            } else {
                catch_unwind(AssertUnwindSafe(|| callback(&request)))
                    .unwrap_or_else(|panic| Err(Status::from_panic("the id callback", &*panic)))
            };
            self.nccl.0.clone().connect(&id?, key.ids().len(), &ranks)
        })
    }

    pub(crate) fn request_id(&self, request: &IdRequest<'_>) -> Result<UniqueId> {
        match &self.callback {
            Some(callback) => callback(request),
            None => Err(status!(
                FailedPrecondition,
                "it has devices in other processes, but no callback gives its id"
            )),
        }
    }

    pub(crate) fn entry(&self, key: CliqueKey, ranks: &[(usize, Arc<Gpu>)]) -> Result<Clique> {
        Ok(Clique(
            self.live.get_or_create(key, |_| Shared::new(ranks.to_vec(), self.turn.clone()))?,
        ))
    }

    /// Aborts every clique in use.
    pub fn abort_all(&self, cause: &Status) {
        self.live.for_each(|_, shared| {
            drop(Clique(shared.clone()).abort(cause.clone()));
        });
    }
}

impl fmt::Debug for Cliques {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cliques")
            .field("nccl", &self.nccl)
            .field("live", &self.live())
            .finish_non_exhaustive()
    }
}
