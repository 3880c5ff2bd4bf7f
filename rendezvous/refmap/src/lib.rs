//! A hash map that owns nothing: an entry lives exactly as long as a [`Handle`] to it does.
//!
//! ```
//! use rondel_refmap::RefMap;
//!
//! let map = RefMap::new();
//! let first = map.get_or_create("ring", |key| format!("the {key}"))?;
//! let second = map.get_or_create("ring", |_| unreachable!("it exists"))?;
//! assert_eq!(*second, "the ring");
//!
//! drop((first, second)); // The last handle destroys the value.
//! assert!(map.is_empty());
//! # Ok::<(), rondel_refmap::Status>(())
//! ```
//!
//! Factories and destructors run outside the map's lock and may use the map. Only the key's `Hash`
//! and `Eq` run under it.
#![forbid(unsafe_code)]

// An entry's count of handles reaches zero only under the table's lock, in the step that also
// removes the entry. So a look-up never meets a dying entry, and no removal can come late and erase
// a newer one.

#[cfg(all(test, rondel_loom))]
mod loom_tests;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::fmt;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashMap;
use rondel_status::ensure;
pub use rondel_status::{Code, Result, Status};
use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_sync::thread::{self, ThreadId};
use rondel_sync::{Condvar, Deadline, Mutex};

/// Shared values by key. See the [crate's documentation](crate).
pub struct RefMap<K, V>(Arc<Shared<K, V>>);

struct Shared<K, V> {
    table: Mutex<Table<K, V>>,
    factory_ended: Condvar,
}

struct Table<K, V> {
    slots: HashMap<Arc<K>, Slot<K, V>>,
    /// The key whose factory each sleeping thread waits for.
    waiting: HashMap<ThreadId, Arc<K>>,
}

enum Slot<K, V> {
    Creating(ThreadId),
    Live(Arc<Entry<K, V>>),
}

struct Entry<K, V> {
    /// Relaxed throughout: the lock orders the last decrement, and `Arc` orders the destructor.
    handles: AtomicUsize,
    key: Arc<K>,
    value: V,
}

impl<K: Hash + Eq, V> Default for RefMap<K, V> {
    fn default() -> Self {
        let table = Mutex::new(Table { slots: HashMap::default(), waiting: HashMap::default() });
        Self(Arc::new(Shared { table, factory_ended: Condvar::new() }))
    }
}

impl<K: Hash + Eq, V> RefMap<K, V> {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// The live value for `key`, or else a new one from `factory`. Racing callers run one factory.
    ///
    /// It fails only with `FailedPrecondition`, when a factory asks for its own key, directly or
    /// through others.
    pub fn get_or_create(&self, key: K, factory: impl FnOnce(&K) -> V) -> Result<Handle<K, V>> {
        self.try_get_or_create(key, Deadline::NEVER, |key| Ok(factory(key)))
    }

    /// Like [`get_or_create`](Self::get_or_create), for a factory that may fail or be slow.
    ///
    /// When a factory fails or panics, a waiting caller runs its own. `deadline` bounds the wait
    /// for another's.
    pub fn try_get_or_create(
        &self,
        key: K,
        deadline: Deadline,
        factory: impl FnOnce(&K) -> Result<V>,
    ) -> Result<Handle<K, V>> {
        let key = Arc::new(key);
        let me = thread::current().id();
        let mut table = self.0.table.lock();
        let mut timed_out = false;
        while let Some(slot) = table.slots.get(&key) {
            if let Slot::Live(entry) = slot {
                return Ok(self.handle(entry));
            }
            ensure!(
                !table.leads_to(&key, me),
                FailedPrecondition,
                "a factory asked for the key that it is creating"
            );
            ensure!(
                !timed_out,
                DeadlineExceeded,
                "another thread's factory for this key is still running"
            );
            table.waiting.insert(me, key.clone());
            (table, timed_out) = self.0.factory_ended.wait(table, deadline);
            table.waiting.remove(&me);
        }
        table.slots.insert(key.clone(), Slot::Creating(me));
        drop(table);

        let mut claim = Claim { shared: &self.0, key: &key, entry: None };
        let entry = Arc::new(Entry {
            value: factory(&key)?,
            handles: AtomicUsize::new(1),
            key: key.clone(),
        });
        claim.entry = Some(entry.clone());
        Ok(Handle { entry, shared: self.0.clone() })
    }

