//! Large calls over several hosts. A piece enters each host once, however many ranks that has.
//!
//! The ranks form *teams*, which are usually the hosts. Each piece has a *home* rank, and in every
//! team an *agent*, which alone handles that piece on the network. Ranks take turns as agents.
//!
//! - *Inwards*, each agent folds its team's values and what the teams behind it have sent, and
//!   passes that on towards the home.
//! - *Outwards*, each agent takes the piece from the team before it, passes it on, and gives it to
//!   its team.
//!
//! | Call | Goes | The home of a piece is |
//! |---|---|---|
//! | `reduce` | Inwards | The root |
//! | `reduce_scatter` | Inwards | The rank that gets it |
//! | `broadcast` | Outwards | The root |
//! | `all_gather` | Outwards | The rank that has it |
//! | `all_reduce` | Inwards, then outwards | In each team in turn |
//!
//! [`plan`] lists a rank's hops, and this file carries them out.

mod plan;

use std::ops::Range;

use rondel_collective_call::Arithmetic;
use rondel_status::Result;

pub use self::plan::Route;
use self::plan::{Action, Direction, Hop, Plan};
use super::opening::barrier;
use super::partial::{Partial, Scratch, widening};
use super::wire::Wire;

/// The memory of one call. Ranges count from the start of the whole buffer.
enum Buffers<'a> {
    InPlace(&'a mut [u8]),
    /// The output is the part of the result from `offset` on.
    Apart {
        input: &'a [u8],
        output: &'a mut [u8],
        offset: usize,
    },
}

impl Buffers<'_> {
    fn input(&self, range: Range<usize>) -> &[u8] {
        match self {
            Self::InPlace(values) => &values[range],
            Self::Apart { input, .. } => &input[range],
        }
    }

    fn output(&mut self, range: Range<usize>) -> &mut [u8] {
        match self {
            Self::InPlace(values) => &mut values[range],
            Self::Apart { output, offset, .. } => {
                &mut output[range.start - *offset..][..range.len()]
            }
        }
    }
}

type Reduction<'a> = (Arithmetic, &'a mut Scratch);

pub fn all_reduce(
    wire: &mut impl Wire,
    route: Route,
    reduction: Reduction<'_>,
    values: &mut [u8],
) -> Result<()> {
    let mut plan = plan(wire, route, Some(reduction.0));
    plan.add_evenly(values.len());
    run(wire, plan, Some(reduction), Buffers::InPlace(values))
}

pub fn reduce(
    wire: &mut impl Wire,
    route: Route,
    reduction: Reduction<'_>,
    values: &mut [u8],
    root: usize,
) -> Result<()> {
    let mut plan = plan(wire, route, Some(reduction.0));
    plan.add_rooted(Direction::Inwards, values.len(), root);
    run(wire, plan, Some(reduction), Buffers::InPlace(values))
}

pub fn reduce_scatter(
    wire: &mut impl Wire,
    route: Route,
    reduction: Reduction<'_>,
    all: &[u8],
    mine: &mut [u8],
) -> Result<()> {
    let len = mine.len();
    let mut plan = plan(wire, route, Some(reduction.0));
    plan.add_parts(Direction::Inwards, &|rank| rank * len..(rank + 1) * len);
    let buffers = Buffers::Apart { input: all, output: mine, offset: wire.rank() * len };
    run(wire, plan, Some(reduction), buffers)
}

pub fn broadcast(wire: &mut impl Wire, route: Route, values: &mut [u8], root: usize) -> Result<()> {
    let mut plan = plan(wire, route, None);
    plan.add_rooted(Direction::Outwards, values.len(), root);
    run(wire, plan, None, Buffers::InPlace(values))
}

/// This rank's `part` of `all` must be in place.
pub fn all_gather(
    wire: &mut impl Wire,
    route: Route,
    all: &mut [u8],
    part: &dyn Fn(usize) -> Range<usize>,
) -> Result<()> {
    let mut plan = plan(wire, route, None);
    plan.add_parts(Direction::Outwards, part);
    run(wire, plan, None, Buffers::InPlace(all))
}

fn plan(wire: &impl Wire, route: Route, arithmetic: Option<Arithmetic>) -> Plan {
    let widening = arithmetic.map_or(1, |arithmetic| widening(arithmetic.element()));
    Plan::new(wire.topology(), wire.rank(), route, wire.topology().max_message() / widening)
}

fn run(
    wire: &mut impl Wire,
    plan: Plan,
    mut reduction: Option<Reduction<'_>>,
    mut buffers: Buffers<'_>,
) -> Result<()> {
    barrier(wire)?;
    let (teammates, hops) = plan.finish();
    for Hop { piece, action, .. } in hops {
        match action {
            Action::Send { to } => wire.send(to, buffers.input(piece))?,
            Action::Receive { from } => wire.copy(from, buffers.output(piece))?,
            Action::Fold { sources, target, is_last } => {
                let (arithmetic, scratch) = reduction.as_mut().expect("only a reduction folds");
                let mut partial = Partial::of(buffers.input(piece.clone()), *arithmetic, scratch);
                let merger = partial.merger();
                for &teammate in &teammates {
                    wire.take(teammate, piece.len(), |values| partial.add_values(values))?;
                }
                for source in sources {
                    let bytes = partial.bytes();
                    wire.take(source, bytes.len(), |theirs| merger.merge(bytes, theirs))?;
                }
                let result = if is_last { partial.finish(0..piece.len()) } else { partial.bytes() };
                match target {
                    Some(target) => wire.send(target, result)?,
                    None => buffers.output(piece).copy_from_slice(result),
                }
            }
            Action::Spread { source, targets, holder } => {
                let piece = buffers.output(piece);
                if let Some(source) = source {
                    wire.copy(source, piece)?;
                }
                let lacking = teammates.iter().copied().filter(|&teammate| teammate != holder);
                for target in targets.into_iter().chain(lacking) {
                    wire.send(target, piece)?;
                }
            }
        }
    }
    Ok(())
}
