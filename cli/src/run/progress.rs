//! A bar on a terminal, and plain lines elsewhere.

use std::io::{IsTerminal, stdout};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressStyle};
use rondel_status::Result;
use rondel_tensor::Tensor;

use crate::failure::{Failure, harmless, print};

pub struct Progress {
    /// It draws on standard error, and only if that is a terminal.
    bar: ProgressBar,
    watched: Vec<String>,
    prints_lines: AtomicBool,
    /// The number of the step whose watched values come next, from 1.
    next: AtomicU64,
}

impl Progress {
    pub fn new(steps: &Range<u64>, watched: &[String]) -> Self {
        let bar = if steps.end - steps.start > 1 {
            ProgressBar::new(steps.end)
        } else {
            ProgressBar::hidden()
        };
        let style = ProgressStyle::with_template(
            "{bar:24.cyan/dim} step {pos}/{len}  {elapsed}  {wide_msg}",
        );
        let bar = bar
            .with_style(style.expect("a valid template").progress_chars("━╸─"))
            .with_position(steps.start);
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
        let describe = |show: fn(&Tensor) -> String| {
            self.watched
                .iter()
                .zip(values)
                .map(|(name, value)| format!("{name} = {}", show(value)))
                .collect::<Vec<_>>()
                .join("  ")
        };
        if !self.bar.is_hidden() {
            self.bar.set_message(harmless(describe(|value| format!("{value:#.4}"))));
        }
        if self.prints_lines.load(Relaxed) {
            match print(format_args!(
                "step {}: {}",
                self.next.fetch_add(1, Relaxed),
                describe(|value| format!("{value:#}"))
            )) {
                Err(Failure::Status(error)) => return Err(error),
                Err(_) => self.prints_lines.store(false, Relaxed),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Leaves the bar as it stands, with the cursor on a new line.
    pub fn finish(&self) {
        self.bar.abandon();
        if !self.bar.is_hidden() {
            crate::failure::note("");
        }
    }
}
