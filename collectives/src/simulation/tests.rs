use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

const KINDS: [Kind; 8] = [
    Kind::AllReduce,
    Kind::Broadcast,
    Kind::Reduce,
    Kind::AllGather,
    Kind::ReduceScatter,
    Kind::AllToAll,
    Kind::Gather,
    Kind::Scatter,
];

/// Up to `most` ranks, dealt in any order to hosts of any sizes.
fn layouts(most: usize, most_hosts: usize) -> impl Strategy<Value = Vec<usize>> {
    (1..=most, 1..=most_hosts).prop_flat_map(|(size, hosts)| vec(0..hosts.min(size), size))
}

fn count_hosts(layout: &[usize]) -> usize {
    BTreeSet::from_iter(layout).len()
}

#[test]
fn every_call_scales_to_1024_ranks() {
    let hosts = Vec::from_iter((0..1024).map(|rank| rank % 128));
    for kind in KINDS {
        let small = Simulation::new(kind, 4096).run(&hosts).unwrap();
        if kind == Kind::AllToAll {
            assert_eq!((small.crossings, small.connections), (1, 1023 + 19));
            continue;
        }
        assert_eq!((small.steps, small.crossings, small.connections), (10, 7, 10 + 19), "{kind:?}");
        let medium = Simulation::new(kind, 128 << 10).run(&hosts).unwrap();
        assert!(medium.bytes_per_host <= 4 * (128 << 10), "{kind:?}: {medium:?}");
    }
}

#[test]
fn a_large_all_reduce_loads_every_hosts_link_alike() {
    let hosts = Vec::from_iter((0..48).map(|rank| rank / 4));
    let cost = Simulation::new(Kind::AllReduce, 3 << 20).run(&hosts).unwrap();
    assert_eq!(cost.bytes_per_host, 2 * 11 * (3 << 20) / 12);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn no_schedule_deadlocks(
        hosts in layouts(40, 14),
        bytes in (0..23u32).prop_flat_map(|bits| 0..1usize << bits),
        element in select(vec![ElementType::Bf16, ElementType::F64]),
        algorithm in select(vec![Algorithm::Auto, Algorithm::Auto, Algorithm::Ring, Algorithm::Reproducible]),
        root: Index,
    ) {
        let size = hosts.len();
        for kind in KINDS {
            Simulation { kind, bytes, element, algorithm, root: root.index(size) }.run(&hosts)?;
        }
        let start = |rank: usize| bytes * rank * rank / size / size;
        let zeros = vec![0; bytes];
        let mut all = vec![0; bytes];
        simulate(&hosts, |wire| {
            algorithms::all_gather(wire, &zeros[start(wire.rank)..start(wire.rank + 1)], &mut all, start)
        })?;
    }

    #[test]
    fn a_large_call_enters_each_host_as_seldom_as_it_can(hosts in layouts(24, 12), root: Index) {
        let bytes = hosts.len() * (96 << 10);
        for (kind, passes) in KINDS.into_iter().zip([2, 1, 1, 1, 1]) {
            let call = Simulation { root: root.index(hosts.len()), ..Simulation::new(kind, bytes) };
            let least = passes * (count_hosts(&hosts) - 1) * bytes;
            prop_assert_eq!(call.run(&hosts)?.bytes_between_hosts, least, "{:?}", kind);
        }
    }

    #[test]
    fn a_small_call_crosses_once_for_each_doubling_of_the_hosts(hosts in layouts(60, 40), root: Index) {
        let doublings = count_hosts(&hosts).next_power_of_two().ilog2() as usize;
        for kind in KINDS.into_iter().chain([Kind::Barrier]) {
            let call = Simulation { root: root.index(hosts.len()), ..Simulation::new(kind, 1024) };
            prop_assert!(call.run(&hosts)?.crossings <= doublings, "{:?}", kind);
        }
    }
}
