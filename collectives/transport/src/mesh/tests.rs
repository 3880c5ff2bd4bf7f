//! Keyed transfers, on every transport.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use rondel_status::{Code, Result, status};
use rondel_sync::{Pending, oneshot};

use crate::{Join, Mailbox, Mesh, RecvId, Transport};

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

fn recv(to: &Mailbox, key: &[u8]) -> (RecvId, Pending<Result<Vec<u8>>>) {
    let (promise, pending) = oneshot();
    (to.recv(0, key, |result| promise.set(result)), pending)
}

fn wait<T>(mut pending: Pending<Result<T>>) -> Result<T> {
    pending.wait(Duration::from_secs(60).into()).unwrap()
}

#[test]
fn an_unreceived_transfer_blocks_no_other_and_stays_with_its_sender() {
    for meshes in pairs() {
        let [a, b] = meshes.each_ref().map(Mesh::mailbox);
        let unreceived: Vec<_> = (0..40).map(|_| send(a, b"deferred", vec![1; 100_000])).collect();
        let _sent = send(a, b"now", vec![2; LARGE]);
        assert!(wait(recv(b, b"now").1) == Ok(vec![2; LARGE]));
        assert!(unreceived.iter().filter(|sent| sent.is_ready()).count() <= 5);
        assert!(
            unreceived
                .into_iter()
                .all(|sent| wait(recv(b, b"deferred").1).is_ok() && wait(sent).is_ok())
        );
    }
}

#[test]
fn one_receive_can_be_cancelled_and_keys_withdrawn() {
    for meshes in pairs() {
        let [a, b] = meshes.each_ref().map(Mesh::mailbox);
        let cause = status!(Cancelled, "stop");
        let (id, first) = recv(b, b"k");
        let (_, second) = recv(b, b"k");
        assert!(b.cancel(id, &cause) && !b.cancel(id, &cause));
        wait(send(a, b"k", vec![1])).unwrap();
        assert_eq!((wait(first), wait(second)), (Err(cause.clone()), Ok(vec![1])));

        wait(send(a, b"step 1/x", vec![2])).unwrap();
        let large = send(a, b"step 1/y", vec![3; LARGE]);
        a.withdraw(b"step 1/", &cause);
        assert_eq!(wait(large), Err(cause));
        let _sent = (send(a, b"step 1/x", vec![4]), send(a, b"last", vec![]));
        wait(recv(b, b"last").1).unwrap();
        assert_eq!(wait(recv(b, b"step 1/x").1), Ok(vec![4]));
    }
}

#[test]
fn what_a_rank_sent_outlives_it_and_the_rest_fails() {
    for [a, b] in pairs() {
        let never = recv(b.mailbox(), b"never").1;
        wait(send(a.mailbox(), b"small", vec![1])).unwrap();
        let large = send(a.mailbox(), b"large", vec![2; LARGE]);
        drop(a);
        assert_eq!(wait(large).unwrap_err().code(), Code::Cancelled);
        assert_eq!(wait(never), Err(status!(Unavailable, "rank 0 has left the group")));
        assert_eq!(wait(recv(b.mailbox(), b"small").1), Ok(vec![1]));
        assert_eq!(wait(recv(b.mailbox(), b"large").1).unwrap_err().code(), Code::Unavailable);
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
            let receive_all = || transfers.iter().map(|&(key, _)| recv(b, &[key]).1).collect::<Vec<_>>();
            let early = receivers_first.then(receive_all);
            let sent: Vec<_> = (0..).zip(&transfers).map(|(index, &(key, len))| send(a, &[key], vec![index; len])).collect();
            for ((index, (_, len)), received) in (0..).zip(&transfers).zip(early.unwrap_or_else(receive_all)) {
                prop_assert!(wait(received) == Ok(vec![index; *len]));
            }
            prop_assert!(sent.into_iter().all(|sent| wait(sent).is_ok()));
        }
    }
}
