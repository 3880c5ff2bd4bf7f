//! Where the parts of one step's collectives meet their receivers, with no I/O.

use std::mem::discriminant;

use foldhash::HashMap;
use rondel_collective_executor::{Key, Signature};
use rondel_device::Done;
use rondel_status::Status;
use rondel_sync::Mutex;
use rondel_tensor::Tensor;

/// What one process sends another for a collective.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Part {
    /// What the sender was asked for, in the part that opens a collective.
    pub signature: Option<Signature>,
    pub tensors: Vec<Tensor>,
}

/// A part's sender, and its name. Those with equal addresses are matched in order.
pub type Address = (usize, String);

/// Values of type `T` and their receivers, by collective and by an address of type `A`.
pub struct Parts<A, T>(Mutex<State<A, T>>);

impl<A, T> Default for Parts<A, T> {
    fn default() -> Self {
        Self(Mutex::new(State { collectives: HashMap::default(), failure: None }))
    }
}

struct State<A, T> {
    /// Each is here while it holds a part, a receiver or a failure.
    collectives: HashMap<Key, Collective<A, T>>,
    failure: Option<Status>,
}

struct Collective<A, T> {
    halves: Vec<(A, Half<T>)>,
    failure: Option<Status>,
}

impl<A, T> Default for Collective<A, T> {
    fn default() -> Self {
        Self { halves: Vec::new(), failure: None }
    }
}

enum Half<T> {
    Arrived(T),
    Awaited(Done<T>),
}

impl<T> Half<T> {
    fn fail(self, cause: &Status) {
        if let Self::Awaited(done) = self {
            done(Err(cause.clone()));
        }
    }
}

impl<A: PartialEq, T> Parts<A, T> {
    pub fn deliver(&self, key: Key, address: A, part: T) {
        self.meet(key, address, Half::Arrived(part));
    }

    pub fn receive(&self, key: Key, address: A, done: Done<T>) {
        self.meet(key, address, Half::Awaited(done));
    }

    fn meet(&self, key: Key, address: A, half: Half<T>) {
        let mut state = self.0.lock();
        let State { collectives, failure } = &mut *state;
        let Collective { halves, failure: own } = collectives.entry(key).or_default();
        if let Some(cause) = own.clone().or_else(|| failure.clone()) {
            drop(state);
            return half.fail(&cause);
        }
        let is_other = |(at, other): &(A, Half<T>)| {
            *at == address && discriminant(other) != discriminant(&half)
        };
        let Some(index) = halves.iter().position(is_other) else {
            return halves.push((address, half));
        };
        let (_, other) = halves.remove(index);
        if halves.is_empty() {
            collectives.remove(&key);
        }
        drop(state);
        if let (Half::Arrived(part), Half::Awaited(done))
        | (Half::Awaited(done), Half::Arrived(part)) = (half, other)
        {
            done(Ok(part));
        }
    }

    /// Fails one collective's receivers, waiting and later ones. If this is its first failure,
    /// `tell` runs before them.
    pub fn abort(&self, key: Key, cause: &Status, tell: impl FnOnce()) {
        let mut state = self.0.lock();
        let has_failed = state.failure.is_some();
        let collective = state.collectives.entry(key).or_default();
        if has_failed || collective.failure.is_some() {
            return;
        }
        collective.failure = Some(cause.clone());
        let halves = std::mem::take(&mut collective.halves);
        drop(state);
        tell();
        for (_, half) in halves {
            half.fail(cause);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().collectives.is_empty()
    }

    /// Fails every collective.
    pub fn fail(&self, cause: &Status) {
        let mut state = self.0.lock();
        state.failure = Some(cause.clone());
        let collectives = std::mem::take(&mut state.collectives);
        drop(state);
        for (_, half) in collectives.into_values().flat_map(|collective| collective.halves) {
            half.fail(cause);
        }
    }
}
