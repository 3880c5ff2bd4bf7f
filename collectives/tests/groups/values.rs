//! Every call gives the right values.

use proptest::prelude::*;
use rondel_collectives::{Algorithm, Code, Element, Group, ReduceOp, bf16, f16};

use crate::harness::{Links, everywhere, expect_error, on_threads};

const ALGORITHMS: [Algorithm; 3] = [Algorithm::Auto, Algorithm::Ring, Algorithm::Reproducible];

/// Repeats a pattern whose period divides no piece's length.
fn tile<T: Copy>(len: usize, value: impl Fn(usize) -> T) -> Vec<T> {
    let mut values = (0..251).map(value).collect::<Vec<_>>().repeat(len.div_ceil(251));
    values.truncate(len);
    values
}

fn input(rank: usize, len: usize) -> Vec<i32> {
    tile(len, |i| (i * (rank + 1) + rank) as i32)
}

fn total(size: usize, len: usize) -> Vec<i32> {
    tile(len, |i| (0..size).map(|rank| (i * (rank + 1) + rank) as i32).sum())
}

fn check_reductions(group: &mut Group, len: usize) {
    let rank = group.rank();
    let size = group.size();
    let mine = input(rank, len);
    let sum = total(size, len);
    let root = len % size;
    let mut shared = group.alloc::<i32>(len + 3).unwrap();
    for algorithm in ALGORITHMS {
        group.set_algorithm(algorithm);
        let mut values = mine.clone();
        group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
        assert!(values == sum, "all_reduce of {len} by {algorithm:?}");

        // All ranks lend, and then all but the root.
        for lends in [true, rank != root] {
            let values = if lends { &mut shared[3..] } else { &mut values[..] };
            values.copy_from_slice(&mine);
            group.all_reduce(values, ReduceOp::Sum).unwrap();
            assert!(values == sum, "all_reduce of {len} shared by {algorithm:?}");
        }

        values.copy_from_slice(&mine);
        group.reduce(&mut values, ReduceOp::Sum, root).unwrap();
        assert!(
            values == *if rank == root { &sum } else { &mine },
            "reduce of {len} by {algorithm:?}"
        );
    }
}

fn check_the_rest(group: &mut Group, len: usize) {
    let rank = group.rank();
    let size = group.size();
    let root = len % size;
    let mine = input(rank, len);
    let whole = input(rank, size * len);
    let joined: Vec<_> = (0..size).map(|rank| input(rank, len)).collect::<Vec<_>>().concat();
    let my_part = |whole: Vec<i32>| whole[rank * len..][..len].to_vec();
    let mut part = mine.clone();
    let mut all = vec![-1; size * len];

    group.broadcast(&mut part, root).unwrap();
    assert!(part == input(root, len));
    group.all_gather(&mine, &mut all).unwrap();
    assert!(all == joined);
    group.reduce_scatter(&whole, &mut part, ReduceOp::Sum).unwrap();
    assert!(part == my_part(total(size, size * len)));
    group.all_to_all(&whole, &mut all).unwrap();
    assert!(
        all == (0..size).map(|from| my_part(input(from, size * len))).collect::<Vec<_>>().concat()
    );
    group.gather(&mine, if rank == root { &mut all } else { &mut [] }, root).unwrap();
    assert!(rank != root || all == joined);
    group.scatter(if rank == root { &joined } else { &[] }, &mut part, root).unwrap();
    assert!(part == mine);

    let piece = |from: usize, to: usize| input(from + to, len * ((2 * from + to) % 3) / 2);
    let (sent, wanted): (Vec<_>, Vec<_>) =
        (0..size).map(|other| (piece(rank, other), piece(other, rank))).unzip();
    let [sent_counts, wanted_counts] =
        [&sent, &wanted].map(|parts| Vec::from_iter(parts.iter().map(Vec::len)));
    let mut received = input(size + 7, wanted_counts.iter().sum());
    group.all_to_all_uneven(&sent.concat(), &sent_counts, &mut received, &wanted_counts).unwrap();
    assert!(received == wanted.concat());

    let counts: Vec<_> = (0..size).map(|rank| len * (rank % 3) / 2).collect();
    let uneven = (0..size).map(|rank| input(rank, counts[rank])).collect::<Vec<_>>().concat();
    assert!(group.all_gather_uneven(&input(rank, counts[rank])).unwrap() == (uneven, counts));
    group.barrier().unwrap();
}

