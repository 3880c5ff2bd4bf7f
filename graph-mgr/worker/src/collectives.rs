//! Collectives among a cluster's tasks: the leader resolves groups and instances, and each rank
//! pulls with `RecvBuf`.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use rondel_collective_executor::{Cluster, Collective, Key, Meeting, Peer, Route};
use rondel_device::{Device, DeviceName, Done, GlobalDeviceId};
use rondel_rendezvous::{Exchange, Message};
use rondel_status::{Code, Result, Status, ensure, status};
use rondel_sync::{Mutex, oneshot};
use rondel_tensor::Tensor;
use tokio::sync::OnceCell;

use crate::identity::{DESCRIPTION, Identity};
use crate::leader::{BROADCAST, Leader, describe};
use crate::peers::Peers;
use crate::proto::*;
use crate::steps::Steps;
use crate::tasks::aside;
use crate::{grpc, tensors};

/// Where a transfer waits in its step's rendezvous. No tensor's key has an empty destination.
pub fn buffer_key(source: &str, key: &str) -> rondel_rendezvous::Key {
    rondel_rendezvous::Key::new(source, 0, "", key)
}

#[derive(Clone)]
pub struct Collectives(pub Arc<Shared>);

// TensorFlow's numbers for the kinds of collective, beside `BROADCAST`.
const REDUCTION: i32 = 0;
const GATHER: i32 = 2;
const ALL_TO_ALL: i32 = 4;
const REDUCE_SCATTER: i32 = 5;

pub struct Shared {
    pub peers: Arc<Peers>,
    pub steps: Arc<Steps>,
    pub identity: Arc<Identity>,
    /// The task that leads, and this process's tables for when that is this task.
    pub leader: (DeviceName, Arc<Leader>),
    pub known: Mutex<Known>,
}

type Members = OnceCell<Arc<[Peer]>>;

/// The leader's answers, each of which is asked for once.
#[derive(Default)]
pub struct Known {
    groups: HashMap<(i64, DeviceName), Arc<Members>>,
    devices: HashMap<DeviceName, DeviceAttributes>,
    /// The call, and the sender of a broadcast.
    instances: HashMap<(i64, i64), (String, Option<usize>)>,
}

fn narrow(number: impl TryInto<i32>) -> Result<i32> {
    number.try_into().map_err(|_| {
        status!(InvalidArgument, "the key or the size of a collective exceeds 32 bits")
    })
}

impl Shared {
    fn leads(&self) -> bool {
        self.leader.0 == self.peers.task
    }

    async fn complete_group(
        &self,
        group: i64,
        size: usize,
        name: &DeviceName,
    ) -> Result<Arc<[Peer]>> {
        let device = Some(self.identity.attributes(name)?);
        let request = CompleteGroupRequest {
            group: narrow(group)?,
            size: narrow(size)?,
            device_type: "CPU".into(),
            device,
        };
        let response = if self.leads() {
            self.leader.1.complete_group(request).await?
        } else {
            self.peers.call(&self.leader.0, "CompleteGroup", &request).await?
        };
        let named = response.members.into_iter().map(|member| Ok((member.name.parse()?, member)));
        let mut members: Vec<(DeviceName, _)> = named.collect::<Result<_>>()?;
        members.sort_by(|a, b| a.0.cmp(&b.0));
        let peer = |(rank, (name, _)): (usize, &(DeviceName, _))| {
            let first_of_task =
                members.iter().position(|other| other.0.same_task(name)).unwrap_or(rank);
            Peer::new(name.clone(), GlobalDeviceId(rank as u32), first_of_task)
        };
        let peers = members.iter().enumerate().map(peer).collect();
        self.known.lock().devices.extend(members);
        Ok(peers)
    }

    fn instance_request(&self, meeting: &Meeting) -> Result<CompleteInstanceRequest> {
        let key = meeting.request().key();
        let signature = meeting.request().signature();
        let known = self.known.lock();
        let is_stock = |peer: &&Peer| {
            known.devices.get(&peer.name).is_none_or(|device| device.description != DESCRIPTION)
        };
        let kind = match signature.collective {
            Collective::AllReduce(_) => REDUCTION,
            Collective::Broadcast(_) => BROADCAST,
            Collective::AllGather => GATHER,
            Collective::AllToAll => ALL_TO_ALL,
            Collective::ReduceScatter(_) => REDUCE_SCATTER,
        };
        if let Some(stock) = meeting.peers().into_iter().flatten().find(is_stock) {
            ensure!(
                kind == REDUCTION,
                Unimplemented,
                "{signature}: only an all-reduce can include a TensorFlow task, such as {}",
                stock.name
            );
        }
        let source =
            meeting.members().iter().find(|member| Some(member.rank()) == meeting.source());
        Ok(CompleteInstanceRequest {
            name: key.to_string(),
            kind,
            dtype: signature.dtype.number(),
            shape: tensors::shape(&signature.shape),
            group: narrow(key.group)?,
            size: narrow(signature.size)?,
            instance: narrow(key.instance)?,
            device_type: "CPU".into(),
            device: source.unwrap_or(&meeting.members()[0]).device().full_name().into(),
            is_source: source.is_some(),
        })
    }

