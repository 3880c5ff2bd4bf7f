//! Connections between processes, which are known by their index.
//!
//! A cut loses nothing: what is sent waits until it heals, as TCP would send it again.

use std::collections::{BTreeMap, VecDeque};

use crate::Notice;

pub enum Packet {
    /// Tells a dialler that it is linked.
    Welcome,
    Notice(Notice),
    End,
}

/// One process's end of a connection. It exists until that process closes it.
struct End {
    /// Tells the two ends of one connection from those of the next.
    connection: u64,
    arriving: VecDeque<Packet>,
}

#[derive(Default)]
pub struct Network {
    /// By the process that has it, and its peer.
    ends: BTreeMap<(usize, usize), End>,
    /// How many cuts lie on the way from one process to another.
    cuts: BTreeMap<(usize, usize), usize>,
    connections: u64,
}

impl Network {
    pub fn has_end(&self, process: usize, peer: usize) -> bool {
        self.ends.contains_key(&(process, peer))
    }

    pub fn peers_of(&self, process: usize) -> Vec<usize> {
        self.ends.range((process, 0)..(process + 1, 0)).map(|(&(_, peer), _)| peer).collect()
    }

    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        self.cuts.get(&(from, to)).is_some_and(|&cuts| cuts > 0)
    }

    pub fn cut(&mut self, from: usize, to: usize) {
        *self.cuts.entry((from, to)).or_default() += 1;
    }

    pub fn heal(&mut self, from: usize, to: usize) {
        *self.cuts.entry((from, to)).or_default() -= 1;
    }

    pub fn connect(&mut self, dialler: usize, acceptor: usize) {
        let connection = self.next_connection();
        self.ends.insert((acceptor, dialler), End { connection, arriving: VecDeque::new() });
        self.ends
            .insert((dialler, acceptor), End { connection, arriving: [Packet::Welcome].into() });
    }

    pub fn send(&mut self, from: usize, to: usize, packet: Packet) {
        let connection = self.ends.get(&(from, to)).map(|end| end.connection);
        if let Some(end) = self.ends.get_mut(&(to, from))
            && Some(end.connection) == connection
        {
            end.arriving.push_back(packet);
        }
    }

    pub fn close(&mut self, process: usize, peer: usize) {
        self.send(process, peer, Packet::End);
        self.ends.remove(&(process, peer));
    }

    pub fn reset(&mut self, one: usize, other: usize) {
        for key in [(one, other), (other, one)] {
            let connection = self.next_connection();
            if let Some(end) = self.ends.get_mut(&key) {
                end.connection = connection;
                end.arriving.retain(|packet| matches!(packet, Packet::Welcome));
                end.arriving.push_back(Packet::End);
            }
        }
    }

    pub fn in_transit(&self, from: usize, to: usize) -> usize {
        self.ends.get(&(to, from)).map_or(0, |end| end.arriving.len())
    }

    pub fn receive(&mut self, from: usize, to: usize) -> Option<Packet> {
        if self.is_cut(from, to) {
            return None;
        }
        self.ends.get_mut(&(to, from))?.arriving.pop_front()
    }

    fn next_connection(&mut self) -> u64 {
        self.connections += 1;
        self.connections
    }
}
