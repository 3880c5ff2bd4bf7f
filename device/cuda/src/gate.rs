//! Keeps the driver's allocations and frees apart from the launches of collectives.
//!
//! With peer access on, those calls wait for the work on every card, and hold up launches meanwhile.
//! One that falls between the launches of a collective's ranks would wait for a kernel that waits
//! for a launch that waits for it.

use std::sync::Arc;

use rondel_sync::{Condvar, Deadline, Mutex};

#[derive(Debug, Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Debug, Default)]
struct State {
    holds: usize,
    calls: usize,
}

impl Gate {
    /// Makes a call that waits for all cards, as soon as nobody holds the gate.
    pub fn pass<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = self.state.lock();
        while state.holds > 0 {
            state = self.opened.wait(state, Deadline::NEVER).0;
        }
        state.calls += 1;
        drop(state);
        let result = call();
        self.state.lock().calls -= 1;
        result
    }

    pub fn hold(self: &Arc<Self>) -> Hold {
        self.state.lock().holds += 1;
        Hold(self.clone())
    }
}

/// While it lives, no allocation or free reaches the driver. Its thread must make none.
#[derive(Debug)]
pub struct Hold(Arc<Gate>);

impl Hold {
    /// Whether those that began earlier have returned.
    pub fn is_quiet(&self) -> bool {
        self.0.state.lock().calls == 0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.state.lock().holds -= 1;
        self.0.opened.notify_all();
    }
}