    async fn recv_buf(&self, route: Route) -> Result<Tensor> {
        let Route { key, buffer, from, to, dtype, len, .. } = route;
        let incarnation =
            self.known.lock().devices.get(&from.name).map_or(0, |device| device.incarnation);
        let bytes = len * dtype.size().unwrap_or(0);
        let request_id = self.peers.request_id();
        let source = from.name.to_string();
        let destination = to.name.to_string();
        let request = RecvBufRequest {
            step: key.step,
            key: buffer,
            bytes: bytes as i64,
            source,
            destination,
            request_id,
            incarnation,
        };
        let response: RecvBufResponse = self.peers.call(&from.name, "RecvBuf", &request).await?;
        if response.require_ack {
            self.peers.acknowledge(&from.name, request_id).await;
        }
        let join = move || {
            let RecvBufExtra { pieces } = grpc::decode(response.extra.unwrap_or_default().value)?;
            let sent: usize = pieces.iter().map(|piece| piece.len()).sum();
            ensure!(
                sent == bytes,
                InvalidArgument,
                "{key}: {} sent {sent} bytes in place of {bytes}",
                from.name
            );
            match &pieces[..] {
                [whole] => Tensor::from_bytes(dtype, [len], whole),
                _ => Tensor::from_bytes(dtype, [len], &pieces.concat()),
            }
        };
        aside(bytes, join).await
    }
}

impl Collectives {
    /// Runs `work` until the step's collectives are aborted.
    fn spawn<T: Send + 'static>(
        &self,
        step: i64,
        work: impl Future<Output = Result<T>> + Send + 'static,
        done: Done<T>,
    ) {
        let token = self.0.steps.table.find_unless_ended(step).collectives.clone();
        let shared = self.0.clone();
        self.0.peers.tokio.spawn(async move {
            let (promise, mut cancelled) = oneshot();
            let mut work = pin!(work);
            let _registration = token.on_cancel(|cause| promise.set(cause));
            let outcome = poll_fn(|context| match Pin::new(&mut cancelled).poll(context) {
                Poll::Ready(Ok(cause)) => Poll::Ready(Err(cause)),
                _ => work.as_mut().poll(context),
            })
            .await;
            // A task has restarted, so the next step asks the leader anew.
            if outcome.as_ref().is_err_and(|error| {
                matches!(error.code(), Code::FailedPrecondition | Code::Unavailable)
            }) {
                let mut known = shared.known.lock();
                known.groups.clear();
                known.instances.clear();
            }
            shared.identity.pool.spawn(|| done(outcome));
        });
    }
}

impl Cluster for Collectives {
    fn resolve(&self, group: i64, size: usize, device: &Device, done: Done<Arc<[Peer]>>) {
        let shared = self.0.clone();
        let name = device.name().clone();
        let cell = shared.known.lock().groups.entry((group, name.clone())).or_default().clone();
        if let Some(peers) = cell.get() {
            return done(Ok(peers.clone()));
        }
        self.0.peers.tokio.spawn(async move {
            let peers =
                cell.get_or_try_init(|| shared.complete_group(group, size, &name)).await.cloned();
            shared.identity.pool.spawn(|| done(peers));
        });
    }

    fn agree(&self, meeting: &Meeting, done: Done<Option<usize>>) {
        let shared = self.0.clone();
        let key = meeting.request().key();
        let request = match shared.instance_request(meeting) {
            Ok(request) => request,
            Err(error) => return done(Err(error)),
        };
        let call = describe(&request);
        let known = shared.known.lock().instances.get(&(key.group, key.instance)).cloned();
        if let Some((_, source)) = known.filter(|known| known.0 == call) {
            return done(Ok(source));
        }
        let ask = async move {
            let response = if shared.leads() {
                shared.leader.1.complete_instance(request).await?
            } else {
                shared.peers.call(&shared.leader.0, "CompleteInstance", &request).await?
            };
            let source = usize::try_from(response.source_rank).ok();
            shared.known.lock().instances.insert((key.group, key.instance), (call, source));
            Ok(source)
        };
        self.spawn(key.step, ask, done);
    }

    fn send(&self, route: &Route, tensor: Tensor, done: Done<()>) {
        let step = route.key.step;
        let key = buffer_key(&route.from.name.to_string(), &route.buffer);
        done(self.0.steps.table.find_unless_ended(step).tensors.send(&key, Message::live(tensor)));
    }

    fn recv(&self, route: &Route, done: Done<Tensor>) {
        let shared = self.0.clone();
        let route = route.clone();
        self.spawn(route.key.step, async move { shared.recv_buf(route).await }, done);
    }

    /// The other tasks hear of it when the step fails, through their calls that wait in its
    /// rendezvous.
    fn abort(&self, key: Key, cause: &Status) {
        if let Some(step) = self.0.steps.table.find(key.step) {
            step.collectives.cancel(cause.clone());
        }
    }

    fn includes_tensorflow(&self) -> bool {
        true
    }
}
