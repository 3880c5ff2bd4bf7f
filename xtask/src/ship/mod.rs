//! What a release must pass beyond the tests: that it installs, comes apart into crates, and keeps
//! its promises.

mod alone;
mod install;

use anyhow::Result;

use crate::conda;
use crate::shell::{Run, command, target};

const APPLE: &str = "aarch64-apple-darwin";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Check {
    /// Licences, sources and duplicates, with cargo-deny.
    Deny,
    /// Build and run a user of each core crate alone, outside the workspace.
    Alone,
    /// Type-check everything for Apple silicon.
    Apple,
    /// Package the crates, and run the main job with a `rondel` built from the packages.
    Package,
    /// `cargo install --git` the last commit, and run the main job with it.
    Install,
}

pub fn main(checks: &[Check]) -> Result<()> {
    let checks =
        if checks.is_empty() { <Check as clap::ValueEnum>::value_variants() } else { checks };
    checks.iter().try_for_each(|check| match check {
        Check::Deny => deny(),
        Check::Alone => alone::all(),
        Check::Apple => apple(),
        Check::Package => install::from_packages(),
        Check::Install => install::from_git(),
    })
}

fn deny() -> Result<()> {
    command(conda::prefix("cargo-deny")?.join("bin/cargo-deny"))
        .args(["--all-features", "check", "licenses", "bans", "sources"])
        .run()
}

fn apple() -> Result<()> {
    let bin = conda::prefix(&format!("rust=1.96 rust-std-{APPLE}=1.96"))?.join("bin");
    let mut check = command(bin.join("cargo"));
    check.args([
        "check",
        "--workspace",
        "--exclude",
        "xtask",
        "--exclude",
        "rondel-tests",
        "--target",
        APPLE,
    ]);
    check.arg("--target-dir").arg(target().join("apple")).env("RUSTC", bin.join("rustc"));
    check.env("CARGO_TARGET_AARCH64_APPLE_DARWIN_RUSTFLAGS", "--deny warnings").run()
}
