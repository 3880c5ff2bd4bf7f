//! What must hold in every run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rondel_status::{Result, Status};

use super::program::Stage;
use super::schedule::{HEARTBEAT_TIMEOUT, Mishap};
use super::world::{Process, World, index};
use crate::{Fault, GroupId, Membership, View};

#[derive(Default)]
pub struct Judge {
    /// The processes that a mishap has touched, or that have given up. All others are *healthy*.
    pub troubled: BTreeSet<usize>,
    /// The group that has replaced each.
    successors: BTreeMap<GroupId, View>,
    views: BTreeMap<GroupId, View>,
}

impl World {
    fn view(&self, at: usize, group: GroupId) -> Option<&View> {
        let own = self.processes[at].program.view().filter(|view| view.id == group);
        own.or(self.judge.views.get(&group))
    }

    fn has_only_deaths_and_joins(&self) -> bool {
        self.schedule.mishaps.iter().all(|(_, it)| matches!(it, Mishap::Kill(_) | Mishap::Join))
    }

    /// A healthy rank is never blamed.
    pub fn check_blame(&self, at: usize, group: GroupId, cause: &Status) {
        if let Some(culprit) = Fault::of(cause).and_then(Fault::culprit) {
            let view = self.view(at, group).expect("it has been decided");
            let culprit = index(view.members[culprit].id);
            assert!(self.judge.troubled.contains(&culprit), "{at} blames {culprit}: {cause}");
        }
    }

    pub fn check_outcome(&mut self, at: usize, group: GroupId, outcome: &Result<Membership>) {
        match outcome {
            Ok(Membership { view: next, .. }) => self.check_successor(at, group, next),
            Err(cause) => {
                assert!(!self.has_only_deaths_and_joins(), "{at} cannot go on: {cause}");
                let view = self.view(at, group).expect("it has been decided");
                let is_troubled = |member: usize| self.judge.troubled.contains(&member);
                let troubled = view.members.iter().filter(|it| is_troubled(index(it.id))).count();
                assert!(
                    is_troubled(at) || 2 * troubled >= view.size(),
                    "{at} is among a healthy majority, but: {cause}"
                );
                self.judge.troubled.insert(at);
            }
        }
    }

    /// All who go on agree, so that there is never a second living group. Survivors keep their order
    /// and come first, and no healthy one is left out.
    fn check_successor(&mut self, at: usize, group: GroupId, next: &View) {
        let old = self.view(at, group).expect("it has been decided").clone();
        if let Some(first) = self.judge.successors.get(&group).filter(|&first| first != next) {
            // Nobody can know of a decision once all who took it have gone.
            let mut deciders = first.members.iter().filter(|it| old.rank_of(it.id).is_some());
            assert!(
                deciders.all(|member| self.processes[index(member.id)].is_dead),
                "{at} goes on in {next:?}, and others in {first:?}"
            );
        }
        self.judge.successors.insert(group, next.clone());
        self.judge.views.insert(next.id, next.clone());

        let old_ranks = next.members.iter().map(|it| old.rank_of(it.id).unwrap_or(usize::MAX));
        assert!(old_ranks.is_sorted() && old.rank_of(next.members[0].id).is_some(), "{next:?}");
        for member in old.members.iter().filter(|member| next.rank_of(member.id).is_none()) {
            let left_out = index(member.id);
            assert!(self.judge.troubled.contains(&left_out), "{left_out} was left out of {next:?}");
        }
    }

    /// Every wait ends.
    pub fn check_wait(&self, at: usize) {
        let program = &self.processes[at].program;
        let limit = match program.stage {
            Stage::Failing => Duration::from_secs(2),
            Stage::Regrouping if self.has_only_deaths_and_joins() => Duration::from_millis(1500),
            Stage::Regrouping => 4 * self.schedule.timeout + Duration::from_secs(12),
            _ => return,
        };
        assert!(program.waited < limit, "{at} has been {:?} for {limit:?}", program.stage);
    }

    /// Whether all that could have come to light has, and every process that runs is at work or out.
    pub fn has_settled(&self) -> bool {
        let Some(calm) = self.now.checked_sub(self.calm_from) else { return false };
        let is_anybody_a_member = !self.members().is_empty();
        let has_settled = |process: &Process| match process.program.stage {
            _ if !process.is_running() || process.program.stalls > 0 => true,
            Stage::Seeking | Stage::Applying => {
                !is_anybody_a_member || !self.has_only_deaths_and_joins()
            }
            Stage::Computing | Stage::Calling => {
                let mut members =
                    process.program.view().into_iter().flat_map(|it| it.members.iter());
                process.program.healthy_at > Some(self.calm_from)
                    && members.all(|member| self.processes[index(member.id)].is_running())
            }
            Stage::Failing | Stage::Regrouping | Stage::Out => false,
        };
        let unsettled = self.processes.iter().position(|process| !has_settled(process));
        assert!(
            unsettled.is_none() || calm < 20 * self.schedule.timeout + Duration::from_secs(60),
            "{unsettled:?} never settles"
        );
        unsettled.is_none()
            && (self.has_only_deaths_and_joins() || calm > HEARTBEAT_TIMEOUT * 5 / 4)
    }

    fn members(&self) -> Vec<usize> {
        let is_member = |it: &Process| it.is_running() && it.program.view().is_some();
        (0..self.processes.len()).filter(|&at| is_member(&self.processes[at])).collect()
    }

    /// After mere deaths and joins, all that live are in one group.
    pub fn check_ending(&self) {
        let members = self.members();
        if self.has_only_deaths_and_joins() && !members.is_empty() {
            let mut groups = self.living_groups();
            groups.iter_mut().for_each(|group| group.sort_unstable());
            assert_eq!(groups, [members]);
        }
    }
}
