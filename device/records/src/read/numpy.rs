//! `.npy` and `.npz` files.

use std::path::Path;

use rondel_npy::{Archive, Array};
use rondel_status::{Result, ResultExt};

use super::Found;
use crate::{Feed, Input, names};

pub(crate) fn read(path: &Path, inputs: &[Input]) -> Result<Found> {
    if let [input] = inputs {
        return Ok(vec![(0, feed(path, input, Array::open_preferring(path, &input.name)?)?)]);
    }
    let mut archive = Archive::open(path).context(|| "feeding several inputs by name")?;
    let members = archive.names();
    let mut found = Found::new();
    for (index, input) in inputs.iter().enumerate() {
        if members.contains(&input.name) {
            found.push((index, feed(path, input, archive.array(&path.display(), &input.name)?)?));
        }
    }
    if found.is_empty() {
        return Err(names::not_found("array", inputs, &members).context(path.display()));
    }
    Ok(found)
}

pub(crate) fn feed(path: &Path, input: &Input, array: Array) -> Result<Feed> {
    Feed::of_array(input, array).context(|| format!("{}, for '{}'", path.display(), input.name))
}
