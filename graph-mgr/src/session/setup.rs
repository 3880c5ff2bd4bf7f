//! The steps that run once, before a model's own: its restore and its initialisers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rondel_formats::{Checkpoint, Model};
use rondel_partition::Request;
use rondel_status::{Result, ResultExt};
use rondel_tensor::{DType, Tensor};

use super::request::Names;
use super::{Callable, Session};
use crate::StepOptions;

const INITIALISING: &str = "initialising the model";

/// What is left to do to start a SavedModel.
pub(super) struct Setup {
    variables: Option<PathBuf>,
    init_op: Option<String>,
}

impl Setup {
    pub fn of(model: &Model) -> Self {
        Self { variables: model.variables.clone(), init_op: model.init_op.clone() }
    }

    pub fn run(&self, session: &Session) -> Result<()> {
        if let (Some(saver), Some(prefix)) = (&session.saver, &self.variables) {
            let restore = || {
                let options = StepOptions::default();
                let checkpoint = session.graphs.together(&options, |_| Checkpoint::open(prefix))?;
                session.restore_by_saver(saver, &Arc::new(checkpoint), &options)
            };
            restore().context(|| format!("restoring {}", prefix.display()))?;
        }
        if let Some(init) = self.plan_init_op(session)? {
            init.call(&session.asset_paths()).context(|| INITIALISING)?;
        }
        Ok(())
    }

    /// Fails where [`run`](Self::run) would for a missing op, but reads and runs nothing.
    pub fn check(&self, session: &Session) -> Result<()> {
        if let (Some(saver), Some(prefix)) = (&session.saver, &self.variables) {
            let plan = || {
                Checkpoint::open(prefix)?;
                session.plan_restoring(saver, &StepOptions::default())
            };
            plan().context(|| format!("restoring {}", prefix.display()))?;
        }
        self.plan_init_op(session).map(drop)
    }

    fn plan_init_op(&self, session: &Session) -> Result<Option<Callable>> {
        let Some(init_op) = &self.init_op else { return Ok(None) };
        let request = session.request_with_assets().target(init_op).skip_unsupported();
        let planned = session.plan(&session.source, request, &StepOptions::default());
        planned.map(Some).context(|| INITIALISING)
    }
}

impl Session {
    /// Runs `targets`, as [`run_with`](Self::run_with) would, but keeps no plan of them. An
    /// initialiser's plan holds the first value of every variable.
    pub fn initialise(&self, targets: &[&str], options: &StepOptions) -> Result<()> {
        let step = self.plan(
            &self.source,
            Names { feeds: &[], ranks: &[], fetches: &[], targets }.request(),
            options,
        )?;
        step.call_with(&[], options).map(drop)
    }

    /// A request whose first feeds take the [paths of the assets](Self::asset_paths).
    pub(super) fn request_with_assets(&self) -> Request {
        let mut request = Request::new();
        for asset in &self.assets {
            request = request.feed(&asset.tensor, DType::String);
        }
        request
    }

    pub(super) fn asset_paths(&self) -> Vec<Tensor> {
        self.assets.iter().map(|asset| path_tensor(&asset.path)).collect()
    }
}

pub(super) fn path_tensor(path: &Path) -> Tensor {
    Tensor::string(path.as_os_str().as_encoded_bytes())
}
