//! The Rust examples, as the programs of a package outside the workspace.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::pages::Page;
use crate::layers;
use crate::shell::{Run, cargo, empty_folder, root, target};

/// The built program of one of the page's examples.
pub fn path(page: &Page, index: usize) -> PathBuf {
    target().join("debug").join(name(page, index))
}

fn name(page: &Page, index: usize) -> String {
    format!("{}-{}", page.slug(), index + 1)
}

pub fn build(pages: &[Page]) -> Result<()> {
    let package = empty_folder("manual/programs")?;
    let sources = package.join("src/bin");
    fs::create_dir_all(&sources)?;
    let crates = layers::crates()?;
    let mut dependencies = BTreeSet::new();
    for page in pages {
        for (index, code) in page.rust.iter().enumerate() {
            fs::write(sources.join(name(page, index) + ".rs"), with_main(code))?;
            for member in &crates {
                if code.contains(&format!("{}::", member.name.replace('-', "_"))) {
                    dependencies.insert(format!("{}.path = {:?}\n", member.name, member.folder));
                }
            }
        }
    }
    if dependencies.is_empty() {
        return Ok(());
    }

    let header =
        "[package]\nname = 'manual'\nedition = '2024'\n[workspace]\n[profile.dev]\ndebug = false";
    let manifest = format!("{header}\n[dependencies]\n{}", String::from_iter(dependencies));
    fs::write(package.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    cargo(["build", "--quiet"]).current_dir(package).env("CARGO_TARGET_DIR", target()).run()
}

/// As in Rust's own docs, an example without a `main` is the body of one that may use `?`.
fn with_main(code: &str) -> String {
    if code.contains("fn main(") {
        return code.into();
    }
    format!("fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{code}Ok(())\n}}\n")
}
