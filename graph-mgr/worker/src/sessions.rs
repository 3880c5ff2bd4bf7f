//! Masters' sessions, and the graphs that they register.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use rondel_device::DeviceName;
use rondel_graph_mgr::CompileOptions;
use rondel_status::{Result, ensure, status};
use rondel_sync::Mutex;

use crate::peers::Peers;
use crate::proto::*;
use crate::worker::{Task, Worker};
use crate::{ClusterSpec, Hosts};

pub struct Session {
    pub handle: String,
    pub task: Arc<Task>,
    /// The master's task and incarnation.
    master: (String, i64),
    options: CompileOptions,
    /// As they came, by handle. A traced step returns them.
    graphs: Mutex<HashMap<String, Bytes>>,
}

impl Session {
    pub fn register(&self, bytes: Bytes) -> Result<String> {
        let mut graph = rondel_formats::decode_graph(&bytes)
            .map_err(|error| status!(InvalidArgument, "the graph: {}", error.message()))?;
        // The default container has two names.
        for node in &mut graph.nodes {
            if node
                .attrs
                .get::<&str>("container")
                .is_ok_and(|name| self.task.peers.task.job.as_deref() == Some(name))
            {
                node.attrs.set("container", "");
            }
        }
        let nodes = graph.nodes.len();
        let handle = self.task.graphs.register(&self.handle, graph, &self.options)?;
        tracing::debug!(session = self.handle, graph = handle, nodes, "registered a graph");
        self.graphs.lock().insert(handle.clone(), bytes);
        Ok(handle)
    }

    /// A graph's definition, if the graph is this session's.
    pub fn graph(&self, handle: &str) -> Result<Bytes> {
        let graph = self.graphs.lock().get(handle).cloned();
        graph.ok_or_else(|| {
            status!(
                Aborted,
                "Graph handle is not found: {handle}. Possibly, this worker just restarted."
            )
        })
    }

    pub fn deregister(&self, handle: &str) -> Result<()> {
        self.graph(handle)?;
        self.graphs.lock().remove(handle);
        self.task.graphs.deregister(handle)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for handle in self.graphs.get_mut().keys() {
            _ = self.task.graphs.deregister(handle);
        }
    }
}

pub struct Sessions {
    by_handle: Mutex<HashMap<String, Arc<Session>>>,
    /// Serves masters that create no session.
    legacy: Arc<Session>,
}

impl Sessions {
    pub fn new(task: Arc<Task>) -> Self {
        Self {
            by_handle: Mutex::default(),
            legacy: Arc::new(Session {
                handle: String::new(),
                task,
                master: Default::default(),
                options: Default::default(),
                graphs: Mutex::default(),
            }),
        }
    }

    pub fn find(&self, handle: &str, was_created: bool) -> Result<Arc<Session>> {
        if !was_created {
            return Ok(self.legacy.clone());
        }
        let session = self.by_handle.lock().get(handle).cloned();
        session.ok_or_else(|| {
            status!(
                Aborted,
                "Session handle is not found: {handle}. Possibly, this worker just restarted."
            )
        })
    }

    pub fn count(&self) -> usize {
        self.by_handle.lock().len()
    }

    /// The hosts of the clusters that sessions brought.
    pub fn brought_hosts(&self) -> Vec<Hosts> {
        let sessions = self.by_handle.lock();
        let tasks = sessions
            .values()
            .map(|session| &session.task)
            .filter(|task| !Arc::ptr_eq(task, &self.legacy.task));
        tasks.flat_map(|task| task.hosts.iter().cloned()).collect()
    }
}

impl Worker {
    pub fn create_session(&self, request: CreateSessionRequest) -> Result<()> {
        let CreateSessionRequest {
            session: handle,
            server,
            isolate,
            master_task,
            master_incarnation,
        } = request;
        ensure!(!handle.is_empty(), InvalidArgument, "a session needs a handle");
        let mut options = CompileOptions::default();
        let mut task = self.own.clone();
        if let Some(ServerDef { cluster: Some(cluster), job, task: index }) = server
            && !cluster.jobs.is_empty()
        {
            // It has devices of its own, and so variables of its own.
            task = Arc::new(self.renamed(cluster, &job, index)?);
        } else if isolate {
            options.resources =
                task.graphs.runtime().client().devices().iter().map(|_| Arc::default()).collect();
        }
        if !master_task.is_empty() {
            let is_orphan = |session: &Session| {
                session.master.0 == master_task && session.master.1 != master_incarnation
            };
            self.end_sessions(is_orphan, "its master has restarted");
        }
        let mut sessions = self.sessions.by_handle.lock();
        ensure!(
            !sessions.contains_key(&handle),
            InvalidArgument,
            "the session {handle} exists already"
        );
        let master = (master_task, master_incarnation);
        let session = Arc::new(Session {
            handle: handle.clone(),
            task,
            master,
            options,
            graphs: Mutex::default(),
        });
        sessions.insert(handle, session.clone());
        drop(sessions);
        tracing::info!(session = session.handle, master = session.master.0, task = %session.task.peers.task, "opened a session");
        Ok(())
    }

    fn renamed(&self, cluster: ClusterDef, job: &str, index: i32) -> Result<Task> {
        let natural = |index: i32| {
            u32::try_from(index)
                .map_err(|_| status!(InvalidArgument, "{index} is not the index of a task"))
        };
        let mut spec = ClusterSpec::new();
        for JobDef { name, tasks } in cluster.jobs {
            for TaskEntry { index, address } in tasks {
                spec = spec.task(&name, natural(index)?, address);
            }
        }
        let peers =
            Peers::new(spec, DeviceName::task(job, natural(index)?), self.own.peers.tokio.clone());
        Task::new(self.common.clone(), peers, None)
    }

    /// Ends the sessions that `select` picks, with their steps and graphs.
    pub fn end_sessions(&self, select: impl Fn(&Session) -> bool, why: &str) {
        let ended =
            Vec::from_iter(self.sessions.by_handle.lock().extract_if(|_, session| select(session)));
        for (handle, _) in ended {
            self.common.steps.end_all(
                |session| session == handle,
                &status!(Cancelled, "the session has ended: {why}"),
            );
            tracing::info!(session = handle, why, "closed a session");
        }
    }
}
