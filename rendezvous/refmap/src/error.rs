use std::convert::Infallible;

use rondel_status::{Status, status};

/// Why a [`RefMap`](crate::RefMap) gave no value. `E` is the factory's own error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CreateError<E> {
    /// The caller's factory failed.
    #[error(transparent)]
    Factory(E),
    /// A factory asked for its own key, directly or through others.
    #[error("a factory asked for the key that it is creating")]
    Cycle,
    /// The deadline passed.
    #[error("another thread's factory for this key is still running")]
    TimedOut,
}

impl From<CreateError<Status>> for Status {
    fn from(error: CreateError<Status>) -> Self {
        match error {
            CreateError::Factory(status) => status,
            CreateError::Cycle => status!(FailedPrecondition, "{error}"),
            CreateError::TimedOut => status!(DeadlineExceeded, "{error}"),
        }
    }
}

impl From<CreateError<Infallible>> for Status {
    fn from(error: CreateError<Infallible>) -> Self {
        match error {
            CreateError::Cycle => CreateError::<Self>::Cycle.into(),
            CreateError::TimedOut => CreateError::<Self>::TimedOut.into(),
        }
    }
}
