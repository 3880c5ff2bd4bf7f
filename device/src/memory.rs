//! How much memory tensors may take on this machine.

use std::sync::LazyLock;

use rondel_tensor::MemoryBudget;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// The budget that all devices of the process share, unless they are given limits of their own.
pub(crate) fn process_budget() -> MemoryBudget {
    // A model's locks cannot outlive it.
    if cfg!(rondel_loom) {
        return MemoryBudget::new(usize::MAX);
    }
    static BUDGET: LazyLock<MemoryBudget> = LazyLock::new(|| {
        // An eighth is left for graphs, buffers and the system.
        let limit = memory_size().and_then(|bytes| usize::try_from(bytes / 8 * 7).ok());
        MemoryBudget::new(limit.unwrap_or(usize::MAX))
    });
    BUDGET.clone()
}

/// The machine's memory, or the limit of this process's cgroup if that is lower.
fn memory_size() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = Some(system.total_memory()).filter(|&bytes| bytes > 0)?;
    Some(cgroup_limit(&mut system).map_or(machine, |limit| limit.min(machine)))
}

fn cgroup_limit(system: &mut System) -> Option<u64> {
    let pid = sysinfo::get_current_pid().ok()?;
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    Some(system.process(pid)?.cgroup_limits()?.total_memory)
}
