//! Files as strings of bytes: one, those of a folder, or those of a list.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{ByteString, Shape};

use super::lines;
use crate::builder::Builder;
use crate::feed::{Sizes, Strings};
use crate::input::Layout;
use crate::stream::{Stream, head};
use crate::{Feed, Input, limits};

/// What desktops and batch jobs leave beside data. Hidden files are left out too.
const LITTER: [&str; 4] = ["Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS"];

/// A file is read when its row is.
struct Files {
    paths: Vec<PathBuf>,
    sizes: Sizes,
}

pub(crate) fn read_one(path: &Path, input: &Input) -> Result<Feed> {
    let mut builder = Builder::new(input)?;
    builder.push_bytes(&content(path)?)?;
    builder.finish(Shape::SCALAR, Layout::Nested)
}

/// `path` is a folder, or a file with a path on each line.
pub(crate) fn read_all(path: &Path, input: &Input) -> Result<Feed> {
    let paths = if path.is_dir() { in_folder(path)? } else { in_list(path)? };
    let mut sizes = Sizes::default();
    for path in &paths {
        sizes.add(size_of_file(path).context(|| path.display())?);
    }
    Feed::of_strings(input, Files { paths, sizes })
}

/// The files of a folder and of those inside it, in the order of their names' bytes. There is at
/// least one.
pub(crate) fn in_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    walk(folder, 1, &mut paths)?;
    ensure!(!paths.is_empty(), InvalidArgument, "the folder has no files");
    paths.sort_unstable_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    Ok(paths)
}

fn walk(folder: &Path, depth: u64, paths: &mut Vec<PathBuf>) -> Result<()> {
    limits::FOLDERS.check(depth).context(|| folder.display())?;
    for entry in fs::read_dir(folder).context(|| folder.display())? {
        let entry = entry?;
        let name = entry.file_name();
        if name.as_bytes().starts_with(b".") || LITTER.iter().any(|&litter| name == litter) {
            continue;
        }
        let path = entry.path();
        if path.is_dir() {
            walk(&path, depth + 1, paths)?;
        } else {
            limits::FILES.check(paths.len() as u64 + 1)?;
            paths.push(path);
        }
    }
    Ok(())
}

/// Paths count from the list's folder, or from the working one if the list is piped.
fn in_list(list: &Path) -> Result<Vec<PathBuf>> {
    let is_piped = !list.is_file() || list.starts_with("/dev/stdin");
    let folder = list.parent().filter(|_| !is_piped).unwrap_or(Path::new(""));
    let mut paths = Vec::new();
    lines::for_each(&Stream::open(list)?, |line| {
        limits::FILES.check(paths.len() as u64 + 1)?;
        let path = folder.join(OsStr::from_bytes(line.trim_ascii()));
        ensure!(path.try_exists()?, NotFound, "there is no file {}", path.display());
        paths.push(path);
        Ok(())
    })?;
    Ok(paths)
}

fn size_of_file(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), InvalidArgument, "it is not a regular file");
    limits::RECORD.check(metadata.len())?;
    Ok(metadata.len())
}

fn content(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    limits::RECORD.check(file.metadata()?.len())?;
    let content = head(file, limits::RECORD.most as usize + 1)?;
    limits::RECORD.check(content.len() as u64)?; // A pipe has no size beforehand.
    Ok(content)
}

impl Strings for Files {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn read(&self, range: Range<usize>, strings: &mut Vec<ByteString>) -> Result<()> {
        for path in &self.paths[range] {
            strings.push(content(path).context(|| path.display())?.into());
        }
        Ok(())
    }
}
