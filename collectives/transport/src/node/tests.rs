//! A rank against a peer that damages what it says.

use std::time::Duration;

use proptest::prelude::*;
use rondel_status::Code;
use rondel_sync::oneshot;

use super::protocol::{kind, prefix};
use super::state::Departure;
use crate::handshake::{WaitLimit, decode, encode};
use crate::mutation::{assert_no_huge_allocation, mutate, mutations};
use crate::{Lane, Mesh};

const PATIENCE: Duration = Duration::from_secs(60);

/// One message of each kind. The transfers are `pushed` and `asked`.
fn conversation(group: u64) -> Vec<Vec<u8>> {
    let key = |name: &str| [&prefix(group), name.as_bytes()].concat();
    let script = [
        ([kind::PUSH, 1, 3], key("pushed")),
        ([kind::OFFER, 2, 4], key("asked")),
        ([kind::DATA, 2, 0], vec![4, 5]),
        ([kind::DATA, 1, 0], vec![1, 2, 3]),
        ([kind::DATA, 2, 0], vec![6, 7]),
        ([kind::BULK, group, 1], vec![8]),
        ([kind::URGENT, group, 0], vec![0]),
        ([kind::BULK, group, 0], vec![9]),
        ([kind::ACCEPT, 1, 0], vec![]),
        ([kind::HEARTBEAT, 0, 0], vec![]),
        ([kind::CREDIT, 100, 0], vec![]),
        ([kind::WHERE, group, 1], vec![]),
        ([kind::HERE, 1, 5], encode(&[0])),
        ([kind::WITHDRAW, 0, 0], key("other")),
        ([kind::ABORT, group, 10], [&encode(&[0])[..], b"enough"].concat()),
        ([kind::LEAVE, group, 0], vec![]),
        ([kind::GOODBYE, 0, 0], vec![]),
    ];
    script.into_iter().map(|(head, body)| [encode(&head), body].concat()).collect()
}

proptest! {
    #[test]
    fn every_receive_ends_whatever_a_control_link_says(mutations in mutations()) {
        let meshes = Mesh::threads(2).unwrap();
        let mailbox = meshes[1].mailbox();
        let node = &meshes[1].mailbox().node;
        let mut receives = [&b"pushed"[..], b"asked", b"never"].map(|key| {
            let (promise, pending) = oneshot();
            mailbox.recv(0, key, |result| promise.set(result));
            pending
        });
        node.update(|state, deferred| {
            for message in mutate(conversation(mailbox.group.id), &mutations) {
                let Some((head, body)) = message.split_first_chunk::<24>() else { break };
                let head = decode(head).collect::<Vec<_>>().try_into().unwrap();
                if node.peer(state, 0).departure.is_some() || node.handle(state, 0, head, body, deferred).is_err() {
                    break;
                }
            }
            node.depart(state, 0, Departure::Lost, deferred);
        });
        let results = receives.each_mut().map(|pending| pending.wait(PATIENCE.into()).unwrap().map_err(|e| e.code()));
        prop_assert!(results[2].is_err() && mailbox.culprit().is_none_or(|rank| rank < 2));
        if mutations.is_empty() {
            prop_assert_eq!(results, [Ok(vec![1, 2, 3]), Ok(vec![4, 5, 6, 7]), Err(Code::Aborted)]);
        }
        assert_no_huge_allocation();
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn lanes_keep_their_order_beside_a_transfer_and_end_with_the_sender(
        messages in prop::collection::vec((any::<bool>(), prop_oneof![0..100usize, 0..400_000usize]), 0..12),
        listens_late: bool,
    ) {
        let mut meshes = Mesh::threads(2).unwrap();
        let sender = meshes.remove(0);
        let mailbox = meshes[0].mailbox();
        let listen = || [Lane::Bulk, Lane::Urgent].map(|lane| {
            let (record, heard) = std::sync::mpsc::channel();
            mailbox.listen(0, lane, move |message| record.send(message).unwrap());
            heard
        });
        let early = (!listens_late).then(listen);
        let (promise, mut transfer) = oneshot();
        mailbox.recv(0, b"beside", |result| promise.set(result));
        sender.mailbox().send(1, b"beside", vec![7; 300_000], drop);
        for (index, &(is_urgent, len)) in messages.iter().enumerate() {
            sender.mailbox().post(1, if is_urgent { Lane::Urgent } else { Lane::Bulk }, vec![index as u8; len]).unwrap();
        }
        prop_assert!(transfer.wait(PATIENCE.into()).unwrap() == Ok(vec![7; 300_000]));
        let heard = early.unwrap_or_else(listen);
        for (index, &(is_urgent, len)) in messages.iter().enumerate() {
            prop_assert!(heard[usize::from(is_urgent)].recv().unwrap() == Ok(vec![index as u8; len]));
        }
        mailbox.listen(0, Lane::Bulk, |second| assert_eq!(second.unwrap_err().code(), Code::FailedPrecondition));
        drop(sender);
        for heard in heard {
            prop_assert_eq!(Vec::from_iter(heard.iter().map(|end| end.unwrap_err().code())), [Code::Unavailable]);
        }
    }
}

#[test]
fn an_announced_length_is_not_allocated_before_its_data_comes() {
    let meshes = Mesh::threads(2).unwrap();
    let mailbox = meshes[1].mailbox();
    let node = &meshes[1].mailbox().node;
    mailbox.recv(0, b"", |_| {});
    let head = [kind::OFFER, 1, 1 << 31];
    let key = prefix(mailbox.group.id);
    node.update(|state, deferred| node.handle(state, 0, head, &key, deferred)).unwrap();
    assert_no_huge_allocation();
}

#[test]
fn a_message_that_grows_after_its_first_piece_stays_within_the_first_reservation() {
    let meshes = Mesh::threads(2).unwrap();
    let node = &meshes[1].mailbox().node;
    let group = meshes[1].mailbox().group.id;
    for rest in [1, 1 << 31] {
        node.update(|state, deferred| {
            node.handle(state, 0, [kind::BULK, group, rest], &[7, 7], deferred)
        })
        .unwrap();
    }
    assert_no_huge_allocation();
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
