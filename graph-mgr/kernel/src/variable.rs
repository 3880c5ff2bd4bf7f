use std::fmt;

use rondel_device::Resource;
use rondel_status::{Result, Status, status};
use rondel_sync::{Mutex, MutexGuard};
use rondel_tensor::{DType, Tensor};

/// A named tensor that steps read and update: a resource variable, or the target of a reference
/// edge.
///
/// A read shares the buffer. An update works in place unless a read is still held, which therefore
/// never changes.
pub struct Variable {
    name: String,
    dtype: DType,
    value: Mutex<Option<Tensor>>,
}

impl Variable {
    /// An uninitialised variable.
    pub fn new(name: impl Into<String>, dtype: DType) -> Self {
        Self { name: name.into(), dtype, value: Mutex::new(None) }
    }

    /// The name under which it is shared and saved.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type that it was declared with.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The current value, or `FailedPrecondition` if there is none.
    #[inline]
    pub fn read(&self) -> Result<Tensor> {
        self.lock().value().cloned()
    }

    /// Exclusive access.
    #[inline]
    pub fn lock(&self) -> VariableGuard<'_> {
        VariableGuard { name: &self.name, value: self.value.lock() }
    }
}

impl Resource for Variable {
    fn reset(&self) {
        let _dropped_after_the_lock = self.value.lock().take();
    }
}

/// Exclusive access to a [`Variable`].
pub struct VariableGuard<'a> {
    name: &'a str,
    value: MutexGuard<'a, Option<Tensor>>,
}

impl VariableGuard<'_> {
    /// Whether it has a value.
    pub fn is_initialized(&self) -> bool {
        self.value.is_some()
    }

    /// The value, or `FailedPrecondition`.
    #[inline]
    pub fn value(&self) -> Result<&Tensor> {
        self.value.as_ref().ok_or_else(|| uninitialised(self.name))
    }

    /// The value, for updating, or `FailedPrecondition`.
    #[inline]
    pub fn value_mut(&mut self) -> Result<&mut Tensor> {
        self.value.as_mut().ok_or_else(|| uninitialised(self.name))
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&mut self, value: Tensor) {
        *self.value = Some(value);
    }
}

#[cold]
fn uninitialised(name: &str) -> Status {
    status!(
        FailedPrecondition,
        "the variable '{name}' is uninitialised: run its initialiser or restore it first"
    )
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variable")
            .field("name", &self.name)
            .field("dtype", &self.dtype)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for VariableGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VariableGuard")
            .field("name", &self.name)
            .field("value", &*self.value)
            .finish_non_exhaustive()
    }
}
