//! Which devices make up each group of collectives. A device joins a group with its first call, for
//! good.

use foldhash::HashMap;
use rondel_device::Done;
use rondel_status::{Result, Status, status};
use rondel_sync::Mutex;

#[derive(Default)]
pub struct Groups(Mutex<State>);

#[derive(Default)]
struct State {
    groups: HashMap<i64, Group>,
    failure: Option<Status>,
}

#[derive(Default)]
struct Group {
    /// Each device, with the size that it gave.
    members: Vec<(String, u64)>,
    waiters: Vec<Done<Vec<String>>>,
}

impl Group {
    /// The members once all have come, or why they make no group.
    fn outcome(&self) -> Option<Result<Vec<String>>> {
        let (first, size) = self.members.first()?;
        if let Some((other, theirs)) = self.members.iter().find(|member| member.1 != *size) {
            return Some(Err(status!(
                InvalidArgument,
                "{other} says that it has {theirs} members, but {first} said {size}"
            )));
        }
        let names = self.members.iter().map(|member| member.0.clone());
        (self.members.len() as u64 >= *size).then(|| Ok(names.take(*size as usize).collect()))
    }
}

impl Groups {
    pub fn add(&self, key: i64, size: u64, device: String) {
        let mut state = self.0.lock();
        let group = state.groups.entry(key).or_default();
        let member = (device, size);
        if !group.members.contains(&member) {
            group.members.push(member);
        }
        let Some(outcome) = group.outcome() else { return };
        let waiters = std::mem::take(&mut group.waiters);
        drop(state);
        for done in waiters {
            done(outcome.clone());
        }
    }

    /// Gives the names of a group's members, once it is full.
    pub fn when_full(&self, key: i64, done: Done<Vec<String>>) {
        let mut state = self.0.lock();
        let failure = state.failure.clone();
        let group = state.groups.entry(key).or_default();
        let Some(outcome) = failure.map(Err).or_else(|| group.outcome()) else {
            return group.waiters.push(done);
        };
        drop(state);
        done(outcome);
    }

    pub fn fail(&self, cause: &Status) {
        let mut state = self.0.lock();
        let cause = state.failure.get_or_insert_with(|| cause.clone()).clone();
        let groups = std::mem::take(&mut state.groups);
        drop(state);
        for done in groups.into_values().flat_map(|group| group.waiters) {
            done(Err(cause.clone()));
        }
    }
}
