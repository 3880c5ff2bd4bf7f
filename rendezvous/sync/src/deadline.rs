use std::time::{Duration, Instant};

/// The moment at which a wait gives up. Being absolute, it keeps its length across retries and
/// signals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// No deadline, which is the default: only data, an abort or a cancellation ends the wait.
    pub const NEVER: Self = Self(None);

    /// `timeout` from now. A timeout too long for the clock never passes.
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    /// The given moment.
    pub fn at(instant: Instant) -> Self {
        Self(Some(instant))
    }

    /// The moment, unless it is never.
    pub fn instant(self) -> Option<Instant> {
        self.0
    }

    /// Whether the moment has come. [`NEVER`](Self::NEVER) does not read the clock.
    #[inline]
    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|instant| instant <= Instant::now())
    }

    /// The time left, zero once passed; `None` for never.
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|instant| instant.saturating_duration_since(Instant::now()))
    }

    /// The earlier of the two.
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        Self(self.0.into_iter().chain(other.0).min())
    }
}

impl From<Duration> for Deadline {
    fn from(timeout: Duration) -> Self {
        Self::after(timeout)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_extremes() {
        assert!(Deadline::after(Duration::ZERO).has_passed());
        assert_eq!(Deadline::after(Duration::MAX), Deadline::NEVER);
        assert!(!Deadline::NEVER.has_passed());
    }

    proptest! {
        #[test]
        fn min_takes_the_earlier_and_never_is_last(a: Option<u32>, b: Option<u32>) {
            let start = Instant::now();
            let at = |ms: Option<u32>| ms.map_or(Deadline::NEVER, |ms| Deadline::at(start + Duration::from_millis(ms.into())));
            let earlier = match (a, b) {
                (Some(a), Some(b)) => Some(a.min(b)),
                _ => a.or(b),
            };
            prop_assert_eq!(at(a).min(at(b)), at(earlier));
        }
    }
}
