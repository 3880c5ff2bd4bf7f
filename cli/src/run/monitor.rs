//! What a run shows while it goes on: a bar on a terminal, and plain lines elsewhere.

use std::io::{IsTerminal, stdout};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressStyle};
use rondel_status::Result;
use rondel_tensor::Tensor;

use crate::failure::{Failure, harmless, note, print};

const BAR: &str = "{bar:24.cyan/dim} step {pos}/{len}  {elapsed}  {wide_msg}";

pub struct Monitor {
    /// It draws on standard error, and only if that is a terminal.
    bar: ProgressBar,
    watched: Vec<String>,
    prints_lines: AtomicBool,
    /// The number of the step whose watched values come next, from 1.
    next: AtomicU64,
}

impl Monitor {
    pub fn new(steps: &Range<u64>, watched: &[String], has_bar: bool) -> Self {
        let has_bar = has_bar && steps.end - steps.start > 1;
        let bar = if has_bar { ProgressBar::new(steps.end) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template(BAR).expect("a valid template");
        let bar = bar.with_style(style.progress_chars("━╸─")).with_position(steps.start);
        let prints_lines = AtomicBool::new(bar.is_hidden() || !stdout().is_terminal());
        Self { bar, watched: watched.into(), prints_lines, next: AtomicU64::new(steps.start + 1) }
    }

    pub fn step_done(&self) {
        if !self.bar.is_hidden() {
            self.bar.inc(1);
        }
    }

    /// Shows the watched values of one step. If nobody reads them any more, the run goes on
    /// without.
    pub fn show(&self, values: &[Tensor]) -> Result<()> {
        if !self.bar.is_hidden() {
            self.bar.set_message(harmless(self.describe(values, |value| format!("{value:#.4}"))));
        }
        if self.prints_lines.load(Relaxed) {
            let step = self.next.fetch_add(1, Relaxed);
            let values = self.describe(values, |value| format!("{value:#}"));
            if let Err(failure) = print(format_args!("step {step}: {values}")) {
                self.prints_lines.store(false, Relaxed);
                if let Failure::Status(error) = failure {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn describe(&self, values: &[Tensor], show: fn(&Tensor) -> String) -> String {
        let pairs = self.watched.iter().zip(values);
        Vec::from_iter(pairs.map(|(name, value)| format!("{name} = {}", show(value)))).join("  ")
    }

    /// Leaves the bar as it stands, with the cursor on a new line.
    pub fn finish(&self) {
        self.bar.abandon();
        if !self.bar.is_hidden() {
            note("");
        }
    }
}
