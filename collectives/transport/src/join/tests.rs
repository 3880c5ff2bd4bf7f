use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use rondel_status::{Code, status};

use super::*;

fn detect(vars: &str) -> Result<Join> {
    launchers::detect(&|name| {
        vars.split(' ')
            .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    })
}

#[test]
fn each_launchers_variables_are_understood() {
    let tcp = |address: &str| Meeting::Tcp(address.into());
    let torchrun = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7 TORCHELASTIC_RUN_ID=none";
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=x";
    let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=9 SLURM_STEP_ID=0";
    for (vars, meeting) in [
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=a".into(), tcp("a:29500")),
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=7".into(), tcp("[::1]:7")),
        (
            format!("{torchrun} LOCAL_WORLD_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2"),
            tcp("a:8"),
        ),
        (format!("{torchrun} RONDEL_PORT=99"), tcp("a:99")),
        (format!("{torchrun} LOCAL_WORLD_SIZE=4"), Meeting::Local),
        (format!("{open_mpi} OMPI_COMM_WORLD_LOCAL_SIZE=4"), Meeting::Local),
        (format!("{open_mpi} MASTER_ADDR=a"), tcp(&format!("a:{}", launchers::port_of_job("x")))),
        ("PMI_RANK=1 PMI_SIZE=4 PMI_FD=6".into(), Meeting::Pmi(6)),
        (
            format!(
                "{srun} SLURM_STEP_NODELIST=r[1-2]-n[07-12,15],b MASTER_PORT=7 PMI_RANK=1 PMI_SIZE=4"
            ),
            tcp("r1-n07:7"),
        ),
        (format!("{srun} SLURM_STEP_NODELIST=n1 SLURM_STEP_NUM_NODES=1"), Meeting::Local),
        (
            "JOB_COMPLETION_INDEX=1 WORLD_SIZE=4 MASTER_ADDR=job-0.svc".into(),
            tcp("job-0.svc:29500"),
        ),
    ] {
        let join = detect(&vars).unwrap();
        assert_eq!((join.rank, join.size, join.meeting), (1, 4, meeting), "{vars}");
    }
    for alone in [
        "",
        "RANK=0 WORLD_SIZE=1",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=9",
        "RANK= WORLD_SIZE=",
    ] {
        assert_eq!(detect(alone).unwrap().size, 1);
    }
}

#[test]
fn a_wrong_environment_is_explained() {
    for (vars, part) in [
        ("RANK=x WORLD_SIZE=2", "RANK=x"),
        ("RANK=2 WORLD_SIZE=2", "less than WORLD_SIZE=2"),
        ("RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=70000"),
        (
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=x",
            "-x MASTER_ADDR",
        ),
        ("RONDEL_TRANSPORT=rdma", "auto, shm or tcp"),
        ("RONDEL_TIMEOUT=-1", "seconds"),
    ] {
        let error = detect(vars).unwrap_err();
        assert!(error.message().contains(part), "{vars}: {error}");
    }
}

fn spawn(join: Join) -> JoinHandle<Result<Mesh>> {
    thread::spawn(|| join.connect())
}

fn coordinator(size: usize) -> (Join, String) {
    let mut join = Join::new(0, size, "127.0.0.1:0").job("ours").token("secret");
    let address = join.listen().unwrap().to_string();
    (join, address)
}

#[test]
fn strangers_are_turned_away_without_harm() {
    let (first, address) = coordinator(3);
    let member = |rank, size| Join::new(rank, size, &address).job("ours").token("secret");
    let first = spawn(first);

    let _silent = TcpStream::connect(&address).unwrap();
    let mut stray = TcpStream::connect(&address).unwrap();
    stray.write_all(&b"GET / HTTP/1.1\r\n".repeat(7)).unwrap();
    let mut heard = Vec::new();
    stray.read_to_end(&mut heard).unwrap();
    assert_eq!(heard.len(), 32, "it hears the challenge and no more");
    for (stranger, code) in [
        (member(1, 3).token("guess"), Code::Unauthenticated),
        (member(1, 3).token(""), Code::Unauthenticated),
        (member(1, 3).job("theirs"), Code::FailedPrecondition),
        (member(1, 4), Code::InvalidArgument),
    ] {
        assert_eq!(stranger.connect().unwrap_err().code(), code);
    }
    let twins = [spawn(member(1, 3)), spawn(member(1, 3))];
    while !twins.iter().any(JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(1));
    }
    let last = member(2, 3).transport(Transport::Tcp).advertise("127.0.0.1").connect();
    let [a, b] = twins.map(|twin| twin.join().unwrap());
    let first = first.join().unwrap();
    assert!(first.is_ok() && last.is_ok() && a.is_ok() != b.is_ok());
    assert_eq!(a.and(b).unwrap_err().code(), Code::AlreadyExists);
}

#[test]
fn the_token_is_never_sent_and_another_version_is_refused() {
    for (version, part) in [(1u64, "RONDEL_TOKEN"), (2, "version 2")] {
        let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
        let member =
            spawn(Join::new(1, 2, impostor.local_addr().unwrap().to_string()).token("secret"));
        let mut socket = impostor.accept().unwrap().0;
        let mut hello = [0; 112];
        socket.write_all(&[&b"\0rondel\0"[..], &version.to_le_bytes(), &[0; 16]].concat()).unwrap();
        if version == 1 {
            socket.read_exact(&mut hello).unwrap();
            socket.write_all(&[0; 33]).unwrap();
        }
        let error = member.join().unwrap().unwrap_err();
        assert!(
            error.message().contains(part) && !hello.windows(6).any(|window| window == b"secret"),
            "{error}"
        );
    }
}

#[test]
fn a_join_names_who_is_missing() {
    let (first, address) = coordinator(3);
    let first = spawn(first.timeout(Duration::from_millis(1500)));
    let second = Join::new(1, 3, &address)
        .job("ours")
        .token("secret")
        .timeout(Duration::from_millis(700))
        .connect();
    for error in [second.unwrap_err(), first.join().unwrap().unwrap_err()] {
        assert!(
            error.code() == Code::DeadlineExceeded && error.message().ends_with("rank 2"),
            "{error}"
        );
    }
}

#[test]
fn a_ready_listener_serves_and_a_join_can_be_interrupted() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let interrupted = Join::new(1, 2, &address)
        .interrupt(std::sync::Arc::new(|| Err(status!(Cancelled, "Ctrl-C"))));
    assert_eq!(interrupted.connect().unwrap_err().code(), Code::Cancelled);
    assert_eq!(Join::new(0, 2, &address).connect().unwrap_err().code(), Code::AlreadyExists);
    let second = spawn(Join::new(1, 2, &address));
    let first = Join::new(0, 2, "").listener(listener).connect();
    assert_eq!(
        [&first.as_ref().unwrap().rank(), &second.join().unwrap().unwrap().rank()],
        [&0, &1]
    );
}
