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

mod error;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::convert::Infallible;
use std::fmt;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

pub use error::CreateError;
use foldhash::fast::RandomState;
pub use hashbrown::Equivalent;
use hashbrown::HashMap;
pub use rondel_status::{Code, Result, Status};
pub use rondel_sync::Deadline;
use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_sync::thread::{self, ThreadId};
use rondel_sync::{Condvar, Mutex};

/// Shared values by key. See the [crate's documentation](crate).
pub struct RefMap<K, V>(Arc<Shared<K, V>>);

struct Shared<K, V> {
    table: Mutex<Table<K, V>>,
    factory_ended: Condvar,
}

struct Table<K, V> {
    by_key: HashMap<Arc<K>, Value<K, V>, RandomState>,
    /// The key whose factory each sleeping thread waits for.
    waiting: HashMap<ThreadId, Arc<K>, RandomState>,
}

enum Value<K, V> {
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
        let table = Mutex::new(Table { by_key: HashMap::default(), waiting: HashMap::default() });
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
    /// It fails only when a factory asks for its own key, directly or through others.
    pub fn get_or_create(
        &self,
        key: K,
        factory: impl FnOnce(&K) -> V,
    ) -> Result<Handle<K, V>, CreateError<Infallible>> {
        self.try_get_or_create(key, Deadline::NEVER, |key| Ok(factory(key)))
    }

    /// Like [`get_or_create`](Self::get_or_create), for a borrowed key such as a `&str`. That is
    /// copied only if it has no value.
    pub fn get_or_create_borrowed<Q>(
        &self,
        key: &Q,
        factory: impl FnOnce(&K) -> V,
    ) -> Result<Handle<K, V>, CreateError<Infallible>>
    where
        Q: Hash + Equivalent<K> + ToOwned<Owned = K> + ?Sized,
    {
        self.get(key).map_or_else(|| self.get_or_create(key.to_owned(), factory), Ok)
    }

    /// Like [`get_or_create`](Self::get_or_create), for a factory that may fail or be slow.
    ///
    /// When a factory fails or panics, a waiting caller runs its own. `deadline` bounds the wait
    /// for another's.
    pub fn try_get_or_create<E>(
        &self,
        key: K,
        deadline: Deadline,
        factory: impl FnOnce(&K) -> Result<V, E>,
    ) -> Result<Handle<K, V>, CreateError<E>> {
        let key = Arc::new(key);
        let me = thread::current().id();
        let mut table = self.0.table.lock();
        let mut timed_out = false;
        while let Some(value) = table.by_key.get(&key) {
            if let Value::Live(entry) = value {
                return Ok(self.handle(entry));
            }
            if table.leads_to(&key, me) {
                return Err(CreateError::Cycle);
            }
            if timed_out {
                return Err(CreateError::TimedOut);
            }
            table.waiting.insert(me, key.clone());
            (table, timed_out) = self.0.factory_ended.wait(table, deadline);
            table.waiting.remove(&me);
        }
        table.by_key.insert(key.clone(), Value::Creating(me));
        drop(table);

        let mut claim = Claim { shared: &self.0, key: &key, entry: None };
        let entry = Arc::new(Entry {
            value: factory(&key).map_err(CreateError::Factory)?,
            handles: AtomicUsize::new(1),
            key: key.clone(),
        });
        claim.entry = Some(entry.clone());
        Ok(Handle { entry, shared: self.0.clone() })
    }

    /// The live value for `key`, which may be any borrowed form that hashes as `K` does. It does
    /// not wait for a factory.
    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<Handle<K, V>> {
        let table = self.0.table.lock();
        table.by_key.get(&Query(key)).and_then(Value::live).map(|entry| self.handle(entry))
    }

    /// Visits the entries that are live when the call starts.
    pub fn for_each(&self, mut visit: impl FnMut(&K, &Handle<K, V>)) {
        let table = self.0.table.lock();
        let entries = table.by_key.values().filter_map(Value::live);
        let live = Vec::from_iter(entries.map(|entry| self.handle(entry)));
        drop(table);
        for handle in &live {
            visit(Handle::key(handle), handle);
        }
    }

    /// The number of live entries.
    pub fn len(&self) -> usize {
        self.0.table.lock().by_key.values().filter_map(Value::live).count()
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

impl<K: Hash + Eq, V> fmt::Debug for RefMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RefMap").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Compares a borrowed key with the table's shared ones.
#[derive(Hash)]
struct Query<'a, Q: ?Sized>(&'a Q);

impl<K, Q: Equivalent<K> + ?Sized> Equivalent<Arc<K>> for Query<'_, Q> {
    fn equivalent(&self, key: &Arc<K>) -> bool {
        self.0.equivalent(key)
    }
}

impl<K, V> Value<K, V> {
    fn live(&self) -> Option<&Arc<Entry<K, V>>> {
        if let Self::Live(entry) = self { Some(entry) } else { None }
    }
}

impl<K: Hash + Eq, V> Table<K, V> {
    /// Whether the creation of `key` waits for `thread`. The waits form no cycle, since this check
    /// refuses each.
    fn leads_to<'a>(&'a self, mut key: &'a K, thread: ThreadId) -> bool {
        while let Some(Value::Creating(creator)) = self.by_key.get(key) {
            match self.waiting.get(creator) {
                _ if *creator == thread => return true,
                Some(next) => key = next,
                None => break,
            }
        }
        false
    }
}

/// Ends a [`Value::Creating`] however the factory ends.
struct Claim<'a, K: Hash + Eq, V> {
    shared: &'a Shared<K, V>,
    key: &'a Arc<K>,
    entry: Option<Arc<Entry<K, V>>>,
}

impl<K: Hash + Eq, V> Drop for Claim<'_, K, V> {
    fn drop(&mut self) {
        let mut table = self.shared.table.lock();
        match self.entry.take() {
            Some(entry) => table.by_key.insert(self.key.clone(), Value::Live(entry)),
            None => table.by_key.remove(self.key),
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
            // `self.entry` keeps the key and the value until the lock is released.
            table.by_key.remove(&self.entry.key);
        }
    }
}

impl<K: Hash + Eq + fmt::Debug, V: fmt::Debug> fmt::Debug for Handle<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.entry.key).field(&self.entry.value).finish()
    }
}
