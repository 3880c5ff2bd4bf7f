//! The star of connections around rank 0, which lasts only while the job forms.
//!
//! Rank 0 seats the others, stops listening, and says *start*. Each round after that is an
//! all-gather of a few words. Whatever rank 0 sends may be an error instead. A rank that gives up
//! before the start sends a byte, and is told who is missing.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rondel_status::{Code, Result, Status, bail, status};
use rondel_sync::Deadline;
use socket2::{SockAddr, Socket};

use super::door::{self, Door};
use super::handshake::{self, Failure, Hello, Patience, Verdict, decode, encode};
use super::{Join, Meeting, launchers};
use crate::sys::{self, Watch};

/// Enough for the table of the largest job.
const MAX_REPLY: u64 = 4 << 20;

/// The limit on a last word after the deadline.
const GRACE: Duration = Duration::from_millis(200);

/// The limit on one attempt to connect, so that an address that drops packets does not hide the
/// next one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn explain(failure: Failure, awaited: impl Display) -> Status {
    match failure {
        Failure::Io(error) => {
            status!(Unavailable, "waiting for {awaited}: {error}").with_cause(error)
        }
        Failure::TimedOut => status!(DeadlineExceeded, "timed out waiting for {awaited}"),
        Failure::Fatal(status) => status.context(format!("waiting for {awaited}")),
        Failure::Refused(Verdict::WrongToken) => {
            status!(Unauthenticated, "{awaited} has another RONDEL_TOKEN")
        }
        Failure::Refused(Verdict::DuplicateRank) => {
            status!(AlreadyExists, "{awaited} already has a process of this rank")
        }
        Failure::Refused(Verdict::OtherSize) => {
            status!(InvalidArgument, "{awaited} expects another number of ranks")
        }
        Failure::Refused(_) => status!(FailedPrecondition, "{awaited} belongs to another job"),
    }
}

/// Splits `host`, `host:port`, `::1` or `[::1]:port`.
pub fn split_port(address: &str) -> (&str, Option<u16>) {
    let split =
        address.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
    let (host, port) = split
        .and_then(|(host, port)| Some((host, Some(port.parse().ok()?))))
        .unwrap_or((address, None));
    (host.trim_matches(['[', ']']), port)
}

/// Repeats `attempt` while it fails on I/O: the coordinator may start later, and so may its name.
pub fn retry<T>(
    patience: Patience<'_>,
    awaited: &str,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut pause = Duration::from_micros(100);
    loop {
        let error = match attempt() {
            Err(Failure::Io(error)) => error,
            result => return result.map_err(|failure| explain(failure, awaited)),
        };
        sys::poll(&mut [], patience.deadline.min(pause.into()));
        pause = (pause * 3 / 2).min(handshake::CHECK_INTERVAL * 2);
        patience
            .check()
            .map_err(|failure| explain(failure, format_args!("{awaited} (last error: {error})")))?;
    }
}

/// Looks a name up, giving at least one address.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, Failure> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    if addresses.is_empty() {
        Err(io::Error::other("the name has no address").into())
    } else {
        Ok(addresses)
    }
}

/// Listens at `address`, or on every interface if that address is not this host's own, as behind
/// address translation.
pub fn listen_at(address: SocketAddr) -> io::Result<Socket> {
    match door::listen(&address.into()) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            listen_everywhere(address.port())
        }
        result => result,
    }
}

fn listen_everywhere(port: u16) -> io::Result<Socket> {
    let listen = |ip: IpAddr| door::listen(&SocketAddr::new(ip, port).into());
    listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))
}

enum Place {
    Local(SockAddr),
    Tcp(String, u16),
}

impl Place {
    fn of(join: &Join) -> Result<Self> {
        let Meeting::Tcp(address) = &join.meeting else {
            let loopback = || Self::Tcp("127.0.0.1".into(), launchers::port_of_job(&join.job));
            return Ok(
                sys::local_address(join.credentials().job).map_or_else(loopback, Self::Local)
            );
        };
        match split_port(address) {
            (host, Some(port)) if !host.is_empty() => Ok(Self::Tcp(host.into(), port)),
            _ => bail!(
                InvalidArgument,
                "the coordinator's address {address:?} is not of the form host:port"
            ),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Local(_) => "this job's local socket".into(),
            Self::Tcp(host, port) => launchers::address(host, *port),
        }
    }
}

