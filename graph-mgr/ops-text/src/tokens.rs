//! The tokens of a batch of strings. Most words of a text come again and again, so a token shares
//! the memory of a recent one that is equal, and is not allocated anew.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::Strings;
use rondel_tensor::ByteString;

const MAX_RECENT: usize = 1 << 12;

pub struct Tokens {
    pub all: Strings,
    /// How many each string has.
    pub counts: Vec<i64>,
    /// By their hashes. Its length is a power of two.
    recent: Vec<Option<ByteString>>,
}

impl Tokens {
    pub fn of(
        strings: &[ByteString],
        split: impl Fn(&[u8], &mut Self) -> Result<()>,
    ) -> Result<Self> {
        let recent =
            vec![None; strings.len().saturating_mul(8).min(MAX_RECENT).next_power_of_two()];
        let mut tokens = Self { all: Strings::default(), counts: Vec::new(), recent };
        for string in strings {
            let before = tokens.all.count();
            split(string, &mut tokens)?;
            tokens.counts.push((tokens.all.count() - before) as i64);
        }
        Ok(tokens)
    }

    #[inline]
    pub fn push(&mut self, token: &[u8]) -> Result<()> {
        let place = FixedState::default().hash_one(token) as usize & (self.recent.len() - 1);
        let shared = match &mut self.recent[place] {
            Some(recent) if **recent == *token => recent,
            other => other.insert(token.into()),
        };
        self.all.push_shared(shared.clone())
    }
}
