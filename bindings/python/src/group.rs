//! Joining a group, and its blocking collectives on tensors' own memory.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, ReentrantMutex};
use pyo3::prelude::*;
use rondel_collectives::{GroupHandle, ReduceOp};
use rondel_status::{Code, Result, Status, bail, status};

use crate::errors::{check_signals, detached, raise};
use crate::memory::Span;
use crate::messages::{Messages, Transfer};

/// Evaluates `$call` with `$T` as the type that torch calls `$name`.
macro_rules! with_type {
    ($name:expr, $T:ident => $call:expr) => {
        with_type!($name, $T => $call; "float32" f32, "float64" f64, "float16" rondel_collectives::f16,
            "bfloat16" rondel_collectives::bf16, "uint8" u8, "uint16" u16, "uint32" u32, "uint64" u64,
            "int8" i8, "int16" i16, "int32" i32, "int64" i64)
    };
    ($name:expr, $T:ident => $call:expr; $($text:literal $type:ty),*) => {
        match $name {
            $($text => {
                type $T = $type;
                $call
            })*
            other => bail!(InvalidArgument, "{other} is not a type of the collectives"),
        }
    };
}

fn reduce_op(name: &str) -> Result<ReduceOp> {
    Ok(match name {
        "SUM" => ReduceOp::Sum,
        "AVG" => ReduceOp::Mean,
        "PRODUCT" => ReduceOp::Product,
        "MIN" => ReduceOp::Min,
        "MAX" => ReduceOp::Max,
        _ => bail!(Unimplemented, "the rondel backend does not support ReduceOp.{name}"),
    })
}

/// One rank's way into a group.
#[pyclass(frozen, module = "rondel._native")]
pub struct Join {
    join: Mutex<Option<rondel_collectives::Join>>,
    timeout: Duration,
}

#[pymethods]
impl Join {
    #[new]
    fn new(
        rank: usize,
        size: usize,
        coordinator: &str,
        token: &str,
        timeout: Duration,
    ) -> PyResult<Self> {
        let setting = |name| std::env::var(name).ok().filter(|value: &String| !value.is_empty());
        let mut join = rondel_collectives::Join::new(rank, size, coordinator)
            .token(setting("RONDEL_TOKEN").unwrap_or_default() + token)
            .timeout(timeout)
            .interrupt(Arc::new(check_signals));
        if let Some(name) = setting("RONDEL_TRANSPORT") {
            join = join.transport(name.parse().map_err(raise)?);
        }
        if let Some(address) = setting("RONDEL_ADDR") {
            join = join.advertise(address);
        }
        Ok(Self { join: Mutex::new(Some(join)), timeout })
    }

    /// Makes rank 0 listen, and returns its port.
    fn listen(&self, py: Python<'_>) -> PyResult<u16> {
        detached(py, || Ok(self.join.lock().as_mut().ok_or_else(closed)?.listen()?.port()))
    }

    fn connect(&self, py: Python<'_>) -> PyResult<Group> {
        let group = detached(py, || {
            rondel_collectives::Group::join(self.join.lock().take().ok_or_else(closed)?)
        })?;
        Ok(Group {
            handle: group.handle(),
            messages: Messages::new(group.mailbox().clone()),
            timeout: Mutex::new(self.timeout),
            process: std::process::id(),
            group: ReentrantMutex::new(RefCell::new(Some(group))),
        })
    }
}

fn closed() -> Status {
    status!(FailedPrecondition, "the process group has been destroyed")
}

fn name_the_limit(error: Status) -> Status {
    match error.code() {
        code @ Code::DeadlineExceeded => {
            Status::new(code, format!("{} (a group's timeout sets that limit)", error.message()))
        }
        _ => error,
    }
}

#[pyclass(frozen, module = "rondel._native")]
pub struct Group {
    /// Locked only without the GIL. A signal handler runs inside a call, and so may come back to
    /// it.
    group: ReentrantMutex<RefCell<Option<rondel_collectives::Group>>>,
    handle: GroupHandle,
    messages: Arc<Messages>,
    timeout: Mutex<Duration>,
    /// The process that joined. A child of `fork` has the same links, and must leave them alone.
    process: u32,
}

impl Group {
    fn call(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut rondel_collectives::Group) -> Result<()> + Send,
    ) -> PyResult<()> {
        detached(py, || {
            let lock = self.group.lock();
            let Ok(mut group) = lock.try_borrow_mut() else {
                bail!(
                    FailedPrecondition,
                    "a signal handler made a collective call in the middle of another"
                )
            };
            call(group.as_mut().ok_or_else(closed)?).map_err(name_the_limit)
        })
    }
}

