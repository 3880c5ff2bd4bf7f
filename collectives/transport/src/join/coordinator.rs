//! The star of connections around rank 0, which lasts only while the job forms.
//!
//! 1. Rank 0 accepts a connection from each other rank, stops listening, and says *start*.
//! 2. Each round after that is an all-gather of a few words, through rank 0.
//!
//! Whatever rank 0 sends may be an error instead. A rank that gives up before the start sends a
//! byte, and is told who is missing.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rondel_status::{Code, Result, Status, bail, ensure, status};
use rondel_sync::Deadline;
use socket2::{SockAddr, Socket};

use super::address::{host_and_port, listen_at, port_of_job, resolve, split_port};
use super::settings::{Meeting, Settings};
use super::waiting::Waiter;
use crate::acceptor::{self, Acceptor};
use crate::handshake::{self, Failure, Hello, Verdict, WaitLimit, decode, encode};
use crate::sys::{self, Watch};

/// Enough for the table of the largest job.
const MAX_REPLY: u64 = 4 << 20;

/// How long a rank whose deadline has passed waits to be told who is missing.
const GRACE: Duration = Duration::from_millis(200);

/// The limit on one attempt to connect, so that an address that drops packets does not hide the
/// next one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The most missing ranks that a message names.
const MAX_NAMED: usize = 8;

/// Where rank 0 listens.
enum Endpoint {
    Local(SockAddr),
    Tcp { host: String, port: u16 },
}

impl Endpoint {
    fn of(settings: &Settings) -> Result<Self> {
        let Meeting::Tcp(address) = &settings.meeting else {
            return Ok(match sys::local_address(settings.credentials().job) {
                Some(address) => Self::Local(address),
                None => Self::Tcp { host: "127.0.0.1".into(), port: port_of_job(&settings.job) },
            });
        };
        match split_port(address) {
            (host, Some(port)) if !host.is_empty() => Ok(Self::Tcp { host: host.into(), port }),
            _ => bail!(
                InvalidArgument,
                "the coordinator's address {address:?} is not of the form host:port"
            ),
        }
    }

    /// Tries each of the endpoint's addresses once.
    fn connect(&self, limit: WaitLimit<'_>) -> Result<Arc<Socket>, Failure> {
        let addresses = match self {
            Self::Local(address) => vec![address.clone()],
            Self::Tcp { host, port } => resolve(host, *port)?.into_iter().map(Into::into).collect(),
        };
        let mut last_error = io::ErrorKind::NotFound.into();
        for address in &addresses {
            let deadline = limit.deadline.min(CONNECT_TIMEOUT.into());
            last_error = match handshake::connect(address, WaitLimit { deadline, ..limit }) {
                Err(Failure::TimedOut) => io::ErrorKind::TimedOut.into(),
                Err(Failure::Io(error)) => error,
                outcome => return outcome,
            };
        }
        Err(Failure::Io(last_error))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("this job's local socket"),
            Self::Tcp { host, port } => f.write_str(&host_and_port(host, *port)),
        }
    }
}

/// Makes the socket on which rank 0 listens.
pub fn bind(settings: &Settings, waiter: Waiter<'_>) -> Result<Socket> {
    let endpoint = Endpoint::of(settings)?;
    let listener = match &endpoint {
        Endpoint::Local(address) => acceptor::listen(address),
        Endpoint::Tcp { host, port } => {
            let mut addresses =
                waiter.retry(format_args!("the name {host}"), || Ok(resolve(host, *port)?))?;
            // Many systems map their own name to a loopback address, which other hosts do not see.
            if !(settings.one_host || host == "localhost" || host.parse::<IpAddr>().is_ok()) {
                addresses.retain(|address| !address.ip().is_loopback());
            }
            listen_at(&addresses, *port)
        }
    };
    listener.map_err(|error| {
        let taken = error.kind() == io::ErrorKind::AddrInUse;
        let hint = if taken { " (is it another job's, or is there a second rank 0?)" } else { "" };
        Status::from(error).context(format!("listening on {endpoint}{hint}"))
    })
}

pub struct Star<'a> {
    /// At rank 0, the connections to ranks 1 and up. Elsewhere, the one to rank 0.
    sockets: Vec<Arc<Socket>>,
    is_centre: bool,
    size: usize,
    waiter: Waiter<'a>,
}

impl<'a> Star<'a> {
    pub fn form(settings: &mut Settings, waiter: Waiter<'a>) -> Result<Self> {
        let is_centre = settings.rank == 0;
        let mut star = Self { sockets: Vec::new(), is_centre, size: settings.size, waiter };
        if is_centre {
            star.accept_all(settings)?;
        } else {
            star.connect_to_centre(settings)?;
        }
        Ok(star)
    }

    fn accept_all(&mut self, settings: &mut Settings) -> Result<()> {
        let waiter = self.waiter;
        let listener = match settings.listener.take() {
            Some(listener) => listener,
            None => bind(settings, waiter)?,
        };
        let mut acceptor = Acceptor::new(vec![listener], settings.credentials(), 0, self.size)?;
        let mut arrived: Vec<Option<Arc<Socket>>> = vec![None; self.size - 1];
        while arrived.iter().any(Option::is_none) {
            match acceptor.accept_error() {
                Some(error) => {
                    waiter.expect(format!("{} (cannot accept: {error})", missing(&arrived)));
                }
                None => waiter.expect(missing(&arrived)),
            }
            let mut watches = Vec::from_iter(arrived.iter().flatten().map(Watch::read));
            watches.extend(acceptor.watches());
            if let Err(failure) = waiter.limit.poll(&mut watches) {
                self.sockets = arrived.into_iter().flatten().collect();
                return Err(self.fail(failure));
            }
            // Before the start, a rank speaks only to give up.
            let connected = arrived.iter_mut().filter(|socket| socket.is_some());
            for (socket, watch) in connected.zip(&watches) {
                if let Some(socket) = socket.take_if(|_| watch.signalled) {
                    refuse(&socket, &waiter.explain(Failure::TimedOut));
                }
            }
            for request in acceptor.accept() {
                let slot = &mut arrived[request.hello.from as usize - 1];
                let verdict = if slot.is_some() { Verdict::DuplicateRank } else { Verdict::Stream };
                request.answer(&acceptor.credentials, verdict);
                slot.get_or_insert(request.socket);
            }
        }
        // A rank that goes on to its next job must not find this listener.
        drop(acceptor);
        self.sockets = arrived.into_iter().flatten().collect();
        self.announce(&[])
    }

