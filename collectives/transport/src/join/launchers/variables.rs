//! The environment of this process, and those of its ancestors.

use std::collections::HashMap;
use std::str::FromStr;

use rondel_status::{Result, bail, status};

/// More generations than any nest of launchers and shells has.
const MAX_ANCESTORS: usize = 64;

/// One process's environment variables. One that is empty counts as unset.
#[derive(Default)]
pub struct Variables(HashMap<String, String>);

/// A rank, and the number of ranks in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub rank: usize,
    pub size: usize,
}

impl Variables {
    pub fn of_this_process() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    /// Those with which this process's parent was started, then its grandparent, and so on, for as
    /// far as the system shows them.
    pub fn of_ancestors() -> Vec<Self> {
        let mut ancestors = Vec::new();
        let mut next = Some(std::os::unix::process::parent_id());
        while let Some(process) = next
            && ancestors.len() < MAX_ANCESTORS
            && let Ok(environment) = std::fs::read(format!("/proc/{process}/environ"))
        {
            ancestors.push(Self::parse(String::from_utf8_lossy(&environment).split('\0')));
            next = parent_of(process);
        }
        ancestors
    }

    /// From entries of the form `NAME=value`.
    pub fn parse<'a>(entries: impl Iterator<Item = &'a str>) -> Self {
        let pairs = entries.filter_map(|entry| entry.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// The value as it is, spaces included.
    pub fn raw(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Some(self.raw(name).trim()).filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The value of the first of `names` that is set.
    pub fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    /// The values of those `names` that are set, with slashes between them.
    pub fn joined(&self, names: &[&str]) -> String {
        Vec::from_iter(names.iter().filter_map(|name| self.get(name))).join("/")
    }

    /// Those `names` that are set, as a shell would set them.
    pub fn show(&self, names: &[&str]) -> String {
        let entry = |name: &&str| Some(format!("{name}={}", self.get(name)?));
        Vec::from_iter(names.iter().filter_map(entry)).join(" ")
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.get(name) else { return Ok(None) };
        let invalid = |_| status!(InvalidArgument, "{name}={text} is not a valid number");
        text.parse().map(Some).map_err(invalid)
    }

    /// The position that two variables give, if the rank's is set.
    pub fn position(&self, rank_name: &str, size_name: &str) -> Result<Option<Position>> {
        let Some(rank) = self.number(rank_name)? else { return Ok(None) };
        match self.number(size_name)? {
            Some(size) if rank < size => Ok(Some(Position { rank, size })),
            Some(size) => {
                bail!(InvalidArgument, "{rank_name}={rank} must be less than {size_name}={size}")
            }
            None => bail!(
                InvalidArgument,
                "{rank_name} is set, but {size_name} is not; set it to the number of processes"
            ),
        }
    }
}

fn parent_of(process: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
