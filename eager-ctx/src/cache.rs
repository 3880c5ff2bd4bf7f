//! Finds what has been prepared for a call, with no lock and no reference count.
//!
//! It is a hash table whose chains only grow: each link is set once. Two threads that miss together
//! both prepare the call, and race to set the link at the end of its chain. The loser finds the
//! winner's entry there and drops its own, so a kernel with state is the only one for its key.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rondel_status::Result;

use crate::key::{Key, KeyRef};
use crate::prepared::Prepared;

const CHAINS: usize = 1 << 10;

/// A program's attributes may never repeat. So beyond this many entries, a call that has attributes
/// and no state is prepared each time.
const MAX_ENTRIES: usize = 1 << 13;

type Link = OnceLock<Box<Entry>>;

struct Entry {
    key: Key,
    prepared: Arc<Prepared>,
    next: Link,
}

pub(crate) struct Cache {
    chains: Box<[Link; CHAINS]>,
    len: AtomicUsize,
}

impl Cache {
    pub fn new() -> Self {
        Self { chains: Box::new([const { Link::new() }; CHAINS]), len: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn get_or_prepare(
        &self,
        key: KeyRef<'_>,
        prepare: impl FnOnce() -> Result<Prepared>,
    ) -> Result<Cow<'_, Arc<Prepared>>> {
        let mut link = &self.chains[key.hash() as usize % CHAINS];
        while let Some(entry) = link.get() {
            if key.equals(&entry.key) {
                return Ok(Cow::Borrowed(&entry.prepared));
            }
            link = &entry.next;
        }
        self.append(link, key, prepare)
    }

    #[cold]
    fn append<'a>(
        &'a self,
        mut link: &'a Link,
        key: KeyRef<'_>,
        prepare: impl FnOnce() -> Result<Prepared>,
    ) -> Result<Cow<'a, Arc<Prepared>>> {
        let prepared = Arc::new(prepare()?);
        if self.len() >= MAX_ENTRIES && !key.attrs.is_empty() && !prepared.is_stateful() {
            return Ok(Cow::Owned(prepared));
        }
        loop {
            let entry = link.get_or_init(|| {
                self.len.fetch_add(1, Relaxed);
                let prepared = prepared.clone();
                Box::new(Entry { key: key.into_owned(), prepared, next: Link::new() })
            });
            // A key with a NaN does not equal itself.
            if Arc::ptr_eq(&entry.prepared, &prepared) || key.equals(&entry.key) {
                return Ok(Cow::Borrowed(&entry.prepared));
            }
            link = &entry.next;
        }
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }
}

impl Drop for Cache {
    /// A long chain would overflow the stack if each entry dropped the next.
    fn drop(&mut self) {
        for chain in self.chains.iter_mut() {
            let mut next = chain.take();
            while let Some(mut entry) = next {
                next = entry.next.take();
            }
        }
    }
}
