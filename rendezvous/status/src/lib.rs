//! The error of every rondel crate: one of gRPC's canonical codes, a message and an optional cause.
//!
//! ```
//! use rondel_status::{Code, Result, ResultExt, ensure};
//!
//! fn halve(n: u32) -> Result<u32> {
//!     ensure!(n % 2 == 0, InvalidArgument, "{n} is odd");
//!     Ok(n / 2)
//! }
//!
//! let error = halve(3).context(|| "splitting the batch").unwrap_err();
//! assert_eq!(error.code(), Code::InvalidArgument);
//! assert_eq!(error.to_string(), "InvalidArgument: splitting the batch: 3 is odd");
//! ```
#![forbid(unsafe_code)]

mod code;

use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

pub use code::Code;

/// A result whose error is a [`Status`].
pub type Result<T, E = Status> = std::result::Result<T, E>;

/// A failure. It is one pointer wide and cheap to clone, so one error can reach every party that
/// waits.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Status(Arc<Details>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}")]
struct Details {
    code: Code,
    message: String,
    #[source]
    cause: Option<Cause>,
}

/// Dereferences to the error inside, so that `source()` can be downcast to that error's own type.
#[derive(Clone, Debug)]
struct Cause(Arc<dyn Error + Send + Sync>);

impl std::ops::Deref for Cause {
    type Target = dyn Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Status {
    /// A status with no cause. [`status!`] also formats the message.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { code, message: message.into(), cause: None }))
    }

    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// What happened, without the code. It is complete by itself: printing the cause is optional.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Attaches the error that led to this one, which [`Error::source`] then returns.
    #[must_use]
    pub fn with_cause(mut self, cause: impl Error + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).cause = Some(Cause(Arc::new(cause)));
        self
    }

    /// Puts `context` and a colon before the message. The code and the cause stay.
    #[cold]
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    /// An `Internal` status for a payload of [`std::panic::catch_unwind`]. `who` names the code
    /// that panicked.
    pub fn from_panic(who: impl fmt::Display, payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str));
        status!(Internal, "{who} panicked: {}", text.unwrap_or("no message"))
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Statuses are equal when their codes and messages are.
impl PartialEq for Status {
    fn eq(&self, other: &Self) -> bool {
        self.code() == other.code() && self.message() == other.message()
    }
}

impl Eq for Status {}

impl From<io::Error> for Status {
    fn from(error: io::Error) -> Self {
        Self::new(error.kind().into(), error.to_string()).with_cause(error)
    }
}

/// Adds context to the error of a result.
pub trait ResultExt<T> {
    /// On failure, applies [`Status::context`] with what `context` returns.
    fn context<C: fmt::Display>(self, context: impl FnOnce() -> C) -> Result<T>;
}

impl<T, E: Into<Status>> ResultExt<T> for Result<T, E> {
    #[inline]
    fn context<C: fmt::Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.map_err(|error| error.into().context(context()))
    }
}

/// Makes a [`Status`] from the name of a [`Code`] and a format string.
#[macro_export]
macro_rules! status {
    ($code:ident, $($message:tt)+) => {
        $crate::Status::new($crate::Code::$code, ::std::format!($($message)+))
    };
}

/// Returns early with a [`status!`].
#[macro_export]
macro_rules! bail {
    ($code:ident, $($message:tt)+) => {
        return ::std::result::Result::Err($crate::status!($code, $($message)+))
    };
}

/// Returns early with a [`status!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $code:ident, $($message:tt)+) => {
        if $condition {
        } else {
            $crate::bail!($code, $($message)+);
        }
    };
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_io_error_keeps_its_kind_and_stays_the_cause() {
        let status = Status::from(io::Error::from(io::ErrorKind::NotFound)).context("x.pb");
        assert_eq!(status.code(), Code::NotFound);
        assert_eq!(
            status.source().unwrap().downcast_ref::<io::Error>().unwrap().kind(),
            io::ErrorKind::NotFound
        );
    }

    #[test]
    fn a_panic_keeps_its_text() {
        let payload: Box<dyn std::any::Any + Send> = Box::new(String::from("boom"));
        assert_eq!(
            Status::from_panic("the callback", &*payload),
            status!(Internal, "the callback panicked: boom")
        );
    }

    proptest! {
        #[test]
        fn context_keeps_the_code_and_leaves_clones_alone(number in 1..=16, message in ".*", context in ".*") {
            let original = Status::new(Code::from_number(number).unwrap(), &*message);
            let wrapped = original.clone().context(&context);
            prop_assert_eq!(wrapped.code().number(), number);
            prop_assert_eq!(wrapped.message(), format!("{context}: {message}"));
            prop_assert_eq!(original.message(), message);
        }
    }
}
