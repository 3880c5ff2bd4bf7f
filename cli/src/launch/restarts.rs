//! Which ranks are started again, and how those that come too late are sent away.
//!
//! A restarted rank may still be waiting to be admitted when the others finish. Only it knows that. So
//! the launcher then makes an *end file* for it, and a rank that is still joining removes its file and
//! gives up. Its failure is none of the job's.

use std::fs::{self, File};
use std::path::PathBuf;

pub struct Restarts {
    /// For each rank.
    pub limit: u16,
    /// By rank.
    counts: Vec<u16>,
    job: String,
    /// The ranks that have been given an end file. `None` until some rank has finished.
    told: Option<Vec<u16>>,
}

impl Restarts {
    pub fn new(limit: u16, ranks: u16, job: &str) -> Self {
        Self { limit, counts: vec![0; ranks.into()], job: job.into(), told: None }
    }

    /// Counts a restart of a rank and returns its number, unless the rank may have no more.
    pub fn grant(&mut self, rank: u16) -> Option<u16> {
        let count = &mut self.counts[usize::from(rank)];
        if *count == self.limit || self.told.is_some() {
            return None;
        }
        *count += 1;
        Some(*count)
    }

    pub fn end_file(&self, rank: u16) -> PathBuf {
        std::env::temp_dir().join(format!("rondel-{}-{rank}", self.job))
    }

    /// Notes that a rank has finished, so that the job will admit nobody any more.
    pub fn finish(&mut self) {
        if self.told.is_none() {
            let restarted = (0..).zip(&self.counts).filter(|&(_, &count)| count > 0);
            let tell = |(rank, _)| File::create_new(self.end_file(rank)).ok().map(|_| rank);
            self.told = Some(restarted.filter_map(tell).collect());
        }
    }

    pub fn came_too_late(&self, rank: u16) -> bool {
        self.told.iter().flatten().any(|&told| told == rank) && !self.end_file(rank).exists()
    }
}

impl Drop for Restarts {
    fn drop(&mut self) {
        for &rank in self.told.iter().flatten() {
            _ = fs::remove_file(self.end_file(rank));
        }
    }
}
