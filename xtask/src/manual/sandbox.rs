//! Where a page's commands run: a scratch folder that looks like the one its reader stands in, with
//! the programs that the page assumes, and a network of its own.

use std::collections::BTreeSet;
use std::env;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::pages::Page;
use crate::conda;
use crate::shell::{command, debug_binary, empty_folder, isolated, root, target, tracked_files};
use crate::tools::{TENSORFLOW, Venv, prepared};

pub struct Sandbox {
    folder: PathBuf,
    /// Folders of programs, to go before the `PATH`.
    programs: Vec<PathBuf>,
}

impl Sandbox {
    pub fn new(page: &Page) -> Result<Self> {
        let folder = empty_folder(&format!("manual/{}", page.slug()))?;
        let original = readers_folder(&page.path);
        // `target` is where the commands that build leave their programs.
        let mut entries = BTreeSet::from([PathBuf::from("target")]);
        for file in tracked_files("*")? {
            if let Ok(inside) = Path::new(&file).strip_prefix(original) {
                entries.extend(inside.iter().next().map(PathBuf::from));
            }
        }
        for entry in entries {
            symlink(root().join(original).join(&entry), folder.join(entry))?;
        }

        let mut programs = Vec::new();
        if page.commands.iter().any(|command| command.contains("rondel ")) || !page.rust.is_empty()
        {
            programs.extend(debug_binary()?.parent().map(PathBuf::from));
        }
        match &*page.path {
            "docs/keras.md" | "docs/text.md" | "docs/worker.md" => {
                programs.push(Venv::new("tensorflow", TENSORFLOW)?.bin());
            }
            "docs/pytorch.md" | "docs/python.md" => programs.push(Venv::with_torchrun()?.bin()),
            "docs/candle.md" => programs.push(conda::prefix(conda::OPEN_MPI)?.join("bin")),
            _ => {}
        }
        Ok(Self { folder, programs })
    }

    /// Further arguments become `$0` and the following.
    pub fn shell(&self, script: &str) -> Result<Command> {
        let mut shell = self.equip(isolated("sh"))?;
        shell.args(["-ec", script]).current_dir(&self.folder);
        shell.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        shell.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
        Ok(shell)
    }

    /// For a command that builds or installs. It leaves nothing outside the build folders.
    pub fn shell_in_checkout(&self, script: &str) -> Result<Command> {
        let mut shell = self.equip(command("sh"))?;
        shell.args(["-ec", script]);
        shell.env("CARGO_INSTALL_ROOT", target().join("manual/installed")).env("BROWSER", "true");
        if script.starts_with("pip ") {
            // An unoptimised wheel shares most of its build with `cargo xtask python`.
            shell.env("MATURIN_PEP517_ARGS", "--profile dev").env("CARGO_TARGET_DIR", target());
        } else {
            shell.env_remove("CARGO_TARGET_DIR");
        }
        Ok(shell)
    }

    fn equip(&self, command: Command) -> Result<Command> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = self.programs.iter().cloned().chain(env::split_paths(&inherited));
        let mut command = prepared(command);
        command.env("PATH", env::join_paths(folders)?);
        Ok(command)
    }
}

/// The folder in which a page tells its reader to stand.
fn readers_folder(page: &str) -> &str {
    match page {
        "docs/keras.md" => "examples/keras",
        "docs/text.md" => "examples/text",
        _ => page.strip_suffix("/README.md").unwrap_or(""),
    }
}