pub fn bind(join: &Join, patience: Patience<'_>) -> Result<Socket> {
    let place = Place::of(join)?;
    let listener = match &place {
        Place::Local(address) => door::listen(address),
        Place::Tcp(host, port) => {
            let addresses = retry(patience, &format!("the name {host}"), || resolve(host, *port))?;
            let local_by_intent =
                join.one_host || host == "localhost" || host.parse::<IpAddr>().is_ok();
            // Many systems map their own name to a loopback address, which other hosts do not see.
            let usable =
                addresses.iter().filter(|address| local_by_intent || !address.ip().is_loopback());
            let mut attempts = usable.map(|&address| door::listen(&address.into()));
            let decisive = attempts.find(|bound| {
                bound.as_ref().err().is_none_or(|e| e.kind() == io::ErrorKind::AddrInUse)
            });
            decisive.unwrap_or_else(|| listen_everywhere(*port))
        }
    };
    listener.map_err(|error| {
        let taken = error.kind() == io::ErrorKind::AddrInUse;
        let hint = if taken { " (is it another job's, or is there a second rank 0?)" } else { "" };
        Status::from(error).context(format!("listening on {}{hint}", place.describe()))
    })
}

/// This rank's connections: to every other rank at rank 0, and to rank 0 elsewhere.
pub struct Star<'a> {
    sockets: Vec<Arc<Socket>>,
    is_centre: bool,
    size: usize,
    patience: Patience<'a>,
}

impl<'a> Star<'a> {
    pub fn form(join: &mut Join, patience: Patience<'a>) -> Result<Self> {
        let mut star =
            Self { sockets: Vec::new(), is_centre: join.rank == 0, size: join.size, patience };
        if star.is_centre {
            star.seat(join)?;
        } else {
            star.visit(join)?;
        }
        Ok(star)
    }

    fn seat(&mut self, join: &mut Join) -> Result<()> {
        let listener = join.listener.take().map_or_else(|| bind(join, self.patience), Ok)?;
        let mut door = Door::new(vec![listener], join.credentials(), 0, self.size)?;
        let mut seats: Vec<Option<Arc<Socket>>> = vec![None; self.size - 1];
        while seats.iter().any(Option::is_none) {
            let mut watches: Vec<_> =
                seats.iter().flatten().map(Watch::read).chain(door.watches()).collect();
            if let Err(failure) = self.patience.poll(&mut watches) {
                let cause = door
                    .jammed
                    .map_or_else(String::new, |error| format!(" (cannot accept: {error})"));
                let status = explain(failure, missing(&seats) + &cause);
                seats.iter().flatten().for_each(|socket| refuse(socket, &status));
                return Err(status);
            }
            let taken = (0..seats.len()).filter(|&seat| seats[seat].is_some());
            let leaving: Vec<_> = taken
                .zip(&watches)
                .filter_map(|(seat, watch)| watch.signalled.then_some(seat))
                .collect();
            if !leaving.is_empty() {
                let status = explain(Failure::TimedOut, missing(&seats));
                leaving
                    .into_iter()
                    .filter_map(|seat| seats[seat].take())
                    .for_each(|socket| refuse(&socket, &status));
            }
            for guest in door.admit() {
                let seat = &mut seats[guest.hello.from as usize - 1];
                guest.answer(
                    &door.credentials,
                    if seat.is_some() { Verdict::DuplicateRank } else { Verdict::Stream },
                );
                seat.get_or_insert(guest.socket);
            }
        }
        // A rank that goes on to its next job must not find this listener.
        drop(door);
        self.sockets = seats.into_iter().flatten().collect();
        self.announce(&[])
    }

    fn visit(&mut self, join: &Join) -> Result<()> {
        let place = Place::of(join)?;
        let credentials = join.credentials();
        let patience = self.patience;
        let hello = Hello { from: join.rank as u64, size: join.size as u64, ..Hello::default() };
        let connect = |address: &SockAddr| {
            let brief =
                Patience { deadline: patience.deadline.min(CONNECT_TIMEOUT.into()), ..patience };
            handshake::connect(address, brief).map_err(|failure| match failure {
                Failure::TimedOut => Failure::Io(io::ErrorKind::TimedOut.into()),
                other => other,
            })
        };
        let socket = retry(patience, &format!("rank 0 at {}", place.describe()), || {
            let socket = match &place {
                Place::Local(address) => connect(address)?,
                Place::Tcp(host, port) => {
                    let addresses = resolve(host, *port)?;
                    let first = connect(&addresses[0].into());
                    addresses[1..].iter().fold(first, |found, &address| {
                        found.or_else(|_| connect(&address.into()))
                    })?
                }
            };
            handshake::introduce(&socket, &credentials, hello, None, patience).map(|_| socket)
        })?;
        self.sockets.push(socket);
        let started = self.listen(patience);
        if let Err(Failure::TimedOut) = started {
            sys::ring(&self.sockets[0]);
            if let Ok(Err(status)) = self.listen(Patience { deadline: GRACE.into(), ..patience }) {
                return Err(status);
            }
        }
        started.map_err(|failure| explain(failure, "rank 0 to gather the others"))?.map(drop)
    }

