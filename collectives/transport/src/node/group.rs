//! What a group's calls, its mailbox and the service thread share.

use std::sync::{Arc, OnceLock, Weak};

use rondel_membership::{Membership, Progress, View};
use rondel_status::{Result, Status, status};
use rondel_sync::CancelToken;

use crate::sys::{Generation, Waker};

/// One of this process's groups. Every call reads it, so it shares no cache line.
#[repr(align(128))]
pub struct Group {
    pub view: View,
    pub rank: usize,
    pub progress: Arc<Progress>,
    /// It has no callbacks, so cancelling it runs no foreign code.
    pub(super) failure: CancelToken,
    /// Ends the sleep of the thread that is in a call.
    pub waker: Arc<Waker>,
    pub observer: OnceLock<Weak<dyn Observer>>,
    generation: Generation,
}

/// What a group's mailbox must hear of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum News {
    /// A message link to a member has been made.
    Link,
    /// A member may have gone, or the group has failed.
    Departure,
}

pub trait Observer: Send + Sync {
    /// It is called under the node's lock, and so may only take note.
    fn notify(&self, news: News);
}

impl Group {
    pub(super) fn new(Membership { view, rank, progress }: Membership, waker: Arc<Waker>) -> Self {
        Self {
            view,
            rank,
            progress,
            failure: CancelToken::new(),
            waker,
            observer: OnceLock::new(),
            generation: Generation::current(),
        }
    }

    /// Whether this is a forked child's copy, which must neither wait nor touch what is shared.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// Fails in a forked child, unless the group has no other rank that its calls could reach.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() && self.view.size() > 1 { Err(inherited()) } else { Ok(()) }
    }

    /// Fails with the group's first failure, if it has one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_process()?;
        self.failure.check()
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.is_cancelled() || self.is_inherited()
    }

    /// How errors name this rank.
    pub fn own_name(&self) -> String {
        self.view.name(self.rank)
    }

    pub(super) fn notify(&self, news: News) {
        if let Some(observer) = self.observer.get().and_then(Weak::upgrade) {
            observer.notify(news);
        }
    }

    /// Has all that wait on the group look at it again.
    pub(super) fn rouse(&self) {
        self.waker.wake();
        self.notify(News::Departure);
    }
}

#[cold]
pub fn inherited() -> Status {
    status!(FailedPrecondition, "the group belongs to the process from which this one was forked")
}
