//! Limits and defaults that joins, meshes and mailboxes share.

use std::time::Duration;

use rondel_membership::MAX_RANKS;
use rondel_status::{Result, ensure};

/// The limit on a join, and on each call, unless the caller sets another.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a peer may give no sign of life, unless the caller sets another limit.
pub const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

/// A shorter limit is raised to this, so that heartbeats never keep a core busy.
pub const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(100);

/// Polls before a wait first yields its core: a few microseconds, which covers a peer that is running.
pub const POLLS_BEFORE_YIELDING: usize = 200;

/// How long a wait yields before it sleeps. Waking a sleeper can take a tenth of this on a virtual
/// machine.
pub const YIELDING: Duration = Duration::from_millis(1);

pub fn check_job_size(size: usize) -> Result<()> {
    ensure!(
        (1..=MAX_RANKS).contains(&size),
        InvalidArgument,
        "a job has from 1 to {MAX_RANKS} ranks, not {size}"
    );
    Ok(())
}
