//! Who does what to each piece, and in which order.
//!
//! Every hop has a *tick*, and a rank makes its hops in the order of their ticks. Ticks are no clock:
//! a rank runs ahead as far as its links let it, which is what overlaps the pieces.
//!
//! A message that is sent in one tick is received in the next, and a link gets at most two messages
//! in a tick. So the rank that is furthest behind can always go on: what it receives has been sent,
//! and a link from it holds at most the four messages of this tick and the last.

use std::cmp::Reverse;
use std::ops::Range;

use rondel_transport::{Mesh, Topology};
use smallvec::SmallVec;

use crate::algorithms::pieces::{LINE, pieces};

const _: () = assert!(Mesh::DEPTH >= 4);

/// The largest team when all ranks are on one host.
const TEAM_SIZE: usize = 8;
/// Shorter pieces cost more in messages than they gain by overlapping.
const MIN_PIECE_BYTES: usize = 16 << 10;
/// A buffer with one home is cut into about this many pieces, unless they would be too long.
const PIPELINE: usize = 8;

/// How a piece passes through the teams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// From each to the next, so that every host's link carries it once.
    Chain,
    /// Along a binary tree, which takes fewer steps, but loads some hosts twice as much.
    Tree,
    /// A chain in which each rank is a team.
    Ring,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Inwards,
    Outwards,
    Both,
}

type Ranks = SmallVec<[usize; 2]>;

pub enum Action {
    /// Sends this rank's own values.
    Send { to: usize },
    /// Receives the result.
    Receive { from: usize },
    /// Folds the values of this rank and its teammates, and the partial results of `sources`. With no
    /// `target`, this rank keeps the result.
    Fold { sources: Ranks, target: Option<usize>, is_last: bool },
    /// Takes the result from `source`, unless this rank has it. Then it sends that to `targets`, and
    /// to its teammates but for `holder`.
    Spread { source: Option<usize>, targets: Ranks, holder: usize },
}

pub struct Hop {
    tick: usize,
    /// Counts the pieces of the call.
    number: usize,
    pub piece: Range<usize>,
    pub action: Action,
}

/// One piece's way through the teams.
struct Trip {
    piece: Range<usize>,
    home: usize,
    home_team: usize,
    /// The index of its agent in every team.
    agent: usize,
    start: usize,
}

pub struct Plan {
    rank: usize,
    /// The ranks, with each team's adjacent.
    ranks: Vec<usize>,
    /// Each team's positions among those.
    teams: Vec<Range<usize>>,
    own_team: usize,
    /// The size of the smallest team. So many ranks of each act as agents.
    agents: usize,
    /// How many teams follow one on the way out.
    arity: usize,
    max_piece: usize,
    trips: usize,
    hops: Vec<Hop>,
}

impl Plan {
    pub fn new(topology: &Topology, rank: usize, route: Route, max_piece: usize) -> Self {
        let size = topology.size();
        let evenly = |count: usize| {
            Vec::from_iter((0..count).map(|team| team * size / count..(team + 1) * size / count))
        };
        let teams = match (route, topology.hosts()) {
            (Route::Ring, _) => evenly(size),
            (_, 1) => evenly(size.div_ceil(TEAM_SIZE)),
            (_, hosts) => (0..hosts)
                .map(|host| topology.host_start(host)..topology.host_start(host + 1))
                .collect(),
        };
        let position = topology.position(rank);
        Self {
            rank,
            ranks: topology.ranks_by_host().to_vec(),
            own_team: teams.partition_point(|team| team.end <= position),
            agents: teams.iter().map(Range::len).min().unwrap_or(1),
            teams,
            arity: if route == Route::Tree { 2 } else { 1 },
            max_piece,
            trips: 0,
            hops: Vec::new(),
        }
    }

    /// Adds `len` bytes whose home is `root`. A piece starts in every tick.
    pub fn add_rooted(&mut self, direction: Direction, len: usize, root: usize) {
        let is_home = |team: usize| self.team(team).contains(&root);
        let home_team =
            (0..self.teams.len()).find(|&it| is_home(it)).expect("each rank has a team");
        // With few pieces, it pays that the root is the agent of the first.
        let first = self.team(home_team).iter().take_while(|&&rank| rank != root).count();
        for (start, piece) in pieces(len, self.piece_len(len / PIPELINE)).enumerate() {
            let agent = (first + start) % self.agents;
            self.add(direction, Trip { piece, home: root, home_team, agent, start });
        }
    }

    /// Adds `len` bytes that go both ways, and so may have any home.
    pub fn add_evenly(&mut self, len: usize) {
        let teams = self.teams.len();
        // A tree's load is uneven wherever its root is, and only with one root do its links keep to
        // two messages in a tick.
        let homes = if self.arity == 1 { teams } else { 1 };
        let round_len = homes * self.agents;
        let piece_len = self.piece_len(len / (2 * round_len).max(PIPELINE));
        for (index, piece) in pieces(len, piece_len).enumerate() {
            let home_team = index % homes;
            let agent = index / homes % self.agents;
            let start = index / round_len * homes;
            let home = self.team(home_team)[agent];
            self.add(Direction::Both, Trip { piece, home, home_team, agent, start });
        }
    }

