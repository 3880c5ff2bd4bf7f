//! One rank's part in the ring.
//!
//! In each pass a field goes through Init, Recv, Reduce, Finalize, SendReady, Send and Done,
//! skipping what does not apply. A field is either in the ready queue or has one [`Action`]
//! outstanding, until it is done.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;

use rondel_status::{Result, Status};

use crate::Schedule;

/// One of a field's two trips around the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Each rank merges in its own elements. The last applies the final op.
    Reduce = 0,
    /// The result goes from that rank to all others.
    Distribute = 1,
}

/// One hop of one field. The sender and the receiver get equal values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Transfer {
    /// The field's index.
    pub field: usize,
    /// The pass.
    pub pass: Pass,
    /// The field's elements.
    pub range: Range<usize>,
    /// The sender's rank.
    pub from: usize,
    /// The receiver's rank.
    pub to: usize,
    /// The sender's position in the field's subdivision.
    pub position: usize,
    /// How many transfers the field has made before this one.
    pub step: usize,
}

impl Transfer {
    /// TensorFlow's buffer key for this hop, given the instance's own
    /// `group:instance:frame:iteration`.
    pub fn tensorflow_key(&self, instance: impl fmt::Display) -> String {
        format!("{instance}:{}:{}:{}", self.pass as u8, self.field, self.position)
    }
}

/// Something that the caller must do, and then report with [`Machine::complete`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Receive the field. In the first pass, hold it for the `Reduce` that follows; in the second,
    /// store it.
    Recv(Transfer),
    /// Merge what was received into this field.
    Reduce(usize),
    /// Apply the final op to this field.
    Finalize(usize),
    /// Send the field. It is not written to until the send completes.
    Send(Transfer),
}

impl Action {
    /// The field's index.
    pub fn field(&self) -> usize {
        match self {
            Self::Recv(transfer) | Self::Send(transfer) => transfer.field,
            Self::Reduce(field) | Self::Finalize(field) => *field,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Init,
    Recv,
    Reduce,
    Finalize,
    SendReady,
    Send,
    Done,
}

#[derive(Clone, Copy, Debug)]
struct Field {
    pass: Pass,
    state: State,
    outstanding: bool,
}

/// The state of one rank's fields. `Display` prints each, to show where a run is stuck.
#[derive(Debug)]
pub struct Machine {
    schedule: Schedule,
    rank: usize,
    /// This rank's position in each subdivision.
    positions: Vec<usize>,
    fields: Vec<Field>,
    ready: VecDeque<usize>,
    outstanding: usize,
    failure: Option<Status>,
}

impl Machine {
    /// The machine of `rank`.
    ///
    /// # Panics
    /// If the rank is not in the ring.
    pub fn new(schedule: Schedule, rank: usize) -> Self {
        let rings = schedule.rings();
        let position = |subdivision| rings.order(subdivision).iter().position(|&r| r == rank);
        let positions = (0..rings.subdivisions())
            .map(|s| position(s).expect("the rank is in the ring"))
            .collect();
        let field = |index| {
            let state = if schedule.range(index).is_empty() { State::Done } else { State::Init };
            Field { pass: Pass::Reduce, state, outstanding: false }
        };
        let fields: Vec<_> = (0..schedule.fields()).map(field).collect();
        let ready = (0..fields.len()).filter(|&index| fields[index].state == State::Init).collect();
        Self { schedule, rank, positions, fields, ready, outstanding: 0, failure: None }
    }

    /// The schedule.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The next action of a ready field. After a failure there are no more.
    pub fn poll(&mut self) -> Option<Action> {
        while self.failure.is_none() {
            let index = self.ready.pop_front()?;
            if let Some(action) = self.advance(index) {
                self.fields[index].outstanding = true;
                self.outstanding += 1;
                return Some(action);
            }
        }
        None
    }

    /// Reports how a field's outstanding action ended.
    ///
    /// # Panics
    /// If the field has none.
    pub fn complete(&mut self, field: usize, result: Result<()>) {
        assert!(
            std::mem::take(&mut self.fields[field].outstanding),
            "field {field} has no outstanding action"
        );
        self.outstanding -= 1;
        match result {
            // A field goes on while it is still in the cache.
            Ok(()) => self.ready.push_front(field),
            Err(status) => self.fail(status),
        }
    }

    /// Stops new actions. The first failure is kept.
    pub fn fail(&mut self, status: Status) {
        self.failure.get_or_insert(status);
    }

    /// The first failure, even while actions are outstanding.
    pub fn failure(&self) -> Option<&Status> {
        self.failure.as_ref()
    }

    /// How the run ended; `None` until no action is outstanding and none will come.
    pub fn outcome(&self) -> Option<Result<()>> {
        match &self.failure {
            _ if self.outstanding > 0 => None,
            Some(status) => Some(Err(status.clone())),
            None => self.ready.is_empty().then_some(Ok(())),
        }
    }

    /// Moves a field to its next state that needs an action.
    fn advance(&mut self, index: usize) -> Option<Action> {
        let size = self.schedule.rings().size();
        loop {
            let Field { pass, state, .. } = self.fields[index];
            let hops = self.hops(index, self.position(index));
            let reducing = pass == Pass::Reduce;
            let last = hops == size - 1;
            let (next, action) = match state {
                State::Init if hops > 0 => (State::Recv, Some(Action::Recv(self.incoming(index)))),
                State::Recv if reducing => (State::Reduce, Some(Action::Reduce(index))),
                State::Init | State::Reduce if reducing && last => {
                    (State::Finalize, Some(Action::Finalize(index)))
                }
                State::Init | State::Recv | State::Reduce | State::Finalize => {
                    (State::SendReady, None)
                }
                State::SendReady if !last => {
                    (State::Send, Some(Action::Send(self.hop(index, self.position(index)))))
                }
                State::SendReady | State::Send => (State::Done, None),
                State::Done if reducing => {
                    self.fields[index].pass = Pass::Distribute;
                    (State::Init, None)
                }
                State::Done => return None,
            };
            self.fields[index].state = next;
            if action.is_some() {
                return action;
            }
        }
    }

    /// How far `position` is from the start of the field's current pass. The second starts where
    /// the first ends.
    fn hops(&self, field: usize, position: usize) -> usize {
        let size = self.schedule.rings().size();
        (position + size + self.fields[field].pass as usize - field / self.positions.len()) % size
    }

    fn position(&self, field: usize) -> usize {
        self.positions[field % self.positions.len()]
    }

    fn incoming(&self, field: usize) -> Transfer {
        self.hop(
            field,
            self.position(field).checked_sub(1).unwrap_or(self.schedule.rings().size() - 1),
        )
    }

    fn hop(&self, field: usize, position: usize) -> Transfer {
        let order = self.schedule.rings().order(field % self.positions.len());
        let from = order[position];
        let to = order[(position + 1) % order.len()];
        let pass = self.fields[field].pass;
        let step = pass as usize * (order.len() - 1) + self.hops(field, position);
        Transfer { field, pass, range: self.schedule.range(field), from, to, position, step }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.schedule.rings().size())?;
        for (index, Field { pass, state, .. }) in self.fields.iter().enumerate() {
            write!(
                f,
                "\n  field {index} ({:?}): pass {}, {state:?}",
                self.schedule.range(index),
                *pass as u8
            )?;
            match state {
                State::Recv => write!(f, " from rank {}", self.incoming(index).from)?,
                State::Send => write!(f, " to rank {}", self.hop(index, self.position(index)).to)?,
                _ => {}
            }
        }
        Ok(())
    }
}
