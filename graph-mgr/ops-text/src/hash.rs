//! The hashes by which TensorFlow turns strings into buckets.

use rondel_ops::support::prelude::*;
use rondel_ops::support::strings;
use siphasher::sip::SipHasher24;

use crate::farmhash::fingerprint64;

pub fn define(ops: &mut Registry) {
    ops.define(
        "StringToHashBucket(string_tensor: string) -> (output: int64) { num_buckets: int }",
        |spec| buckets(spec, |string| murmur2::murmur64a(string, 0xde_cafc_affe)),
    );
    ops.define(
        "StringToHashBucketFast(input: string) -> (output: int64) { num_buckets: int }",
        |spec| buckets(spec, fingerprint64),
    );
    ops.define(
        "StringToHashBucketStrong(input: string) -> (output: int64) { num_buckets: int, \
         key: list(int) }",
        |spec| {
            let hasher = keyed(&spec.attr::<Vec<i64>>("key")?)?;
            buckets(spec, move |string| hasher.hash(string))
        },
    );
    ops.define("Fingerprint(data: T, method: string) -> (fingerprint: uint8) { T: type }", |_| {
        single(|context| fingerprints(context))
    });
}

pub fn keyed(key: &[i64]) -> Result<SipHasher24> {
    let &[first, second] = key else { bail!(InvalidArgument, "the key must have two elements") };
    Ok(SipHasher24::new_with_keys(first as u64, second as u64))
}

/// The fingerprint of a pair, from those of its parts.
pub fn concatenate(first: u64, second: u64) -> u64 {
    const FACTOR: u64 = 0xc6a4_a793_5bd1_e995;
    let mix = |value: u64| value ^ value >> 47;
    let both = first ^ FACTOR ^ mix(second.wrapping_mul(FACTOR)).wrapping_mul(FACTOR);
    mix(mix(both.wrapping_mul(FACTOR)).wrapping_mul(FACTOR))
}

fn buckets(spec: &KernelSpec, hash: impl Fn(&[u8]) -> u64 + Send + Sync + 'static) -> Made {
    let count = spec.attr::<usize>("num_buckets")? as u64;
    ensure!(count > 0, InvalidArgument, "there must be at least one bucket");
    single(move |context| {
        let input = context.input(0);
        let buckets = input.as_strings()?.iter().map(|string| (hash(string) % count) as i64);
        values::tensor(context, input.shape(), &Vec::from_iter(buckets))
    })
}

fn fingerprints(context: &Context) -> Result<Tensor> {
    let method = strings::scalar(context.input(1))?;
    ensure!(method == b"farmhash64", InvalidArgument, "the only method is farmhash64");
    let data = context.input(0);
    args::expect_rank(data, "the data", 1)?;
    let [_, rows, width] = args::around(data.dims(), 0);
    let mut output = context.allocate(DType::U8, [rows, 8])?;
    for (row, slot) in output.as_bytes_mut()?.chunks_exact_mut(8).enumerate() {
        let row = data.view(row * width, [width])?;
        let fingerprint = match row.as_strings() {
            Ok([only]) => fingerprint64(only),
            Ok(all) => fingerprint64(&Vec::from_iter(
                all.iter().flat_map(|it| fingerprint64(it).to_le_bytes()),
            )),
            Err(_) => fingerprint64(row.as_bytes()?),
        };
        slot.copy_from_slice(&fingerprint.to_le_bytes());
    }
    Ok(output)
}
