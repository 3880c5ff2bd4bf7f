//! Runs a test's ranks as threads on any transport, or as real processes.

use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use rondel_collectives::{Code, Group, Join, Status, Transport};

/// Long enough never to pass on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Links {
    Threads,
    Shm,
    Tcp,
    Tcp6,
    /// Two of every three ranks share memory.
    Mixed,
}

pub fn all_links() -> Vec<Links> {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    [Links::Threads, Links::Shm, Links::Tcp, Links::Mixed]
        .into_iter()
        .chain(has_ipv6.then_some(Links::Tcp6))
        .collect()
}

/// Runs `rank` on a thread for each rank. Except for `Links::Threads`, they join and talk just as
/// processes do.
pub fn on_threads(links: Links, size: usize, rank: impl Fn(Group) + Sync) {
    let rank = |mut group: Group| {
        group.set_timeout(PATIENCE);
        rank(group);
    };
    std::thread::scope(|scope| {
        let spawn =
            |index| std::thread::Builder::new().name(format!("{links:?}, rank {index} of {size}"));
        if links == Links::Threads {
            return Group::threads(size)
                .unwrap()
                .into_iter()
                .for_each(|group| drop(spawn(group.rank()).spawn_scoped(scope, || rank(group))));
        }
        let mut first =
            Join::new(0, size, if links == Links::Tcp6 { "[::1]:0" } else { "127.0.0.1:0" });
        let address = first.listen().unwrap().to_string();
        for join in
            [first].into_iter().chain((1..size).map(|index| Join::new(index, size, &address)))
        {
            let tcp = matches!(links, Links::Tcp | Links::Tcp6)
                || links == Links::Mixed && join.rank() % 3 == 1;
            let join = join.timeout(PATIENCE).transport(if tcp {
                Transport::Tcp
            } else {
                Transport::Auto
            });
            spawn(join.rank()).spawn_scoped(scope, || rank(Group::join(join).unwrap())).unwrap();
        }
    });
}

pub fn everywhere(sizes: &[usize], rank: impl Fn(Group) + Sync) {
    for links in all_links() {
        sizes.iter().for_each(|&size| on_threads(links, size, &rank));
    }
}

const CHILD: &str = "RONDEL_TEST_CHILD";
const PASSED: &str = "the rank has passed";

/// Runs `rank` in a process for each rank, once for each transport and size, by starting this test
/// again. Each process must return from it or call [`die`]. A test calls this once.
pub fn in_processes<F: Fn()>(transports: &[&str], sizes: &[usize], rank: F) {
    if std::env::var_os(CHILD).is_some() {
        rank();
        println!("{PASSED}");
        std::process::exit(0);
    }
    let path: Vec<_> = std::any::type_name::<F>().split("::").skip(1).take(2).collect();
    for (transport, &size) in
        transports.iter().flat_map(|transport| sizes.iter().map(move |size| (transport, size)))
    {
        let job = format!("{path:?} {} {:?}", std::process::id(), SystemTime::now());
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .args([&path.join("::"), "--exact", "--nocapture", "--include-ignored"])
                .env_clear()
                .env(CHILD, "1");
            command.envs(
                [("RANK", rank), ("WORLD_SIZE", size), ("LOCAL_WORLD_SIZE", size)]
                    .map(|(name, n)| (name, n.to_string())),
            );
            command
                .env("RONDEL_JOB", &job)
                .env("RONDEL_TRANSPORT", transport)
                .env("RONDEL_TIMEOUT", PATIENCE.as_secs().to_string());
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let children: Vec<_> = (0..size).map(start).collect();
        let outputs: Vec<_> =
            children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
        let failed = outputs
            .iter()
            .enumerate()
            .filter(|(_, output)| !String::from_utf8_lossy(&output.stdout).contains(PASSED));
        let report: String = failed
            .map(|(rank, output)| {
                format!(
                    "rank {rank}: {}\n{}",
                    output.status,
                    String::from_utf8_lossy(&output.stderr)
                )
            })
            .collect();
        assert!(report.is_empty(), "{size} ranks on {transport}:\n{report}");
    }
}

pub const BOTH: &[&str] = &["shm", "tcp"];

/// Kills this process as `kill -9` does.
pub fn die() -> ! {
    println!("{PASSED}");
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .unwrap();
    unreachable!();
}

#[track_caller]
pub fn expect_error<T>(result: Result<T, Status>, code: Code, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    assert!(
        error.code() == code && parts.iter().all(|part| error.message().contains(part)),
        "expected {code} with {parts:?}, not {error}"
    );
}

/// Blocks until the group has failed.
pub fn await_failure(group: &Group) {
    while group.handle().failure().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
}
