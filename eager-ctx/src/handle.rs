use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_device::Device;
use rondel_status::{Result, ensure, status};
use rondel_sync::{Condvar, Deadline, Mutex};
use rondel_tensor::{DType, Element, Shape, Tensor};

use crate::execute::Engine;

/// A tensor on a device, or the promise of one. It is cheap to clone, and may outlive its context.
///
/// In async mode, the methods that need the value wait for it, and return the error of the op that
/// should have made it or of any op that this depended on.
///
/// `+`, `-`, `*`, `/` and unary `-` run the ops of [`Context::add`](crate::Context::add) and its
/// relatives, in the context of the left operand. They give a `Result`, as in `(&x * &y)? + &z`.
#[derive(Clone)]
pub struct Handle {
    pub(crate) home: Arc<Home>,
    value: Value,
}

/// What the handles of one device of one context have in common.
pub(crate) struct Home {
    pub device: Arc<Device>,
    /// For operators, which are given no context.
    pub engine: Weak<Engine>,
    /// How long a wait for a value may take.
    pub timeout: Option<Duration>,
}

#[derive(Clone)]
enum Value {
    Ready(Tensor),
    Pending(Arc<Promised>),
}

struct Promised {
    dtype: DType,
    outcome: Mutex<Option<Result<Tensor>>>,
    filled: Condvar,
}

/// The duty to fill a pending handle. Dropping it unfilled poisons the handle.
pub(crate) struct Filler(Arc<Promised>);

impl Filler {
    pub fn fill(&self, outcome: Result<Tensor>) {
        let mut promised = self.0.outcome.lock();
        if promised.is_none() {
            *promised = Some(outcome);
            drop(promised);
            self.0.filled.notify_all();
        }
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        if self.0.outcome.lock().is_none() {
            self.fill(Err(status!(Cancelled, "the op never ran")));
        }
    }
}

impl Handle {
    #[inline]
    pub(crate) fn ready(tensor: Tensor, home: &Arc<Home>) -> Self {
        Self { home: home.clone(), value: Value::Ready(tensor) }
    }

    pub(crate) fn pending(dtype: DType, home: &Arc<Home>) -> (Self, Filler) {
        let promised =
            Arc::new(Promised { dtype, outcome: Mutex::new(None), filled: Condvar::new() });
        (Self { home: home.clone(), value: Value::Pending(promised.clone()) }, Filler(promised))
    }

    /// The type of the elements. It is known at once.
    #[inline]
    pub fn dtype(&self) -> DType {
        match &self.value {
            Value::Ready(tensor) => tensor.dtype(),
            Value::Pending(promised) => promised.dtype,
        }
    }

    /// The device. It is known at once.
    #[inline]
    pub fn device(&self) -> &Arc<Device> {
        &self.home.device
    }

    /// Whether the value, or an error, is there.
    pub fn is_ready(&self) -> bool {
        match &self.value {
            Value::Ready(_) => true,
            Value::Pending(promised) => promised.outcome.lock().is_some(),
        }
    }

    /// The shape.
    pub fn shape(&self) -> Result<Shape> {
        Ok(self.wait()?.shape().clone())
    }

    /// The value, in host memory.
    pub fn tensor(&self) -> Result<Tensor> {
        self.device().read(self.wait()?, Deadline::NEVER)
    }

    /// A copy of the elements.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.tensor()?.to_vec()
    }

    /// The only element.
    pub fn item<T: Element>(&self) -> Result<T> {
        self.tensor()?.item()
    }

    /// The value, if it was there from the start and is in host memory.
    #[inline]
    pub(crate) fn on_host(&self) -> Option<&Tensor> {
        match &self.value {
            Value::Ready(tensor) if tensor.device_buffer().is_none() => Some(tensor),
            _ => None,
        }
    }

    /// The value, wherever it is.
    #[inline]
    pub(crate) fn wait(&self) -> Result<Tensor> {
        match &self.value {
            Value::Ready(tensor) => Ok(tensor.clone()),
            Value::Pending(promised) => promised.wait(self.device(), self.deadline()),
        }
    }

    /// The end of a wait for it that starts now.
    pub(crate) fn deadline(&self) -> Deadline {
        self.home.timeout.map_or(Deadline::NEVER, Deadline::after)
    }
}

impl Promised {
    fn wait(&self, device: &Device, deadline: Deadline) -> Result<Tensor> {
        let mut outcome = self.outcome.lock();
        let mut timed_out = false;
        loop {
            if let Some(outcome) = &*outcome {
                return outcome.clone();
            }
            ensure!(
                !timed_out,
                DeadlineExceeded,
                "an op on {device} has not produced its {} result",
                self.dtype
            );
            (outcome, timed_out) = self.filled.wait(outcome, deadline);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_ready().then(|| self.wait()) {
            Some(Ok(tensor)) => write!(f, "{tensor} on {}", self.device()),
            Some(Err(error)) => write!(f, "<{error}>"),
            None => write!(f, "<pending {} on {}>", self.dtype(), self.device()),
        }
    }
}
