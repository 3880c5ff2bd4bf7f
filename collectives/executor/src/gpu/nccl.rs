//! Collectives by NCCL. Each clique has a thread that sets it up, queues its collectives and watches
//! them.
//!
//! NCCL needs every rank to queue collectives in one order, and meetings form in any. So the
//! process of rank 0 numbers them as it queues them and sends each *ticket* to the others, which
//! follow. Ticket 0 starts a new clique.
//!
//! A member gets its result only when NCCL has finished, since an abort leaves garbage that nothing
//! else would notice.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use rondel_cuda::Gpu;
use rondel_device::{GlobalDeviceId, Streams};
use rondel_nccl::{Clique, CliqueKey, Cliques, Collective, IdRequest, ReduceOp, Running};
use rondel_status::{Result, Status, status};
use rondel_sync::{CancelToken, Deadline, Mutex, Registration};
use rondel_tensor::{DType, Tensor};

use super::{divide, result_shape};
use crate::{Cluster, Key, Meeting, Route};

/// How long a set-up may take, if its members have no timeout of their own.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(600);

/// How often running collectives are polled.
const POLL: Duration = Duration::from_micros(20);

struct Job {
    meeting: Meeting,
    /// What the leader sent, in a process that follows.
    ticket: Option<Result<u64>>,
    /// Cancelled with any member, when the collective crosses processes. Within one, it always
    /// finishes.
    cancel: CancelToken,
    registrations: Vec<Registration>,
}

#[derive(Clone)]
pub struct CliqueQueue(Sender<Job>);

impl CliqueQueue {
    /// The queue of the meeting's devices. Its thread ends when `queues` is dropped and its last
    /// collective is over.
    pub fn of(
        queues: &Mutex<HashMap<CliqueKey, Self>>,
        cliques: &Cliques,
        meeting: &Meeting,
        gpus: Vec<Arc<Gpu>>,
    ) -> Result<Self> {
        let mut queues = queues.lock();
        let vacant = match queues.entry(CliqueKey::new(meeting.global_ids())?) {
            Entry::Occupied(queue) => return Ok(queue.get().clone()),
            Entry::Vacant(vacant) => vacant,
        };
        let local =
            meeting.members.iter().map(|member| member.device.global_id()).zip(gpus).collect();
        let cliques = cliques.clone();
        let key = vacant.key().clone();
        let (jobs, queue) = channel();
        let worker = Worker {
            cliques,
            key,
            local,
            clique: None,
            launched: 0,
            waiting: VecDeque::new(),
            running: VecDeque::new(),
        };
        let thread = std::thread::Builder::new()
            .name("rondel-nccl".into())
            .spawn(move || worker.serve(&queue));
        thread.map_err(|error| {
            status!(ResourceExhausted, "cannot start a thread for NCCL: {error}")
        })?;
        Ok(vacant.insert(Self(jobs)).clone())
    }

    pub fn submit(self, meeting: Meeting) {
        let cancel = CancelToken::new();
        let routes = ticket_routes(&meeting);
        let mut job =
            Job { meeting, ticket: None, cancel: cancel.clone(), registrations: Vec::new() };
        let Some((cluster, routes)) = routes else { return self.send(job) };
        let key = job.meeting.request().key;
        let aborter = cluster.clone();
        job.registrations
            .extend(job.meeting.members.iter().map(|member| member.token.forward_to(&cancel)));
        job.registrations.push(cancel.on_cancel(move |cause| aborter.abort(key, &cause)));
        let first = job.meeting.members[0].device.name();
        match routes.iter().find(|route| route.to.name == *first) {
            None => self.send(job),
            Some(route) => {
                let ticketed = move |ticket: Result<Tensor>| {
                    self.send(Job { ticket: Some(ticket.and_then(|ticket| ticket.item())), ..job });
                };
                cluster.recv(route, Box::new(ticketed));
            }
        }
    }

    fn send(&self, job: Job) {
        if let Err(unsent) = self.0.send(job) {
            unsent.0.meeting.fail(&status!(Internal, "NCCL's thread has ended"));
        }
    }
}

/// The routes from rank 0 to the first member of every other process, if there are others.
fn ticket_routes(meeting: &Meeting) -> Option<(Arc<dyn Cluster>, Vec<Route>)> {
    let (cluster, peers) = meeting.options.cluster.clone().zip(meeting.peers())?;
    let key @ Key { group, instance, frame, iteration, .. } = meeting.request().key;
    let is_first =
        |&rank: &usize| peers[..rank].iter().all(|earlier| earlier.process != peers[rank].process);
    let route = |rank: usize| {
        let buffer = format!("{group}:{instance}:{frame}:{iteration}:ticket:{rank}");
        Route {
            key,
            buffer,
            from: peers[0].clone(),
            to: peers[rank].clone(),
            dtype: DType::U64,
            len: 1,
        }
    };
    Some((cluster, (1..peers.len()).filter(is_first).map(route).collect()))
}

struct Worker {
    cliques: Cliques,
    key: CliqueKey,
    local: Vec<(GlobalDeviceId, Arc<Gpu>)>,
    clique: Option<Clique>,
    /// The next ticket.
    launched: u64,
    waiting: VecDeque<Job>,
    running: VecDeque<(Job, Running, Vec<Tensor>)>,
}

