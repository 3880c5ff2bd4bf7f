//! The calls that open and close sessions.

use crate::ClusterSpec;
use crate::peers::Peers;
use crate::proto::*;
use crate::sessions::Session;
use crate::task::Task;
use crate::worker::Worker;
use rondel_device::DeviceName;
use rondel_graph_mgr::CompileOptions;
use rondel_status::{Result, ensure, status};
use rondel_sync::Mutex;
use std::sync::Arc;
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
