//! Which algorithm a call uses. It depends only on what all ranks know alike.
//!
//! The thresholds come from `rondel bench`, except those for more than eight ranks, which balance a
//! message's latency against the bytes that it saves.

use rondel_collective_call::{Algorithm, Kind};
use rondel_transport::Topology;

use super::opening::SMALL_GROUP;
use super::relay::Route;

/// Up to this many bytes sent by a rank of a small group, nothing beats sending them at once.
const EXCHANGE_BYTES: usize = 64 << 10;
/// Up to this size, a call in a large group rides on its opening.
const DOUBLING_BYTES: usize = 8 << 10;
/// Up to this size, a rank of any group can have a message on its way to every other.
const EXCHANGED_PART_BYTES: usize = 4 << 10;
/// From this many bytes for each rank or host, a message for each of those is worth it.
const BANDWIDTH_BYTES: usize = 64 << 10;
/// Up to this many hosts, a chain is hardly longer than a tree.
const SHORT_CHAIN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Each rank sends to every other, and only then receives.
    Exchange,
    /// Each part goes straight to the rank that needs it.
    Direct,
    Doubling,
    Relay(Route),
    /// The ring reducer.
    Ring,
}

/// `bytes` is the size of the call's largest buffer.
#[inline(always)]
pub fn choose(topology: &Topology, kind: Kind, algorithm: Algorithm, bytes: usize) -> Method {
    let size = topology.size();
    let hosts = topology.hosts();
    let is_all_reduce = kind == Kind::AllReduce;
    let has_parts = !matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
    let is_small_group = size <= SMALL_GROUP;
    match (algorithm, kind) {
        (Algorithm::Ring, Kind::AllReduce) => return Method::Ring,
        (Algorithm::Ring, Kind::Reduce) => return Method::Relay(Route::Ring),
        _ => {}
    }

    // Between two ranks, no other algorithm moves less.
    let sent = if has_parts { bytes } else { bytes.saturating_mul(size - 1) };
    if size <= 2 || is_small_group && sent <= EXCHANGE_BYTES {
        return if is_all_reduce { Method::Exchange } else { Method::Direct };
    }
    if algorithm == Algorithm::Reproducible {
        return Method::Direct;
    }

    let fits_the_opening = match kind {
        Kind::AllToAll if bytes / size <= EXCHANGED_PART_BYTES => return Method::Exchange,
        Kind::AllToAll => false,
        Kind::AllGather => bytes <= DOUBLING_BYTES.max(topology.max_message()),
        _ => bytes <= DOUBLING_BYTES,
    };
    if !is_small_group && fits_the_opening {
        return Method::Doubling;
    }

    let shares_network_links = 1 < hosts && hosts < size;
    let is_direct = match kind {
        // Each byte has one destination.
        Kind::AllToAll | Kind::Gather | Kind::Scatter => true,
        // The root would have to send or fold everything once for each rank.
        Kind::Broadcast | Kind::Reduce => hosts == 1 && size <= 3,
        _ if is_small_group => !shares_network_links,
        _ => hosts == 1 && bytes / size >= BANDWIDTH_BYTES,
    };
    if is_direct {
        return Method::Direct;
    }
    let chain_pays = hosts > 1 && (hosts <= SHORT_CHAIN || bytes / hosts >= BANDWIDTH_BYTES);
    Method::Relay(if has_parts || chain_pays { Route::Chain } else { Route::Tree })
}
