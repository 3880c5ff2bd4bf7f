//! Deciding, in all processes alike, whether a set of GPUs uses NCCL, and setting up its clique.
//!
//! In three exchanges, the processes offer their cards, share the id, and compare how the set-up
//! went. An obstacle in any of them makes all do without NCCL.

use std::collections::HashSet;
use std::sync::mpsc::channel;

use rondel_nccl::{Clique, Cliques, IdRequest, UniqueId};
use rondel_status::{Result, Status, bail, status};
use rondel_sync::CancelToken;
use rondel_tensor::Tensor;

use super::Job;

pub enum Outcome {
    Open(Clique),
    /// Why NCCL cannot be used.
    Obstacle(String),
}

/// An error means that the job has been cancelled, or has lost a process.
pub fn set_up(job: &Job, cliques: Result<&Cliques>) -> Result<Outcome> {
    let suits = |cliques: &&Cliques| job.gpus.iter().try_for_each(|gpu| cliques.nccl().suits(gpu));
    let cliques = cliques.and_then(|cliques| suits(&cliques).map(|()| cliques));
    let cards = Vec::from_iter(job.gpus.iter().flat_map(|gpu| gpu.uuid()));
    let offers = job.circle.exchange(
        "offer",
        message(job, cliques.as_ref().map(|_| &*cards))?,
        &job.cancel,
    )?;
    let cards = match read(&offers)? {
        Ok(cards) => cards,
        Err(obstacle) => return Ok(Outcome::Obstacle(obstacle)),
    };
    if HashSet::<&[u8]>::from_iter(cards.chunks(16)).len() < job.clique.ids().len() {
        return Ok(Outcome::Obstacle("some of the devices share a card".into()));
    }
    let cliques = cliques?;

    let is_leader = job.meeting.members[0].rank == 0;
    let id =
        if is_leader { cliques.nccl().unique_id().map(|id| id.0.into()) } else { Ok(Vec::new()) };
    let ids = job.circle.exchange("id", message(job, id.as_deref())?, &job.cancel)?;
    match read(&ids)?.map(TryInto::try_into) {
        Ok(Ok(id)) => connect(job, cliques, UniqueId(id)),
        Ok(Err(_)) => bail!(DataLoss, "NCCL's id arrived with another length"),
        Err(obstacle) => Ok(Outcome::Obstacle(obstacle)),
    }
}

fn connect(job: &Job, cliques: &Cliques, id: UniqueId) -> Result<Outcome> {
    // NCCL would wait for ever for a rank whose set-up has failed.
    let give_up = CancelToken::new();
    let _registration = job.cancel.forward_to(&give_up);
    let (sender, verdicts) = channel();
    let token = give_up.clone();
    let success = message(job, Ok(&[]))?;
    job.circle.listen("verdict", &success, {
        let success = success.clone();
        move |verdict| {
            if verdict.as_ref().ok() != Some(&success) {
                token.cancel(status!(Aborted, "another process has given up"));
            }
            _ = sender.send(verdict);
        }
    });

    let ids = job.meeting.members.iter().map(|member| member.device.global_id());
    let local = ids.zip(job.gpus.iter().cloned());
    let known_id = |_: &IdRequest<'_>| Ok(id);
    let clique =
        cliques.acquire_with(job.clique.clone(), local, job.deadline(), &give_up, known_id);
    job.cancel.check()?;
    let ours = match &clique {
        Err(cause) if !give_up.is_cancelled() => message(job, Err(cause))?,
        _ => success,
    };
    job.circle.tell("verdict", &ours, &job.cancel);
    match read(&job.circle.await_all(ours, &verdicts)?)? {
        Ok(_) => clique.map(Outcome::Open),
        Err(obstacle) => Ok(Outcome::Obstacle(obstacle)),
    }
}

/// Two strings: a process's obstacle, if it has one, and else its bytes.
fn message(job: &Job, content: Result<&[u8], &Status>) -> Result<Tensor> {
    let device = &job.meeting.members[0].device;
    let obstacle = content.err().map(|cause| format!("on {device}, {}", cause.message()));
    let strings =
        [obstacle.unwrap_or_default().as_bytes().into(), content.unwrap_or_default().into()];
    Tensor::from_strings([2], strings.into())
}

/// The bytes of all messages, or an obstacle.
fn read(messages: &[Tensor]) -> Result<Result<Vec<u8>, String>> {
    let mut all = Vec::new();
    for message in messages {
        let [obstacle, bytes] = message.as_strings()? else {
            bail!(DataLoss, "a process sent {message} to set up NCCL");
        };
        if !obstacle.is_empty() {
            return Ok(Err(String::from_utf8_lossy(obstacle).into()));
        }
        all.extend_from_slice(bytes);
    }
    Ok(Ok(all))
}
