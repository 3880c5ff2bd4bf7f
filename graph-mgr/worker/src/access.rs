//! Which hosts may call.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use rondel_status::{Result, Status, bail, ensure};
use rondel_sync::Deadline;

/// Names are looked up again after this long, since the hosts of a cluster come and go.
const FRESH: Duration = Duration::from_secs(2);

/// Hosts that may call a server: an address, a network such as `10.0.0.0/8`, or a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts(Pattern);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Network(IpAddr, u32),
    Name(String),
}

/// An address's bits from the top, and how many it has.
fn bits(address: IpAddr) -> (u128, u32) {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96, 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}

impl FromStr for Hosts {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        let (address, prefix) =
            text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
        if let Ok(address) = address.trim_matches(['[', ']']).parse() {
            let len = bits(address).1;
            let Some(prefix) = prefix
                .map_or(Some(len), |prefix| prefix.parse().ok())
                .filter(|&prefix| prefix <= len)
            else {
                bail!(InvalidArgument, "in {text:?}, the prefix is not a number from 0 to {len}");
            };
            return Ok(Self(Pattern::Network(address, prefix)));
        }
        let is_name = !text.is_empty()
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        ensure!(
            is_name,
            InvalidArgument,
            "{text:?} is not an address, a network such as 10.0.0.0/8, or a host's name"
        );
        Ok(Self(Pattern::Name(text.into())))
    }
}

impl Hosts {
    /// The host of `host:port`.
    pub(crate) fn of(address: &str) -> Option<Self> {
        address.rsplit_once(':')?.0.parse().ok()
    }

    fn name(&self) -> Option<&str> {
        if let Pattern::Name(name) = &self.0 { Some(name) } else { None }
    }

    pub(crate) fn contains(&self, caller: IpAddr) -> bool {
        let Pattern::Network(network, prefix) = self.0 else { return false };
        let (ours, len) = bits(network);
        let (theirs, their_len) = bits(caller);
        len == their_len && (ours ^ theirs).leading_zeros() >= prefix
    }
}

/// Decides on callers. It looks names up only when a caller matches no address, so a server starts
/// without DNS.
#[derive(Default)]
pub(crate) struct Gate(tokio::sync::Mutex<Resolved>);

#[derive(Default)]
struct Resolved {
    hosts: Vec<Hosts>,
    addresses: HashSet<IpAddr>,
    stale: Deadline,
}

impl Gate {
    pub async fn admits(&self, caller: IpAddr, allowed: &[Hosts]) -> bool {
        if allowed.iter().any(|hosts| hosts.contains(caller)) {
            return true;
        }
        let mut resolved = self.0.lock().await;
        if resolved.hosts != allowed
            || !resolved.addresses.contains(&caller) && resolved.stale.has_passed()
        {
            let names = BTreeSet::from_iter(allowed.iter().filter_map(Hosts::name));
            let look_up = |name: &str| tokio::spawn(tokio::net::lookup_host(format!("{name}:0")));
            let mut addresses = HashSet::new();
            for found in Vec::from_iter(names.into_iter().map(look_up)) {
                addresses.extend(
                    found
                        .await
                        .into_iter()
                        .flatten()
                        .flatten()
                        .map(|found| found.ip().to_canonical()),
                );
            }
            *resolved = Resolved { hosts: allowed.into(), addresses, stale: FRESH.into() };
        }
        resolved.addresses.contains(&caller)
    }
}
