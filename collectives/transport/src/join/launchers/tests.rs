use proptest::prelude::*;

use super::*;

const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7 TORCHELASTIC_RUN_ID=none";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=x";
const MPICH: &str = "PMI_RANK=1 PMI_SIZE=4 PMI_FD=6 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=9 SLURM_STEP_ID=0";
const BATCH: &str = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=9 SLURM_JOB_NODELIST=n[1-2]";

fn read(vars: &Variables, ancestors: impl FnOnce() -> Vec<Variables>) -> Result<Settings> {
    let mut settings = locate(vars, ancestors)?;
    tune(&mut settings, vars).map(|()| settings)
}

fn variables(text: &str) -> Variables {
    Variables::parse(text.split(' '))
}

/// The settings of a process whose ancestors cannot be read.
fn settings(text: &str) -> Result<Settings> {
    read(&variables(text), Vec::new)
}

fn tcp(address: &str) -> Meeting {
    Meeting::Tcp(address.into())
}

#[track_caller]
fn assert_is_rank_1_of_4(text: &str, meeting: Meeting) {
    let settings = settings(text).unwrap();
    assert_eq!((settings.rank, settings.size, settings.meeting), (1, 4, meeting), "{text}");
}

#[test]
fn each_launchers_variables_are_understood() {
    for (text, meeting) in [
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=a".into(), tcp("a:29500")),
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=7".into(), tcp("[::1]:7")),
        (format!("{TORCHRUN} LOCAL_WORLD_SIZE=2"), tcp("a:8")),
        (format!("{TORCHRUN} RONDEL_PORT=99"), tcp("a:99")),
        (format!("{TORCHRUN} LOCAL_WORLD_SIZE=4"), Meeting::Local),
        (format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4"), Meeting::Local),
        (format!("{OPEN_MPI} MASTER_ADDR=a"), tcp(&format!("a:{}", port_of_job("x")))),
        ("PMI_RANK=1 PMI_SIZE=4 PMI_FD=6".into(), Meeting::Pmi(6)),
        (
            format!(
                "{SRUN} SLURM_STEP_NODELIST=r[1-2]-n[07-12,15],b MASTER_PORT=7 PMI_RANK=1 PMI_SIZE=4"
            ),
            tcp("r1-n07:7"),
        ),
        (format!("{SRUN} SLURM_STEP_NODELIST=n1 SLURM_STEP_NUM_NODES=1"), Meeting::Local),
        ("SLURM_PROCID=1 SLURM_NTASKS=4 MASTER_ADDR=a".into(), tcp("a:29500")),
        (
            "JOB_COMPLETION_INDEX=1 WORLD_SIZE=4 MASTER_ADDR=job-0.svc".into(),
            tcp("job-0.svc:29500"),
        ),
    ] {
        assert_is_rank_1_of_4(&text, meeting);
    }
}

#[test]
fn a_batch_script_runs_alone() {
    for text in [
        String::new(),
        "RANK=0 WORLD_SIZE=1".into(),
        "RANK= WORLD_SIZE=".into(),
        BATCH.into(),
        format!("{BATCH} SLURM_STEP_ID=-5"),
        format!("{BATCH} SLURM_STEP_ID=4294967291 SLURM_STEP_NUM_TASKS=4"),
        format!("{BATCH} MASTER_ADDR=n1 MASTER_PORT=7"),
        format!("{BATCH} MASTER_ADDR=n1 WORLD_SIZE=4"),
    ] {
        assert_eq!(settings(&text).unwrap().size, 1, "{text}");
    }
}

#[test]
fn the_innermost_launcher_wins() {
    let kubeflow = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=a MASTER_PORT=7";
    let outer_srun = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0";
    let outer_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2";
    let launch = "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 RONDEL_JOB=x";
    for (text, meeting) in [
        (format!("{kubeflow} {OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4"), Meeting::Local),
        (format!("{kubeflow} {MPICH}"), tcp("a:7")),
        (format!("{kubeflow} {SRUN}"), tcp("a:7")),
        (format!("{outer_srun} {TORCHRUN}"), tcp("a:8")),
        (format!("{outer_mpi} {TORCHRUN}"), tcp("a:8")),
        (format!("{outer_mpi} {launch}"), Meeting::Local),
        (format!("{outer_srun} {MPICH}"), Meeting::Pmi(6)),
        (format!("{BATCH} SLURM_STEP_ID=-5 {MPICH}"), Meeting::Pmi(6)),
        (format!("{SRUN} RANK=1 WORLD_SIZE=4 MASTER_ADDR=a"), tcp("a:29500")),
    ] {
        assert_is_rank_1_of_4(&text, meeting);
    }
}

#[test]
fn the_ancestors_show_which_launcher_is_inside() {
    let script = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a";
    let lone = "RANK=0 WORLD_SIZE=1";
    for (outer, inner, size) in [
        (script, OPEN_MPI, 4),
        (OPEN_MPI, script, 2),
        (SRUN, script, 2),
        (SRUN, lone, 1),
        (TORCHRUN, "PMI_RANK=0 PMI_SIZE=3", 3),
    ] {
        let both = format!("{outer} {inner}");
        // A shell, the inner launcher, and the outer one.
        let ancestors = || vec![variables(&both), variables(outer), variables("")];
        assert_eq!(read(&variables(&both), ancestors).unwrap().size, size, "{both}");
    }
}

#[test]
fn rank_0_of_a_heterogeneous_step_is_in_its_first_component() {
    let job = "SLURM_JOB_NODELIST_HET_GROUP_0=gpu[3-4] SLURM_JOB_NODELIST_HET_GROUP_1=mem1 \
               SLURM_JOB_NODELIST_HET_GROUP_2=cpu[1-2]";
    for (nodes, first) in [
        ("cpu[1-2],gpu[3-4],mem1", "gpu3:7"),
        ("cpu[1-2],mem1", "mem1:7"),
        ("cpu[1-2]", "cpu1:7"),
        ("cpu2,gpu4", "gpu4:7"),
    ] {
        let text = format!("{SRUN} {job} SLURM_STEP_NODELIST={nodes} MASTER_PORT=7");
        assert_is_rank_1_of_4(&text, tcp(first));
    }
}

#[test]
fn a_wrong_environment_is_explained() {
    for (text, part) in [
        ("RANK=x WORLD_SIZE=2".into(), "RANK=x"),
        ("RANK=2 WORLD_SIZE=2".into(), "less than WORLD_SIZE=2"),
        ("RANK=0".into(), "WORLD_SIZE is not"),
        ("WORLD_SIZE=2".into(), "RANK is not"),
        ("RANK=0 WORLD_SIZE=2".into(), "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000".into(), "MASTER_PORT=70000"),
        (format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2"), "-x MASTER_ADDR"),
        (
            format!("RANK=0 WORLD_SIZE=2 {OPEN_MPI}"),
            "RANK=0 WORLD_SIZE=2, and the other OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4",
        ),
        (format!("RANK=0 WORLD_SIZE=4 {SRUN}"), "two launchers disagree"),
        (format!("{BATCH} SLURM_PROCID=1"), "task 0 runs alone"),
        (
            format!("{SRUN} SLURM_PROCID=0 SLURM_STEP_NODELIST=n[1-2] SLURMD_NODENAME=n2"),
            "set MASTER_ADDR=n2",
        ),
        (format!("{SRUN} SLURM_STEP_NODELIST=n[0-99999999999]"), "up to 65536 nodes"),
        ("RONDEL_TRANSPORT=rdma".into(), "auto, shm or tcp"),
        ("RONDEL_TIMEOUT=-1".into(), "seconds"),
        ("RONDEL_HEARTBEAT_TIMEOUT=0".into(), "above 0"),
    ] {
        let error = settings(&text).map(|settings| settings.size).unwrap_err();
        assert!(error.message().contains(part), "{text}: {error}");
    }
}

#[test]
fn a_node_list_keeps_its_order_and_its_zeros() {
    let nodes = slurm::expand("r[1-2]-n[09-10,7]x,login").unwrap();
    assert_eq!(nodes.join(" "), "r1-n09x r1-n10x r1-n7x r2-n09x r2-n10x r2-n7x login");
}

proptest! {
    #[test]
    fn any_node_list_gives_names_or_an_error(list in "[a\\[\\],0-3-]{0,12}") {
        prop_assert!(slurm::expand(&list).ok().is_none_or(|nodes| !nodes.is_empty()));
    }
}