#[pymethods]
impl Group {
    fn all_reduce(&self, py: Python<'_>, mut values: Span, dtype: &str, op: &str) -> PyResult<()> {
        self.call(py, |group| with_type!(dtype, T => group.all_reduce::<T>(values.elements()?, reduce_op(op)?)))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        mut values: Span,
        dtype: &str,
        op: &str,
        root: usize,
    ) -> PyResult<()> {
        self.call(py, |group| with_type!(dtype, T => group.reduce::<T>(values.elements()?, reduce_op(op)?, root)))
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        mut values: Span,
        dtype: &str,
        root: usize,
    ) -> PyResult<()> {
        self.call(
            py,
            |group| with_type!(dtype, T => group.broadcast::<T>(values.elements()?, root)),
        )
    }

    fn all_gather(&self, py: Python<'_>, mine: Span, mut all: Span, dtype: &str) -> PyResult<()> {
        self.call(
            py,
            |group| with_type!(dtype, T => mine.apart::<T>(&mut all, |mine, all| group.all_gather(mine, all))),
        )
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        all: Span,
        mut mine: Span,
        dtype: &str,
        op: &str,
    ) -> PyResult<()> {
        self.call(py, |group| {
            with_type!(dtype, T => all.apart::<T>(&mut mine, |all, mine| group.reduce_scatter(all, mine, reduce_op(op)?)))
        })
    }

    /// `parts` holds the bytes that go to each rank, and those that come from each.
    fn all_to_all(
        &self,
        py: Python<'_>,
        input: Span,
        mut output: Span,
        dtype: &str,
        parts: [Vec<usize>; 2],
    ) -> PyResult<()> {
        self.call(py, |group| {
            with_type!(dtype, T => {
                let [sent, received] = parts.map(|parts| Vec::from_iter(parts.iter().map(|len| len / size_of::<T>())));
                input.apart::<T>(&mut output, |input, output| group.all_to_all_uneven(input, &sent, output, &received))
            })
        })
    }

    fn gather(
        &self,
        py: Python<'_>,
        mine: Span,
        mut all: Span,
        dtype: &str,
        root: usize,
    ) -> PyResult<()> {
        self.call(
            py,
            |group| with_type!(dtype, T => mine.apart::<T>(&mut all, |mine, all| group.gather(mine, all, root))),
        )
    }

    fn scatter(
        &self,
        py: Python<'_>,
        all: Span,
        mut mine: Span,
        dtype: &str,
        root: usize,
    ) -> PyResult<()> {
        self.call(
            py,
            |group| with_type!(dtype, T => all.apart::<T>(&mut mine, |all, mine| group.scatter(all, mine, root))),
        )
    }

    fn barrier(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<()> {
        self.call(py, |group| {
            let Some(timeout) = timeout else { return group.barrier() };
            group.set_timeout(timeout);
            let outcome = group.barrier();
            group.set_timeout(*self.timeout.lock());
            outcome
        })
    }

    fn send(&self, values: Span, to: usize, tag: i64) -> PyResult<Transfer> {
        self.messages.send(values, to, tag, *self.timeout.lock()).map_err(raise)
    }

    /// `patience` is added to the group's time limit.
    #[pyo3(signature = (values, source, tag, patience = None))]
    fn recv(
        &self,
        values: Span,
        source: Option<usize>,
        tag: i64,
        patience: Option<Duration>,
    ) -> PyResult<Transfer> {
        let timeout = self.timeout.lock().saturating_add(patience.unwrap_or_default());
        self.messages.recv(values, source, tag, timeout).map_err(raise)
    }

    fn set_timeout(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        *self.timeout.lock() = timeout;
        self.call(py, |group| {
            group.set_timeout(timeout);
            Ok(())
        })
    }

    /// Fails the waiting and later calls of every rank.
    fn abort(&self, cause: &str) {
        self.handle.abort(cause);
    }

    /// Leaves the group. A call that is under way fails.
    fn close(&self, py: Python<'_>) {
        if self.process == std::process::id() {
            py.detach(|| {
                match self
                    .group
                    .try_lock()
                    .and_then(|lock| Some(lock.try_borrow_mut().ok()?.take()))
                {
                    Some(group) => drop(group),
                    None => self.handle.abort("its process group was destroyed during a call"),
                }
            });
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.group.get_mut().take());
        }
    }
}
