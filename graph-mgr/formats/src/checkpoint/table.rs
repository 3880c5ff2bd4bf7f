//! LevelDB's sorted table: blocks of entries, a block that lists those, and a footer that finds it.
//!
//! Some builds of TensorFlow compress the blocks with Snappy. We write them as they are.

use std::borrow::Cow;

use rondel_status::{Result, bail, ensure, status};

use super::layout::mask;
use crate::limits::MAX_NAME_BYTES;
use crate::wire::{damaged, read_bytes, read_varint, write_varint};

const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
const FOOTER_BYTES: usize = 48;
const ENTRIES_IN_BLOCK: usize = 256;

// The byte after a block says how it is compressed.
const UNCOMPRESSED: u8 = 0;
const SNAPPY: u8 = 1;

type Visit<'a> = dyn FnMut(&[u8], &[u8]) -> Result<()> + 'a;

/// Visits every key and value, verifying checksums.
pub(super) fn read(table: &[u8], visit: &mut Visit) -> Result<()> {
    let footer = table.last_chunk::<FOOTER_BYTES>().filter(|footer| footer.ends_with(&MAGIC));
    let mut footer = &footer
        .ok_or_else(|| status!(DataLoss, "this is not a checkpoint's index, or it is truncated"))?
        [..];
    let _filters = (read_varint(&mut footer)?, read_varint(&mut footer)?);
    let mut next = 0;
    entries(&block(table, footer, &mut 0)?, &mut |_, handle| {
        entries(&block(table, handle, &mut next)?, visit)
    })
}

/// The block that `handle` points to. Blocks must follow each other from `next` on, so none is read
/// twice.
fn block<'a>(mut table: &'a [u8], mut handle: &[u8], next: &mut u64) -> Result<Cow<'a, [u8]>> {
    let offset = read_varint(&mut handle)?;
    let len = read_varint(&mut handle)?;
    ensure!(offset >= *next, DataLoss, "the index is damaged: its blocks overlap");
    read_bytes(&mut table, offset)?;
    let checked = read_bytes(&mut table, len.saturating_add(1))?;
    let crc = read_bytes(&mut table, 4)?;
    ensure!(
        crc == mask(crc32c::crc32c(checked)).to_le_bytes(),
        DataLoss,
        "the index is damaged: a checksum differs"
    );
    *next = offset + len;
    match checked {
        [plain @ .., UNCOMPRESSED] => Ok(plain.into()),
        [compressed @ .., SNAPPY] => decompress(compressed).map(Cow::from),
        _ => bail!(Unimplemented, "the index has an unknown compression"),
    }
}

fn decompress(block: &[u8]) -> Result<Vec<u8>> {
    /// Three bytes of Snappy give at most 64.
    const MAX_RATIO: usize = 22;
    let invalid = |error: snap::Error| damaged(&error.to_string());
    let possible = snap::raw::decompress_len(block).map_err(invalid)? / MAX_RATIO <= block.len();
    ensure!(possible, DataLoss, "the index is damaged: a block declares more than it can hold");
    snap::raw::Decoder::new().decompress_vec(block).map_err(invalid)
}

/// An entry holds only the part of its key that differs from the one before. A list of restart
/// points ends a block.
fn entries(block: &[u8], visit: &mut Visit) -> Result<()> {
    let (rest, restarts) =
        block.split_last_chunk().ok_or_else(|| damaged("a block is too short"))?;
    let len = (rest.len() as u64).checked_sub(4 * u64::from(u32::from_le_bytes(*restarts)));
    let mut rest = &rest[..len.ok_or_else(|| damaged("a block is too short"))? as usize];
    let mut key = Vec::new();
    while !rest.is_empty() {
        let shared = read_varint(&mut rest)?;
        let fresh = read_varint(&mut rest)?;
        let len = read_varint(&mut rest)?;
        ensure!(
            shared <= key.len() as u64,
            DataLoss,
            "the index is damaged: a key refers to a longer one"
        );
        key.truncate(shared as usize);
        key.extend(read_bytes(&mut rest, fresh)?);
        ensure!(
            key.len() <= MAX_NAME_BYTES,
            InvalidArgument,
            "a name exceeds the limit of {MAX_NAME_BYTES} bytes"
        );
        visit(&key, read_bytes(&mut rest, len)?)?;
    }
    Ok(())
}

/// A table of entries that are sorted by key.
pub(super) fn write(entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut table = Vec::new();
    let blocks = entries
        .chunks(ENTRIES_IN_BLOCK)
        .map(|block| (block[block.len() - 1].0, write_block(&mut table, block)));
    let blocks: Vec<_> = blocks.collect();
    finish(table, &blocks)
}

/// Appends the list of blocks, each with its last key and its handle, and the footer.
pub(super) fn finish(mut table: Vec<u8>, blocks: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut footer = [write_block(&mut table, &[]), write_block(&mut table, blocks)].concat();
    footer.resize(FOOTER_BYTES - MAGIC.len(), 0);
    [&table[..], &footer, &MAGIC].concat()
}

/// Appends a block in which every entry is a restart point, and returns its handle.
pub(super) fn write_block(table: &mut Vec<u8>, entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let start = table.len();
    let mut restarts = Vec::new();
    for (key, value) in entries {
        restarts.push((table.len() - start) as u32);
        write_varint(table, 0); // It shares nothing with the key before.
        write_varint(table, key.len() as u64);
        write_varint(table, value.len() as u64);
        table.extend(key.iter().chain(value));
    }
    restarts.resize(restarts.len().max(1), 0);
    restarts.push(restarts.len() as u32);
    table.extend(restarts.into_iter().flat_map(u32::to_le_bytes));
    let mut handle = Vec::new();
    write_varint(&mut handle, start as u64);
    write_varint(&mut handle, (table.len() - start) as u64);
    table.push(UNCOMPRESSED);
    table.extend(mask(crc32c::crc32c(&table[start..])).to_le_bytes());
    handle
}
