//! Installing `rondel` as users do, and running it away from the checkout.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root, target};
use crate::{layers, manual};

const MAX_BYTES: u64 = 30 << 20;
const SYSTEM_LIBRARIES: [&str; 8] =
    ["linux-vdso", "ld-linux", "libc.", "libm.", "libgcc_s", "libdl", "libpthread", "librt"];

pub fn from_git() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let start = Instant::now();
    let url = format!("file://{}", root().display());
    let mut install = cargo(["install", "--locked", "--root", ".", "--git", &url, "rondel"]);
    install.current_dir(&outside).env_remove("CARGO_TARGET_DIR").run()?;
    let rondel = outside.path().join("bin/rondel");
    let bytes = fs::metadata(&rondel)?.len();
    eprintln!(
        "A clean build took {:.0?}, and rondel has {:.1} MiB.",
        start.elapsed(),
        bytes as f64 / f64::from(1 << 20)
    );
    ensure!(bytes < MAX_BYTES, "that is over the limit of {MAX_BYTES} bytes");
    main_job(&rondel, outside.path())
}

pub fn from_packages() -> Result<()> {
    let private = ["xtask", "rondel-tests"];
    let mut package = cargo(["package", "--workspace", "--allow-dirty", "--no-verify"]);
    package.args(private.iter().flat_map(|name| ["--exclude", name])).run()?;

    // The unpacked crates stand in for the registry's.
    let outside = tempfile::tempdir()?;
    let version = env!("CARGO_PKG_VERSION");
    let mut patches = String::from("[patch.crates-io]\n");
    for layers::Crate { name, .. } in
        layers::crates()?.iter().filter(|member| !private.contains(&&*member.name))
    {
        let archive = target().join(format!("package/{name}-{version}.crate"));
        command("tar").arg("-xzf").arg(archive).current_dir(&outside).read()?;
        if name != "rondel" {
            patches += &format!("{name}.path = '{name}-{version}'\n");
        }
    }
    fs::create_dir(outside.path().join(".cargo"))?;
    fs::write(
        outside.path().join(".cargo/config.toml"),
        patches + "[profile.dev]\ndebug = false\n",
    )?;
    let folder = outside.path().join(format!("rondel-{version}"));
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    cargo(["build"])
        .current_dir(&folder)
        .env("CARGO_TARGET_DIR", target().join("packaged"))
        .run()?;
    main_job(&target().join("packaged/debug/rondel"), outside.path())
}

fn main_job(rondel: &Path, folder: &Path) -> Result<()> {
    if cfg!(target_os = "linux") {
        for line in command("ldd").arg(rondel).read()?.lines() {
            ensure!(
                SYSTEM_LIBRARIES.iter().any(|name| line.contains(name)),
                "rondel needs {}",
                line.trim()
            );
        }
    }
    fs::copy(root().join("examples/train-digits/graph.pb"), folder.join("graph.pb"))?;
    let job = "run graph.pb --cpus 2 --algorithm ring --init init --steps 300 --target train --watch loss --fetch accuracy";
    let output = command(rondel).args(job.split(' ')).current_dir(folder).read()?;
    manual::ensure_digits_are_learnt(&output)
}
