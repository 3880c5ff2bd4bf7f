//! One device's part in a collective.

use crate::Request;
use rondel_device::{Device, Done};
use rondel_status::{Result, status};
use rondel_sync::{CancelToken, Registration};
use rondel_tensor::Tensor;
use std::fmt;
use std::sync::Arc;

/// One device's part in a [`Meeting`](crate::Meeting). Dropping it unfinished fails its call.
pub struct Member {
    pub(crate) device: Arc<Device>,
    pub(crate) request: Request,
    pub(crate) token: CancelToken,
    pub(crate) rank: usize,
    pub(crate) ticket: u64,
    pub(crate) waiting: Registration,
    /// The caller's guard, kept until every member of the group has come.
    pub(crate) gathering: Option<Box<dyn Send>>,
    done: Option<Done<Tensor>>,
}

impl Member {
    pub(crate) fn new(
        device: Arc<Device>,
        request: Request,
        token: CancelToken,
        done: Done<Tensor>,
    ) -> Self {
        Self {
            device,
            request,
            token,
            rank: 0,
            ticket: 0,
            waiting: Registration::default(),
            gathering: None,
            done: Some(done),
        }
    }

    /// The device.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The rank in the whole group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The call.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Takes the call's input.
    pub fn take_input(&mut self) -> Option<Tensor> {
        self.request.take_input()
    }

    /// Whoever runs the meeting must end it when this is cancelled.
    pub fn token(&self) -> &CancelToken {
        &self.token
    }

    /// Gives the caller its result.
    pub fn finish(mut self, result: Result<Tensor>) {
        let done = self.done.take();
        // The caller may start its next step at once, and should find nothing of this one.
        drop(self);
        if let Some(done) = done {
            done(result);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.gathering = None;
        if let Some(done) = self.done.take() {
            done(Err(status!(Internal, "{} was dropped unfinished", self.request.key)));
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.device, self.request)
    }
}
