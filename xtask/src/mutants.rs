//! A test that cannot fail shows nothing. Each `xtask/mutants/<package>--<bug>.patch` seeds a race
//! into a copy of the workspace, and the loom models or the simulation of that package must then fail.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::loom;
use crate::shell::{Run, cargo, command, root, target, tracked_files};

/// The package that is checked by a simulation, and has no threads for loom.
const SIMULATED: &str = "rondel-membership";

pub fn all() -> Result<()> {
    let copy = target().join("mutants/workspace");
    let build = target().join("mutants/build");
    copy_workspace(&copy)?;
    let mut patches = fs::read_dir(root().join("xtask/mutants"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<PathBuf>>>()?;
    patches.sort();

    // From the last layer to the first, so that no crate is built twice without its own patch.
    for package in loom::packages()?.into_iter().rev().chain([SIMULATED.into()]) {
        let is_own = |patch: &&PathBuf| {
            patch
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(&format!("{package}--")))
        };
        ensure!(
            patches.iter().any(|patch| is_own(&patch)),
            "{package} has loom models but no seeded bug"
        );
        for patch in patches.iter().filter(is_own) {
            let name = patch.file_stem().unwrap_or_default().display();
            let test = || {
                let mut test = if package == SIMULATED {
                    simulation(&build)
                } else {
                    loom::test(std::slice::from_ref(&package), &build)
                };
                test.current_dir(&copy);
                test
            };
            apply(&copy, patch, &[])?;
            test().arg("--no-run").read()?; // A patch that does not compile has not been caught.
            let survived = test().output()?.status.success();
            apply(&copy, patch, &["--reverse"])?;
            ensure!(!survived, "no model caught {name}");
            eprintln!("caught {name}");
        }
    }
    Ok(())
}

fn simulation(build: &Path) -> Command {
    let mut command = cargo(["test", "--lib", "--package", SIMULATED]);
    command.arg("--target-dir").arg(build.join("simulation")).env("PROPTEST_MAX_SHRINK_ITERS", "0");
    command
}

fn apply(copy: &Path, patch: &Path, options: &[&str]) -> Result<()> {
    // The ceiling keeps git from finding the real repository above the copy.
    let mut git = command("git");
    git.current_dir(copy)
        .env("GIT_CEILING_DIRECTORIES", copy.parent().unwrap_or(copy))
        .arg("apply")
        .args(options)
        .arg(patch)
        .read()
        .map(drop)
}

/// Copies the files that differ, so that cargo keeps what it has built from the others.
fn copy_workspace(copy: &Path) -> Result<()> {
    for file in tracked_files("*")? {
        let bytes = fs::read(root().join(&file))?;
        let destination = copy.join(file);
        if fs::read(&destination).ok().as_ref() != Some(&bytes) {
            fs::create_dir_all(destination.parent().unwrap_or(copy))?;
            fs::write(destination, bytes)?;
        }
    }
    Ok(())
}
