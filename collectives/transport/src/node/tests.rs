//! Making links, and a rank against a peer that damages what it says.

use std::time::Duration;

use proptest::prelude::*;
use rondel_membership::{Event, Machine, NodeId, Notice, View};
use rondel_status::{Code, status};
use rondel_sync::oneshot;

use crate::Mesh;
use crate::handshake::{Failure, WaitLimit};
use crate::mutation::{assert_no_huge_allocation, mutate, mutations};

const PATIENCE: Duration = Duration::from_secs(60);

/// What each of two machines says to the other, when a call times out and they regroup.
fn conversation(view: &View) -> [Vec<Notice>; 2] {
    let mut machines = [0, 1].map(|rank| Machine::new(view.members[rank], PATIENCE));
    let mut said = [Vec::new(), Vec::new()];
    for (rank, machine) in machines.iter_mut().enumerate() {
        machine.enter(view.clone());
        machine.linked(NodeId::founder(1 - rank));
        machine.timed_out(view.id, 1 - rank, PATIENCE);
        machine.abort(view.id, status!(Aborted, "{}", "enough ".repeat(1000)));
        machine.regroup(view.id, PATIENCE);
    }
    for rank in [0, 1].repeat(4) {
        while let Some(event) = machines[rank].next_event() {
            if let Event::Send(_, notice) = event {
                said[rank].push(notice.clone());
                machines[1 - rank].receive(NodeId::founder(rank), notice);
            }
        }
    }
    said
}

proptest! {
    #[test]
    fn a_receive_ends_whatever_a_control_link_says(mutations in mutations(), peer in 0..2usize, regroups: bool) {
        let mut meshes = Mesh::threads(2).unwrap();
        let mailbox = meshes[1 - peer].mailbox().clone();
        let node = &mailbox.node;
        let (promise, mut received) = oneshot();
        mailbox.recv(peer, b"never", |result| promise.set(result));
        if regroups {
            node.start_regroup(&mailbox.group, PATIENCE);
        }
        let notices = &conversation(&mailbox.group.view)[peer];
        let messages = notices.iter().map(|notice| postcard::to_allocvec(notice).unwrap()).collect();
        for message in mutate(messages, &mutations) {
            let Ok(notice) = postcard::from_bytes(&message) else { break };
            node.drive(&mut node.state.lock(), |machine| machine.receive(NodeId::founder(peer), notice));
        }
        meshes.remove(peer);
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
    let group = &meshes[0].mailbox().group;
    let _link = node
        .data_link(group, 1, 8, WaitLimit { deadline: PATIENCE.into(), check: &|| Ok(()) })
        .ok()
        .unwrap();
    let error = meshes[1].send(0, &[0; 100]).unwrap_err();
    assert!(error.code() == Code::DataLoss && error.message().contains("rank 0"), "{error}");
}

#[test]
fn a_rank_that_has_left_a_group_dials_no_link_for_it() {
    let meshes = Mesh::threads(2).unwrap();
    let [leaver, peer] = [0, 1].map(|rank| meshes[rank].mailbox());
    leaver.node.leave(&leaver.group);
    let outcome = leaver.node.message_link(&leaver.group, 1, 4096, &|| Ok(()));
    assert!(matches!(&outcome, Err(Failure::Fatal(error)) if error.code() == Code::Cancelled));
    assert!(peer.node.take_message_links(&peer.group).is_empty());
}
