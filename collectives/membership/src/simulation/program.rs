//! What each process runs: calls, and a regroup after each failure or when somebody waits.
//!
//! A call completes once all members have entered it, and until then each rank waits for the one
//! before it on a ring.

use std::time::Duration;

use rondel_status::Result;

use super::world::{World, index, member};
use crate::{Departure, Event, Membership, Time, View};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It is a newcomer, and looks for a sponsor.
    #[default]
    Seeking,
    Applying,
    Computing,
    Calling,
    /// Its call cannot go on, and it waits to hear why.
    Failing,
    Regrouping,
    /// Its regroup has failed.
    Out,
}

#[derive(Default)]
pub struct Program {
    pub stage: Stage,
    /// How long its process has run in this stage.
    pub waited: Duration,
    /// How many stalls it is in.
    pub stalls: usize,
    /// When its latest completed call began.
    pub healthy_at: Option<Time>,
    call_began: Time,
    membership: Option<Membership>,
    has_failed: bool,
    outcome: Option<Result<Membership>>,
}

impl Program {
    pub fn join(&mut self, membership: Membership) {
        self.membership = Some(membership);
        self.begin(Stage::Computing);
    }

    pub fn view(&self) -> Option<&View> {
        self.membership.as_ref().map(|membership| &membership.view)
    }

    fn begin(&mut self, stage: Stage) {
        self.stage = stage;
        self.waited = Duration::ZERO;
    }
}

impl World {
    pub fn tell_program(&mut self, at: usize, event: Event) {
        match event {
            Event::Failed(group, cause) => {
                self.check_blame(at, group, &cause);
                self.processes[at].program.has_failed = true;
            }
            Event::Regrouped(group, outcome) => {
                self.check_outcome(at, group, &outcome);
                let program = &mut self.processes[at].program;
                program.has_failed = outcome.is_err();
                program.outcome = Some(outcome);
            }
            Event::Admitted(membership) => {
                self.processes[at].program.outcome = Some(Ok(membership))
            }
            Event::Dismissed => {
                // As a real newcomer does, it starts again under a new name.
                self.judge.troubled.insert(at);
                self.processes[at].program.begin(Stage::Out);
                self.spawn();
            }
            _ => {}
        }
    }

    /// Takes the program's next step. `pace` is the time until the one after.
    pub fn take_turn(&mut self, at: usize, pace: Duration) {
        let program = &mut self.processes[at].program;
        program.waited += pace;
        match program.stage {
            Stage::Seeking => self.apply(at),
            Stage::Applying | Stage::Regrouping => match program.outcome.take() {
                Some(Ok(membership)) => program.join(membership),
                Some(Err(_)) => program.begin(Stage::Out),
                None => {}
            },
            Stage::Computing if program.stalls > 0 => {}
            Stage::Computing | Stage::Calling | Stage::Failing if program.has_failed => {
                self.regroup(at)
            }
            Stage::Computing => self.enter_call(at),
            Stage::Calling => self.continue_call(at),
            Stage::Failing => {}
            Stage::Out => {
                self.drive(at, |machine| machine.say_goodbye());
                self.kill(at);
            }
        }
        self.check_wait(at);
    }

    fn membership(&self, at: usize) -> Membership {
        self.processes[at].program.membership.clone().expect("it is a member")
    }

    fn apply(&mut self, at: usize) {
        let sponsor = self.rng.usize(..self.processes.len());
        let process = &self.processes[sponsor];
        if process.is_running() && process.machine.open_group().is_some() {
            self.processes[at].program.begin(Stage::Applying);
            self.drive(at, |machine| machine.apply(member(sponsor)));
        }
    }

    fn regroup(&mut self, at: usize) {
        let membership = self.membership(at);
        let patience = self.schedule.timeout;
        membership.progress.set_awaited(None);
        self.processes[at].program.begin(Stage::Regrouping);
        self.drive(at, |machine| machine.regroup(membership.view.id, patience));
    }

    fn enter_call(&mut self, at: usize) {
        let Membership { view, progress, .. } = self.membership(at);
        self.drive(at, |machine| machine.open(view.id));
        if !self.processes[at].machine.applicants(view.id).is_empty() {
            return self.regroup(at);
        }
        progress.enter_call();
        *self.calls.entry((view.id, at)).or_default() += 1;
        let program = &mut self.processes[at].program;
        program.begin(Stage::Calling);
        program.call_began = self.now;
        self.continue_call(at);
    }

    fn continue_call(&mut self, at: usize) {
        let Membership { view, rank, progress } = self.membership(at);
        let call = self.calls[&(view.id, at)];
        let has_entered = |member| self.calls.get(&(view.id, member)).is_some_and(|&it| it >= call);
        let before = (rank + view.size() - 1) % view.size();
        let sender = index(view.members[before].id);
        let is_cut = sender != at && self.network.is_cut(sender, at);
        if !is_cut && view.members.iter().all(|member| has_entered(index(member.id))) {
            progress.complete_call();
            progress.set_awaited(None);
            let program = &mut self.processes[at].program;
            program.healthy_at = Some(program.call_began);
            program.begin(Stage::Computing);
            return;
        }

        progress.set_awaited(Some(before));
        let timeout = self.schedule.timeout;
        if self.processes[sender].is_dead && !is_cut {
            self.processes[at].program.begin(Stage::Failing);
            self.drive(at, |it| it.link_broke(view.id, before, view.gone(before, Departure::Lost)));
        } else if self.processes[at].program.waited > timeout {
            self.processes[at].program.begin(Stage::Failing);
            self.drive(at, |machine| machine.timed_out(view.id, before, timeout));
        }
    }
}
