//! Transfers on every transport, and against a peer that damages its frames.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use rondel_status::{Code, Result, status};
use rondel_sync::{Pending, oneshot};

use super::Address;
use super::frame::{Announcement, Frame, window};
use super::inbox::{Effects, Inbox};
use super::outbox::Outbox;
use super::transfer::{Completions, Envelope, Once, VecSink};
use crate::handshake::{decode, encode};
use crate::mutation::{assert_no_huge_allocation, mutate, mutations};
use crate::{Join, Lane, Mailbox, Mesh, Transport};

const PATIENCE: Duration = Duration::from_secs(60);

/// More than a peer may push.
const LARGE: usize = 700_000;

fn pairs() -> [[Mesh; 2]; 3] {
    let joined = |transport| {
        let mut first = Join::new(0, 2, "127.0.0.1:0").transport(transport);
        let second = Join::new(1, 2, first.listen().unwrap().to_string());
        let second = std::thread::spawn(|| second.connect().unwrap());
        [first.connect().unwrap(), second.join().unwrap()]
    };
    [Mesh::threads(2).unwrap().try_into().unwrap(), joined(Transport::Auto), joined(Transport::Tcp)]
}

fn send(from: &Mailbox, key: &[u8], payload: Vec<u8>) -> Pending<Result<()>> {
    let (promise, pending) = oneshot();
    from.send(1, key, payload, |result| promise.set(result));
    pending
}

fn recv(to: &Mailbox, key: &[u8]) -> Pending<Result<Vec<u8>>> {
    let (promise, pending) = oneshot();
    to.recv(0, key, |result| promise.set(result));
    pending
}

fn wait<T>(mut pending: Pending<Result<T>>) -> Result<T> {
    pending.wait(PATIENCE.into()).unwrap()
}

#[test]
fn an_unreceived_transfer_blocks_no_other_and_stays_with_its_sender() {
    for meshes in pairs() {
        let [a, b] = meshes.each_ref().map(Mesh::mailbox);
        let unreceived: Vec<_> = (0..40).map(|_| send(a, b"deferred", vec![1; 100_000])).collect();
        let _sent = send(a, b"now", vec![2; LARGE]);
        assert!(wait(recv(b, b"now")) == Ok(vec![2; LARGE]));
        assert!(unreceived.iter().filter(|sent| sent.is_ready()).count() <= 5);
        assert!(
            unreceived
                .into_iter()
                .all(|sent| wait(recv(b, b"deferred")).is_ok() && wait(sent).is_ok())
        );
    }
}

#[test]
fn what_is_posted_just_before_a_drop_arrives() {
    for [a, b] in pairs() {
        for index in 0..20 {
            a.mailbox().post(1, Lane::Bulk, vec![index; 1000]).unwrap();
        }
        drop(a);
        let (record, heard) = std::sync::mpsc::channel();
        b.mailbox().listen(0, Lane::Bulk, move |message| record.send(message).unwrap());
        let left = Err(status!(Unavailable, "rank 0 has left the group"));
        assert!(heard.iter().eq((0..20).map(|index| Ok(vec![index; 1000])).chain([left])));
    }
}

#[test]
fn what_a_rank_sent_outlives_it_and_the_rest_fails() {
    for [a, b] in pairs() {
        let never = recv(b.mailbox(), b"never");
        wait(send(a.mailbox(), b"small", vec![1])).unwrap();
        let large = send(a.mailbox(), b"large", vec![2; LARGE]);
        drop(a);
        assert_eq!(wait(large).unwrap_err().code(), Code::Cancelled);
        assert_eq!(wait(never), Err(status!(Unavailable, "rank 0 has left the group")));
        assert_eq!(wait(recv(b.mailbox(), b"small")), Ok(vec![1]));
        assert_eq!(wait(recv(b.mailbox(), b"large")).unwrap_err().code(), Code::Unavailable);
    }
}

