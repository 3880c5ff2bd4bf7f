//! The shipped machine on every process of a simulated job, under a schedule of mishaps.
//!
//! A run depends only on its [`Schedule`], which a failure prints. `PROPTEST_RNG_SEED` draws the
//! same schedules again.
//!
//! | File | Job |
//! |---|---|
//! | `schedule` | What goes wrong, and when |
//! | `world` | The processes, and the order in which things happen to them |
//! | `network` | Connections that behave as TCP's do |
//! | `program` | What each process runs: calls, and a regroup after each failure |
//! | `judge` | What must hold throughout |

mod judge;
mod network;
mod program;
mod schedule;
mod world;

use std::time::Duration;

use proptest::prelude::*;

use self::schedule::{Mishap, Schedule, Victim, When, schedules};
use self::world::World;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn every_schedule_keeps_the_promises(schedule in schedules()) {
        World::run(&schedule);
    }
}

/// The founders' ranks in each group that is left, after mishaps that all happen at once.
fn groups_after(size: usize, mishaps: impl IntoIterator<Item = Mishap>) -> Vec<Vec<usize>> {
    let mishaps = mishaps.into_iter().map(|mishap| (When::After(Duration::ZERO), mishap)).collect();
    let schedule = Schedule { size, timeout: Duration::from_secs(20), mishaps, seed: 1 };
    World::run(&schedule).living_groups()
}

fn kill(rank: usize) -> Mishap {
    Mishap::Kill(Victim::Any(rank))
}

fn stop(rank: usize) -> Mishap {
    Mishap::Pause(Victim::Any(rank), None)
}

#[test]
fn the_last_of_many_goes_on() {
    assert_eq!(groups_after(64, (0..64).filter(|&rank| rank != 40).map(kill)), [[40]]);
}

#[test]
fn the_silent_count_against_a_majority_and_the_dead_do_not() {
    assert_eq!(groups_after(5, [kill(0), kill(1), stop(3)]), [[2, 4]]);
    assert!(groups_after(5, [kill(0), stop(1), stop(3)]).is_empty());
}

#[test]
fn only_the_larger_side_of_a_cut_goes_on() {
    let split = |count| Mishap::Split { first: 0, count, is_two_way: true, lasts: None };
    assert_eq!(groups_after(7, [split(3)]), [[3, 4, 5, 6]]);
    assert!(groups_after(6, [split(3)]).is_empty());
}

#[test]
fn one_end_of_a_cut_link_is_left_out_although_both_reach_the_leader() {
    let cut = |from, to| Mishap::Cut { from: Victim::Any(from), to: Victim::Any(to), lasts: None };
    assert_eq!(groups_after(4, [cut(2, 3), cut(3, 2)]), [[0, 1, 2]]);
}

#[test]
fn newcomers_come_after_the_survivors() {
    assert_eq!(groups_after(3, [kill(0), Mishap::Join]), [[1, 2, 3]]);
}

#[test]
fn a_minority_does_not_become_a_majority_by_deaths_on_the_other_side() {
    let seconds = Duration::from_secs;
    let now = When::After(Duration::ZERO);
    let [first, second, third, fourth, fifth] = [0, 1, 2, 3, 4].map(Victim::Any);
    // The last two are busy and cut off while the others go on. Later they reach only the dead.
    let mut mishaps =
        Vec::from([fourth, fifth].map(|it| (now, Mishap::Stall(it, Some(seconds(20))))));
    for (near, lasts) in [(first, Some(seconds(15))), (second, Some(seconds(15))), (third, None)] {
        for far in [fourth, fifth] {
            mishaps
                .push((When::After(seconds(1) / 10), Mishap::Cut { from: near, to: far, lasts }));
            mishaps.push((now, Mishap::Cut { from: far, to: near, lasts }));
        }
    }
    mishaps.extend([(When::After(seconds(10)), Mishap::Kill(first)), (now, Mishap::Kill(second))]);
    for (dead, far) in [(first, fourth), (first, fifth), (second, fourth), (second, fifth)] {
        mishaps.push((now, Mishap::Reset(dead, far)));
    }
    let schedule = Schedule { size: 5, timeout: seconds(20), mishaps, seed: 1 };
    assert_eq!(World::run(&schedule).living_groups(), [[2]]);
}
