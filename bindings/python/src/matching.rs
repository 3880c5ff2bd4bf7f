//! Pairs the receives of one tag with the messages that senders offer, with no I/O.
//!
//! Offers must be asked for, one at a time and rank by rank. So each rank has at least as many
//! *requests* out as there are waiting receives that it could serve. A receive from any rank leaves
//! requests behind, whose offers later receives take.

use std::collections::{HashMap, VecDeque};

/// `W` is a waiting receive and `O` an offer. Both are matched in order.
pub struct Matching<W, O> {
    waiting: VecDeque<(Option<usize>, W)>,
    offers: VecDeque<(usize, O)>,
    requests: HashMap<usize, usize>,
}

impl<W, O> Default for Matching<W, O> {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), offers: VecDeque::new(), requests: HashMap::new() }
    }
}

pub enum Next<W, O> {
    Take(W, usize, O),
    /// Ask each of these ranks for an offer.
    Ask(Vec<usize>),
}

fn accepts(source: Option<usize>, rank: usize) -> bool {
    source.is_none_or(|source| source == rank)
}

impl<W, O> Matching<W, O> {
    /// Adds a receive from `source`, or else from any of `others`.
    pub fn receive(
        &mut self,
        receive: W,
        source: Option<usize>,
        others: impl Iterator<Item = usize>,
    ) -> Next<W, O> {
        let offered = self.offers.iter().position(|offer| accepts(source, offer.0));
        if let Some((rank, offer)) = offered.and_then(|position| self.offers.remove(position)) {
            return Next::Take(receive, rank, offer);
        }
        self.waiting.push_back((source, receive));
        let mut ranks = source.map_or_else(|| others.collect(), |source| vec![source]);
        ranks.retain(|&rank| {
            let requests = self.requests.entry(rank).or_default();
            let is_short =
                *requests < self.waiting.iter().filter(|waiting| accepts(waiting.0, rank)).count();
            *requests += usize::from(is_short);
            is_short
        });
        Next::Ask(ranks)
    }

    /// A request has brought an offer. Returns it with its receive, if one waits.
    pub fn offer(&mut self, rank: usize, offer: O) -> Option<(W, O)> {
        self.answer(rank);
        let wanted = self.waiting.iter().position(|waiting| accepts(waiting.0, rank));
        let Some((_, receive)) = wanted.and_then(|position| self.waiting.remove(position)) else {
            self.offers.push_back((rank, offer));
            return None;
        };
        Some((receive, offer))
    }

    /// A request has failed, as the rank's others will. Returns the receives that nobody is left to
    /// serve.
    pub fn fail(&mut self, rank: usize) -> Vec<W> {
        self.answer(rank);
        let is_hopeless = |(source, _): &(Option<usize>, W)| {
            source.map_or(self.requests.is_empty(), |source| source == rank)
        };
        let (hopeless, waiting): (VecDeque<_>, _) =
            std::mem::take(&mut self.waiting).into_iter().partition(is_hopeless);
        self.waiting = waiting;
        hopeless.into_iter().map(|(_, receive)| receive).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.offers.is_empty() && self.requests.is_empty()
    }

    fn answer(&mut self, rank: usize) {
        if let Some(requests) = self.requests.remove(&rank).filter(|&requests| requests > 1) {
            self.requests.insert(rank, requests - 1);
        }
    }
}