impl Worker {
    fn serve(mut self, queue: &Receiver<Job>) {
        loop {
            let is_idle = self.waiting.is_empty() && self.running.is_empty();
            match queue.recv_timeout(if is_idle { Duration::MAX } else { POLL }) {
                Ok(job) => self.waiting.push_back(job),
                Err(RecvTimeoutError::Disconnected) if is_idle => return,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(POLL),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Err(cause) = self.advance() {
                self.reset(&cause);
                for job in self.waiting.drain(..) {
                    job.meeting.fail(&cause);
                }
            }
        }
    }

    /// Ends the clique, and the collectives that run in it.
    fn reset(&mut self, cause: &Status) {
        let cause =
            self.clique.take().map_or_else(|| cause.clone(), |clique| clique.abort(cause.clone()));
        self.launched = 0;
        let jobs: Vec<_> = self.running.drain(..).map(|(job, ..)| job).collect();
        for job in jobs {
            job.meeting.fail(&cause);
        }
    }

    fn advance(&mut self) -> Result<()> {
        for job in &self.waiting {
            job.cancel.check()?;
            job.ticket.clone().transpose()?;
        }
        let is_next = |job: &Job, next: u64| !matches!(job.ticket, Some(Ok(ticket)) if ticket != next && ticket != 0);
        while let Some(index) = self.waiting.iter().position(|job| is_next(job, self.launched)) {
            let mut job = self.waiting.remove(index).expect("found above");
            if matches!(job.ticket, Some(Ok(0))) {
                self.reset(&status!(Aborted, "rank 0 has given it up"));
            }
            match self.launch(&mut job) {
                Ok((running, results)) => self.running.push_back((job, running, results)),
                Err(cause) => {
                    self.waiting.push_front(job);
                    return Err(cause);
                }
            }
        }
        while let Some((_, running, _)) = self.running.front_mut()
            && running.poll()?
        {
            let (Job { meeting, registrations, .. }, _, results) =
                self.running.pop_front().expect("seen above");
            drop(registrations);
            for (member, result) in meeting.into_members().into_iter().zip(results) {
                member.finish(Ok(result));
            }
        }
        Ok(())
    }

    fn launch(&mut self, job: &mut Job) -> Result<(Running, Vec<Tensor>)> {
        let (collective, divisor) = nccl_part(&job.meeting)?;
        let mut buffers = Vec::new();
        for (member, (_, gpu)) in job.meeting.members.iter_mut().zip(&self.local) {
            let input = member
                .take_input()
                .map(|input| gpu.reach(&input).map(|input| input.into_owned()))
                .transpose()?;
            let dtype = member.request.signature.dtype;
            let shape = result_shape(&member.request);
            let output = match &input {
                Some(input) if input.is_unique() && *input.shape() == shape => input.clone(),
                _ => gpu.allocate(dtype, shape)?,
            };
            buffers.push((input.unwrap_or_else(|| output.clone()), output));
        }
        if let Some((cluster, routes)) =
            ticket_routes(&job.meeting).filter(|_| job.ticket.is_none())
        {
            for route in routes {
                let cancel = job.cancel.clone();
                let sent =
                    move |sent: Result<()>| sent.unwrap_or_else(|cause| _ = cancel.cancel(cause));
                cluster.send(&route, Tensor::vector(&[self.launched]), Box::new(sent));
            }
        }
        self.launched += 1;

        let deadline = Deadline::after(job.meeting.request().timeout.unwrap_or(SET_UP_TIMEOUT));
        let clique = match &mut self.clique {
            Some(clique) => clique,
            none => {
                let key = self.key.clone();
                let local = self.local.clone();
                let ask = |request: &IdRequest<'_>| self.cliques.request_id(request);
                none.insert(self.cliques.acquire_with(key, local, deadline, &job.cancel, ask)?)
            }
        };
        let aborted = clique.clone();
        job.registrations.push(job.cancel.on_cancel(move |cause| _ = aborted.abort(cause)));
        let running = clique.start(
            collective,
            &buffers.iter().map(|(input, output)| (input, output)).collect::<Vec<_>>(),
            deadline,
        )?;
        self.local
            .iter()
            .zip(&buffers)
            .try_for_each(|((_, gpu), (_, output))| divide(gpu, output, divisor))?;
        Ok((running, buffers.into_iter().map(|(_, output)| output).collect()))
    }
}

/// What NCCL runs, and what its result is still to be divided by. NCCL's own mean scales each input
/// first, which would round differently from the other ways.
fn nccl_part(meeting: &Meeting) -> Result<(Collective, u32)> {
    let signature = &meeting.request().signature;
    let collective = match signature.collective {
        Collective::AllReduce(ReduceOp::Mean) => Collective::AllReduce(ReduceOp::Sum),
        Collective::ReduceScatter(ReduceOp::Mean) => Collective::ReduceScatter(ReduceOp::Sum),
        Collective::Broadcast(_) => Collective::Broadcast(meeting.source()),
        other => other,
    };
    if !signature.reduces() {
        return Ok((collective, 1));
    }
    Ok((collective, signature.arithmetic(signature.dtype)?.divisor))
}
