//! The stored form of a dense table: all its buckets, empty ones too.
//!
//! TensorFlow takes a checkpoint's buckets as they are, so each key must be where its probing
//! looks.

use rondel_ops::support::copy::{Mover, expand, zeros};
use rondel_ops::support::prelude::*;

use crate::column::Column;

pub struct Buckets {
    empty_key: Tensor,
    /// The identities of the keys that mark empty and deleted buckets.
    reserved: [Vec<u8>; 2],
    least: usize,
    max_load: f32,
}

impl Buckets {
    pub fn new(
        empty_key: &Tensor,
        deleted_key: Option<&Tensor>,
        least: usize,
        max_load: f32,
    ) -> Result<Self> {
        ensure!(
            Some(empty_key) != deleted_key,
            InvalidArgument,
            "empty_key and deleted_key must differ"
        );
        let deleted_key = deleted_key.unwrap_or(empty_key);
        args::expect_shape(deleted_key, "deleted_key", empty_key.dims())?;
        ensure!(
            empty_key.rank() <= 1 && !empty_key.is_empty(),
            InvalidArgument,
            "a key must be a scalar or a vector"
        );
        ensure!(
            least >= 4 && least.is_power_of_two(),
            InvalidArgument,
            "the buckets must be 4 or a higher power of 2"
        );
        ensure!(
            0.0 < max_load && max_load < 1.0,
            InvalidArgument,
            "max_load_factor must be between 0 and 1"
        );
        let identity = |key: &Tensor| Column::of(key, key.len()).map(|key| key.identity(0).into());
        let reserved = [identity(empty_key)?, identity(deleted_key)?];
        Ok(Self { empty_key: empty_key.clone(), reserved, least, max_load })
    }

    pub fn reserves(&self, identity: &[u8]) -> bool {
        self.reserved.iter().any(|reserved| reserved == identity)
    }

    /// The keys and the values, with a row for each bucket.
    pub fn lay_out(
        &self,
        context: &Context,
        keys: &Tensor,
        values: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let needed = (keys.dims()[0] as f64 / f64::from(self.max_load)).ceil() as usize;
        let count = needed.clamp(self.least, 1 << 62).next_power_of_two();
        let key_width = self.empty_key.len();
        let value_width = values.dims()[1..].iter().product();
        let mut is_taken = values::zeros::<bool>(context, &[count])?;
        let mut all_keys = expand(context, &self.empty_key, &[count, key_width].into())?;
        let mut all_values = zeros(context, values.dtype(), [count, value_width].into())?;
        let mut key_mover = Mover::new(&mut all_keys, keys)?;
        let mut value_mover = Mover::new(&mut all_values, values)?;
        for (row, hashes) in element_hashes(context, keys)?.chunks(key_width).enumerate() {
            let hash = if let [only] = hashes { *only } else { hashes.iter().fold(0, combine) };
            let mut bucket = hash as usize % count;
            let mut probes = 0;
            while is_taken[bucket] {
                probes += 1;
                bucket = (bucket + probes) % count;
            }
            is_taken[bucket] = true;
            key_mover.run(bucket * key_width, row * key_width, key_width);
            value_mover.run(bucket * value_width, row * value_width, value_width);
        }
        Ok([all_keys, all_values])
    }
}

fn element_hashes(context: &Context, keys: &Tensor) -> Result<Vec<u64>> {
    match keys.as_strings() {
        Ok(keys) => Ok(keys.iter().map(|key| murmur2::murmur64a(key, 0xde_cafc_affe)).collect()),
        Err(_) => values::read(context, keys),
    }
}

fn combine(hash: u64, next: &u64) -> u64 {
    hash ^ next.wrapping_add(0x9e37_79b9_7f4a_7800).wrapping_add(hash << 10).wrapping_add(hash >> 4)
}
