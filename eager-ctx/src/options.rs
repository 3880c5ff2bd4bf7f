//! The choices that a context is built with.

/// What happens to an input that is on another device than its op.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlacementPolicy {
    /// It is an error.
    Explicit,
    /// It is copied, with a warning through the `log` crate.
    Warn,
    /// It is copied.
    #[default]
    Silent,
    /// It is copied if it holds `int32`s, as shapes and indices do, and is otherwise an error.
    SilentForInt32,
}

/// When a call returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// After the op has run.
    #[default]
    Sync,
    /// At once, with pending handles. Each device runs its ops in order on a thread of its own.
    Async,
}
