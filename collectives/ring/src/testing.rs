//! A buffer of integers and a network that delivers only when told to.

use std::ops::Range;
use std::sync::Arc;

use rondel_status::{Result, Status};
use rondel_sync::Mutex;

use crate::*;

/// Sums, and negates as its final op, so that a final op run twice or never shows.
pub struct Numbers(pub Vec<i64>);

impl Buffer for Numbers {
    type Chunk = Vec<i64>;

    fn slice(&mut self, range: Range<usize>) -> Result<Vec<i64>> {
        Ok(self.0[range].to_vec())
    }

    fn merge(&mut self, range: Range<usize>, chunk: Vec<i64>) -> Result<()> {
        for (x, y) in self.0[range].iter_mut().zip(chunk) {
            *x = x.checked_add(y).expect("overflow");
        }
        Ok(())
    }

    fn finalize(&mut self, range: Range<usize>) -> Result<()> {
        for x in &mut self.0[range] {
            *x = -*x;
        }
        Ok(())
    }

    fn copy(&mut self, range: Range<usize>, chunk: Vec<i64>) -> Result<()> {
        self.0[range].copy_from_slice(&chunk);
        Ok(())
    }
}

#[derive(Default)]
pub struct Wires {
    pub sends: Vec<(Transfer, Vec<i64>, Callback<()>)>,
    pub recvs: Vec<(Transfer, Callback<Vec<i64>>)>,
    aborted: Option<Status>,
}

#[derive(Clone, Default)]
pub struct Network(pub Arc<Mutex<Wires>>);

impl Network {
    /// Ends one of the transfers that both sides have posted. A fault is shown to the receiver
    /// alone.
    pub fn deliver(&self, choice: usize, fault: Option<Status>) -> bool {
        let mut wires = self.0.lock();
        let receiver = |send: usize| {
            wires.recvs.iter().position(|(transfer, _)| *transfer == wires.sends[send].0)
        };
        let matched: Vec<_> =
            (0..wires.sends.len()).filter_map(|send| Some((send, receiver(send)?))).collect();
        let Some(&(send, recv)) = matched.get(choice % matched.len().max(1)) else { return false };
        let (_, chunk, sent) = wires.sends.remove(send);
        let (_, received) = wires.recvs.remove(recv);
        drop(wires);
        received(fault.map_or(Ok(chunk), Err));
        sent(Ok(()));
        true
    }
}

impl Link<Vec<i64>> for Network {
    fn send(&self, transfer: &Transfer, chunk: Vec<i64>, done: Callback<()>) {
        let mut wires = self.0.lock();
        let Some(cause) = wires.aborted.clone() else {
            return wires.sends.push((transfer.clone(), chunk, done));
        };
        drop(wires);
        done(Err(cause));
    }

    fn recv(&self, transfer: &Transfer, done: Callback<Vec<i64>>) {
        let mut wires = self.0.lock();
        let Some(cause) = wires.aborted.clone() else {
            return wires.recvs.push((transfer.clone(), done));
        };
        drop(wires);
        done(Err(cause));
    }

    fn abort(&self, cause: &Status) {
        let mut wires = self.0.lock();
        let cause = wires.aborted.get_or_insert(cause.clone()).clone();
        let sends = std::mem::take(&mut wires.sends);
        let recvs = std::mem::take(&mut wires.recvs);
        drop(wires);
        for (_, _, done) in sends {
            done(Err(cause.clone()));
        }
        for (_, done) in recvs {
            done(Err(cause.clone()));
        }
    }
}

pub type Reports = Arc<Mutex<Vec<Result<Vec<i64>>>>>;

/// Starts one rank for each input.
pub fn start(schedule: &Schedule, inputs: Vec<Vec<i64>>) -> (Network, Vec<Run>, Reports) {
    let network = Network::default();
    let reports = Reports::default();
    let start = |(rank, input)| {
        let reports = reports.clone();
        let done =
            move |result: Result<Numbers>| reports.lock().push(result.map(|numbers| numbers.0));
        run(Machine::new(schedule.clone(), rank), Numbers(input), network.clone(), done)
    };
    let runs = inputs.into_iter().enumerate().map(start).collect();
    (network, runs, reports)
}
