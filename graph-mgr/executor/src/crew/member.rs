//! One thread's work for a crew.

use std::sync::Arc;

use rondel_device::Guest;
use rondel_sync::MutexGuard;

use super::Crew;
use super::board::{Board, Job, Post};
use crate::call::Offload;
use crate::drive::{Partition, Pause};

/// A thread while it works for a crew.
pub(crate) struct Member<'a> {
    pub crew: &'a Arc<Crew>,
    /// `Some` for the caller, who tells the pool of its presence only once it has much to do.
    pub(super) guest: Option<Option<Guest<'a>>>,
}

impl<'a> Member<'a> {
    /// Joins, and does jobs until there are none.
    pub(super) fn work(self, mut board: MutexGuard<'a, Board>) -> MutexGuard<'a, Board> {
        board.join();
        self.go_on(board)
    }

    /// Like [`work`](Self::work), for one who [joined and claimed a partition](Board::claim_first)
    /// before the board was shared.
    pub(super) fn begin(mut self, first: Box<Partition>) -> MutexGuard<'a, Board> {
        let board = self.drive(0, first);
        self.go_on(board)
    }

    fn go_on(mut self, mut board: MutexGuard<'a, Board>) -> MutexGuard<'a, Board> {
        while let Some(job) = board.next_job() {
            board = match job {
                Job::Drive(part) => {
                    let state = board.claim(part);
                    drop(board);
                    self.drive(part, state)
                }
                Job::Offload(offload) => {
                    drop(board);
                    let crew = self.crew;
                    let mail = self.away(Vec::new(), None, || offload.run(crew));
                    let mut board = crew.board.lock();
                    mail.into_iter().for_each(|(part, mail)| board.post(part, mail));
                    board
                }
            };
        }
        (board.members, board.attentive) = (board.members - 1, board.attentive - 1);
        board
    }

    fn drive(&mut self, index: usize, mut state: Box<Partition>) -> MutexGuard<'a, Board> {
        let pause = state.drive(self, index);

        let mut board = self.crew.board.lock();
        board.exchange(index, &mut state.post);
        let must_give_up = board.links_are_cut && state.awaited_links > 0;
        if pause == Pause::GaveWay || must_give_up || !state.post.incoming.is_empty() {
            board.jobs.push_back(Job::Drive(index));
        } else if state.awaited + state.awaited_links > 0 {
            board.parts[index].is_parked = true;
        } else {
            board.unfinished -= 1;
        }
        board.parts[index].state = Some(state);
        board
    }

    /// After a run of short kernels: exchanges the partition's mail, and shares the other jobs.
    pub fn checkpoint(&mut self, part: usize, post: &mut Post) {
        self.announce();
        let mut board = self.crew.board.lock();
        board.exchange(part, post);
        self.crew.call_for_help(board);
    }

    /// Shares `offloads` and the other jobs, and does something long. A partition's mail is
    /// exchanged on both sides.
    pub fn away<R>(
        &mut self,
        offloads: Vec<Offload>,
        mut post: Option<(usize, &mut Post)>,
        long: impl FnOnce() -> R,
    ) -> R {
        self.announce();
        let mut board = self.crew.board.lock();
        post.iter_mut().for_each(|(part, post)| board.exchange(*part, post));
        board.jobs.extend(offloads.into_iter().map(Job::Offload));
        board.attentive -= 1;
        self.crew.call_for_help(board);
        let result = long();
        let mut board = self.crew.board.lock();
        board.attentive += 1;
        post.iter_mut().for_each(|(part, post)| board.exchange(*part, post));
        result
    }

    /// What a member does now and then in a step that is not tiny.
    fn announce(&mut self) {
        if let Some(guest @ None) = &mut self.guest {
            *guest = Some(self.crew.lane.pool.guest());
        }
        if self.crew.step.deadline().has_passed() && !self.crew.step.cancel_token().is_cancelled() {
            self.crew.time_out();
        }
    }
}
