//! `RunGraph`, whole or in parts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rondel_graph_mgr::{Collector, StepOptions};
use rondel_rendezvous::{Exchange, Key, Message};
use rondel_status::{Result, ensure, status};
use rondel_sync::{Pending, oneshot};
use rondel_tensor::Tensor;

use crate::proto::*;
use crate::sessions::Session;
use crate::steps::WorkerStep;
use crate::tasks::{LONG_BYTES, OnDrop};
use crate::worker::Worker;
use crate::{grpc, tensors};

/// A master that hears of a failure before its own partition is waiting reports `Cancelled` in
/// place of the cause, and its clients do not recover from that. So a failed step answers this
/// late. Its receivers are told at once.
const FAILURE_DELAY: Duration = Duration::from_millis(20);

type Feeds = Vec<(Key, Tensor)>;
type Fetched = Result<Vec<Tensor>>;

impl Worker {
    pub async fn run_graph(&self, request: RunGraphRequest) -> Result<RunGraphResponse> {
        match self.run(&request).await {
            Err(error) if request.errors_in_body => {
                tracing::warn!(step = request.step, %error, "a step failed");
                tokio::time::sleep(FAILURE_DELAY).await;
                Ok(RunGraphResponse {
                    code: error.code().number(),
                    message: grpc::tagged(&error),
                    ..Default::default()
                })
            }
            outcome => outcome,
        }
    }

    async fn run(&self, request: &RunGraphRequest) -> Result<RunGraphResponse> {
        self.check_unique("RunGraph", request.request_id)?;
        let session = self.sessions.find(&request.session, request.session_was_created)?;
        let graph = session.graph(&request.graph)?;
        let steps = &self.common.steps;
        let id = request.step;
        let feed =
            |feed: &NamedTensor| Ok((feed.name.parse()?, tensors::decode(feed.tensor.clone())?));
        let feeds = request.feeds.iter().map(feed).collect::<Result<Feeds>>()?;
        let fetches =
            request.fetches.iter().map(|key| key.parse()).collect::<Result<Vec<Key>>>()?;
        let wanted = request.options.clone().unwrap_or_default();
        let collector =
            (wanted.record_timeline && !request.is_partial).then(Arc::<Collector>::default);

        // A master says that it has given up only by cancelling the call, and one that has vanished
        // cleans nothing up.
        let (step, is_new) = steps.start(id, &session.handle)?;
        let cancelled = || status!(Cancelled, "the master cancelled step {id}");
        let on_cancel = OnDrop::new(|| steps.table.remove_because(id, cancelled));
        let fetched = if request.is_partial {
            self.run_part(request, &session, &step, is_new, feeds, &fetches).await
        } else {
            finished(execute(request, &session, &step, feeds, fetches, collector.clone())).await
        };
        on_cancel.disarm();

        let name = |(name, value): (&String, Tensor)| {
            Ok(NamedTensor { name: name.clone(), tensor: tensors::encode(value)?.into_bytes()? })
        };
        Ok(RunGraphResponse {
            fetched: request.fetches.iter().zip(fetched?).map(name).collect::<Result<_>>()?,
            stats: collector.map(|collector| stats(&collector)),
            partition_graphs: Vec::from_iter(wanted.record_partition_graphs.then_some(graph)),
            ..Default::default()
        })
    }

    /// The first call starts the step. Each adds feeds and awaits its own fetches, and the last
    /// awaits the end too.
    async fn run_part(
        &self,
        request: &RunGraphRequest,
        session: &Session,
        step: &WorkerStep,
        is_first: bool,
        feeds: Feeds,
        fetches: &[Key],
    ) -> Fetched {
        if is_first {
            let end = execute(request, session, step, feeds, Vec::new(), None);
            *step.partial.lock() = Some(end);
        } else {
            for (key, value) in feeds {
                step.tensors.send(&key, Message::live(value))?;
            }
        }
        let mut fetched = Vec::new();
        for key in fetches {
            let message = step.tensors.recv_async(key).await?;
            ensure!(
                !message.is_dead,
                InvalidArgument,
                "The tensor returned for {key} was not valid."
            );
            fetched.push(message.value);
        }
        let end = step.partial.lock().take_if(|_| request.is_last_partial);
        if let Some(end) = end {
            finished(end).await?;
        }
        Ok(fetched)
    }
}

fn execute(
    request: &RunGraphRequest,
    session: &Session,
    step: &WorkerStep,
    feeds: Feeds,
    fetches: Vec<Key>,
    collector: Option<Arc<Collector>>,
) -> Pending<Fetched> {
    let is_small = feeds.iter().map(|(_, value)| value.byte_len()).sum::<usize>() < LONG_BYTES;
    let mut options =
        StepOptions::new().cancelled_by(step.cancel.clone()).start_here_if_short(is_small);
    if let Some(collector) = collector {
        options = options.collector(collector);
    }
    let (promise, outcome) = oneshot();
    session.task.graphs.execute_async(
        &request.graph,
        request.step,
        feeds,
        fetches,
        &options,
        Box::new(|fetched| promise.set(fetched)),
    );
    outcome
}

async fn finished(step: Pending<Fetched>) -> Fetched {
    step.await.unwrap_or_else(|_| Err(status!(Internal, "the step was dropped")))
}

fn stats(collector: &Collector) -> StepStats {
    let now = Instant::now();
    let unix_now = tensors::unix_nanos();
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for event in collector.take() {
        let start = unix_now - (now - event.start).as_nanos() as i64;
        let took = (event.end - event.start).as_nanos() as i64;
        devices.entry(event.device.full_name().to_owned()).or_default().push(NodeStats {
            node: event.node.to_string(),
            label: format!("{} = {}()", event.node, event.op),
            scheduled_micros: start / 1000,
            start_micros: start / 1000,
            op_end_micros: took / 1000,
            end_micros: took / 1000,
            start_nanos: start,
            op_end_nanos: took,
            end_nanos: took,
        });
    }
    StepStats {
        devices: devices.into_iter().map(|(device, nodes)| DeviceStats { device, nodes }).collect(),
    }
}