#[test]
fn a_callback_may_drop_its_own_mesh() {
    for [a, b] in pairs() {
        let (promise, pending) = oneshot();
        let mailbox = b.mailbox().clone();
        mailbox.recv(0, b"k", move |result| {
            drop(b);
            promise.set(result);
        });
        let _sent = send(a.mailbox(), b"k", vec![1]);
        assert_eq!(wait(pending), Ok(vec![1]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn transfers_under_a_key_match_in_order(
        transfers in vec((0..3u8, prop_oneof![0..100usize, 0..LARGE]), 0..12),
        receivers_first: bool,
    ) {
        for meshes in pairs() {
            let [a, b] = meshes.each_ref().map(Mesh::mailbox);
            let receive_all = || transfers.iter().map(|&(key, _)| recv(b, &[key])).collect::<Vec<_>>();
            let early = receivers_first.then(receive_all);
            let sent: Vec<_> = (0..).zip(&transfers).map(|(index, &(key, len))| send(a, &[key], vec![index; len])).collect();
            for ((index, (_, len)), received) in (0..).zip(&transfers).zip(early.unwrap_or_else(receive_all)) {
                prop_assert!(wait(received) == Ok(vec![index; *len]));
            }
            prop_assert!(sent.into_iter().all(|sent| wait(sent).is_ok()));
        }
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

/// One frame of each kind. The transfers are `pushed`, `offered` and `huge`, which never ends.
fn conversation() -> Vec<Vec<u8>> {
    let announce = |id, key: &[u8], len, data: Option<&[u8]>| {
        let key = Address::Key(key).encode().unwrap();
        let envelope = Envelope { len, label: 0 };
        let announcement =
            Announcement { id, envelope, key_len: key.len() as u16, is_pushed: data.is_some() };
        (Frame::Announce(announcement), [&key, data.unwrap_or_default()].concat())
    };
    let script = [
        announce(1, b"pushed", 3, Some(&[1])),
        announce(2, b"offered", 4, None),
        announce(3, b"huge", 1 << 31, None),
        (Frame::Data(2), vec![4, 5]),
        (Frame::Data(1), vec![2, 3]),
        (Frame::Data(3), vec![0]),
        (Frame::Data(2), vec![6, 7]),
        (Frame::Accept(1), vec![]),
        (Frame::Credit(100), vec![]),
    ];
    script.into_iter().map(|(frame, body)| [encode(&frame.encode()), body].concat()).collect()
}

proptest! {
    #[test]
    fn every_receive_ends_whatever_a_message_link_says(mutations in mutations()) {
        let mut inbox = Inbox::new(window(2));
        let mut completions = Completions::new();
        let effects = &mut Effects { outbox: &mut Outbox::new(0), completions: &mut completions };
        let receives = [&b"pushed"[..], b"offered", b"huge", b"never"].map(|key| {
            let (promise, pending) = oneshot();
            let sink = VecSink::new(Once(|result| promise.set(result)));
            inbox.recv(Address::Key(key).encode().unwrap(), sink, effects).unwrap();
            pending
        });
        for message in mutate(conversation(), &mutations) {
            let Some((head, body)) = message.split_first_chunk::<24>() else { break };
            let frame = Frame::decode(decode(head).collect::<Vec<_>>().try_into().unwrap());
            if frame.is_none_or(|frame| inbox.handle(frame, body, effects).is_err()) {
                break;
            }
        }
        let gone = status!(Unavailable, "gone");
        inbox.fail(&gone, &mut completions);
        prop_assert!(completions.into_iter().all(|completion| completion.finish().is_none()));
        let results = receives.map(wait);
        prop_assert!(results[3].is_err());
        if mutations.is_empty() {
            prop_assert_eq!(results, [Ok(vec![1, 2, 3]), Ok(vec![4, 5, 6, 7]), Err(gone.clone()), Err(gone)]);
        }
        assert_no_huge_allocation();
    }
}
