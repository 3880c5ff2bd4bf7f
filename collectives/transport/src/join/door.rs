//! The accepting side of the [handshake](super::handshake).

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rondel_sync::Deadline;
use socket2::{SockAddr, Socket, Type};

use super::handshake::{
    CHALLENGE, CHECK_INTERVAL, Credentials, HELLO, Hello, MAGIC, PROOF, VERSION, Verdict,
    configure, encode, proofs_match, prove, words,
};
use crate::link::{Link, MAX_MESSAGE, Pipe};
use crate::sys::{self, Watch};

/// A connection that has not finished its hello by then is dropped.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection whose hello is on its way or has come.
pub struct Guest {
    pub socket: Arc<Socket>,
    pub hello: Hello,
    /// The challenge, the hello and its proof.
    transcript: [u8; CHALLENGE + HELLO + PROOF],
    filled: usize,
    memory: Option<OwnedFd>,
    expires: Deadline,
}

impl Guest {
    fn greet(socket: Socket, local: bool) -> io::Result<Self> {
        configure(&socket, local)?;
        let mut transcript = [0; _];
        transcript[..CHALLENGE].copy_from_slice(&encode(&[
            MAGIC,
            VERSION,
            sys::random()?,
            sys::random()?,
        ]));
        sys::send(&socket, &[IoSlice::new(&transcript[..CHALLENGE])], None)?;
        let socket = Arc::new(socket);
        let hello = Hello::default();
        let expires = HELLO_TIMEOUT.into();
        Ok(Self { socket, hello, transcript, filled: CHALLENGE, memory: None, expires })
    }

    /// Sends the verdict. It fits in a fresh socket's buffer; if the guest has left, its next read
    /// shows that.
    pub fn answer(&self, credentials: &Credentials, verdict: Verdict) {
        let verdict = [verdict as u8];
        // A stranger gets no proof to guess the token from.
        let known = verdict != [Verdict::WrongToken as u8];
        let proof = if known {
            prove(credentials, &[&self.transcript[..CHALLENGE + HELLO], &verdict])
        } else {
            [0; _]
        };
        let _ = sys::send(&self.socket, &[IoSlice::new(&verdict), IoSlice::new(&proof)], None);
    }

    /// Welcomes the guest as a link.
    pub fn link(&self, credentials: &Credentials) -> Box<dyn Link> {
        let open = |memory| Pipe::open(&self.socket, memory, self.hello.max_message as usize);
        let pipe = self.memory.as_ref().and_then(open);
        self.answer(credentials, if pipe.is_some() { Verdict::Pipe } else { Verdict::Stream });
        self.hello.link(self.socket.clone(), pipe)
    }
}

/// Listeners, and the connections that have not yet said who they are. It never blocks, so no guest
/// holds up another.
pub struct Door {
    listeners: Vec<Arc<Socket>>,
    waiting: VecDeque<Guest>,
    pub credentials: Credentials,
    rank: usize,
    size: usize,
    /// Set when `accept` fails, as it does without descriptors; polling the listener would then
    /// spin.
    pub jammed: Option<io::Error>,
}

/// Listens at an address.
pub fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    // A named port may still be in TIME_WAIT from the last job.
    socket.set_reuse_address(address.as_socket().is_some_and(|address| address.port() != 0))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(4096)?;
    Ok(socket)
}

impl Door {
    pub fn new(
        listeners: Vec<Socket>,
        credentials: Credentials,
        rank: usize,
        size: usize,
    ) -> io::Result<Self> {
        listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let listeners = listeners.into_iter().map(Arc::new).collect();
        Ok(Self { listeners, waiting: VecDeque::new(), credentials, rank, size, jammed: None })
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch> {
        let listeners = self.listeners.iter().filter(|_| self.jammed.is_none());
        listeners.chain(self.waiting.iter().map(|guest| &guest.socket)).map(Watch::read)
    }

    /// When [`admit`](Self::admit) is due even if no socket is ready.
    pub fn next_visit(&self) -> Deadline {
        let oldest = self.waiting.front().map_or(Deadline::NEVER, |guest| guest.expires);
        if self.jammed.is_some() { CHECK_INTERVAL.into() } else { oldest }
    }

    /// Returns the guests that have proved to be ranks of this job. Each needs an answer.
    pub fn admit(&mut self) -> Vec<Guest> {
        let limit = 2 * self.size + 64;
        self.jammed = None;
        for listener in &self.listeners {
            for _ in 0..limit {
                match listener.accept() {
                    Ok((socket, address))
                        if address.as_socket().is_none() && !sys::is_same_user(&socket) => {}
                    Ok((socket, address)) => {
                        self.waiting.extend(Guest::greet(socket, address.as_socket().is_none()))
                    }
                    Err(error) => {
                        self.jammed =
                            Some(error).filter(|error| error.kind() != io::ErrorKind::WouldBlock);
                        break;
                    }
                }
            }
        }
        let mut admitted = Vec::new();
        for mut guest in std::mem::take(&mut self.waiting) {
            let read = sys::recv_with_fd(
                &guest.socket,
                &mut guest.transcript[guest.filled..],
                &mut guest.memory,
            );
            let Ok(count) = read else { continue };
            guest.filled += count;
            if guest.filled == guest.transcript.len() {
                admitted.extend(self.examine(guest));
            } else if !guest.expires.has_passed() {
                self.waiting.push_back(guest);
            }
        }
        self.waiting.drain(..self.waiting.len().saturating_sub(limit));
        admitted
    }

    fn examine(&self, mut guest: Guest) -> Option<Guest> {
        let (said, proof) = guest.transcript.split_at(CHALLENGE + HELLO);
        let [MAGIC, VERSION, job, from, to, size, channel, max_message] = words(&said[CHALLENGE..])
        else {
            return None;
        };
        let refusal = if !proofs_match(prove(&self.credentials, &[said]), proof) {
            Verdict::WrongToken
        } else if job != self.credentials.job
            || to != self.rank as u64
            || max_message > MAX_MESSAGE as u64
        {
            Verdict::OtherJob
        } else if size != self.size as u64 || from >= size {
            Verdict::OtherSize
        } else if from == to {
            Verdict::DuplicateRank
        } else {
            guest.hello = Hello { from, to, size, channel, max_message };
            return Some(guest);
        };
        guest.answer(&self.credentials, refusal);
        None
    }
}
