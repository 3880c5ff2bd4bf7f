//! What each launcher's environment variables mean.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use rondel_status::{Result, ResultExt, bail, status};

use super::{Join, Meeting, pmi};
use crate::sys;

/// PyTorch's default `MASTER_PORT`.
const DEFAULT_PORT: u16 = 29500;

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.text(name))
    }

    fn joined(&self, names: &[&str]) -> String {
        names.iter().filter_map(|name| self.text(name)).collect::<Vec<_>>().join("/")
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| status!(InvalidArgument, "{name}={text} is not a valid number"))
        };
        self.text(name).map(parse).transpose()
    }

    /// The rank and the size, if the first is set.
    fn place(&self, rank: &str, size: &str) -> Result<Option<(usize, usize)>> {
        let Some(index) = self.number(rank)? else { return Ok(None) };
        match self.number(size)? {
            Some(count) if index < count => Ok(Some((index, count))),
            Some(count) => {
                bail!(InvalidArgument, "{rank}={index} must be less than {size}={count}")
            }
            None => bail!(
                InvalidArgument,
                "{rank} is set, but {size} is not; set it to the number of processes"
            ),
        }
    }
}

/// What a launcher says.
struct Launch {
    place: (usize, usize),
    /// Empty if the launcher names no job.
    job: String,
    one_host: bool,
    /// Where to meet unless `MASTER_ADDR` is set, or else how to set it.
    otherwise: Result<Meeting, &'static str>,
}

const SET_MASTER_ADDR: &str = "set it to the host of rank 0";

fn launch(vars: &Variables<'_>) -> Result<Option<Launch>> {
    let all_local = |name, (_, size)| vars.number::<usize>(name).map(|local| local == Some(size));
    // An inner launcher's variables come first: torchrun and mpirun are often started by srun.
    if let Some(place) = vars.place("RANK", "WORLD_SIZE")? {
        let job = vars.text("TORCHELASTIC_RUN_ID").unwrap_or_default();
        return Ok(Some(Launch {
            place,
            job,
            one_host: all_local("LOCAL_WORLD_SIZE", place)?,
            otherwise: Err(SET_MASTER_ADDR),
        }));
    }
    if let Some(place) = vars.place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")? {
        let job = vars.first(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]).unwrap_or_default();
        let one_host = all_local("OMPI_COMM_WORLD_LOCAL_SIZE", place)?;
        let fix = "Open MPI gives no address across hosts, so add `-x MASTER_ADDR=<the host of rank 0>` to mpirun";
        let otherwise = if one_host && !job.is_empty() { Ok(Meeting::Local) } else { Err(fix) };
        return Ok(Some(Launch { place, job, one_host, otherwise }));
    }
    let under_srun =
        vars.text("SLURM_STEP_NUM_TASKS").is_some() && vars.text("MPI_LOCALNRANKS").is_none();
    if !under_srun && let Some(place) = vars.place("PMI_RANK", "PMI_SIZE")? {
        let fd = vars.number("PMI_FD")?;
        let one_host = all_local("MPI_LOCALNRANKS", place)?;
        let job = fd.filter(|_| one_host).and_then(pmi::local_job).unwrap_or_default();
        let otherwise = if job.is_empty() {
            fd.map(Meeting::Pmi).ok_or(SET_MASTER_ADDR)
        } else {
            Ok(Meeting::Local)
        };
        return Ok(Some(Launch { place, job, one_host, otherwise }));
    }
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is a single process.
    let tasks = if under_srun { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    if (under_srun || vars.first(&["SLURM_STEP_ID", "MASTER_ADDR"]).is_some())
        && let Some(place) = vars.place("SLURM_PROCID", tasks)?
    {
        let job = vars.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        let nodes = vars.first(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]);
        let one_host = match vars.number::<usize>("SLURM_STEP_NUM_NODES")? {
            Some(count) => count == 1,
            None => nodes.as_ref().is_some_and(|nodes| first_host(nodes) == *nodes),
        };
        let otherwise = match nodes {
            _ if one_host && !job.is_empty() => Ok(Meeting::Local),
            Some(nodes) => Ok(Meeting::Tcp(address(&first_host(&nodes), port(vars, &job)?))),
            None => Err(SET_MASTER_ADDR),
        };
        return Ok(Some(Launch { place, job, one_host, otherwise }));
    }
    if vars.text("WORLD_SIZE").is_some() {
        let Some(place) = vars.place("JOB_COMPLETION_INDEX", "WORLD_SIZE")? else {
            let alone = vars.number("WORLD_SIZE")? == Some(1);
            return if alone {
                Ok(None)
            } else {
                Err(status!(InvalidArgument, "WORLD_SIZE is set, but RANK is not"))
            };
        };
        let fix = "set it to <job>-0.<headless service>, the name of the first pod";
        return Ok(Some(Launch {
            place,
            job: String::new(),
            one_host: false,
            otherwise: Err(fix),
        }));
    }
    if vars.text("JOB_COMPLETION_INDEX").is_some() && vars.text("MASTER_ADDR").is_some() {
        bail!(
            InvalidArgument,
            "JOB_COMPLETION_INDEX is set, but WORLD_SIZE is not; set it to the job's completions"
        );
    }
    Ok(None)
}

