//! The loom models. Each crate keeps its own in `src/loom_tests.rs`.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::layers;
use crate::shell::{Run, cargo, target};

/// The crates that have models, in the order of the layers.
pub fn packages() -> Result<Vec<String>> {
    Ok(layers::crates()?
        .into_iter()
        .filter(|member| member.folder.join("src/loom_tests.rs").exists())
        .map(|member| member.name)
        .collect())
}

/// `cargo test` on the models of `packages`. Another `cfg` rebuilds everything, so it gets a folder
/// of its own.
pub fn test(packages: &[String], build: &Path) -> Command {
    let mut command = cargo(["test", "--lib"]);
    command
        .args(packages.iter().flat_map(|package| ["--package", package]))
        .arg("--target-dir")
        .arg(build)
        .arg("loom_tests");
    command.env("RUSTFLAGS", "--cfg rondel_loom").env("RUST_BACKTRACE", "0");
    command
}

pub fn all() -> Result<()> {
    test(&packages()?, &target().join("loom")).run()
}
