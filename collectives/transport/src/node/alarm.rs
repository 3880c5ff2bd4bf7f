//! Failing a group at a deadline, for waits that no thread sits in.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use rondel_status::{Result, Status};
use rondel_sync::Deadline;

use super::group::Group;
use super::state::{Shared, State};

/// Keeps an alarm of [`Mailbox::fail_at`](crate::Mailbox::fail_at) set.
#[must_use = "dropping an alarm withdraws it"]
pub struct Alarm {
    node: Arc<Shared>,
    key: Option<(Instant, u64)>,
}

impl Shared {
    pub fn set_alarm(
        self: &Arc<Self>,
        group: &Group,
        deadline: Deadline,
        cause: Status,
    ) -> Result<Alarm> {
        // A group that has failed ends its transfers without one.
        let Some(due) = deadline.instant().filter(|_| !group.has_failed()) else {
            return Ok(Alarm { node: self.clone(), key: None });
        };
        let mut state = self.state.lock();
        self.spawn_service(&mut state, None)?;
        state.alarms_set += 1;
        let key = (due, state.alarms_set);
        state.alarms.insert(key, (group.view.id, cause));
        if deadline.min(state.alarms_due) != state.alarms_due {
            state.alarms_due = deadline;
            self.waker.wake();
        }
        Ok(Alarm { node: self.clone(), key: Some(key) })
    }

    /// Fails the groups whose alarms are due. Returns when to look again.
    pub(super) fn ring_alarms(&self, state: &mut State) -> Deadline {
        let now = Instant::now();
        while let Some(alarm) = state.alarms.first_entry().filter(|alarm| alarm.key().0 <= now) {
            let (id, cause) = alarm.remove();
            self.drive(state, |machine| machine.abort(id, cause));
        }
        // The time of a dropped alarm stands, so that a series of alarms need not wake the thread
        // for each.
        if state.alarms_due.has_passed() {
            state.alarms_due = Deadline::NEVER;
        }
        if let Some(&(due, _)) = state.alarms.keys().next() {
            state.alarms_due = state.alarms_due.min(Deadline::at(due));
        }
        state.alarms_due
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // The cause may hold a caller's error, which is dropped outside the lock.
        let alarm = self.key.and_then(|key| self.node.state.lock().alarms.remove(&key));
        drop(alarm);
    }
}

impl fmt::Debug for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Alarm").field("key", &self.key).finish_non_exhaustive()
    }
}