pub fn detect(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Join> {
    let vars = Variables(lookup);
    let mut join = match launch(&vars)? {
        Some(launch @ Launch { place: (_, 2..), .. }) => place(&vars, launch)?,
        _ => Join::at(0, 1, Meeting::Local),
    };
    join.token = lookup("RONDEL_TOKEN").unwrap_or_default().into();
    join.advertise = vars.text("RONDEL_ADDR");
    if let Some(name) = vars.text("RONDEL_TRANSPORT") {
        join.transport = name.parse().context(|| "RONDEL_TRANSPORT")?;
    }
    if let Some(seconds) = vars.number("RONDEL_TIMEOUT")? {
        join.timeout = Duration::try_from_secs_f64(seconds).map_err(|_| {
            status!(InvalidArgument, "RONDEL_TIMEOUT={seconds} is not a number of seconds")
        })?;
    }
    Ok(join)
}

fn place(vars: &Variables<'_>, launch: Launch) -> Result<Join> {
    let Launch { place: (rank, size), mut job, one_host, otherwise } = launch;
    job += &vars.text("RONDEL_JOB").unwrap_or_default();
    // torchrun and `rondel launch` set MASTER_ADDR on one host too, where no port is needed.
    let named_locally = one_host && vars.text("RANK").is_some() && !job.is_empty();
    let meeting = match (vars.text("MASTER_ADDR"), otherwise) {
        _ if named_locally => Meeting::Local,
        (Some(host), _) => Meeting::Tcp(address(&host, port(vars, &job)?)),
        (None, Ok(meeting)) => meeting,
        (None, Err(fix)) => {
            bail!(FailedPrecondition, "rank {rank} of {size} needs MASTER_ADDR: {fix}")
        }
    };
    if named_locally {
        // Every torchrun has the id `none` unless it is given one, but each holds its own port.
        job += &vars.joined(&["MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"]);
    }
    Ok(Join { job, one_host, ..Join::at(rank, size, meeting) })
}

fn port(vars: &Variables<'_>, job: &str) -> Result<u16> {
    let port = match (vars.number("RONDEL_PORT")?, vars.number::<u16>("MASTER_PORT")?) {
        (Some(port), _) => port,
        // torchrun's agent listens on MASTER_PORT itself.
        (None, Some(port)) if vars.text("TORCHELASTIC_RUN_ID").is_some() => {
            port.checked_add(1).unwrap_or(port - 1)
        }
        (None, Some(port)) => port,
        (None, None) if job.is_empty() => DEFAULT_PORT,
        (None, None) => port_of_job(job),
    };
    if port == 0 {
        bail!(
            InvalidArgument,
            "the other ranks cannot find port 0 from the environment; name a port, or use Join::listen"
        );
    }
    Ok(port)
}

/// A port below those that the system hands out.
pub fn port_of_job(job: &str) -> u16 {
    20_000 + (sys::digest(job.as_bytes()) % 9000) as u16
}

pub fn address(host: &str, port: u16) -> String {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) => format!("{host}:{port}"),
    }
}

/// The first name in a list such as `rack[1-2]-node[07-12,15],login`.
pub fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut in_brackets = false;
    let mut skipping = false;
    for c in list.chars() {
        match c {
            '[' => in_brackets = true,
            ']' => (in_brackets, skipping) = (false, false),
            ',' | '-' if in_brackets => skipping = true,
            ',' => break,
            _ if skipping => {}
            _ => host.push(c),
        }
    }
    host
}
