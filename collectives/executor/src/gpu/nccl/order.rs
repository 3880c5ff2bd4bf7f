//! One order for collectives among any sets of processes, without a coordinator: Skeen's algorithm.
//!
//! Each process of a collective proposes a time from its own logical clock, and the latest proposal
//! counts. A process starts a collective once that is known, and none that is still open could come
//! before it.

/// Equal times are told apart by the process that proposed them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    pub time: u64,
    pub process: u64,
}

/// One process's collectives that have not started.
pub struct Order<T> {
    clock: u64,
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    /// This process's proposal, which names the entry.
    own_time: u64,
    /// The latest proposal so far.
    stamp: Stamp,
    missing_proposals: usize,
    item: T,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self { clock: 0, entries: Vec::new() }
    }
}

impl<T> Order<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds an item that `others` processes have too, and returns the proposal that they must get.
    pub fn propose(&mut self, process: u64, others: usize, item: T) -> Stamp {
        self.clock += 1;
        let stamp = Stamp { time: self.clock, process };
        self.entries.push(Entry { own_time: self.clock, stamp, missing_proposals: others, item });
        stamp
    }

    /// Counts another process's proposal for the item that this one proposed at `own_time`.
    pub fn hear(&mut self, own_time: u64, theirs: Stamp) -> Option<&mut T> {
        self.clock = self.clock.max(theirs.time);
        let entry = self.entries.iter_mut().find(|entry| entry.own_time == own_time)?;
        entry.stamp = entry.stamp.max(theirs);
        entry.missing_proposals -= 1;
        Some(&mut entry.item)
    }

    /// The item whose turn it is.
    pub fn pop(&mut self) -> Option<T> {
        let first = (0..self.entries.len()).min_by_key(|&index| self.entries[index].stamp)?;
        (self.entries[first].missing_proposals == 0).then(|| self.entries.remove(first).item)
    }

    /// Takes an item out of its turn.
    pub fn withdraw(&mut self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let index = self.entries.iter().position(|entry| is_wanted(&entry.item))?;
        Some(self.entries.remove(index).item)
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::sample::{Index, subsequence};

    use super::*;

    #[derive(Clone, Copy)]
    struct Event {
        process: usize,
        collective: usize,
        /// The proposal that the process hears. Without one, it makes its own.
        heard: Option<Stamp>,
    }

    proptest! {
        #[test]
        fn all_processes_follow_one_order_whenever_proposals_arrive(
            members in prop::collection::vec(subsequence(vec![0, 1, 2, 3], 1..=4), 1..8),
            choices in prop::collection::vec(any::<Index>(), 128),
        ) {
            let mut events = Vec::new();
            for (collective, processes) in members.iter().enumerate() {
                let arrival = |&process| Event { process, collective, heard: None };
                events.extend(processes.iter().map(arrival));
            }
            let arrivals = events.len();
            let mut orders = [(); 4].map(|()| Order::default());
            let mut proposals = HashMap::<_, Stamp>::new();
            let mut started = [(); 4].map(|()| Vec::new());
            for choice in choices {
                let is_possible = |event: &Event| {
                    event.heard.is_none() || proposals.contains_key(&(event.process, event.collective))
                };
                let possible = Vec::from_iter((0..events.len()).filter(|&at| is_possible(&events[at])));
                if possible.is_empty() {
                    break;
                }
                let Event { process, collective, heard } = events.remove(*choice.get(&possible));
                if let Some(stamp) = heard {
                    orders[process].hear(proposals[&(process, collective)].time, stamp);
                } else {
                    let others = members[collective].iter().filter(|&&other| other != process);
                    let own = orders[process].propose(process as u64, others.clone().count(), collective);
                    proposals.insert((process, collective), own);
                    events.extend(others.map(|&process| Event { process, collective, heard: Some(own) }));
                }
                started[process].extend(std::iter::from_fn(|| orders[process].pop()));
            }
            prop_assert_eq!(started.concat().len(), arrivals);
            let latest = |&collective: &usize| {
                members[collective].iter().map(|&process| proposals[&(process, collective)]).max()
            };
            for sequence in started {
                prop_assert!(sequence.is_sorted_by_key(latest));
            }
        }
    }
}
