//! What a step's threads share under its lock: the partitions, their mail, and who is doing what.

use std::collections::VecDeque;

use rondel_device::{Done, Timer};
use rondel_kernel::Outputs;
use rondel_status::Result;

use crate::Fetched;
use crate::call::Offload;
use crate::drive::Partition;
use crate::flow::Task;

/// The result of a deferred kernel or of a linked Recv.
pub(crate) struct Mail {
    pub task: Task,
    pub outcome: Result<Outputs>,
}

/// The mail in the hands of a partition's owner.
#[derive(Default)]
pub(crate) struct Post {
    pub incoming: Vec<Mail>,
    /// Each with the partition that it is for.
    pub outgoing: Vec<(usize, Mail)>,
}

pub(crate) struct Part {
    /// `None` while a member owns it.
    pub(super) state: Option<Box<Partition>>,
    pub(super) is_parked: bool,
    pub(super) inbox: Vec<Mail>,
}

pub(super) enum Job {
    Drive(usize),
    Offload(Offload),
}

#[derive(Default)]
pub(super) struct Board {
    pub(super) parts: Vec<Part>,
    /// The partitions from here on have not started. They are the first jobs.
    pub(super) unstarted: usize,
    pub(super) jobs: VecDeque<Job>,
    pub(super) unfinished: usize,
    pub(super) members: usize,
    pub(super) attentive: usize,
    /// Pool tasks that will join. They may be late, so nothing that could proceed without them
    /// waits for them.
    pub(super) summoned: usize,
    pub(super) caller_is_idle: bool,
    /// Whether the caller has been roused and has not joined yet.
    pub(super) caller_is_coming: bool,
    /// Whether the step is cancelled, so that no partition may park for a link.
    pub(super) links_are_cut: bool,
    /// For a step without a caller: whom to tell, and what watches the deadline.
    pub(super) done: Option<(Done<Fetched>, Option<Timer>)>,
}

impl Board {
    pub(super) fn waiting_jobs(&self) -> usize {
        self.parts.len().saturating_sub(self.unstarted) + self.jobs.len()
    }

    pub(super) fn next_job(&mut self) -> Option<Job> {
        if self.unstarted < self.parts.len() {
            self.unstarted += 1;
            return Some(Job::Drive(self.unstarted - 1));
        }
        self.jobs.pop_front()
    }

    pub(super) fn join(&mut self) {
        (self.members, self.attentive) = (self.members + 1, self.attentive + 1);
    }

    /// Takes a queued partition, with its mail.
    pub(super) fn claim(&mut self, part: usize) -> Box<Partition> {
        let mut state = self.parts[part].state.take().expect("a partition is queued once");
        self.exchange(part, &mut state.post);
        state
    }

    /// Joins a new step and takes its first partition, if it has any.
    pub(super) fn claim_first(&mut self) -> Option<Box<Partition>> {
        self.next_job()?;
        self.join();
        Some(self.claim(0))
    }

    pub(super) fn post(&mut self, part: usize, mail: Mail) {
        self.parts[part].inbox.push(mail);
        self.unpark(part);
    }

    /// Sends a partition's mail, and fetches what has come for it.
    #[inline]
    pub(super) fn exchange(&mut self, part: usize, post: &mut Post) {
        while let Some((to, mail)) = post.outgoing.pop() {
            self.post(to, mail);
        }
        let inbox = &mut self.parts[part].inbox;
        // Neither buffer is freed.
        if post.incoming.is_empty() {
            std::mem::swap(inbox, &mut post.incoming)
        } else {
            post.incoming.append(inbox)
        }
    }

    pub(super) fn unpark(&mut self, part: usize) {
        if std::mem::take(&mut self.parts[part].is_parked) {
            self.jobs.push_back(Job::Drive(part));
        }
    }
}
