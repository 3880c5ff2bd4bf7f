//! Each side of the handshake and of the coordinator's rounds, against a peer that damages what it
//! says.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use hmac_sha256::HMAC;
use proptest::prelude::*;
use rondel_status::{Code, Result};

use super::Join;
use super::coordinator::{Met, meet};
use super::waiting::{Progress, Waiter};
use crate::acceptor::Acceptor;
use crate::handshake::{MAGIC, VERSION, WaitLimit, decode, encode};
use crate::link::MAX_MESSAGE;
use crate::mutation::{assert_no_huge_allocation, mutate, mutations};

const TOKEN: &[u8] = b"secret";
/// Reaching it means a hang.
const PATIENCE: Duration = Duration::from_secs(60);

fn join(rank: usize, size: usize, listener: &TcpListener) -> Join {
    Join::new(rank, size, listener.local_addr().unwrap().to_string()).token(TOKEN)
}

fn limit() -> WaitLimit<'static> {
    WaitLimit { deadline: PATIENCE.into(), check: &|| Ok(()) }
}

fn read(socket: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = socket.take(len as u64).read_to_end(&mut bytes);
    bytes
}

/// Says the last words, and waits for the other end to hang up.
fn finish(mut socket: TcpStream, bytes: &[u8]) {
    let _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
    read(&mut socket, usize::MAX);
}

/// A member's first round, which dials nobody but the coordinator.
fn first_round(mut join: Join, check: &dyn Fn() -> Result<()>) -> Result<Vec<[u64; 1]>> {
    let waiter = Waiter { limit: WaitLimit { check, ..limit() }, progress: &Progress::new() };
    match meet(&mut join.settings, waiter)? {
        Met::Founders(star) => star.all_gather([7]),
        Met::Members(..) => Err(rondel_status::status!(DataLoss, "an invitation")),
    }
}

proptest! {
    #[test]
    fn an_acceptor_admits_only_a_sound_and_proven_hello(mutations in mutations(), signed_afterwards: bool) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let credentials = join(0, 3, &listener).settings.credentials();
        let address = listener.local_addr().unwrap();
        let hello = encode(&[MAGIC, VERSION, credentials.job, 1, 0, 3, 5, 4096, 11, 12]);
        let job = credentials.job;
        let damaged = mutate(vec![hello.clone()], &mutations).concat();
        let mut acceptor = Acceptor::new(vec![listener.into()], credentials, 0, 3).unwrap();

        let mut socket = TcpStream::connect(address).unwrap();
        let mut admitted = Vec::new();
        let limit = limit();
        let mut serve_while = |waiting: usize| {
            while acceptor.watches().count() == 1 + waiting {
                limit.poll(&mut acceptor.watches().collect::<Vec<_>>()).unwrap();
                admitted.extend(acceptor.accept());
            }
        };
        serve_while(0);
        let signed = [&read(&mut socket, 32)[..], if signed_afterwards { &damaged } else { &hello }].concat();
        socket.write_all(&[&damaged[..], &HMAC::mac(signed, TOKEN)].concat()).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        serve_while(1);

        let words: Vec<_> = decode(&damaged).collect();
        let sound = damaged.len() == hello.len()
            && matches!(words[..], [MAGIC, VERSION, _, _, 0, ..])
            && words[2] == job
            && words[7] <= MAX_MESSAGE as u64;
        prop_assert_eq!(admitted.len(), usize::from(damaged == hello || sound && signed_afterwards));
        assert_no_huge_allocation();
    }

    #[test]
    fn a_member_survives_any_coordinator(handshake in mutations(), rounds in mutations(), damage_handshake: bool) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let member = join(1, 2, &listener);
        let (handshake, rounds) = if damage_handshake { (handshake, Vec::new()) } else { (Vec::new(), rounds) };
        let intact = handshake.is_empty() && rounds.is_empty();
        // The listener stays ours until the member has given up, so a retry reaches nobody else.
        let result = thread::scope(|scope| {
            let coordinator = scope.spawn(|| {
                let mut socket = listener.accept().unwrap().0;
                let challenge = encode(&[MAGIC, VERSION, 11, 12]);
                let said = mutate(vec![challenge.clone()], &handshake).concat();
                if said.len() < challenge.len() {
                    return finish(socket, &said);
                }
                socket.write_all(&said).unwrap();
                let hello = read(&mut socket, 112);
                let proof = HMAC::mac([&challenge, &hello[..hello.len().min(80)], &[0]].concat(), TOKEN);
                let rounds = mutate(vec![encode(&[0, 0]), encode(&[0, 16, 6, 7])], &rounds).concat();
                finish(socket, &[&[0], &proof[..], &rounds].concat());
            });
            let gone = || if coordinator.is_finished() { Err(rondel_status::status!(Cancelled, "gone")) } else { Ok(()) };
            first_round(member, &gone)
        });
        match result {
            Ok(table) => prop_assert!(table == [[6], [7]] || !intact && table.len() == 2),
            Err(error) => prop_assert!(!intact && !error.message().contains("timed out"), "{}", error),
        }
        assert_no_huge_allocation();
    }
}

#[test]
fn a_coordinator_names_a_member_that_breaks_off_a_round() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let first = join(0, 2, &listener);
    let mut second = join(1, 2, &listener);
    let first = thread::spawn(|| first_round(first.listener(listener), &|| Ok(())));
    second.wait(|settings, waiter| meet(settings, waiter).map(drop)).unwrap();
    let error = first.join().unwrap().unwrap_err();
    assert!(error.code() == Code::Unavailable && error.message().contains("rank 1"), "{error}");
}
