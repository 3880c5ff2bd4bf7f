//! Slurm: telling a task of `srun` from a batch script, and finding the node of rank 0.

use std::collections::HashSet;

use rondel_membership::MAX_RANKS;
use rondel_status::{Result, bail, ensure, status};

use super::variables::Variables;

/// Ids from here up, which some versions print as negative numbers, are those of the batch script,
/// the interactive shell and Slurm's other steps of its own.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Whether `srun` started this process, or one of its ancestors. A batch script has `SLURM_PROCID`
/// and `SLURM_NTASKS` too, but is a single process.
pub fn is_task(vars: &Variables) -> bool {
    if let Some(step) = vars.first(&["SLURM_STEP_ID", "SLURM_STEPID"]) {
        return step.parse::<u32>().is_ok_and(|step| step < FIRST_SPECIAL_STEP);
    }
    // A container may have been handed only a few of a task's variables.
    let is_forwarded = vars.has("MASTER_ADDR") && !vars.has("SLURM_JOB_ID");
    vars.has("SLURM_STEP_NUM_TASKS") || is_forwarded
}

/// Whether this is a batch script, or the shell of an allocation.
pub fn is_script(vars: &Variables) -> Result<bool> {
    if !vars.has("SLURM_JOB_ID") || is_task(vars) {
        return Ok(false);
    }
    if let Some(rank @ 1..) = vars.number::<usize>("SLURM_PROCID")? {
        bail!(
            InvalidArgument,
            "SLURM_PROCID={rank} is a task of srun, but SLURM_STEP_ID names no step, so task 0 runs \
             alone; pass on all of srun's variables, or set RANK and WORLD_SIZE"
        );
    }
    Ok(true)
}

/// The nodes of this task's step, or none if Slurm does not say.
pub fn step_nodes(vars: &Variables) -> Result<Vec<String>> {
    vars.first(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]).map_or(Ok(Vec::new()), expand)
}

/// The node on which task 0 runs, given the step's nodes.
///
/// That is usually the first. But the list of a heterogeneous step is sorted by name, while its
/// tasks are numbered through the job's components in order.
pub fn node_of_rank_0(vars: &Variables, nodes: &[String]) -> Result<Option<String>> {
    let mut components = Vec::new();
    while let Some(list) = vars.get(&format!("SLURM_JOB_NODELIST_HET_GROUP_{}", components.len())) {
        components.push(expand(list)?);
    }
    let in_step = HashSet::<&String>::from_iter(nodes);
    // Components may share nodes, so one that lies wholly in the step is the better guess.
    let whole = components.iter().find(|nodes| nodes.iter().all(|node| in_step.contains(node)));
    let node = match whole {
        Some(component) => component.first(),
        None => components.iter().flatten().find(|node| in_step.contains(node)),
    };
    let Some(node) = node.or(nodes.first()) else { return Ok(None) };

    if vars.get("SLURM_PROCID") == Some("0")
        && let Some(own) = vars.get("SLURMD_NODENAME")
    {
        ensure!(
            own == node || !nodes.iter().any(|node| node == own),
            FailedPrecondition,
            "rank 0 runs on {own}, but Slurm's node lists send the others to {node}; set \
             MASTER_ADDR={own}"
        );
    }
    Ok(Some(node.clone()))
}

/// The names in a list such as `rack[1-2]-node[07-12,15],login`.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let invalid = || status!(InvalidArgument, "{list:?} is not a list of up to {MAX_RANKS} nodes");
    let mut nodes = Vec::new();
    let mut in_brackets = false;
    let is_separator = |c| {
        in_brackets = c == '[' || in_brackets && c != ']';
        c == ',' && !in_brackets
    };
    for pattern in list.split(is_separator) {
        nodes.extend(expand_pattern(pattern, MAX_RANKS - nodes.len()).ok_or_else(invalid)?);
    }
    Ok(nodes)
}

/// The names that one pattern stands for, unless it is malformed or they exceed `limit`.
fn expand_pattern(pattern: &str, limit: usize) -> Option<Vec<String>> {
    let mut stems = vec![String::new()];
    let mut rest = pattern;
    while let Some((text, tail)) = rest.split_once('[') {
        let (ranges, tail) = tail.split_once(']')?;
        let mut longer = Vec::new();
        for stem in &stems {
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                for number in first.parse::<u64>().ok()?..=last.parse().ok()? {
                    if longer.len() == limit {
                        return None;
                    }
                    longer.push(format!("{stem}{text}{number:0width$}", width = first.len()));
                }
            }
        }
        stems = longer;
        rest = tail;
    }
    let is_valid = !pattern.is_empty() && (1..=limit).contains(&stems.len());
    is_valid.then(|| stems.into_iter().map(|stem| stem + rest).collect())
}
