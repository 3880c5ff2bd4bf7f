//! The workspace's test programs, for tasks that run them in their own way.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use crate::layers;
use crate::shell::{Run, cargo, command};

pub struct Program {
    pub package: String,
    /// The package's folder, in which its tests run.
    pub folder: PathBuf,
    pub path: PathBuf,
}

/// Builds the programs that cargo's options `selection` pick.
pub fn programs(selection: &[&str]) -> Result<Vec<Program>> {
    let crates = layers::crates()?;
    let messages = cargo(["test", "--no-run", "--message-format", "json-render-diagnostics"])
        .args(selection)
        .read()?;
    let program = |line: &str| {
        let message = serde_json::from_str::<Value>(line)
            .ok()
            .filter(|message| message["profile"]["test"] == true)?;
        let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
        let package = crates.iter().find(|member| member.folder == folder)?.name.clone();
        Some(Program {
            package,
            folder: folder.into(),
            path: message["executable"].as_str()?.into(),
        })
    };
    Ok(messages.lines().filter_map(program).collect())
}

impl Program {
    /// The full names of its tests.
    pub fn tests(&self) -> Result<Vec<String>> {
        let listed = command(&self.path).args(["--list", "--format", "terse"]).read()?;
        Ok(listed
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .map(String::from)
            .collect())
    }
}
