//! A program's turns, sorted by how far apart its cores were.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Figures, SIZES};
use crate::bench::{idle, median, number, records};
use crate::shell::Run;

/// A barrier between cores that share a cache takes under half of this, and one between chiplets or
/// sockets at least a third more.
const FAR_NS: f64 = 180.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cores {
    Near,
    Far,
}

impl Cores {
    /// `None` if the state changed during the turn, or the program does not tell.
    fn of(record: &Value) -> Option<Self> {
        let state = |index: usize| {
            Some(if record["barrier_ns"][index].as_f64()? < FAR_NS {
                Self::Near
            } else {
                Self::Far
            })
        };
        state(0).filter(|&before| Some(before) == state(1))
    }
}

pub struct Program {
    pub label: String,
    command: Command,
    tells_state: bool,
    /// For each size, the time of each turn.
    turns: [Vec<(Option<Cores>, f64)>; SIZES.len()],
}

impl Program {
    /// `flag` goes before each size.
    pub fn new(label: String, mut command: Command, flag: Option<&str>) -> Self {
        for (bytes, _) in SIZES {
            command.args(flag).arg(bytes.to_string());
        }
        Self { label, command, tells_state: false, turns: Default::default() }
    }

    pub fn take_turn(&mut self) -> Result<()> {
        let records = records(&idle::undisturbed(|| self.command.read())?);
        ensure!(records.len() == SIZES.len(), "{} did not give a figure for each size", self.label);
        for (turns, record) in self.turns.iter_mut().zip(&records) {
            self.tells_state |= !record["barrier_ns"].is_null();
            turns.push((Cores::of(record), number(record, "median_us")?));
        }
        Ok(())
    }

    /// The median times of the turns in one state, or of all. Gloo does not tell its state, and so
    /// has all in each.
    pub fn times(&self, cores: Option<Cores>) -> Figures {
        let cores = cores.filter(|_| self.tells_state);
        self.turns.each_ref().map(|turns| {
            median(
                turns
                    .iter()
                    .filter(|turn| cores.is_none_or(|it| turn.0 == Some(it)))
                    .map(|turn| turn.1),
            )
        })
    }
}
