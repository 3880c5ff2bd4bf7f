//! The connections around rank 0 once all ranks have come. Each round on them is an all-gather of a
//! few words.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rondel_status::{Result, Status, bail, ensure};

use super::waiting::Waiter;
use crate::handshake::{Failure, decode, encode};
use crate::meeting::Frame;
use crate::sys::{Socket, Watch};

pub struct Star<'a> {
    /// At rank 0, the connections to ranks 1 and up. Elsewhere, the one to rank 0.
    sockets: Vec<Arc<Socket>>,
    rank: usize,
    size: usize,
    waiter: Waiter<'a>,
    /// Whether the other ranks know why the join has failed.
    is_told: Cell<bool>,
}

impl<'a> Star<'a> {
    pub fn new(sockets: Vec<Arc<Socket>>, rank: usize, size: usize, waiter: Waiter<'a>) -> Self {
        Self { sockets, rank, size, waiter, is_told: Cell::new(false) }
    }

    /// See [`own_address`].
    pub fn own_address(&self) -> IpAddr {
        own_address(&self.sockets)
    }

    /// The coordinator's port, if it has one.
    pub fn port(&self) -> Option<u16> {
        let socket = &self.sockets[0];
        let address = if self.rank == 0 { socket.local_addr() } else { socket.peer_addr() };
        Some(address.ok()?.as_socket()?.port())
    }

    /// Returns every rank's words, in rank order.
    pub fn all_gather<const N: usize>(&self, mine: [u64; N]) -> Result<Vec<[u64; N]>> {
        let table = if self.rank == 0 {
            let table = [encode(&mine), self.gather()?].concat();
            self.announce(table.clone())?;
            table
        } else {
            // If the write fails, the reason may still be there to read.
            _ = Frame::Words(encode(&mine)).write(&self.sockets[0], self.waiter.limit);
            self.read(0, &self.sockets[0])?
        };
        let words = Vec::from_iter(decode(&table));
        ensure!(
            words.len() == self.size * N,
            DataLoss,
            "a round has {} words for {} ranks",
            words.len(),
            self.size
        );
        Ok(words.as_chunks().0.to_vec())
    }

    /// Reads the parts in the order in which they come, so that a slow rank hides no other's failure.
    fn gather(&self) -> Result<Vec<u8>> {
        let mut parts = vec![Vec::new(); self.sockets.len()];
        let mut awaited = Vec::from_iter(0..self.sockets.len());
        while let Some(first) = awaited.first() {
            self.waiter.expect(format_args!("rank {}", first + 1));
            let mut watches =
                Vec::from_iter(awaited.iter().map(|&at| Watch::read(&self.sockets[at])));
            self.waiter.limit.poll(&mut watches).map_err(|failure| self.waiter.explain(failure))?;
            for (at, watch) in std::mem::take(&mut awaited).into_iter().zip(watches) {
                if watch.signalled {
                    parts[at] = self.read(at + 1, &self.sockets[at])?;
                } else {
                    awaited.push(at);
                }
            }
        }
        Ok(parts.concat())
    }

    fn read(&self, from: usize, socket: &Arc<Socket>) -> Result<Vec<u8>> {
        self.waiter.expect(format_args!("rank {from}"));
        match Frame::read(socket, self.waiter.limit).map_err(|it| self.waiter.explain(it))? {
            Frame::Words(bytes) => Ok(bytes),
            Frame::Invitation(_) => bail!(DataLoss, "rank {from} sent an invitation in a round"),
            Frame::Failure(cause) => {
                let cause = if from == 0 { cause } else { blame(from, &cause) };
                self.tell(&cause);
                Err(cause)
            }
        }
    }

    /// Rank 0 sends every other rank the same words.
    pub fn announce(&self, words: Vec<u8>) -> Result<()> {
        let bytes = Frame::Words(words).to_bytes();
        for (rank, socket) in (1..).zip(&self.sockets) {
            self.waiter.expect(format_args!("rank {rank}"));
            if let Err(failure) = self.waiter.limit.write(socket, &bytes, None) {
                if matches!(failure, Failure::Io(_)) {
                    // A rank that has hung up may have said why.
                    self.read(rank, socket)?;
                }
                return Err(self.waiter.explain(failure));
            }
        }
        Ok(())
    }

    /// Tells the other ranks why this one has failed, unless it has learnt that from them.
    pub fn fail(&self, cause: &Status) {
        self.tell(&if self.rank == 0 { blame(0, cause) } else { cause.clone() });
    }

    fn tell(&self, cause: &Status) {
        if !self.is_told.replace(true) {
            let frame = Frame::Failure(cause.clone());
            self.sockets.iter().for_each(|socket| frame.write_last(socket));
        }
    }
}

/// One rank's failure, as the others report it.
pub fn blame(rank: usize, cause: &Status) -> Status {
    cause.clone().context(format_args!("rank {rank} failed"))
}

/// The address of this host that the other ends of some connections reached, preferring one that is
/// not loopback.
pub fn own_address(sockets: &[Arc<Socket>]) -> IpAddr {
    let ip = |socket: &Arc<Socket>| Some(socket.local_addr().ok()?.as_socket()?.ip());
    let ips = sockets.iter().filter_map(ip).map(|ip| ip.to_canonical());
    ips.min_by_key(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into())
}
