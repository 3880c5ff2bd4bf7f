use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use rondel_status::{Code, Status, status};

use super::star::Star;
use super::*;
use crate::handshake::{self, VERSION};
use crate::meeting::Frame;
use crate::sys::Socket;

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
        (member(3, 4), Code::InvalidArgument),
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
    for (version, part) in [(VERSION, "RONDEL_TOKEN"), (99, "version 99")] {
        let impostor = TcpListener::bind("127.0.0.1:0").unwrap();
        let member =
            spawn(Join::new(1, 2, impostor.local_addr().unwrap().to_string()).token("secret"));
        let mut socket = impostor.accept().unwrap().0;
        let mut hello = [0; 112];
        socket.write_all(&[&b"\0rondel\0"[..], &version.to_le_bytes(), &[0; 16]].concat()).unwrap();
        if version == VERSION {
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

#[test]
fn a_waiting_rank_says_whom_it_awaits_and_why() {
    let (mut first, address) = coordinator(3);
    first.settings.origin = Some("RANK=0 WORLD_SIZE=3".into());
    let member = |rank| spawn(Join::new(rank, 3, &address).job("ours").token("secret"));
    let (report, reports) = std::sync::mpsc::channel();
    let first = spawn(first.on_wait(move |text| _ = report.send(text.to_owned())));
    let start = "rank 0 of 3 (from RANK=0 WORLD_SIZE=3) is waiting for";
    assert_eq!(reports.recv().unwrap(), format!("{start} rank 1, rank 2"));
    let second = member(1);
    assert!(reports.iter().any(|text| text == format!("{start} rank 2")));
    let meshes = [first, second, member(2)].map(|rank| rank.join().unwrap());
    assert!(meshes.iter().all(Result::is_ok));
}

/// Every rank's error, when rank 1 is `odd`. The last rank may come only after that has failed.
fn errors_with(odd: impl FnOnce(Join) -> Join, is_last_late: bool) -> Vec<Status> {
    let (first, address) = coordinator(4);
    let member = |rank| Join::new(rank, 4, &address).job("ours").token("secret");
    let mut ranks = vec![spawn(first), spawn(odd(member(1))), spawn(member(2))];
    while is_last_late && !ranks[1].is_finished() {
        thread::sleep(Duration::from_millis(1));
    }
    ranks.push(spawn(member(3).transport(Transport::Tcp)));
    ranks.into_iter().map(|rank| rank.join().unwrap().unwrap_err()).collect()
}

#[track_caller]
fn assert_all_told(errors: &[Status], code: Code, cause: &str) {
    for rank in [0, 2, 3] {
        let error = &errors[rank];
        assert!(error.code() == code && error.message().contains(cause), "rank {rank}: {error}");
    }
}

#[test]
fn a_rank_that_fails_in_a_round_tells_the_others_why() {
    let errors = errors_with(|join| join.transport(Transport::Shm), false);
    assert_all_told(&errors, Code::FailedPrecondition, "rank 1 failed: the transport shm was");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let errors = errors_with(|join| join.advertise(taken.local_addr().unwrap().to_string()), false);
    assert_all_told(&errors, Code::AlreadyExists, "rank 1 failed: listening on 127.0.0.1");
}

#[test]
fn a_rank_that_fails_before_the_start_tells_even_one_that_comes_later() {
    let expect_five = |mut join: Join| {
        join.settings.size = 5;
        join
    };
    let errors = errors_with(expect_five, true);
    assert_all_told(
        &errors,
        Code::InvalidArgument,
        "rank 1 failed: it expects 5 ranks, and rank 0 4",
    );
}

#[test]
fn a_rank_that_has_hung_up_by_the_start_is_still_heard() {
    let (near, far) = UnixStream::pair().unwrap();
    let [near, far] = [near, far].map(|end| {
        let socket = Socket::new(|| Ok(end.into())).unwrap();
        handshake::configure(&socket, true).unwrap();
        socket
    });
    Frame::Failure(status!(InvalidArgument, "no such transport")).write_last(&far);
    far.shutdown(Shutdown::Both).unwrap();

    let limit = WaitLimit { deadline: Duration::from_secs(60).into(), check: &|| Ok(()) };
    let progress = Progress::new();
    let star = Star::new(vec![near], 0, 2, Waiter { limit, progress: &progress });
    let error = star.announce(Vec::new()).unwrap_err();
    assert_eq!(error.to_string(), "InvalidArgument: rank 1 failed: no such transport");
}
