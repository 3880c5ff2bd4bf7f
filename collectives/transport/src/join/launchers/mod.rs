//! From the environment to the settings of a join: which rank this is, and where the ranks meet.

mod claims;
mod slurm;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod variables;

use std::time::Duration;

use rondel_status::{Result, ResultExt, bail, ensure, status};

use self::claims::{Claim, Launcher};
use self::variables::{Position, Variables};
use super::pmi;
use super::settings::{Meeting, Settings};
use crate::meeting::{host_and_port, port_of_job};

/// PyTorch's default `MASTER_PORT`.
const DEFAULT_PORT: u16 = 29500;

/// The settings, and whether all `RONDEL_*` variables were right.
pub fn from_env() -> Result<(Settings, Result<()>)> {
    let vars = Variables::of_this_process();
    let mut settings = locate(&vars, Variables::of_ancestors)?;
    let tuned = tune(&mut settings, &vars);
    Ok((settings, tuned))
}

fn locate(vars: &Variables, ancestors: impl FnOnce() -> Vec<Variables>) -> Result<Settings> {
    match claims::innermost(vars, ancestors)? {
        Some(claim) if claim.position.size > 1 => join_as(vars, claim),
        _ => Ok(Settings::new(0, 1, Meeting::Local)),
    }
}

fn tune(settings: &mut Settings, vars: &Variables) -> Result<()> {
    settings.end_file = vars.get("RONDEL_END_FILE").map(Into::into);
    settings.token = vars.raw("RONDEL_TOKEN").into();
    settings.advertise = vars.get("RONDEL_ADDR").map(String::from);
    if let Some(name) = vars.get("RONDEL_TRANSPORT") {
        settings.transport = name.parse().context(|| "RONDEL_TRANSPORT")?;
    }
    if let Some(timeout) = seconds(vars, "RONDEL_TIMEOUT")? {
        settings.timeout = timeout;
    }
    if let Some(timeout) = seconds(vars, "RONDEL_HEARTBEAT_TIMEOUT")? {
        ensure!(!timeout.is_zero(), InvalidArgument, "RONDEL_HEARTBEAT_TIMEOUT must be above 0");
        settings.heartbeat_timeout = timeout;
    }
    Ok(())
}

fn seconds(vars: &Variables, name: &str) -> Result<Option<Duration>> {
    let Some(seconds) = vars.number(name)? else { return Ok(None) };
    let invalid = |_| status!(InvalidArgument, "{name}={seconds} is not a number of seconds");
    Duration::try_from_secs_f64(seconds).map(Some).map_err(invalid)
}

fn join_as(vars: &Variables, claim: Claim) -> Result<Settings> {
    let Position { rank, size } = claim.position;
    let one_host = is_on_one_host(vars, claim)?;
    let mut job = job_name(vars, claim.launcher, one_host)? + vars.get("RONDEL_JOB").unwrap_or("");
    let can_meet_locally = one_host && !job.is_empty();
    let mut origin = vars.show(&claim.names);

    let meeting = if can_meet_locally && vars.has("RANK") {
        // Whoever set RANK set MASTER_ADDR too, which is either not needed or an outer launcher's.
        // Every torchrun has the id `none` unless it is given one, but each holds its own port.
        job += &vars.joined(&["MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"]);
        Meeting::Local
    } else if let Some(host) = vars.get("MASTER_ADDR") {
        origin = format!("{origin} {}", vars.show(&["MASTER_ADDR", "MASTER_PORT", "RONDEL_PORT"]));
        Meeting::Tcp(host_and_port(host, port(vars, &job)?))
    } else if can_meet_locally {
        Meeting::Local
    } else if let Some(meeting) = launchers_meeting(vars, claim.launcher, &job)? {
        meeting
    } else {
        let fix = match claim.launcher {
            Launcher::OpenMpi => {
                "Open MPI gives no address across hosts, so add \
                 `-x MASTER_ADDR=<the host of rank 0>` to mpirun"
            }
            Launcher::Indexed => "set it to <job>-0.<headless service>, the name of the first pod",
            _ => "set it to the host of rank 0",
        };
        bail!(
            FailedPrecondition,
            "{origin} make this rank {rank} of {size}, which needs MASTER_ADDR: {fix}"
        );
    };
    Ok(Settings { job, one_host, origin: Some(origin), ..Settings::new(rank, size, meeting) })
}

fn is_on_one_host(vars: &Variables, claim: Claim) -> Result<bool> {
    let local_size = match claim.launcher {
        Launcher::Named | Launcher::Plain => "LOCAL_WORLD_SIZE",
        Launcher::OpenMpi => "OMPI_COMM_WORLD_LOCAL_SIZE",
        Launcher::Mpich => "MPI_LOCALNRANKS",
        Launcher::Indexed => return Ok(false),
        Launcher::Srun => {
            return match vars.number::<usize>("SLURM_STEP_NUM_NODES")? {
                Some(count) => Ok(count == 1),
                None => Ok(slurm::step_nodes(vars)?.len() == 1),
            };
        }
    };
    Ok(vars.number(local_size)? == Some(claim.position.size))
}

/// What the launcher calls the job, which may be nothing.
fn job_name(vars: &Variables, launcher: Launcher, one_host: bool) -> Result<String> {
    let first = |names| vars.first(names).unwrap_or("").to_owned();
    Ok(match launcher {
        Launcher::Named => first(&["TORCHELASTIC_RUN_ID"]),
        Launcher::OpenMpi => first(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]),
        Launcher::Mpich if one_host => {
            vars.number("PMI_FD")?.and_then(pmi::local_job).unwrap_or_default()
        }
        Launcher::Srun => vars.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID"]),
        Launcher::Mpich | Launcher::Plain | Launcher::Indexed => String::new(),
    })
}

/// Where ranks on several hosts meet, if the launcher can say.
fn launchers_meeting(vars: &Variables, launcher: Launcher, job: &str) -> Result<Option<Meeting>> {
    match launcher {
        Launcher::Mpich => Ok(vars.number("PMI_FD")?.map(Meeting::Pmi)),
        Launcher::Srun => match slurm::node_of_rank_0(vars, &slurm::step_nodes(vars)?)? {
            Some(node) => Ok(Some(Meeting::Tcp(host_and_port(&node, port(vars, job)?)))),
            None => Ok(None),
        },
        _ => Ok(None),
    }
}

fn port(vars: &Variables, job: &str) -> Result<u16> {
    let port = match (vars.number("RONDEL_PORT")?, vars.number::<u16>("MASTER_PORT")?) {
        (Some(port), _) => port,
        // torchrun's agent listens on MASTER_PORT itself.
        (None, Some(port)) if vars.has("TORCHELASTIC_RUN_ID") => {
            port.checked_add(1).unwrap_or_else(|| port - 1)
        }
        (None, Some(port)) => port,
        (None, None) if job.is_empty() => DEFAULT_PORT,
        (None, None) => port_of_job(job),
    };
    ensure!(
        port != 0,
        InvalidArgument,
        "the other ranks cannot find port 0 from the environment; name a port, or use Join::listen"
    );
    Ok(port)
}
