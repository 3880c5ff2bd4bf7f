//! Deciding, on all ranks alike, whether a group uses NCCL.

use std::sync::Arc;
use std::time::Duration;

use rondel_cuda::Gpu;
use rondel_device::GlobalDeviceId;
use rondel_nccl::{Clique, CliqueKey, Cliques, Nccl, UniqueId};
use rondel_status::{Result, Status, status};
use rondel_sync::{CancelToken, Deadline};

use crate::{Group, ReduceOp};

/// How often the ranks compare how far their set-ups are.
const POLL: Duration = Duration::from_millis(2);

/// The clique of all ranks, or why there is none.
pub fn connect(
    group: &mut Group,
    gpu: &Arc<Gpu>,
    nccl: Result<Nccl>,
) -> Result<Result<Clique, String>> {
    let nccl = nccl.and_then(|nccl| nccl.suits(gpu).map(|()| nccl));
    if let Some(obstacle) = first_obstacle(group, nccl.as_ref().err())? {
        return Ok(Err(obstacle));
    }
    let mut cards = vec![[0; 16]; group.size()];
    group.all_gather(&gpu.uuid(), cards.as_flattened_mut())?;
    for (rank, card) in cards.iter().enumerate() {
        if let Some(earlier) = cards[..rank].iter().position(|other| other == card) {
            return Ok(Err(format!("ranks {earlier} and {rank} share a card")));
        }
    }

    let nccl = nccl?;
    let id = if group.rank() == 0 { nccl.unique_id() } else { Ok(UniqueId([0; 128])) };
    if let Some(obstacle) = first_obstacle(group, id.as_ref().err())? {
        return Ok(Err(obstacle));
    }
    let mut id = id?;
    group.broadcast(&mut id.0, 0)?;
    acquire(group, gpu, nccl, id)
}

/// NCCL would wait for ever for a rank whose set-up has failed, so the group watches meanwhile.
fn acquire(
    group: &mut Group,
    gpu: &Arc<Gpu>,
    nccl: Nccl,
    id: UniqueId,
) -> Result<Result<Clique, String>> {
    let key = CliqueKey::new((0..group.size() as u32).map(GlobalDeviceId))?;
    let local = [(GlobalDeviceId(group.rank() as u32), gpu.clone())];
    let deadline = Deadline::after(group.settings.timeout);
    let give_up = CancelToken::new();
    let acquire = || Cliques::new(nccl).acquire_with(key, local, deadline, &give_up, |_| Ok(id));
    std::thread::scope(|scope| {
        let (sender, outcomes) = std::sync::mpsc::channel();
        std::thread::Builder::new().spawn_scoped(scope, move || sender.send(acquire()))?;
        let mut outcome = None;
        let mut watch = || loop {
            outcome = outcome.take().or_else(|| outcomes.recv_timeout(POLL).ok());
            let failure = outcome.as_ref().and_then(|outcome| outcome.as_ref().err());
            if let Some(obstacle) = first_obstacle(group, failure)? {
                return Ok(Err(obstacle));
            }
            let mut all_are_ready = [u8::from(outcome.is_some())];
            group.all_reduce(&mut all_are_ready, ReduceOp::Min)?;
            if let Some(clique) = outcome.take_if(|_| all_are_ready == [1]) {
                return clique.map(Ok);
            }
        };
        let watched = watch();
        give_up.cancel(status!(Aborted, "another rank has given up"));
        watched
    })
}

/// The obstacle of the lowest rank that has one.
fn first_obstacle(group: &mut Group, ours: Option<&Status>) -> Result<Option<String>> {
    let text = ours.map(|cause| format!("rank {}: {}", group.rank(), cause.message()));
    let mut lengths = vec![0u64; group.size()];
    group.all_gather(&[text.as_ref().map_or(0, String::len) as u64], &mut lengths)?;
    let Some(root) = lengths.iter().position(|&length| length > 0) else { return Ok(None) };
    let mut bytes = text.unwrap_or_default().into_bytes();
    bytes.resize(lengths[root] as usize, 0);
    group.broadcast(&mut bytes, root)?;
    Ok(Some(String::from_utf8_lossy(&bytes).into()))
}
