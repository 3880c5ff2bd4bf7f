//! A rank against a peer that damages what it says.

use std::time::Duration;

use proptest::prelude::*;
use rondel_status::Code;
use rondel_sync::oneshot;

use super::protocol::kind;
use super::state::Departure;
use crate::Mesh;
use crate::handshake::{WaitLimit, decode, encode};
use crate::mutation::{assert_no_huge_allocation, mutate, mutations};

const PATIENCE: Duration = Duration::from_secs(60);

/// One notice of each kind.
fn conversation(group: u64) -> Vec<Vec<u8>> {
    let script = [
        ([kind::HEARTBEAT, 0, 0], vec![]),
        ([kind::WHERE, group, 1], vec![]),
        ([kind::HERE, 1, 5], encode(&[0])),
        ([kind::ABORT, group, 10], [&encode(&[0])[..], b"enough"].concat()),
        ([kind::LEAVE, group, 0], vec![]),
        ([kind::GOODBYE, 0, 0], vec![]),
    ];
    script.into_iter().map(|(head, body)| [encode(&head), body].concat()).collect()
}

proptest! {
    #[test]
    fn a_receive_ends_whatever_a_control_link_says(mutations in mutations()) {
        let mut meshes = Mesh::threads(2).unwrap();
        let mailbox = meshes[1].mailbox().clone();
        let node = &mailbox.node;
        let (promise, mut received) = oneshot();
        mailbox.recv(0, b"never", |result| promise.set(result));
        let mut state = node.state.lock();
        for message in mutate(conversation(mailbox.group.id), &mutations) {
            let Some((head, body)) = message.split_first_chunk::<24>() else { break };
            let head = decode(head).collect::<Vec<_>>().try_into().unwrap();
            if state.peer(0).departure.is_some() || node.handle(&mut state, 0, head, body).is_err() {
                break;
            }
        }
        node.depart(&mut state, 0, Departure::Lost);
        drop(state);
        meshes.remove(0);
        let error = received.wait(PATIENCE.into()).unwrap().unwrap_err();
        prop_assert!(mailbox.culprit().is_none_or(|rank| rank < 2));
        prop_assert!(!mutations.is_empty() || error.code() == Code::Aborted);
        assert_no_huge_allocation();
    }
}

#[test]
fn a_link_for_messages_of_another_size_is_refused() {
    let mut meshes = Mesh::threads(2).unwrap();
    let node = &meshes[0].mailbox().node;
    let group = meshes[0].mailbox().group.id;
    let _link = node
        .data_link(group, 1, 8, WaitLimit { deadline: PATIENCE.into(), check: &|| Ok(()) })
        .ok()
        .unwrap();
    let error = meshes[1].send(0, &[0; 100]).unwrap_err();
    assert!(error.code() == Code::DataLoss && error.message().contains("rank 0"), "{error}");
}
