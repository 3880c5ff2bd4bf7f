//! What goes wrong in a run, and when.

use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Schedule {
    pub size: usize,
    /// The limit on a call, and the patience of a regroup.
    pub timeout: Duration,
    pub mishaps: Vec<(When, Mishap)>,
    /// Draws the network's delays, and the programs' pace.
    pub seed: u64,
}

/// When a mishap follows the one before it.
#[derive(Clone, Copy, Debug)]
pub enum When {
    After(Duration),
    /// Once this many notices of elections have arrived, so that it strikes in the middle of one.
    InElection(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    /// This process, modulo their number.
    Any(usize),
    /// The first that still runs, which leads.
    First,
    /// The one that has got the latest notice of an election.
    Latest,
}

/// One whose duration is `None` lasts for ever.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Kill(Victim),
    /// The whole process stops.
    Pause(Victim, Option<Duration>),
    /// Its program makes no call, while its heartbeats go on.
    Stall(Victim, Option<Duration>),
    /// Nothing gets through in one direction.
    Cut {
        from: Victim,
        to: Victim,
        lasts: Option<Duration>,
    },
    /// Nothing gets from a run of processes to the others.
    Split {
        first: usize,
        count: usize,
        is_two_way: bool,
        lasts: Option<Duration>,
    },
    /// A connection ends although both processes live, and loses what it held.
    Reset(Victim, Victim),
    Join,
}

fn duration() -> impl Strategy<Value = Duration> {
    let timeout = HEARTBEAT_TIMEOUT.as_millis() as u64;
    prop_oneof![0..10u64, 0..600u64, timeout - 500..timeout + 500, 0..3 * timeout]
        .prop_map(Duration::from_millis)
}

fn victim() -> impl Strategy<Value = Victim> {
    prop_oneof![3 => (0..64usize).prop_map(Victim::Any), 1 => Just(Victim::First), 1 => Just(Victim::Latest)]
}

fn mishap() -> impl Strategy<Value = Mishap> {
    let lasts = || option::weighted(0.75, duration());
    prop_oneof![
        4 => victim().prop_map(Mishap::Kill),
        2 => (victim(), lasts()).prop_map(|(victim, lasts)| Mishap::Pause(victim, lasts)),
        1 => (victim(), lasts()).prop_map(|(victim, lasts)| Mishap::Stall(victim, lasts)),
        2 => (victim(), victim(), lasts()).prop_map(|(from, to, lasts)| Mishap::Cut { from, to, lasts }),
        2 => (0..64usize, 0..64usize, any::<bool>(), lasts()).prop_map(
            |(first, count, is_two_way, lasts)| Mishap::Split { first, count, is_two_way, lasts }
        ),
        1 => (victim(), victim()).prop_map(|(one, other)| Mishap::Reset(one, other)),
        2 => Just(Mishap::Join),
    ]
}

/// Most are small, since those find most faults in the least time.
pub fn schedules() -> impl Strategy<Value = Schedule> {
    let size = prop_oneof![45 => 2..=8usize, 4 => 9..=20usize, 1 => 21..=64usize];
    let timeout = prop_oneof![Just(HEARTBEAT_TIMEOUT / 2), Just(HEARTBEAT_TIMEOUT * 3)];
    let when =
        || prop_oneof![duration().prop_map(When::After), (0..16usize).prop_map(When::InElection)];
    let deaths = prop_oneof![3 => victim().prop_map(Mishap::Kill), 1 => Just(Mishap::Join)];
    let mishaps =
        prop_oneof![4 => vec((when(), mishap()), 1..8), 1 => vec((when(), deaths), 1..12)];
    (size, timeout, mishaps, any::<u64>()).prop_map(|(size, timeout, mishaps, seed)| Schedule {
        size,
        timeout,
        mishaps,
        seed,
    })
}