    /// The live value for `key`. It does not wait for a factory.
    pub fn get(&self, key: &K) -> Option<Handle<K, V>> {
        self.0.table.lock().slots.get(key).and_then(Slot::live).map(|entry| self.handle(entry))
    }

    /// Visits the entries that are live when the call starts.
    pub fn for_each(&self, mut visit: impl FnMut(&K, &Handle<K, V>)) {
        let live: Vec<_> = self
            .0
            .table
            .lock()
            .slots
            .values()
            .filter_map(Slot::live)
            .map(|e| self.handle(e))
            .collect();
        for handle in &live {
            visit(Handle::key(handle), handle);
        }
    }

    /// The number of live entries.
    pub fn len(&self) -> usize {
        self.0.table.lock().slots.values().filter_map(Slot::live).count()
    }

    /// Whether no entry is live.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The caller holds the lock.
    fn handle(&self, entry: &Arc<Entry<K, V>>) -> Handle<K, V> {
        entry.handles.fetch_add(1, Relaxed);
        Handle { entry: entry.clone(), shared: self.0.clone() }
    }
}

impl<K, V> Slot<K, V> {
    fn live(&self) -> Option<&Arc<Entry<K, V>>> {
        if let Self::Live(entry) = self { Some(entry) } else { None }
    }
}

impl<K: Hash + Eq, V> Table<K, V> {
    /// Whether the creation of `key` waits for `thread`. The waits form no cycle, since this check
    /// refuses each.
    fn leads_to<'a>(&'a self, mut key: &'a K, thread: ThreadId) -> bool {
        while let Some(Slot::Creating(creator)) = self.slots.get(key) {
            match self.waiting.get(creator) {
                _ if *creator == thread => return true,
                Some(next) => key = next,
                None => break,
            }
        }
        false
    }
}

/// Ends a [`Slot::Creating`] however the factory ends.
struct Claim<'a, K: Hash + Eq, V> {
    shared: &'a Shared<K, V>,
    key: &'a Arc<K>,
    entry: Option<Arc<Entry<K, V>>>,
}

impl<K: Hash + Eq, V> Drop for Claim<'_, K, V> {
    fn drop(&mut self) {
        let mut table = self.shared.table.lock();
        match self.entry.take() {
            Some(entry) => table.slots.insert(self.key.clone(), Slot::Live(entry)),
            None => table.slots.remove(self.key),
        };
        drop(table);
        self.shared.factory_ended.notify_all();
    }
}

/// Shared ownership of a value in a [`RefMap`]. It may outlive the map.
pub struct Handle<K: Hash + Eq, V> {
    entry: Arc<Entry<K, V>>,
    shared: Arc<Shared<K, V>>,
}

impl<K: Hash + Eq, V> Handle<K, V> {
    /// The key of the value.
    pub fn key(this: &Self) -> &K {
        &this.entry.key
    }

    /// Whether both are handles to the same object.
    pub fn ptr_eq(this: &Self, other: &Self) -> bool {
        Arc::ptr_eq(&this.entry, &other.entry)
    }
}

impl<K: Hash + Eq, V> Deref for Handle<K, V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.entry.value
    }
}

impl<K: Hash + Eq, V> Clone for Handle<K, V> {
    fn clone(&self) -> Self {
        self.entry.handles.fetch_add(1, Relaxed);
        Self { entry: self.entry.clone(), shared: self.shared.clone() }
    }
}

impl<K: Hash + Eq, V> Drop for Handle<K, V> {
    fn drop(&mut self) {
        let handles = &self.entry.handles;
        if handles.fetch_update(Relaxed, Relaxed, |count| (count > 1).then(|| count - 1)).is_ok() {
            return;
        }
        let mut table = self.shared.table.lock();
        if handles.fetch_sub(1, Relaxed) == 1 {
            table.slots.remove(&self.entry.key); // `self.entry` keeps key and value until the lock is released.
        }
    }
}

impl<K: Hash + Eq + fmt::Debug, V: fmt::Debug> fmt::Debug for Handle<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.entry.key).field(&self.entry.value).finish()
    }
}