    /// The address of this host that the other end of a connection reached, preferring one that is
    /// not loopback.
    pub fn own_address(&self) -> IpAddr {
        let ips = self
            .sockets
            .iter()
            .filter_map(|socket| Some(socket.local_addr().ok()?.as_socket()?.ip().to_canonical()));
        ips.min_by_key(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The coordinator's port, if it has one.
    pub fn port(&self) -> Option<u16> {
        let address =
            if self.is_centre { self.sockets[0].local_addr() } else { self.sockets[0].peer_addr() };
        Some(address.ok()?.as_socket()?.port())
    }

    /// Returns every rank's words, in rank order.
    pub fn all_gather<const N: usize>(&self, mine: [u64; N]) -> Result<Vec<[u64; N]>> {
        let mut table = encode(&mine);
        if self.is_centre {
            table.resize(self.size * N * 8, 0);
            for (index, (socket, row)) in
                self.sockets.iter().zip(table.chunks_mut(N * 8).skip(1)).enumerate()
            {
                self.patience.read(socket, row).map_err(|failure| self.fail(failure, index + 1))?;
            }
            self.announce(&table)?;
        } else {
            // If the write fails, the reason may still be there to read.
            let _ = self.patience.write(&self.sockets[0], &table, None);
            table = self.listen(self.patience).map_err(|failure| explain(failure, "rank 0"))??;
        }
        let words: Vec<_> = decode(&table).collect();
        if words.len() != self.size * N {
            bail!(DataLoss, "rank 0 sent a table of {} words for {} ranks", words.len(), self.size);
        }
        Ok(words.as_chunks().0.to_vec())
    }

    fn announce(&self, bytes: &[u8]) -> Result<()> {
        let reply = [&encode(&[0, bytes.len() as u64]), bytes].concat();
        let tell = |(index, socket)| {
            self.patience
                .write(socket, &reply, None)
                .map_err(|failure| self.fail(failure, index + 1))
        };
        self.sockets.iter().enumerate().try_for_each(tell)
    }

    fn fail(&self, failure: Failure, rank: usize) -> Status {
        let status = explain(failure, format_args!("rank {rank}"));
        self.sockets.iter().for_each(|socket| refuse(socket, &status));
        status
    }

    fn listen(&self, patience: Patience<'_>) -> Result<Result<Vec<u8>>, Failure> {
        let mut header = [0u64; 2];
        patience.read(&self.sockets[0], bytemuck::cast_slice_mut(&mut header))?;
        let [code, len @ ..=MAX_REPLY] = header.map(u64::from_le) else {
            return Ok(Err(status!(DataLoss, "rank 0 sent more than {MAX_REPLY} bytes")));
        };
        let mut bytes = vec![0; len as usize];
        patience.read(&self.sockets[0], &mut bytes)?;
        Ok(match Code::from_number(code as i32) {
            Some(code) => Err(Status::new(code, String::from_utf8_lossy(&bytes))),
            None => Ok(bytes),
        })
    }
}

fn refuse(socket: &Arc<Socket>, status: &Status) {
    // Closing with a byte unread would reset the connection and lose the message.
    sys::silence(socket);
    let header = encode(&[status.code().number() as u64, status.message().len() as u64]);
    let at_once = Patience { deadline: Deadline::after(Duration::ZERO), check: &|| Ok(()) };
    let _ = at_once.write(socket, &[&header, status.message().as_bytes()].concat(), None);
}

fn missing(seats: &[Option<Arc<Socket>>]) -> String {
    const SHOWN: usize = 8;
    let mut absent =
        (1..).zip(seats).filter(|(_, seat)| seat.is_none()).map(|(rank, _)| format!("rank {rank}"));
    let shown = absent.by_ref().take(SHOWN).collect::<Vec<_>>().join(", ");
    match absent.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
