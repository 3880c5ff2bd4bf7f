//! A real server on loopback, driven as a master would. `tests/tf-worker` drives it with TensorFlow
//! itself.

mod access;
mod malformed;
mod protocol;

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use rondel_graph::{GraphBuilder, Output};
use rondel_rendezvous::Key;
use rondel_status::Result;
use rondel_sync::Deadline;
use rondel_tensor::{DType, Tensor};
use tokio::runtime::Runtime;
use tonic::transport::Channel;

use crate::grpc::{self, Encoded};
use crate::proto::*;
use crate::{ClusterSpec, Load, Server, ServerBuilder, peers};

const DEVICE: &str = "/job:ps/replica:0/task:0/device:CPU:0";

/// Ends a test that would otherwise hang.
const PATIENCE: Duration = Duration::from_secs(60);

fn tokio() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

/// A task that is alone in its cluster, so that no request can make it call out.
fn alone() -> ServerBuilder {
    Server::builder(ClusterSpec::new().job("ps", ["127.0.0.1:0"]), "ps", 0)
}

/// A server, and a connection to it.
struct Master {
    server: Server,
    tokio: Runtime,
    channel: Channel,
    incarnation: u64,
}

/// A call in flight.
struct Call(tokio::task::JoinHandle<Result<Bytes>>, tokio::runtime::Handle);

impl Call {
    fn wait<R: Message + Default>(self) -> Result<R> {
        let answer = self.1.block_on(async { tokio::time::timeout(PATIENCE, self.0).await });
        grpc::decode(answer.expect("the call hangs").unwrap()?)
    }

    fn tensor(self) -> Result<Tensor> {
        rondel_formats::decode_tensor(&self.wait::<RecvTensorResponse>()?.tensor)
    }
}

impl Master {
    fn new() -> Self {
        let server = alone().start().unwrap();
        let tokio = tokio();
        let channel =
            tokio.block_on(async { peers::connect(&server.addresses()[0].to_string()) }).unwrap();
        let mut master = Self { server, tokio, channel, incarnation: 0 };
        master.incarnation =
            master.call::<GetStatusResponse>("GetStatus", &Empty {}).unwrap().devices[0]
                .incarnation;
        master
    }

    fn start_at(&self, path: &str, request: Encoded) -> Call {
        let channel = self.channel.clone();
        let path = path.to_owned();
        Call(
            self.tokio.spawn(async move { peers::call(channel, &path, request).await }),
            self.tokio.handle().clone(),
        )
    }

    fn start(&self, method: &str, request: &impl Message) -> Call {
        self.start_at(&path(method), Encoded::new(request))
    }

    fn call<R: Message + Default>(&self, method: &str, request: &impl Message) -> Result<R> {
        self.start(method, request).wait()
    }

    /// The key of an edge that starts and ends at the task.
    fn key(&self, edge: &str) -> String {
        Key::new(DEVICE, self.incarnation, DEVICE, edge).to_string()
    }

    fn pull(&self, step: i64, edge: &str) -> Call {
        self.start("RecvTensor", &RecvTensorRequest { step, key: self.key(edge), request_id: 0 })
    }

    /// Receives `x` and `y`, and sends `negative = -x` and `quotient = x / y`.
    fn division(&self) -> RegisterGraphRequest {
        let mut graph = GraphBuilder::new();
        let route = (DEVICE, self.incarnation, DEVICE);
        graph.on(DEVICE);
        let [x, y] = ["x", "y"].map(|edge| transfer(&mut graph, route, edge, None));
        let negative = graph.apply("Neg", &[&x]);
        let quotient = graph.op("FloorDiv").name("culprit").inputs([x, y]).finish();
        transfer(&mut graph, route, "negative", Some(negative));
        transfer(&mut graph, route, "quotient", Some(quotient));
        registration(graph)
    }

    fn register(&self, request: &RegisterGraphRequest) -> String {
        self.call::<RegisterGraphResponse>("RegisterGraph", request).unwrap().graph
    }

    fn step(
        &self,
        graph: &str,
        step: i64,
        feeds: &[(&str, i32)],
        fetches: &[&str],
    ) -> RunGraphRequest {
        let feed = |&(edge, value): &(&str, i32)| NamedTensor {
            name: self.key(edge),
            tensor: rondel_formats::encode_tensor(&value.into()).unwrap().into(),
        };
        let feeds = feeds.iter().map(feed).collect();
        let fetches = fetches.iter().map(|edge| self.key(edge)).collect();
        RunGraphRequest { graph: graph.into(), step, feeds, fetches, ..Default::default() }
    }

    fn run(&self, request: &RunGraphRequest) -> Result<Vec<Tensor>> {
        let response: RunGraphResponse = self.call("RunGraph", request)?;
        response.fetched.iter().map(|named| rondel_formats::decode_tensor(&named.tensor)).collect()
    }

    fn clean_up(&self, step: i64) {
        self.call::<Empty>("CleanupGraph", &CleanupGraphRequest { step }).unwrap();
    }

    fn assert_works(&self) {
        let step =
            self.step(&self.register(&self.division()), 77, &[("x", 12), ("y", 4)], &["quotient"]);
        assert_eq!(self.run(&step), Ok(vec![3.into()]));
        self.clean_up(77);
    }

    #[track_caller]
    fn await_load(&self, calls: usize, steps: usize) {
        self.await_until(|load| (load.calls, load.steps) == (calls, steps));
    }

    #[track_caller]
    fn await_until(&self, holds: impl Fn(Load) -> bool) {
        let deadline = Deadline::after(PATIENCE);
        while !holds(self.server.load()) {
            assert!(!deadline.has_passed(), "the task stays at {:?}", self.server.load());
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn path(method: &str) -> String {
    format!("/tensorflow.WorkerService/{method}")
}

/// Adds a `_Send` of an int32 `value`, or else a `_Recv`.
fn transfer(
    graph: &mut GraphBuilder,
    route: (&str, u64, &str),
    edge: &str,
    value: Option<Output>,
) -> Output {
    let node = match value {
        Some(value) => graph.op("_Send").input(value),
        None => graph.op("_Recv").attr("tensor_type", DType::I32),
    };
    node.attr("tensor_name", edge)
        .attr("send_device", route.0)
        .attr("send_device_incarnation", route.1.cast_signed())
        .attr("recv_device", route.2)
        .finish()
}

fn registration(graph: GraphBuilder) -> RegisterGraphRequest {
    RegisterGraphRequest {
        graph: rondel_formats::encode_graph(&graph.finish()).unwrap().into(),
        ..Default::default()
    }
}

/// A session that makes the task number `task` of the job `tower`, whose tasks are at `addresses`.
fn propagation(task: i32, addresses: &[String]) -> CreateSessionRequest {
    let tasks = (0..)
        .zip(addresses)
        .map(|(index, address)| TaskEntry { index, address: address.clone() })
        .collect();
    let cluster = Some(ClusterDef { jobs: vec![JobDef { name: "tower".into(), tasks }] });
    let server = Some(ServerDef { cluster, job: "tower".into(), task });
    CreateSessionRequest { session: "brought".into(), server, ..Default::default() }
}
