use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use rondel_collective_call::Algorithm;
use rondel_device::{Device, Done};
use rondel_status::{Result, ensure, status};
use rondel_sync::{CancelToken, Mutex};
use rondel_tensor::Tensor;

use crate::instance::{self, Tables};
use crate::options::{Backend, Options};
use crate::{Cluster, Key, Member, Peer, Request};

/// Matches and runs collectives. Clones share the calls that wait, and nothing is kept of those
/// that have ended.
#[derive(Clone, Default)]
pub struct CollectiveExecutor {
    pub(crate) options: Arc<Options>,
    pub(crate) tables: Arc<Tables>,
}

impl CollectiveExecutor {
    /// An executor for groups within this process.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the algorithm.
    #[must_use]
    pub fn with_algorithm(mut self, algorithm: Algorithm) -> Self {
        Arc::make_mut(&mut self.options).algorithm = algorithm;
        self
    }

    /// Adds a backend. They are asked in this order.
    #[must_use]
    pub fn with_backend(mut self, backend: Arc<dyn Backend>) -> Self {
        Arc::make_mut(&mut self.options).backends.push(backend);
        self
    }

    /// Lets groups have members in other processes.
    #[must_use]
    pub fn with_cluster(mut self, cluster: Arc<dyn Cluster>) -> Self {
        Arc::make_mut(&mut self.options).cluster = Some(cluster);
        self
    }

    /// Makes `device`'s call. `done` runs once, on any thread, perhaps before this returns.
    ///
    /// Calls that differ fail on all members, showing both. Cancelling `token` fails every member
    /// that has called.
    pub fn start(
        &self,
        device: &Arc<Device>,
        request: Request,
        token: &CancelToken,
        done: impl FnOnce(Result<Tensor>) + Send + 'static,
    ) {
        self.start_boxed(device, request, token, None, Box::new(done));
    }

    /// Like [`start`](Self::start), and keeps `gathering` for as long as the call waits for other
    /// members. It is dropped once all have come and agree, and in any case before `done` runs.
    pub fn start_holding(
        &self,
        device: &Arc<Device>,
        request: Request,
        token: &CancelToken,
        gathering: impl Send + 'static,
        done: impl FnOnce(Result<Tensor>) + Send + 'static,
    ) {
        self.start_boxed(device, request, token, Some(Box::new(gathering)), Box::new(done));
    }

    /// Whether a clone of this executor exists, through which other calls may come.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.tables) > 1
    }

    fn start_boxed(
        &self,
        device: &Arc<Device>,
        request: Request,
        token: &CancelToken,
        gathering: Option<Box<dyn Send>>,
        mut done: Done<Tensor>,
    ) {
        if let Err(status) = token.check().and_then(|()| request.signature.check_size()) {
            drop(gathering);
            return done(Err(status));
        }
        let mut token = token.clone();
        if let Some((timeout, when)) = request
            .timeout
            .and_then(|timeout| Some((timeout, Instant::now().checked_add(timeout)?)))
        {
            let own = CancelToken::new();
            let executor = self.clone();
            let key = request.key;
            let expired = own.clone();
            let expire = move || {
                let awaited =
                    executor.waits_for(key).unwrap_or_else(|| format!("the members of {key}"));
                expired.cancel(status!(
                    DeadlineExceeded,
                    "timed out after {timeout:?} waiting for {awaited}"
                ));
            };
            let guards = (token.forward_to(&own), device.pool().spawn_at(when, expire));
            token = own;
            done = Box::new(move |result| {
                drop(guards);
                done(result);
            });
        }
        let mut member = Member::new(device.clone(), request, token, done);
        member.gathering = gathering;
        match &self.options.cluster {
            None => instance::arrive(&self.tables, &self.options, member, None),
            Some(cluster) => match cluster.known(member.request.key.group) {
                Some(peers) => self.arrive(member, Ok(peers)),
                None => self.resolve(&**cluster, member),
            },
        }
    }

    fn arrive(&self, member: Member, peers: Result<Arc<[Peer]>>) {
        let group = member.request.key.group;
        match peers.and_then(|peers| rank_order(peers, &member)) {
            Ok(peers) => instance::arrive(&self.tables, &self.options, member, Some(peers)),
            Err(status) => member.finish(Err(status.context(format_args!("group {group}")))),
        }
    }

    fn resolve(&self, cluster: &dyn Cluster, member: Member) {
        let device = member.device.clone();
        let token = member.token.clone();
        let group = member.request.key.group;
        let size = member.request.signature.size;
        // The answer may never come, so it races with the token for the member.
        let slot = Arc::new(Mutex::new(Some(member)));
        let take = move || slot.lock().take();
        let take_too = take.clone();
        let registration = token.on_cancel(move |cause| {
            if let Some(member) = take_too() {
                member.finish(Err(cause.clone()));
            }
        });
        let executor = self.clone();
        let resolved = move |peers: Result<Arc<[Peer]>>| {
            drop(registration);
            if let Some(member) = take() {
                executor.arrive(member, peers);
            }
        };
        cluster.resolve(group, size, &device, Box::new(resolved));
    }

    /// What the calls under `key` still wait for, if any do. It completes the words "waiting for".
    pub fn waits_for(&self, key: Key) -> Option<String> {
        self.tables.instances.get(&key)?.waits_for(key)
    }

    /// [`waits_for`](Self::waits_for) of every collective that `select` picks.
    pub fn stuck(&self, select: impl Fn(&Key) -> bool) -> Vec<String> {
        let mut stuck = Vec::new();
        self.tables.instances.for_each(|key, instance| {
            stuck.extend(select(key).then(|| instance.waits_for(*key)).flatten());
        });
        stuck.sort();
        stuck
    }
}

fn rank_order(mut peers: Arc<[Peer]>, member: &Member) -> Result<Arc<[Peer]>> {
    if !peers.is_sorted_by_key(|peer| &peer.name) {
        Arc::make_mut(&mut peers).sort_by(|a, b| a.name.cmp(&b.name));
    }
    let size = member.request.signature.size;
    let device = &member.device;
    ensure!(
        peers.len() == size,
        InvalidArgument,
        "it has {} members, but {device} expects {size}",
        peers.len()
    );
    ensure!(
        peers.iter().any(|peer| peer.name == *device.name()),
        InvalidArgument,
        "{device} is not a member"
    );
    Ok(peers)
}

impl fmt::Debug for CollectiveExecutor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CollectiveExecutor")
            .field("stuck", &self.stuck(|_| true))
            .finish_non_exhaustive()
    }
}
