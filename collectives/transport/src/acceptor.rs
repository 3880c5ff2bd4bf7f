//! The accepting side of the [handshake](crate::handshake).

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rondel_sync::Deadline;
use socket2::{SockAddr, Type};

use crate::handshake::{
    CHALLENGE, CHECK_INTERVAL, Credentials, HELLO, Hello, MAGIC, PROOF, VERSION, Verdict,
    configure, encode, proofs_match, prove, words,
};
use crate::link::{Link, MAX_MESSAGE, Pipe};
use crate::sys::{self, Socket, Watch};

/// A connection that has not finished its hello by then is dropped.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection whose hello is on its way or has come.
pub struct Request {
    pub socket: Arc<Socket>,
    pub hello: Hello,
    /// The challenge, the hello and its proof.
    transcript: [u8; CHALLENGE + HELLO + PROOF],
    /// How much of the transcript is there.
    filled: usize,
    /// The shared memory that the dialler offers.
    memory: Option<OwnedFd>,
    expires: Deadline,
}

impl Request {
    fn challenge(socket: Arc<Socket>, local: bool) -> io::Result<Self> {
        configure(&socket, local)?;
        let mut transcript = [0; _];
        transcript[..CHALLENGE].copy_from_slice(&encode(&[
            MAGIC,
            VERSION,
            sys::random()?,
            sys::random()?,
        ]));
        sys::send(&socket, &[IoSlice::new(&transcript[..CHALLENGE])], None)?;
        let hello = Hello::default();
        let expires = HELLO_TIMEOUT.into();
        Ok(Self { socket, hello, transcript, filled: CHALLENGE, memory: None, expires })
    }

    /// Sends the verdict. It fits in a fresh socket's buffer; if the dialler has left, its next read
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

    /// Grants the request, and makes the link.
    pub fn link(&self, credentials: &Credentials) -> Box<dyn Link> {
        let open = |memory| Pipe::open(&self.socket, memory, self.hello.max_message as usize);
        let pipe = self.memory.as_ref().and_then(open);
        self.answer(credentials, if pipe.is_some() { Verdict::Pipe } else { Verdict::Stream });
        self.hello.link(self.socket.clone(), pipe)
    }
}

/// Listeners, and the connections that have not yet said who they are. It never blocks, so no dialler
/// holds up another.
pub struct Acceptor {
    listeners: Vec<Arc<Socket>>,
    waiting: VecDeque<Request>,
    pub credentials: Credentials,
    /// What diallers must call this process.
    name: u64,
    /// How many connections may be waiting to say who they are.
    max_waiting: usize,
    /// Set when `accept` fails, as it does without descriptors; polling the listener would then
    /// spin.
    accept_error: Option<io::Error>,
}

/// Listens at an address.
pub fn listen(address: &SockAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(address.domain(), Type::STREAM, None)?;
    // A named port may still be in TIME_WAIT from the last job.
    socket.set_reuse_address(address.as_socket().is_some_and(|address| address.port() != 0))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(4096)?;
    // Nor must this one's connections keep a port that the system chose from being named later.
    socket.set_reuse_address(!address.is_unix())?;
    Ok(socket)
}

impl Acceptor {
    /// `peers` is how many may dial at once.
    pub fn new(
        listeners: Vec<socket2::Socket>,
        credentials: Credentials,
        name: u64,
        peers: usize,
    ) -> io::Result<Self> {
        let mut acceptor = Self {
            listeners: Vec::new(),
            waiting: VecDeque::new(),
            credentials,
            name,
            max_waiting: 2 * peers + 64,
            accept_error: None,
        };
        for listener in listeners {
            acceptor.add_listener(listener)?;
        }
        Ok(acceptor)
    }

    pub fn add_listener(&mut self, listener: socket2::Socket) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        self.listeners.push(Socket::new(|| Ok(listener))?);
        Ok(())
    }

    /// Why the last attempt to accept a connection failed, if it did.
    pub fn accept_error(&self) -> Option<&io::Error> {
        self.accept_error.as_ref()
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch> {
        let listeners = self.listeners.iter().filter(|_| self.accept_error.is_none());
        listeners.chain(self.waiting.iter().map(|request| &request.socket)).map(Watch::read)
    }

    /// When [`accept`](Self::accept) is due even if no socket is ready.
    pub fn next_check(&self) -> Deadline {
        let oldest = self.waiting.front().map_or(Deadline::NEVER, |request| request.expires);
        if self.accept_error.is_some() { CHECK_INTERVAL.into() } else { oldest }
    }

    /// Returns the requests of diallers that have proved to be of this job. Each needs an answer.
    pub fn accept(&mut self) -> Vec<Request> {
        let limit = self.max_waiting;
        self.accept_error = None;
        for listener in &self.listeners {
            let is_local = listener.local_addr().is_ok_and(|address| address.is_unix());
            for _ in 0..limit {
                match Socket::new(|| Ok(listener.accept()?.0)) {
                    Ok(socket) if is_local && !sys::is_same_user(&socket) => {}
                    Ok(socket) => self.waiting.extend(Request::challenge(socket, is_local)),
                    Err(error) => {
                        self.accept_error =
                            Some(error).filter(|error| error.kind() != io::ErrorKind::WouldBlock);
                        break;
                    }
                }
            }
        }
        let mut admitted = Vec::new();
        for mut request in std::mem::take(&mut self.waiting) {
            let read = sys::recv_with_fd(
                &request.socket,
                &mut request.transcript[request.filled..],
                &mut request.memory,
            );
            let Ok(count) = read else { continue };
            request.filled += count;
            if request.filled == request.transcript.len() {
                admitted.extend(self.examine(request));
            } else if !request.expires.has_passed() {
                self.waiting.push_back(request);
            }
        }
        self.waiting.drain(..self.waiting.len().saturating_sub(limit));
        admitted
    }

    fn examine(&self, mut request: Request) -> Option<Request> {
        let (said, proof) = request.transcript.split_at(CHALLENGE + HELLO);
        let [MAGIC, VERSION, job, from, to, size, channel, max_message] = words(&said[CHALLENGE..])
        else {
            return None;
        };
        let refusal = if !proofs_match(prove(&self.credentials, &[said]), proof) {
            Verdict::WrongToken
        } else if job != self.credentials.job || to != self.name || max_message > MAX_MESSAGE as u64
        {
            Verdict::OtherJob
        } else {
            request.hello = Hello { from, to, size, channel, max_message };
            return Some(request);
        };
        request.answer(&self.credentials, refusal);
        None
    }
}
