//! From a call's path to the code that answers it.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::Bytes;
use rondel_status::{Code, Result, bail, ensure, status};
use tonic::body::Body;
use tonic::transport::server::TcpConnectInfo;

use crate::grpc::{self, Encoded, End, Pieces, decode};
use crate::proto::*;
use crate::tasks::{OnDrop, aside};
use crate::worker::Worker;

const WORKER_SERVICE: &str = "tensorflow.WorkerService";

/// `HealthCheckResponse::status`.
const SERVING: i32 = 1;
const SERVICE_UNKNOWN: i32 = 3;

#[derive(Clone)]
pub struct Service(pub Arc<Worker>);

impl tower_service::Service<http::Request<Body>> for Service {
    type Response = http::Response<Pieces>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let worker = self.0.clone();
        Box::pin(async move {
            worker.calls.fetch_add(1, Relaxed);
            let _counted = OnDrop::new(|| _ = worker.calls.fetch_sub(1, Relaxed));
            let (head, body) = request.into_parts();
            let path = head.uri.path();
            let outcome = answer(&worker, &head, body).await;
            match &outcome {
                Ok(_) => tracing::trace!(path, "answered a call"),
                // These follow from a failure that has a line of its own.
                Err(error) if path.contains("/Recv") && error.code() != Code::PermissionDenied => {
                    tracing::debug!(path, %error, "a call failed");
                }
                Err(error) => tracing::warn!(path, %error, "a call failed"),
            }
            Ok(grpc::respond(outcome))
        })
    }
}

async fn answer(worker: &Arc<Worker>, head: &http::request::Parts, body: Body) -> Result<Pieces> {
    let caller = head.extensions.get::<TcpConnectInfo>().and_then(TcpConnectInfo::remote_addr);
    worker
        .admit(
            caller
                .ok_or_else(|| status!(PermissionDenied, "the caller's address is unknown"))?
                .ip(),
        )
        .await?;
    match head.uri.path().trim_start_matches('/').split_once('/').unwrap_or_default() {
        (WORKER_SERVICE, method) => {
            work(worker, method, grpc::read(body).await?).await?.into_body(End::Ok)
        }
        ("grpc.health.v1.Health", method @ ("Check" | "Watch")) => {
            let HealthCheckRequest { service } = decode(grpc::read(body).await?)?;
            let status =
                if ["", WORKER_SERVICE].contains(&&*service) { SERVING } else { SERVICE_UNKNOWN };
            ensure!(
                status == SERVING || method == "Watch",
                NotFound,
                "this task has no service {service}"
            );
            Encoded::new(&HealthCheckResponse { status }).into_body(if method == "Watch" {
                End::Never
            } else {
                End::Ok
            })
        }
        ("tensorflow.MasterService", _) => bail!(
            Unimplemented,
            "a rondel task cannot be a session's target. Point tf.compat.v1.Session at a tf.distribute.Server in the \
             same cluster, which then drives this task"
        ),
        ("tensorflow.eager.EagerService", _) => bail!(
            Unimplemented,
            "a rondel task serves the graphs of tf.compat.v1 sessions, and has no eager service, which \
             experimental_connect_to_cluster and ParameterServerStrategy need"
        ),
        _ => bail!(
            Unimplemented,
            "{} is unknown here: a rondel task serves {WORKER_SERVICE}",
            head.uri.path()
        ),
    }
}

async fn work(worker: &Arc<Worker>, method: &str, request: Bytes) -> Result<Encoded> {
    let leader = &worker.common.leader;
    match method {
        "RunGraph" => return Ok(Encoded::new(&worker.run_graph(decode(request)?).await?)),
        "RecvTensor" => return worker.recv_tensor(decode(request)?).await,
        "RecvBuf" => return worker.recv_buf(decode(request)?).await,
        "GetStatus" => return Ok(Encoded::new(&worker.status()?)),
        "GetStepSequence" => return Ok(Encoded::new(&leader.step_sequence(decode(request)?))),
        "CompleteGroup" => {
            return Ok(Encoded::new(&leader.complete_group(decode(request)?).await?));
        }
        "CompleteInstance" => {
            return Ok(Encoded::new(&leader.complete_instance(decode(request)?).await?));
        }
        "RegisterGraph" => {
            let RegisterGraphRequest { session, graph, session_was_created } = decode(request)?;
            let session = worker.sessions.find(&session, session_was_created)?;
            let graph = aside(usize::MAX, move || session.register(graph)).await?;
            return Ok(Encoded::new(&RegisterGraphResponse { graph }));
        }
        "DeregisterGraph" => {
            let DeregisterGraphRequest { graph, session, session_was_created } = decode(request)?;
            worker.sessions.find(&session, session_was_created)?.deregister(&graph)?;
        }
        "CleanupGraph" => worker.own.graphs.clean_up(decode::<CleanupGraphRequest>(request)?.step),
        "CleanupAll" => worker.clean_up_all(decode::<CleanupAllRequest>(request)?.containers),
        "CreateWorkerSession" => worker.create_session(decode(request)?)?,
        "DeleteWorkerSession" => {
            let DeleteSessionRequest { session: handle } = decode(request)?;
            worker.end_sessions(|session| session.handle == handle, "its master closed it");
        }
        // No calls are logged, and no answers are kept to be replayed.
        "Logging" | "MarkRecvFinished" => {}
        _ => bail!(Unimplemented, "a rondel task has no method {method} in {WORKER_SERVICE}"),
    }
    Ok(Encoded::default())
}