/// The calls other than all-reduce, on inputs that peers can read in place.
fn check_lent_inputs(group: &mut Group, len: usize) {
    let rank = group.rank();
    let size = group.size();
    let root = len % size;
    let part = |from: usize| input(from, size * len)[rank * len..][..len].to_vec();
    let firsts = Vec::from_iter((0..size).flat_map(|from| input(from, len)));
    let mut shared = group.alloc::<i32>(size * len + 3).unwrap();
    let mut private = vec![0; size * len];
    // All ranks lend, then all but the root, and then only the root.
    for lends in [true, rank != root, rank == root] {
        let whole = if lends { &mut shared[3..] } else { &mut private[..] };
        whole.copy_from_slice(&input(rank, size * len));
        let mut mine = vec![-1; len];
        let mut all = vec![-1; size * len];

        group.all_gather(&whole[..len], &mut all).unwrap();
        assert!(all == firsts);
        group.all_to_all(whole, &mut all).unwrap();
        assert!(all == Vec::from_iter((0..size).flat_map(part)));
        group.gather(&whole[..len], &mut all, root).unwrap();
        assert!(rank != root || all == firsts);
        group.scatter(whole, &mut mine, root).unwrap();
        assert!(mine == part(root));
        group.reduce_scatter(whole, &mut mine, ReduceOp::Sum).unwrap();
        assert!(mine == total(size, size * len)[rank * len..][..len]);
        group.reduce(&mut whole[..len], ReduceOp::Sum, root).unwrap();
        assert!(whole[..len] == if rank == root { total(size, len) } else { input(rank, len) });
        group.broadcast(&mut whole[..len], root).unwrap();
        assert!(whole[..len] == total(size, len));
    }
}

#[test]
fn reductions_at_every_length() {
    everywhere(&[1, 2, 3, 9], |mut group| {
        for len in [0, 1, 2, 257, 5003, 300_001] {
            check_reductions(&mut group, len);
        }
    });
}

/// It reaches all the code that works on a peer's memory, and is short enough for
/// `cargo xtask valgrind`.
#[test]
fn buffers_that_are_lent() {
    for links in [Links::Threads, Links::Shm] {
        on_threads(links, 3, |mut group| {
            check_reductions(&mut group, 70_001);
            check_lent_inputs(&mut group, 70_001);
        });
    }
}

#[test]
fn any_ranks_may_lend() {
    everywhere(&[1, 2, 9], |mut group| check_lent_inputs(&mut group, 17_001));
}

#[test]
fn the_other_calls_at_every_length() {
    everywhere(&[1, 2, 4, 10], |mut group| {
        for len in [0, 1, 259, 40_003] {
            check_the_rest(&mut group, len);
        }
    });
}

#[test]
fn every_type_and_op() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(group: &mut Group, from: fn(u8) -> T) {
        use ReduceOp::*;
        for (op, expected) in [(Sum, 12), (Mean, 4), (Product, 48), (Min, 2), (Max, 6)] {
            let mut values = [from(2 + 2 * group.rank() as u8); 70];
            group.all_reduce(&mut values, op).unwrap();
            assert_eq!(values, [from(expected); 70], "{op:?}");
        }
    }
    on_threads(Links::Mixed, 3, |mut group| {
        for algorithm in ALGORITHMS {
            group.set_algorithm(algorithm);
            macro_rules! each {
                ($($ty:ty)*) => { $(check(&mut group, |value| value as $ty);)* };
            }
            each!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize f32 f64);
            check(&mut group, f16::from);
            check(&mut group, bf16::from);
        }
    });
}

