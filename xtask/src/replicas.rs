//! `cargo xtask replicas`: training on replicas, beside TensorFlow on one device.

use anyhow::Result;

use crate::shell::{Run, debug_binary};
use crate::tools::{TENSORFLOW, Venv};

pub fn check(cases: &[String]) -> Result<()> {
    let tensorflow = Venv::new("tensorflow", TENSORFLOW)?;
    tensorflow.python().arg("tests/replicas/check.py").arg(debug_binary()?).args(cases).run()
}
