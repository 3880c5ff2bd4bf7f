//! What each launcher's variables say about this process, and which launcher to believe.
//!
//! Launchers nest, and a process inherits the variables of all that are around it. The *innermost*
//! one started it, and wins. That is the one whose variables the fewest ancestors of the process
//! have. Where the ancestors cannot be read, or show no difference:
//!
//! 1. torchrun and `rondel launch` run inside any other launcher.
//! 2. MPI runs inside `srun`, through which it starts its daemons.
//! 3. A launcher that gives one rank does not split the job of a launcher that gives several.
//! 4. Launchers that are left must agree.

use rondel_status::{Result, bail, ensure};

use super::slurm;
use super::variables::{Position, Variables};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// torchrun or `rondel launch`, which set `RANK` and name their job.
    Named,
    /// Whatever else set `RANK`: a script, or the controller of a pod.
    Plain,
    OpenMpi,
    Mpich,
    Srun,
    /// An indexed job of Kubernetes.
    Indexed,
}

impl Launcher {
    /// The variables that tell one start by this launcher from another.
    fn signature(self) -> &'static [&'static str] {
        match self {
            Self::Named => &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "RONDEL_JOB"],
            Self::Plain => &["RANK", "WORLD_SIZE", "LOCAL_RANK"],
            Self::OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
            Self::Mpich => &["PMI_RANK", "PMI_SIZE"],
            Self::Srun => &["SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID"],
            Self::Indexed => &["JOB_COMPLETION_INDEX"],
        }
    }

    fn is_mpi(self) -> bool {
        matches!(self, Self::OpenMpi | Self::Mpich)
    }
}

/// One launcher's word on which rank this process is.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub launcher: Launcher,
    pub position: Position,
    /// The variables that hold the rank and the size.
    pub names: [&'static str; 2],
}

/// The claim of the innermost launcher, or none if the process is alone.
pub fn innermost(
    vars: &Variables,
    ancestors: impl FnOnce() -> Vec<Variables>,
) -> Result<Option<Claim>> {
    let mut claims = all(vars)?;
    if claims.len() > 1 {
        let ancestors = ancestors();
        keep_least(&mut claims, |claim| generations(claim.launcher, vars, &ancestors));
    }
    keep_least(&mut claims, |claim| claim.launcher != Launcher::Named);
    if claims.iter().any(|claim| claim.launcher.is_mpi()) {
        claims.retain(|claim| claim.launcher != Launcher::Srun);
    }
    keep_least(&mut claims, |claim| claim.position.size == 1);

    let Some(&first) = claims.first() else { return indexed_job(vars) };
    if let Some(other) = claims.iter().find(|claim| claim.position != first.position) {
        bail!(
            InvalidArgument,
            "two launchers disagree about this process: one set {}, and the other {}; unset the \
             variables that are left over",
            vars.show(&first.names),
            vars.show(&other.names)
        );
    }
    Ok(Some(first))
}

/// Keeps the claims with the least `key`.
fn keep_least<K: Ord>(claims: &mut Vec<Claim>, key: impl Fn(&Claim) -> K) {
    if let Some(least) = claims.iter().map(&key).min() {
        claims.retain(|claim| key(claim) == least);
    }
}

/// Through how many ancestors this process inherited a launcher's variables.
fn generations(launcher: Launcher, vars: &Variables, ancestors: &[Variables]) -> usize {
    let has_them = |ancestor: &&Variables| {
        launcher.signature().iter().all(|name| ancestor.get(name) == vars.get(name))
    };
    ancestors.iter().take_while(has_them).count()
}

fn claim(vars: &Variables, launcher: Launcher, names: [&'static str; 2]) -> Result<Option<Claim>> {
    Ok(vars.position(names[0], names[1])?.map(|position| Claim { launcher, position, names }))
}

fn all(vars: &Variables) -> Result<Vec<Claim>> {
    let mut claims = Vec::new();
    let is_named =
        vars.has("TORCHELASTIC_RUN_ID") || vars.has("RONDEL_JOB") && vars.has("LOCAL_WORLD_SIZE");
    let setter = if is_named { Launcher::Named } else { Launcher::Plain };
    claims.extend(claim(vars, setter, ["RANK", "WORLD_SIZE"])?);
    claims.extend(claim(
        vars,
        Launcher::OpenMpi,
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    )?);
    // srun can set PMI's variables too, but only MPICH's own launcher counts the local ranks.
    if !vars.has("SLURM_STEP_NUM_TASKS") || vars.has("MPI_LOCALNRANKS") {
        claims.extend(claim(vars, Launcher::Mpich, ["PMI_RANK", "PMI_SIZE"])?);
    }
    if slurm::is_task(vars) {
        let size =
            if vars.has("SLURM_STEP_NUM_TASKS") { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
        claims.extend(claim(vars, Launcher::Srun, ["SLURM_PROCID", size])?);
    }
    Ok(claims)
}

/// Kubernetes is around every other launcher, so it is asked last.
fn indexed_job(vars: &Variables) -> Result<Option<Claim>> {
    // Scripts export WORLD_SIZE and MASTER_ADDR for the tasks that they start later.
    if slurm::is_script(vars)? {
        return Ok(None);
    }
    let Some(size) = vars.number::<usize>("WORLD_SIZE")? else {
        ensure!(
            !(vars.has("JOB_COMPLETION_INDEX") && vars.has("MASTER_ADDR")),
            InvalidArgument,
            "JOB_COMPLETION_INDEX is set, but WORLD_SIZE is not; set it to the job's completions"
        );
        return Ok(None);
    };
    let claim = claim(vars, Launcher::Indexed, ["JOB_COMPLETION_INDEX", "WORLD_SIZE"])?;
    ensure!(claim.is_some() || size == 1, InvalidArgument, "WORLD_SIZE is set, but RANK is not");
    Ok(claim)
}
