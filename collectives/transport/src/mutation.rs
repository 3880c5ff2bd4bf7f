//! Damage to a valid conversation, field by field and message by message, for the properties of
//! each protocol.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

/// What happens to one message. Every field of every protocol is a word.
#[derive(Clone, Debug)]
pub enum Mutation {
    Set(Index, u64),
    Add(Index, i8),
    Truncate(Index),
    Append(Vec<u8>),
    Remove,
    Repeat,
    SwapWith(Index),
}

/// Words at which lengths, ranks and counters go wrong.
pub fn edgy_word() -> impl Strategy<Value = u64> + Clone {
    let near_a_power =
        (0..64u32, -1..=1i64).prop_map(|(bit, by)| (1u64 << bit).wrapping_add_signed(by));
    prop_oneof![0..13u64, near_a_power, u64::MAX - 8..=u64::MAX, any::<u64>()]
}

/// A few mutations, each with the message that it hits.
pub fn mutations() -> impl Strategy<Value = Vec<(Index, Mutation)>> {
    let mutation = prop_oneof![
        6 => (any::<Index>(), edgy_word()).prop_map(|(field, word)| Mutation::Set(field, word)),
        3 => (any::<Index>(), any::<i8>()).prop_map(|(field, by)| Mutation::Add(field, by)),
        1 => any::<Index>().prop_map(Mutation::Truncate),
        1 => vec(any::<u8>(), 1..20).prop_map(Mutation::Append),
        1 => Just(Mutation::Remove),
        1 => Just(Mutation::Repeat),
        1 => any::<Index>().prop_map(Mutation::SwapWith),
    ];
    vec((any::<Index>(), mutation), 0..4)
}

pub fn mutate(mut messages: Vec<Vec<u8>>, mutations: &[(Index, Mutation)]) -> Vec<Vec<u8>> {
    for (target, mutation) in mutations {
        let count @ 1.. = messages.len() else { break };
        let at = target.index(count);
        let len = messages[at].len();
        let mut rewrite = |field: &Index, change: &dyn Fn(u64) -> u64| {
            let words = messages[at].as_chunks_mut().0;
            if !words.is_empty() {
                let word = field.get_mut(words);
                *word = change(u64::from_le_bytes(*word)).to_le_bytes();
            }
        };
        match mutation {
            Mutation::Set(field, word) => rewrite(field, &|_| *word),
            Mutation::Add(field, by) => {
                rewrite(field, &|word| word.wrapping_add_signed((*by).into()));
            }
            Mutation::Truncate(end) => messages[at].truncate(end.index(len + 1)),
            Mutation::Append(bytes) => messages[at].extend(bytes),
            Mutation::Remove => drop(messages.remove(at)),
            Mutation::Repeat => messages.insert(at, messages[at].clone()),
            Mutation::SwapWith(other) => messages.swap(at, other.index(count)),
        }
    }
    messages
}

/// Fails if any thread has asked for more than a transfer's first reservation, whether or not it
/// got it.
#[track_caller]
pub fn assert_no_huge_allocation() {
    let largest = ALLOCATOR.0.load(Relaxed);
    assert!(largest <= 64 << 20, "{largest} bytes were asked for");
}

struct Largest(AtomicUsize);

#[global_allocator]
static ALLOCATOR: Largest = Largest(AtomicUsize::new(0));

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Largest {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
