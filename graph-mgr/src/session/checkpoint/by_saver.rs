//! The variables that a SavedModel's own saver covers.

use std::path::Path;
use std::sync::Arc;

use rondel_formats::{Checkpoint, CheckpointWriter, Saver};
use rondel_partition::Request;
use rondel_status::Result;
use rondel_tensor::DType;

use crate::StepOptions;
use crate::session::setup::path_tensor;
use crate::session::{Callable, Session};

impl Session {
    /// Has the saver write into `scratch`, which must outlive `writer`. Only the process that
    /// writes has such a folder, and the saver's file ops run there.
    pub(super) fn add_by_saver(
        &self,
        saver: &Saver,
        scratch: Option<&Path>,
        writer: &mut CheckpointWriter,
        options: &StepOptions,
    ) -> Result<()> {
        let step = self.plan_saving(saver, options)?;
        let _permit = scratch.map(|folder| self.files.permit_writing(folder)).transpose()?;
        let prefix = scratch.unwrap_or(Path::new("")).join("variables");
        self.call_saver(&step, &prefix, options)?;
        match scratch {
            Some(_) => writer.merge(Checkpoint::open(prefix)?),
            None => Ok(()),
        }
    }

    pub(in crate::session) fn restore_by_saver(
        &self,
        saver: &Saver,
        checkpoint: &Arc<Checkpoint>,
        options: &StepOptions,
    ) -> Result<()> {
        let step = self.plan_restoring(saver, options)?;
        let _pin = self.checkpoints.pin(checkpoint);
        self.call_saver(&step, checkpoint.prefix(), options)
    }

    pub(super) fn plan_saving(&self, saver: &Saver, options: &StepOptions) -> Result<Callable> {
        self.plan(&self.source, self.saver_request(saver).target(&saver.save_tensor), options)
    }

    pub(in crate::session) fn plan_restoring(
        &self,
        saver: &Saver,
        options: &StepOptions,
    ) -> Result<Callable> {
        let request = self.saver_request(saver).target(&saver.restore_op).skip_unsupported();
        self.plan(&self.source, request, options)
    }

    fn saver_request(&self, saver: &Saver) -> Request {
        self.request_with_assets().feed(&saver.filename_tensor, DType::String)
    }

    fn call_saver(&self, step: &Callable, prefix: &Path, options: &StepOptions) -> Result<()> {
        let mut feeds = self.asset_paths();
        feeds.push(path_tensor(prefix));
        step.call_with(&feeds, &self.transfer_options(options)).map(drop)
    }
}
