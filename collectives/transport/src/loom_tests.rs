//! The shipped flag protocol, with loom's atomics for the words and loom's cells for the slots.

use std::sync::Arc;

use rondel_sync::atomic::{AtomicU64, Ordering};
use rondel_sync::cell::UnsafeCell;
use rondel_sync::{model, thread};

use crate::link::buffers::{BUFFERS, Extent};
use crate::link::flags::{Flags, Word, Words};
use crate::link::{Closed, DEPTH, Want};

#[derive(Default)]
struct Memory {
    words: [[AtomicU64; DEPTH + 4]; 2],
    /// loom reports any two accesses to a cell that the protocol does not order.
    slots: [[UnsafeCell<()>; DEPTH]; 2],
    buffers: [UnsafeCell<()>; BUFFERS],
    /// The buffer that each slot names.
    named: [[std::cell::Cell<usize>; DEPTH]; 2],
    lent: AtomicU64,
}

#[derive(Clone, Default)]
struct Shared(Arc<Memory>);

impl Shared {
    fn word(&self, side: usize, word: Word) -> &AtomicU64 {
        &self.0.words[side][match word {
            Word::Flag(slot) => slot,
            Word::Consumed => DEPTH,
            Word::Asleep => DEPTH + 1,
            Word::Loan => DEPTH + 2,
            Word::Closed => DEPTH + 3,
        }]
    }
}

impl Words for Shared {
    fn load(&self, side: usize, word: Word, order: Ordering) -> u64 {
        self.word(side, word).load(order)
    }

    fn store(&self, side: usize, word: Word, value: u64, order: Ordering) {
        self.word(side, word).store(value, order);
    }

    fn fetch_and(&self, side: usize, word: Word, mask: u64, order: Ordering) -> u64 {
        self.word(side, word).fetch_and(mask, order)
    }

    fn fetch_or(&self, side: usize, word: Word, bits: u64, order: Ordering) -> u64 {
        self.word(side, word).fetch_or(bits, order)
    }
}

fn ends() -> [Flags<Shared>; 2] {
    let shared = Shared::default();
    [0, 1].map(|side| Flags::new(shared.clone(), side, 1))
}

/// `None` if there was no room; otherwise whether the peer is woken.
fn send(end: &mut Flags<Shared>) -> Option<bool> {
    let slot = end.vacant_slot()?;
    end.words.0.slots[end.side][slot].with_mut(|_| ());
    let (Extent { buffer, .. }, _) = end.buffers.take(1).expect("a vacant slot has a buffer");
    end.words.0.buffers[buffer].with_mut(|_| ());
    end.words.0.named[end.side][slot].set(buffer);
    Some(end.publish(0))
}

fn recv(end: &mut Flags<Shared>) -> Option<bool> {
    let (slot, _) = end.next_message().ok()??;
    end.words.0.slots[end.peer()][slot].with(|_| ());
    let buffer = end.words.0.named[end.peer()][slot].get();
    end.words.0.buffers[buffer].with(|_| ());
    Some(end.consume(Some(Extent { buffer, offset: 0, len: 1 })))
}

#[test]
fn a_sleeping_receiver_sees_the_message_or_is_woken() {
    model(|| {
        let [mut a, mut b] = ends();
        let sender = thread::spawn(move || send(&mut a).unwrap());
        b.doze(Want { message: true, room: false });
        let seen = recv(&mut b).is_some();
        assert!(sender.join().unwrap() || seen);
    });
}

#[test]
fn a_sleeping_sender_sees_the_room_or_is_woken() {
    model(|| {
        let [mut a, mut b] = ends();
        while send(&mut a).is_some() {}
        let receiver = thread::spawn(move || recv(&mut b).unwrap());
        a.doze(Want { message: false, room: true });
        let sent = send(&mut a).is_some();
        assert!(receiver.join().unwrap() || sent);
    });
}

#[test]
fn a_sleeper_sees_the_close_or_is_woken() {
    for want in [Want { message: true, room: false }, Want { message: false, room: true }] {
        model(move || {
            let [a, b] = ends();
            let closer = thread::spawn(move || a.close());
            b.doze(want);
            let seen = b.has_peer_closed();
            assert!(closer.join().unwrap() || seen);
        });
    }
}

#[test]
fn a_close_hides_no_message() {
    model(|| {
        let [mut a, mut b] = ends();
        let sender = thread::spawn(move || send(&mut a).map(|_| a.close()));
        assert_ne!(b.next_message(), Err(Closed));
        sender.join().unwrap();
    });
}

#[test]
fn an_acknowledgement_in_a_reply_frees_the_slot() {
    model(|| {
        let [mut a, mut b] = ends();
        while send(&mut a).is_some() {}
        let replier = thread::spawn(move || recv(&mut b).and_then(|_| send(&mut b)));
        if recv(&mut a).is_some() {
            assert!(send(&mut a).is_some());
        }
        replier.join().unwrap();
    });
}

#[test]
fn a_buffer_changes_sides_only_after_its_last_use() {
    model(|| {
        let [mut a, mut b] = ends();
        for end in [&mut a, &mut b] {
            while send(end).is_some() {}
        }
        let turns = |mut end: Flags<Shared>| {
            for _ in 0..2 {
                recv(&mut end).unwrap();
                send(&mut end);
            }
        };
        let other = thread::spawn(move || turns(b));
        turns(a);
        other.join().unwrap();
    });
}

#[test]
fn an_owner_does_not_leave_while_a_thread_writes() {
    model(|| {
        let [owner, writer] = ends();
        owner.lend();
        let writer = thread::spawn(move || {
            if writer.pin() {
                writer.words.0.slots[0][0].with_mut(|_| ());
            }
            writer.unpin();
        });
        if owner.reclaim() {
            owner.words.0.slots[0][0].with_mut(|_| ());
        }
        writer.join().unwrap();
    });
}

#[test]
fn a_process_notices_that_it_read_after_the_loan() {
    model(|| {
        let [owner, reader] = ends();
        owner.lend();
        let reader = thread::spawn(move || {
            let overwritten = reader.words.0.lent.load(Ordering::Relaxed) == 1;
            assert!(!(overwritten && reader.still_lent()));
        });
        owner.reclaim();
        owner.words.0.lent.store(1, Ordering::Relaxed);
        reader.join().unwrap();
    });
}
