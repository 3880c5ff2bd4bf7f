//! Callbacks never run under the lock, so they are gathered there and run after it.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Callbacks that became due under the lock.
#[derive(Default)]
pub struct Deferred(Vec<Box<dyn FnOnce()>>);

impl Deferred {
    pub fn push(&mut self, callback: impl FnOnce() + 'static) {
        self.0.push(Box::new(callback));
    }

    pub fn run(self) {
        for callback in self.0 {
            // The panic hook has reported it. The service thread must go on.
            let _ = catch_unwind(AssertUnwindSafe(callback));
        }
    }
}
