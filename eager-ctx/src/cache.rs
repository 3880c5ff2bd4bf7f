//! Finds what has been prepared for an op.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use rondel_status::Result;
use rondel_sync::Mutex;

use crate::dispatch::{Form, Prepared};

/// Beyond this many stateless entries, they are dropped, in case a program's attributes never
/// repeat. Stateful ones stay.
const MAX_CACHED: usize = 1 << 14;

const SEATS: usize = 512;

pub(crate) struct Cache {
    /// An entry keeps the seat that its hash picks, if it comes first. It is then found with no
    /// lock and no count.
    seats: Box<[OnceLock<Arc<Prepared>>; SEATS]>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    by_hash: HashMap<u64, Vec<Arc<Prepared>>>,
    stateless: usize,
}

impl Cache {
    pub fn new() -> Self {
        Self { seats: Box::new([const { OnceLock::new() }; SEATS]), entries: Mutex::default() }
    }

    #[inline(always)]
    pub fn get_or_prepare(
        &self,
        form: Form<'_>,
        prepare: impl FnOnce() -> Result<Prepared>,
    ) -> Result<Cow<'_, Arc<Prepared>>> {
        let hash = form.hash();
        let seat = &self.seats[hash as usize % SEATS];
        if let Some(seated) = seat.get()
            && seated.serves(form)
        {
            return Ok(Cow::Borrowed(seated));
        }
        let found = self.look_up(hash, form, prepare)?;
        seat.get_or_init(|| found.clone());
        Ok(Cow::Owned(found))
    }

    #[inline(never)]
    fn look_up(
        &self,
        hash: u64,
        form: Form<'_>,
        prepare: impl FnOnce() -> Result<Prepared>,
    ) -> Result<Arc<Prepared>> {
        let find = |entries: &Entries| {
            entries.by_hash.get(&hash)?.iter().find(|prepared| prepared.serves(form)).cloned()
        };
        if let Some(known) = find(&self.entries.lock()) {
            return Ok(known);
        }
        let ours = Arc::new(prepare()?);
        let mut evicted = Vec::new();
        let mut entries = self.entries.lock();
        if let Some(known) = find(&entries) {
            return Ok(known); // Another thread was faster, and a stateful kernel must stay the only one.
        }
        if entries.stateless >= MAX_CACHED {
            entries.by_hash.retain(|_, bucket| {
                evicted.extend(bucket.extract_if(.., |prepared| !prepared.is_stateful()));
                !bucket.is_empty()
            });
            entries.stateless = 0;
        }
        entries.by_hash.entry(hash).or_default().push(ours.clone());
        entries.stateless += usize::from(!ours.is_stateful());
        Ok(ours)
    }

    pub fn len(&self) -> usize {
        self.entries.lock().by_hash.values().map(Vec::len).sum()
    }
}
