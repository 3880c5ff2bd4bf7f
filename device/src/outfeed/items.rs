//! Items as a queue stores them.
//!
//! A tuple of tiny tensors is *packed* into words, and made anew by the listener. Otherwise its
//! allocations would be made on one core and freed on another, which costs more than all the rest
//! of an outfeed (`outfeed-64B`).

use std::collections::VecDeque;

use rondel_status::{Result, ResultExt};
use rondel_tensor::{DType, Shape, Tensor};

/// The most bytes in a packed tensor.
const TINY: usize = 64;

const WORD: usize = size_of::<u64>();

/// One tuple of host tensors for one consumer.
#[derive(Clone, Debug, PartialEq)]
pub struct OutfeedItem {
    /// Who it is for.
    pub consumer: u32,
    /// The tuple.
    pub values: Vec<Tensor>,
}

impl OutfeedItem {
    /// What it counts for against a queue's limit: its data, and its own size so that empty items
    /// are bounded too.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.values.iter().map(|value| size_of::<Tensor>() + value.byte_len()).sum::<usize>()
    }
}

/// Items in order.
#[derive(Default)]
pub(super) struct Items {
    heads: VecDeque<Head>,
    /// For each packed tensor: its type, its rank, its sizes and its elements.
    words: VecDeque<u64>,
    whole: VecDeque<Vec<Tensor>>,
}

struct Head {
    consumer: u32,
    /// How many of the words are its own. With none, its tuple is kept whole.
    words: u32,
    bytes: usize,
}

impl Items {
    pub fn len(&self) -> usize {
        self.heads.len()
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    /// The [bytes](OutfeedItem::bytes) of each.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.heads.iter().map(|head| head.bytes)
    }

    pub fn push(&mut self, OutfeedItem { consumer, values }: OutfeedItem, bytes: usize) {
        let is_tiny = |value: &Tensor| {
            value.dtype().size().is_some()
                && value.byte_len() <= TINY
                && value.device_buffer().is_none()
        };
        let before = self.words.len();
        if (1..=usize::from(u8::MAX)).contains(&values.len()) && values.iter().all(is_tiny) {
            for value in &values {
                self.pack(value);
            }
        } else {
            self.whole.push_back(values);
        }
        self.heads.push_back(Head { consumer, words: (self.words.len() - before) as u32, bytes });
    }

    fn pack(&mut self, value: &Tensor) {
        let mut elements = [0; TINY];
        let len = value.byte_len();
        elements[..len].copy_from_slice(value.as_bytes().expect("it holds numbers, on the host"));
        self.words.extend([value.dtype().number() as u64, value.rank() as u64]);
        self.words.extend(value.dims().iter().map(|&size| size as u64));
        self.words.extend(
            elements.as_chunks().0[..len.div_ceil(WORD)]
                .iter()
                .map(|&word| u64::from_ne_bytes(word)),
        );
    }

    /// Removes the first `count` items. If those are all, it reads none of them, so a producer
    /// hardly waits for it.
    pub fn take(&mut self, count: usize) -> Self {
        if count == self.len() {
            let heads = VecDeque::with_capacity(2 * count);
            let words = VecDeque::with_capacity(2 * self.words.len());
            return std::mem::replace(self, Self { heads, words, whole: VecDeque::new() });
        }
        let heads: VecDeque<_> = self.heads.drain(..count).collect();
        let words = self
            .words
            .drain(..heads.iter().map(|head| head.words as usize).sum::<usize>())
            .collect();
        let whole =
            self.whole.drain(..heads.iter().filter(|head| head.words == 0).count()).collect();
        Self { heads, words, whole }
    }

    /// The items. One that cannot be made anew, for lack of memory, costs none of the others.
    pub fn unpack(mut self) -> Vec<Result<OutfeedItem>> {
        let mut words = &*self.words.make_contiguous();
        let mut items = Vec::with_capacity(self.heads.len());
        for &Head { consumer, words: count, .. } in &self.heads {
            let values = match words.split_off(..count as usize) {
                Some(own @ [_, ..]) => unpack_tuple(own),
                _ => Ok(self.whole.pop_front().expect("a tuple without words is kept whole")),
            };
            let values = values.context(|| format!("unpacking an item for consumer {consumer}"));
            items.push(values.map(|values| OutfeedItem { consumer, values }));
        }
        items
    }
}

fn unpack_tuple(mut words: &[u64]) -> Result<Vec<Tensor>> {
    let mut values = Vec::new();
    while let [dtype, rank, rest @ ..] = words {
        let (dims, rest) = rest.split_at(*rank as usize);
        let shape = Shape::from_iter(dims.iter().map(|&size| size as usize));
        let mut value = Tensor::zeros(DType::from_number(*dtype as i32), shape)?;
        let elements = value.as_bytes_mut()?;
        for (bytes, word) in elements.chunks_mut(WORD).zip(rest) {
            bytes.copy_from_slice(&word.to_ne_bytes()[..bytes.len()]);
        }
        words = &rest[elements.len().div_ceil(WORD)..];
        values.push(value);
    }
    Ok(values)
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_item_that_fails_to_unpack_costs_no_other() {
        let item = |consumer| OutfeedItem { consumer, values: vec![[1i32, 2].into()] };
        let mut items = Items::default();
        for consumer in 1..=3 {
            items.push(item(consumer), 0);
        }
        // Each takes four words, of which the third is its size.
        items.words[4 + 2] = u64::MAX;
        let [first, second, third] = items.unpack().try_into().unwrap();
        assert_eq!([first, third], [Ok(item(1)), Ok(item(3))]);
        assert!(second.unwrap_err().message().starts_with("unpacking an item for consumer 2"));
    }
}