    fn connect_to_centre(&mut self, settings: &Settings) -> Result<()> {
        let waiter = self.waiter;
        let limit = waiter.limit;
        let endpoint = Endpoint::of(settings)?;
        let credentials = settings.credentials();
        let hello =
            Hello { from: settings.rank as u64, size: self.size as u64, ..Hello::default() };
        let socket = waiter.retry(format_args!("rank 0 at {endpoint}"), || {
            let socket = endpoint.connect(limit)?;
            handshake::introduce(&socket, &credentials, hello, None, limit)?;
            Ok(socket)
        })?;
        self.sockets.push(socket);

        waiter.expect("rank 0 to gather the others");
        let started = self.read_reply(limit);
        if let Err(Failure::TimedOut) = started {
            sys::notify(&self.sockets[0]);
            if let Ok(Err(status)) = self.read_reply(WaitLimit { deadline: GRACE.into(), ..limit })
            {
                return Err(status);
            }
        }
        started.map_err(|failure| waiter.explain(failure))?.map(drop)
    }

    /// The address of this host that the other end of a connection reached, preferring one that is
    /// not loopback.
    pub fn own_address(&self) -> IpAddr {
        let ip = |socket: &Arc<Socket>| Some(socket.local_addr().ok()?.as_socket()?.ip());
        let ips = self.sockets.iter().filter_map(ip).map(|ip| ip.to_canonical());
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
        let waiter = self.waiter;
        let mut table = encode(&mine);
        if self.is_centre {
            let row_len = size_of_val(&mine);
            table.resize(self.size * row_len, 0);
            for (rank, row) in table.chunks_mut(row_len).enumerate().skip(1) {
                waiter.expect(format_args!("rank {rank}"));
                let socket = &self.sockets[rank - 1];
                waiter.limit.read(socket, row).map_err(|failure| self.fail(failure))?;
            }
            self.announce(&table)?;
        } else {
            waiter.expect("rank 0");
            // If the write fails, the reason may still be there to read.
            let _ = waiter.limit.write(&self.sockets[0], &table, None);
            table = self.read_reply(waiter.limit).map_err(|failure| waiter.explain(failure))??;
        }
        let words: Vec<_> = decode(&table).collect();
        ensure!(
            words.len() == self.size * N,
            DataLoss,
            "rank 0 sent a table of {} words for {} ranks",
            words.len(),
            self.size
        );
        Ok(words.as_chunks().0.to_vec())
    }

    /// Sends every other rank the same reply.
    fn announce(&self, bytes: &[u8]) -> Result<()> {
        let reply = [&encode(&[0, bytes.len() as u64]), bytes].concat();
        for (rank, socket) in (1..).zip(&self.sockets) {
            self.waiter.expect(format_args!("rank {rank}"));
            self.waiter.limit.write(socket, &reply, None).map_err(|failure| self.fail(failure))?;
        }
        Ok(())
    }

    /// Tells every connected rank why the join has failed.
    fn fail(&self, failure: Failure) -> Status {
        let status = self.waiter.explain(failure);
        for socket in &self.sockets {
            refuse(socket, &status);
        }
        status
    }

    /// Reads what rank 0 says: a code that is 0 unless it has failed, a length, and those bytes.
    fn read_reply(&self, limit: WaitLimit<'_>) -> Result<Result<Vec<u8>>, Failure> {
        let mut header = [0u64; 2];
        limit.read(&self.sockets[0], bytemuck::cast_slice_mut(&mut header))?;
        let [code, len @ ..=MAX_REPLY] = header.map(u64::from_le) else {
            return Ok(Err(status!(DataLoss, "rank 0 sent more than {MAX_REPLY} bytes")));
        };
        let mut bytes = vec![0; len as usize];
        limit.read(&self.sockets[0], &mut bytes)?;
        Ok(match Code::from_number(code as i32) {
            Some(code) => Err(Status::new(code, String::from_utf8_lossy(&bytes))),
            None => Ok(bytes),
        })
    }
}

/// Sends an error in place of a reply, if that can be done without waiting.
fn refuse(socket: &Arc<Socket>, status: &Status) {
    // Closing with a byte unread would reset the connection and lose the message.
    sys::drain_notifications(socket);
    let header = encode(&[status.code().number() as u64, status.message().len() as u64]);
    let at_once = WaitLimit { deadline: Deadline::after(Duration::ZERO), check: &|| Ok(()) };
    let _ = at_once.write(socket, &[&header, status.message().as_bytes()].concat(), None);
}

/// Names the ranks, from 1 up, that have not connected.
fn missing(arrived: &[Option<Arc<Socket>>]) -> String {
    let mut absent = (1..=arrived.len()).filter(|rank| arrived[rank - 1].is_none());
    let named = absent.by_ref().take(MAX_NAMED).map(|rank| format!("rank {rank}"));
    let named = Vec::from_iter(named).join(", ");
    match absent.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
