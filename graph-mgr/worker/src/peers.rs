//! Calls to the other tasks of a cluster.

use std::collections::HashMap;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use hyper_util::client::legacy::connect::HttpConnector;
use prost::Message;
use rondel_device::DeviceName;
use rondel_status::{Result, ensure, status};
use rondel_sync::Mutex;
use tokio::runtime::Handle;
use tonic::transport::{Channel, Endpoint};
use tower_service::Service;

use crate::ClusterSpec;
use crate::cluster::task_of;
use crate::grpc::{self, Encoded};
use crate::proto::{Empty, MarkRecvFinishedRequest};

/// HTTP/2's flow control should never be what limits a large tensor.
pub const WINDOW: u32 = 1 << 30;
pub const FRAME: u32 = 1 << 20;

/// A host that vanishes is noticed after this long in silence, and three probes this far apart.
pub const KEEPALIVE: Duration = Duration::from_secs(15);

/// A host that acknowledges nothing for this long is gone. Keepalive alone does not notice that
/// while a request is on its way. HTTP/2's pings would, but TensorFlow's servers refuse them.
#[cfg(target_os = "linux")]
pub const SILENCE: Duration = Duration::from_secs(60);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// A task's view of its cluster.
pub struct Peers {
    pub cluster: ClusterSpec,
    pub task: DeviceName,
    /// What the names of this task's devices start with.
    prefix: String,
    pub tokio: Handle,
    channels: Mutex<HashMap<String, Channel>>,
    requests: (RandomState, AtomicU64),
}

impl Peers {
    pub fn new(cluster: ClusterSpec, task: DeviceName, tokio: Handle) -> Self {
        Self {
            cluster,
            prefix: format!("{task}/"),
            task,
            tokio,
            channels: Mutex::default(),
            requests: Default::default(),
        }
    }

    pub fn is_local(&self, device: &str) -> bool {
        device.starts_with(&self.prefix)
    }

    /// A random id, and never zero.
    pub fn request_id(&self) -> i64 {
        (self.requests.0.hash_one(self.requests.1.fetch_add(1, Relaxed)) | 1) as i64
    }

    /// Calls the task that has `device`. Dropping the future cancels the call.
    pub async fn call<R: Message + Default>(
        &self,
        device: &DeviceName,
        method: &str,
        request: &impl Message,
    ) -> Result<R> {
        let address = self.cluster.address(device)?;
        let path = format!("/tensorflow.WorkerService/{method}");
        match call(self.channel(address)?, &path, Encoded::new(request)).await {
            // The peer's own errors stay as they are, since they may be the first to reach the
            // client.
            Err(error) if error.message().starts_with("the connection failed") => {
                Err(error.context(format_args!("calling {} at {address}", task_of(device))))
            }
            outcome => grpc::decode(outcome?),
        }
    }

    /// Lets a server that replays its answers forget one. If that fails, its clean-up does the
    /// same.
    pub async fn acknowledge(&self, device: &DeviceName, request_id: i64) {
        _ = self
            .call::<Empty>(device, "MarkRecvFinished", &MarkRecvFinishedRequest { request_id })
            .await;
    }

    fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        Ok(channels.entry(address.into()).insert_entry(connect(address)?).get().clone())
    }
}

/// A channel that connects at its first call, and again after a failure.
pub fn connect(address: &str) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"));
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.set_keepalive(Some(KEEPALIVE));
    connector.set_keepalive_interval(Some(KEEPALIVE));
    connector.set_keepalive_retries(Some(3));
    #[cfg(target_os = "linux")]
    connector.set_tcp_user_timeout(Some(SILENCE));
    Ok(endpoint
        .map_err(|_| status!(InvalidArgument, "{address:?} is not host:port"))?
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_frame_size(FRAME)
        .connect_with_connector_lazy(connector))
}

pub async fn call(mut channel: Channel, path: &str, request: Encoded) -> Result<Bytes> {
    let request = http::Request::post(path)
        .header(http::header::CONTENT_TYPE, grpc::CONTENT_TYPE)
        .header(http::header::TE, "trailers")
        .body(request.into_request()?)
        .map_err(|error| status!(Internal, "{path}: {error}"))?;
    poll_fn(|context| channel.poll_ready(context)).await.map_err(|error| grpc::broken(&error))?;
    let response = channel.call(request).await.map_err(|error| grpc::broken(&error))?;
    grpc::check_status(response.headers())?;
    ensure!(
        response.status().is_success(),
        Unavailable,
        "the connection failed: HTTP status {}",
        response.status()
    );
    grpc::read(response.into_body()).await
}
