//! Formatting, warnings and the repository's own rules.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::shell::{Run, cargo, target, tracked_files};
use crate::tools::Venv;
use crate::{exports, layers};

pub fn all() -> Result<()> {
    cargo(["fmt", "--all", "--check"]).run()?;
    cargo(["fmt", "--check", "--manifest-path=tests/peers/products/Cargo.toml"]).run()?;
    layers::check()?;
    cargo(["clippy", "--workspace", "--all-targets", "--all-features", "--", "--deny", "warnings"])
        .run()?;

    let mut models = cargo(["clippy", "--lib", "--profile", "test"]);
    models.args(crate::loom::packages()?.iter().flat_map(|package| ["--package", package]));
    models
        .arg("--target-dir")
        .arg(target().join("loom"))
        .args(["--", "--deny", "warnings"])
        .env("RUSTFLAGS", "--cfg rondel_loom")
        .run()?;

    cargo(["doc", "--workspace", "--no-deps", "--all-features"])
        .env("RUSTDOCFLAGS", "--deny warnings")
        .run()?;
    exports::check()?;
    python()
}

fn python() -> Result<()> {
    let venv = Venv::new("lint", &["ruff", "mypy", "numpy"])?;
    venv.command("ruff").args(["check", "."]).run()?;

    // Scripts import their neighbours by bare names, so each folder of them is checked by itself.
    let files = tracked_files("*.py")?;
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for file in files.iter().map(Path::new) {
        if !file.iter().any(|part| part == "tests") {
            folders.entry(file.parent()).or_default().push(file);
        }
    }
    for files in folders.values() {
        venv.command("mypy").arg("--cache-dir").arg(target().join("mypy")).args(files).run()?;
    }
    Ok(())
}
