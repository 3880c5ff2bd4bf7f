//! The checks of the CUDA code that the tests cannot make: against NVIDIA's libraries, and on a
//! card.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root, target};
use crate::tools::Venv;

const MAX_BYTES: u64 = 40 << 20;

/// Unpacks the archive that follows it, and runs the check there.
const HEADER: &str = r#"#!/bin/sh
folder=$(mktemp -d) || exit
trap 'rm -rf "$folder"' EXIT
tail -n +7 "$0" | tar -xzf - -C "$folder" || exit
RONDEL_CASES="${RONDEL_CASES:-$folder/conformance/cases}" "$folder/rondel-gpu-check" "$@"
exit
"#;

const PROGRAM: [&str; 6] =
    ["--package", "rondel-tests", "--features", "gpu-check", "--bin", "rondel-gpu-check"];

pub fn check_libraries() -> Result<()> {
    Venv::new("cuda", &["nvidia-cuda-nvrtc==13.*", "nvidia-nccl-cu13"])?;
    // The libraries are found as a user's would be: in the wheels of the active environment.
    let mut check = cargo(["run"].into_iter().chain(PROGRAM).chain(["--", "libraries"]));
    check.env("VIRTUAL_ENV", crate::shell::tools_folder().join("cuda")).run()
}

pub fn pack() -> Result<()> {
    cargo(["build", "--release"].into_iter().chain(PROGRAM)).run()?;
    let archive = target().join("rondel-gpu-check.tar.gz");
    let program = target().join("rondel-gpu-check");
    let mut tar = command("tar");
    tar.arg("-czf").arg(&archive).arg("-C").arg(target().join("release")).arg("rondel-gpu-check");
    tar.arg("-C").arg(root().join("tests")).arg("conformance/cases").run()?;
    fs::write(&program, [HEADER.as_bytes(), &fs::read(&archive)?].concat())?;
    fs::remove_file(archive)?;
    command("chmod").arg("+x").arg(&program).run()?;

    let bytes = fs::metadata(&program)?.len();
    ensure!(
        bytes < MAX_BYTES,
        "{} takes {bytes} bytes, over the limit of {MAX_BYTES}",
        program.display()
    );
    println!(
        "Copy {} ({} MiB) to a machine with a GPU, and run it.",
        program.display(),
        bytes.div_ceil(1 << 20)
    );
    Ok(())
}