    /// Adds a part for each rank, which is its home. The route must not be a tree.
    pub fn add_parts(&mut self, direction: Direction, part: &dyn Fn(usize) -> Range<usize>) {
        let teams = self.teams.len();
        for home_team in 0..teams {
            let homes = self.team(home_team).to_vec();
            let longest = homes.iter().map(|&home| part(home).len()).max().unwrap_or(0);
            let offsets = (0..longest).step_by(self.max_piece);
            let mut count = 0;
            for (offset, &home) in offsets.flat_map(|it| homes.iter().map(move |home| (it, home))) {
                let Range { start, end } = part(home);
                let piece = start + offset..end.min(start + offset + self.max_piece);
                if !piece.is_empty() {
                    let agent = count % self.agents;
                    let start = count / self.agents * teams;
                    self.add(direction, Trip { piece, home, home_team, agent, start });
                    count += 1;
                }
            }
        }
    }

    /// This rank's teammates, and its hops in order.
    pub fn finish(mut self) -> (Vec<usize>, Vec<Hop>) {
        // A later piece goes first, since it tends to send where an earlier one has to wait. The sort
        // is stable, so a piece is folded before it is spread.
        self.hops.sort_by_key(|hop| (hop.tick, Reverse(hop.number)));
        let team = self.team(self.own_team).iter().copied();
        (team.filter(|&rank| rank != self.rank).collect(), self.hops)
    }

    fn team(&self, team: usize) -> &[usize] {
        &self.ranks[self.teams[team].clone()]
    }

    fn piece_len(&self, wanted: usize) -> usize {
        wanted.next_multiple_of(LINE).max(MIN_PIECE_BYTES).min(self.max_piece)
    }

    /// The teams are numbered from the home as the nodes of a heap are.
    fn depth(&self, node: usize) -> usize {
        if self.arity == 1 { node } else { (node + 1).ilog2() as usize }
    }

    /// The agents before and after the one at `node`, given the team at each node.
    fn family(
        &self,
        trip: &Trip,
        node: usize,
        team_at: impl Fn(usize) -> usize,
    ) -> (Option<usize>, Ranks) {
        let agent = |node: usize| self.team(team_at(node) % self.teams.len())[trip.agent];
        let first_child = self.arity * node + 1;
        let children = first_child..self.teams.len().min(first_child + self.arity);
        (node.checked_sub(1).map(|it| agent(it / self.arity)), children.map(agent).collect())
    }

    fn add(&mut self, direction: Direction, trip: Trip) {
        self.trips += 1;
        let height = self.depth(self.teams.len() - 1);
        match direction {
            Direction::Inwards => self.add_inwards(&trip, height),
            Direction::Outwards => self.add_outwards(&trip, trip.start + 1),
            Direction::Both => {
                self.add_inwards(&trip, height);
                self.add_outwards(&trip, trip.start + height + 1);
            }
        }
    }

    fn add_inwards(&mut self, trip: &Trip, height: usize) {
        let teams = self.teams.len();
        let node = (trip.home_team + teams - self.own_team) % teams;
        let agent = self.team(self.own_team)[trip.agent];
        let tick = trip.start + height - self.depth(node) + 1;
        if self.rank == agent {
            let (parent, sources) = self.family(trip, node, |node| trip.home_team + teams - node);
            let target = parent.or((trip.home != agent).then_some(trip.home));
            self.push(trip, tick, Action::Fold { sources, target, is_last: node == 0 });
            return;
        }
        self.push(trip, tick - 1, Action::Send { to: agent });
        if self.rank == trip.home {
            self.push(trip, tick + 1, Action::Receive { from: agent });
        }
    }

    /// `first_tick` is that of the agent in the home team.
    fn add_outwards(&mut self, trip: &Trip, first_tick: usize) {
        let teams = self.teams.len();
        let node = (self.own_team + teams - trip.home_team) % teams;
        let agent = self.team(self.own_team)[trip.agent];
        let tick = first_tick + self.depth(node);
        if self.rank == agent {
            let (parent, targets) = self.family(trip, node, |node| trip.home_team + node);
            let source = parent.or((trip.home != agent).then_some(trip.home));
            self.push(trip, tick, Action::Spread { source, targets, holder: trip.home });
        } else if self.rank == trip.home {
            self.push(trip, tick - 1, Action::Send { to: agent });
        } else {
            self.push(trip, tick + 1, Action::Receive { from: agent });
        }
    }

    fn push(&mut self, trip: &Trip, tick: usize, action: Action) {
        self.hops.push(Hop { tick, number: self.trips, piece: trip.piece.clone(), action });
    }
}
