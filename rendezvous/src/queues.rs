//! A queue for each key.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::Key;

/// A key's entry goes with its last element.
pub struct Queues<T>(HashMap<Key, Queue<T>>);

/// Nearly all queues hold one element, which needs no allocation.
struct Queue<T> {
    first: T,
    rest: VecDeque<T>,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Queues<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    pub fn push(&mut self, key: &Key, element: T) {
        match self.0.entry(key.clone()) {
            Entry::Occupied(queue) => queue.into_mut().rest.push_back(element),
            Entry::Vacant(vacant) => {
                vacant.insert(Queue { first: element, rest: VecDeque::new() });
            }
        }
    }

    pub fn pop(&mut self, key: &Key) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let (key, Queue { first, mut rest }) = self.0.remove_entry(key)?;
        if let Some(second) = rest.pop_front() {
            self.0.insert(key, Queue { first: second, rest });
        }
        Some(first)
    }

    pub fn remove(&mut self, key: &Key, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let Queue { first, rest } = self.0.get_mut(key)?;
        if is_wanted(first) { self.pop(key) } else { rest.remove(rest.iter().position(is_wanted)?) }
    }

    pub fn into_elements(self) -> impl Iterator<Item = T> {
        self.0.into_values().flat_map(|queue| std::iter::once(queue.first).chain(queue.rest))
    }
}
