//! Each core crate's docs open with an example of using it alone. This holds them to that: the
//! example becomes a program outside the workspace, whose only dependency is that crate.

use std::fs;

use anyhow::{Context, Result};

use crate::layers;
use crate::shell::{Run, cargo, root, target};

const CORE: [&str; 8] =
    ["refmap", "rendezvous", "device", "ring", "collectives", "graph-mgr", "outfeed", "eager-ctx"];

/// The first example in a crate's docs, as a program.
fn program(source: &str) -> Option<String> {
    let docs: String = source
        .lines()
        .map_while(|line| line.strip_prefix("//!"))
        .flat_map(|line| [line, "\n"])
        .collect();
    let lines =
        docs.split(" ```\n").nth(1)?.lines().map(|line| line.strip_prefix(" # ").unwrap_or(line));
    Some(format!(
        "fn main() -> impl std::process::Termination {{\n{}\n}}\n",
        Vec::from_iter(lines).join("\n")
    ))
}

pub fn all() -> Result<()> {
    let crates = layers::crates()?;
    let outside = tempfile::tempdir()?;
    fs::create_dir(outside.path().join("src"))?;
    for name in CORE.map(|name| format!("rondel-{name}")) {
        let folder =
            &crates.iter().find(|member| member.name == name).context("no such crate")?.folder;
        let program = program(&fs::read_to_string(folder.join("src/lib.rs"))?);
        fs::write(
            outside.path().join("src/main.rs"),
            program.with_context(|| format!("{name} has no example"))?,
        )?;
        let package = "[package]\nname = 'user'\nedition = '2024'\n[profile.dev]\ndebug = false";
        fs::write(
            outside.path().join("Cargo.toml"),
            format!("{package}\n[dependencies]\n{name}.path = {folder:?}\n"),
        )?;
        fs::copy(root().join("Cargo.lock"), outside.path().join("Cargo.lock"))?;

        let tree = cargo(["tree", "--edges", "normal", "--prefix", "none"])
            .current_dir(&outside)
            .read()?;
        layers::check_needs(&name, &tree)?;
        cargo(["run", "--quiet"]).current_dir(&outside).env("CARGO_TARGET_DIR", target()).read()?;
        eprintln!("{name} works alone.");
    }
    Ok(())
}
