//! The tests of the crates that hold `unsafe`, under Valgrind's Memcheck.

use anyhow::{Context, Result};

use crate::shell::{Run, command};
use crate::suite;

/// Each package, with the tests that reach its `unsafe` blocks. The bindings of NVIDIA's libraries
/// need a GPU.
const CHECKED: &[(&str, &[&str])] = &[
    ("rondel-simd", &[]),
    ("rondel-pool", &[]),
    ("rondel-transport", &[]),
    ("rondel-collectives", &["values::buffers_that_are_lent", "values::every_type_and_op"]),
    ("rondel-gemm", &[]),
];

pub fn all() -> Result<()> {
    command("valgrind").arg("--version").read().context("this needs Valgrind")?;
    let mut selection =
        Vec::from_iter(CHECKED.iter().flat_map(|(package, _)| ["--package", package]));
    // rustix would otherwise ask the kernel where the vDSO is, which Valgrind has unmapped.
    selection.extend(["--features", "rustix/use-libc-auxv"]);
    for program in suite::programs(&selection)? {
        let Some((_, tests)) = CHECKED.iter().find(|(package, _)| *package == program.package)
        else {
            continue;
        };
        let mut valgrind = command("valgrind");
        // Fair scheduling lets a thread that spins for another make progress.
        valgrind
            .args(["--quiet", "--error-exitcode=99", "--fair-sched=yes"])
            .arg(&program.path)
            .args(*tests);
        valgrind.current_dir(&program.folder).env("PROPTEST_CASES", "4").run()?;
    }
    Ok(())
}
