//! The workspace's crates, and the check that each uses only what it may.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, root};

/// Someone who takes the first crate must not have to build the others.
const MUST_NOT_NEED: &[(&str, &[&str])] = &[
    ("rondel-refmap", &["rondel-tensor"]),
    ("rondel-rendezvous", &["rondel-tensor"]),
    ("rondel-ring", &["rondel-transport", "rondel-tensor"]),
    ("rondel-device", &["rondel-graph", "cudarc"]),
    ("rondel-collectives", &["rondel-graph", "cudarc"]),
    ("rondel-partition", &["rondel-kernel"]),
    ("rondel-executor", &["rondel-ops"]),
    ("rondel-outfeed", &["rondel-kernel"]),
    ("rondel-graph-mgr", &["tokio", "cudarc", "image", "nalgebra", "regex", "rustfft"]),
    ("rondel-eager-ctx", &["tokio", "cudarc"]),
];

pub struct Crate {
    pub name: String,
    pub folder: PathBuf,
    /// Its normal dependencies, optional ones included.
    dependencies: Vec<String>,
}

/// The crates in the order of the workspace's `members`, which is that of the layers.
pub fn crates() -> Result<Vec<Crate>> {
    let metadata: Value =
        serde_json::from_str(&cargo(["metadata", "--no-deps", "--format-version", "1"]).read()?)?;
    let manifest = std::fs::read_to_string(root().join("Cargo.toml"))?;
    let members = manifest
        .split("\nmembers = [")
        .nth(1)
        .and_then(|rest| rest.split(']').next())
        .context("no list of members")?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let find = |member: &str| {
        let folder = root().join(member);
        let packages = metadata["packages"].as_array().into_iter().flatten();
        let package = packages
            .into_iter()
            .find(|package| folder.join("Cargo.toml") == text(&package["manifest_path"]))?;
        let normal = package["dependencies"]
            .as_array()?
            .iter()
            .filter(|dependency| dependency["kind"].is_null());
        Some(Crate {
            name: text(&package["name"]),
            folder,
            dependencies: normal.map(|dependency| text(&dependency["name"])).collect(),
        })
    };
    members
        .split('"')
        .skip(1)
        .step_by(2)
        .map(|member| find(member).with_context(|| format!("no package in {member}")))
        .collect()
}

pub fn check() -> Result<()> {
    let crates = crates()?;
    for (layer, user) in crates.iter().enumerate() {
        for below in &crates[layer..] {
            ensure!(
                !user.dependencies.contains(&below.name),
                "{} uses {}, which is a later layer",
                user.name,
                below.name
            );
        }
        let is_async = ["tokio", "tonic"]
            .iter()
            .any(|name| user.dependencies.iter().any(|dependency| dependency == name));
        ensure!(
            !is_async || user.name == "rondel-worker",
            "{} uses tokio, which only the worker may",
            user.name
        );
    }
    for (name, _) in MUST_NOT_NEED {
        check_needs(
            name,
            &cargo(["tree", "--edges", "normal", "--prefix", "none", "--package", name]).read()?,
        )?;
    }
    eprintln!("The layering of {} crates holds.", crates.len());
    Ok(())
}

/// Checks what `cargo tree` lists for a user of the crate `name`.
pub fn check_needs(name: &str, tree: &str) -> Result<()> {
    let (_, forbidden) = MUST_NOT_NEED
        .iter()
        .find(|rule| rule.0 == name)
        .with_context(|| format!("no rule for {name}"))?;
    let found = tree
        .lines()
        .filter_map(|line| line.split(' ').next())
        .find(|used| forbidden.contains(used));
    ensure!(found.is_none(), "{name} pulls in {}", found.unwrap_or_default());
    Ok(())
}
