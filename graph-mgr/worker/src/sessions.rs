//! Masters' sessions, and the graphs that they register.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use rondel_graph_mgr::CompileOptions;
use rondel_status::{Result, status};
use rondel_sync::Mutex;

use crate::Hosts;
use crate::task::Task;

pub struct Session {
    pub handle: String,
    pub task: Arc<Task>,
    /// The master's task and incarnation.
    pub master: (String, i64),
    pub options: CompileOptions,
    /// As they came, by handle. A traced step returns them.
    pub graphs: Mutex<HashMap<String, Bytes>>,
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
    pub by_handle: Mutex<HashMap<String, Arc<Session>>>,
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
