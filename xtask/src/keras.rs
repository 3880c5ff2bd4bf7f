//! Runs the commands of `docs/keras.md`.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, debug_binary, root, target};
use crate::tools::{TENSORFLOW, Venv};

pub fn main() -> Result<()> {
    let rondel = debug_binary()?;
    let venv = Venv::new("tensorflow", TENSORFLOW)?;
    let scratch = target().join("keras");
    if scratch.exists() {
        fs::remove_dir_all(&scratch)?;
    }
    fs::create_dir_all(&scratch)?;
    for script in ["export.py", "compare.py"] {
        fs::copy(root().join("examples/keras").join(script), scratch.join(script))?;
    }

    let guide = fs::read_to_string(root().join("docs/keras.md"))?;
    let blocks =
        Vec::from_iter(guide.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()));
    ensure!(!blocks.is_empty(), "the guide has no commands");
    blocks.into_iter().try_for_each(|block| {
        venv.shell(&rondel.with_file_name(""), block)?.current_dir(&scratch).run()
    })
}