#[test]
fn halves_accumulate_in_f32() {
    everywhere(&[8, 12], |mut group| {
        for (algorithm, len) in ALGORITHMS
            .into_iter()
            .flat_map(|algorithm| [0, 1, 5000, 400_000].map(|len| (algorithm, len)))
        {
            group.set_algorithm(algorithm);
            let mut values =
                [bf16::from_f32(if group.rank() == 0 { 256.0 } else { 1.0 })].repeat(len);
            group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
            let expected = [bf16::from_f32(256.0 + group.size() as f32)].repeat(len);
            assert!(
                bytemuck::cast_slice::<_, u16>(&values)
                    == bytemuck::cast_slice::<_, u16>(&expected),
                "{len} by {algorithm:?}"
            );

            let mut values =
                [bf16::from_f32(if group.rank() == 0 { 256.0 } else { 1.0 })].repeat(len);
            let part = len / group.size();
            let mut mine = vec![bf16::ZERO; part];
            group.reduce_scatter(&values[..part * group.size()], &mut mine, ReduceOp::Sum).unwrap();
            group.reduce(&mut values, ReduceOp::Sum, 1).unwrap();
            assert!(mine == expected[..part], "{len} scattered by {algorithm:?}");
            assert!(group.rank() != 1 || values == expected, "{len} reduced by {algorithm:?}");
        }
    });
}

#[test]
fn all_ranks_get_the_same_bits_and_the_reproducible_mode_sums_in_rank_order() {
    let value = |rank: usize, i: usize| match i {
        0 => f32::from_bits(0x7fc0_0001 + rank as u32),
        _ => {
            ((rank * 7919 + i * 104_729) % 1000) as f32 * 10f32.powi((rank + i) as i32 % 7 - 3)
                - 0.1
        }
    };
    let bits = |values: &[f32]| bytemuck::cast_slice::<_, u32>(values).to_vec();
    everywhere(&[2, 5, 11], |mut group| {
        for (algorithm, len) in ALGORITHMS
            .into_iter()
            .flat_map(|algorithm| [3, 3000, 70_000].map(|len| (algorithm, len)))
        {
            group.set_algorithm(algorithm);
            let mut values = tile(len, |i| value(group.rank(), i));
            group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
            let mut first = values.clone();
            group.broadcast(&mut first, 0).unwrap();
            assert!(bits(&values) == bits(&first), "{len} by {algorithm:?}");
            let serial = tile(len, |i| {
                if i == 0 { f32::NAN } else { (0..group.size()).map(|rank| value(rank, i)).sum() }
            });
            assert!(
                algorithm != Algorithm::Reproducible || bits(&values) == bits(&serial),
                "{len}"
            );
        }
    });
}

#[test]
fn a_mistake_that_all_ranks_make_leaves_the_group_usable() {
    everywhere(&[1, 3], |mut group| {
        expect_error(group.broadcast(&mut [0u8], 3), Code::InvalidArgument, &["root 3"]);
        expect_error(
            group.reduce(&mut [0u8], ReduceOp::Sum, usize::MAX),
            Code::InvalidArgument,
            &["root"],
        );
        expect_error(
            group.all_gather(&[0u8; 2], &mut [0; 5]),
            Code::InvalidArgument,
            &["5 elements"],
        );
        expect_error(
            group.reduce_scatter(&[0u8; 5], &mut [0; 2], ReduceOp::Sum),
            Code::InvalidArgument,
            &["5 elements"],
        );
        expect_error(
            group.all_to_all(&[0u8; 3], &mut [0; 4]),
            Code::InvalidArgument,
            &["4 elements"],
        );
        expect_error(group.send(&[0u8], 7), Code::InvalidArgument, &["no rank 7"]);
        expect_error(group.subgroup(&[0, 0]), Code::InvalidArgument, &["twice"]);
        expect_error(group.subgroup(&[]), Code::InvalidArgument, &["not among"]);
        expect_error(
            group.alloc::<f64>(usize::MAX / 4),
            Code::ResourceExhausted,
            &["cannot allocate"],
        );
        check_reductions(&mut group, 10);
    });
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn any_group_and_length(
        links in prop::sample::select(vec![Links::Threads, Links::Shm, Links::Mixed]),
        size in 1..14usize,
        len in (0..17u32).prop_flat_map(|bits| 0..1usize << bits),
    ) {
        on_threads(links, size, |mut group| {
            check_reductions(&mut group, len);
            check_the_rest(&mut group, len / size);
        });
    }
}
