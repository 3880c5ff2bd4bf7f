//! The fake's memory, which knows who has touched which bytes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use rondel_status::{Result, bail, ensure, status};

use crate::driver::Address;

/// The host's place in a [`Clock`].
pub(super) const HOST: usize = 0;

/// For each stream, how many of its jobs are known to be over.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<u64>);

impl Clock {
    pub fn of(&self, stream: usize) -> u64 {
        self.0.get(stream).copied().unwrap_or(0)
    }

    pub fn tick(&mut self, stream: usize) {
        self.0.resize(self.0.len().max(stream + 1), 0);
        self.0[stream] += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (ours, &theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = theirs.max(*ours);
        }
    }
}

/// A job on a stream, or the host.
pub(super) struct Actor {
    pub stream: usize,
    pub card: Option<usize>,
    pub clock: Clock,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Region {
    Card(usize),
    Pinned,
}

struct Touch {
    bytes: Range<usize>,
    writes: bool,
    stream: usize,
    job: u64,
}

struct Allocation {
    region: Region,
    bytes: Vec<u8>,
    touches: Vec<Touch>,
}

/// Allocations by address. An address is never used twice, so a stale one is caught.
#[derive(Default)]
pub(super) struct Memory {
    allocations: BTreeMap<Address, Allocation>,
    end: Address,
}

/// The allocation that holds an operand, and the offset of its address.
type Operand<'a> = (&'a [Cell<u8>], usize);

impl Memory {
    pub fn bytes(&self, within: impl Fn(Region) -> bool) -> usize {
        self.allocations
            .values()
            .filter(|held| within(held.region))
            .map(|held| held.bytes.len())
            .sum()
    }

    pub fn allocate(&mut self, region: Region, bytes: usize, capacity: usize) -> Result<Address> {
        ensure!(
            bytes <= capacity - self.bytes(|other| other == region),
            ResourceExhausted,
            "out of memory"
        );
        let address = self.end + 4096;
        self.end = (address + bytes as u64).next_multiple_of(256);
        // All ones are a NaN in every float type, so a result that is never written shows.
        self.allocations
            .insert(address, Allocation { region, bytes: vec![0xff; bytes], touches: Vec::new() });
        Ok(address)
    }

    pub fn free(&mut self, host: &Actor, address: Address) -> Result<()> {
        let freed = self
            .allocations
            .remove(&address)
            .ok_or_else(|| status!(Internal, "{address:#x} is freed twice"))?;
        match freed.touches.iter().find(|touch| host.clock.of(touch.stream) < touch.job) {
            Some(touch) => bail!(
                Internal,
                "early free: stream {} may still be using {address:#x}",
                touch.stream
            ),
            None => Ok(()),
        }
    }

    /// The start of the allocation that holds `address`.
    fn start_of(&self, address: Address) -> Result<Address> {
        match self.allocations.range(..=address).next_back() {
            Some((&start, held)) if address - start <= held.bytes.len() as u64 => Ok(start),
            _ if address < self.end => {
                bail!(Internal, "early free: {address:#x} is used after it was freed")
            }
            _ => bail!(Internal, "missing copy: {address:#x} is not an address on a GPU"),
        }
    }

    /// Records a use of `len` bytes, and fails if it races with an earlier one.
    pub fn touch(
        &mut self,
        actor: &Actor,
        address: Address,
        len: usize,
        writes: bool,
    ) -> Result<&mut [u8]> {
        let start = self.start_of(address)?;
        let held = self.allocations.get_mut(&start).expect("found above");
        let bytes = (address - start) as usize..(address - start) as usize + len;
        ensure!(
            bytes.end <= held.bytes.len(),
            Internal,
            "{len} bytes at {address:#x} overrun their allocation"
        );
        let races = |touch: &&Touch| {
            let overlaps = touch.bytes.start.max(bytes.start) < touch.bytes.end.min(bytes.end);
            overlaps && (writes || touch.writes) && actor.clock.of(touch.stream) < touch.job
        };
        if let Some(touch) = held.touches.iter().find(races) {
            let who = if actor.stream == HOST {
                "the host".into()
            } else {
                format!("stream {}", actor.stream)
            };
            bail!(
                Internal,
                "missing event: {who} uses {address:#x} without waiting for stream {}",
                touch.stream
            );
        }
        // A touch is forgotten once a later one conflicts with all that it would.
        let is_covered =
            |touch: &Touch| bytes.start <= touch.bytes.start && touch.bytes.end <= bytes.end;
        held.touches.retain(|touch| {
            !(is_covered(touch) && (writes || (!touch.writes && touch.stream == actor.stream)))
        });
        let job = actor.clock.of(actor.stream);
        held.touches.push(Touch { bytes: bytes.clone(), writes, stream: actor.stream, job });
        Ok(&mut held.bytes[bytes])
    }

    pub fn read(&mut self, actor: &Actor, address: Address, len: usize) -> Result<Vec<u8>> {
        self.touch(actor, address, len, false).map(|bytes| bytes.to_vec())
    }

    pub fn write(&mut self, actor: &Actor, address: Address, bytes: &[u8]) -> Result<()> {
        self.touch(actor, address, bytes.len(), true).map(|target| target.copy_from_slice(bytes))
    }

    /// A kernel's operands. They must be on its card.
    pub fn operands(
        &mut self,
        actor: &Actor,
        addresses: [Option<Address>; 4],
    ) -> Result<[Operand<'_>; 4]> {
        let mut starts = [None; 4];
        for (start, address) in starts.iter_mut().zip(addresses) {
            *start = address.map(|address| self.start_of(address)).transpose()?;
        }
        let mut operands = [(&[][..], 0); 4];
        for (&start, held) in
            self.allocations.iter_mut().filter(|(start, _)| starts.contains(&Some(**start)))
        {
            let is_near = Some(held.region) == actor.card.map(Region::Card);
            ensure!(
                is_near,
                Internal,
                "missing copy: a kernel uses {start:#x}, which is not on its card"
            );
            let cells = Cell::from_mut(&mut held.bytes[..]).as_slice_of_cells();
            for slot in (0..4).filter(|&slot| starts[slot] == Some(start)) {
                operands[slot] = (cells, (addresses[slot].unwrap_or(start) - start) as usize);
            }
        }
        Ok(operands)
    }
}
