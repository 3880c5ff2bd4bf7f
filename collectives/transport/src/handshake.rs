//! How every connection starts.
//!
//! The acceptor sends a *challenge*: its protocol version and a nonce. The dialler answers with a
//! *hello*: who it is, what it wants, a nonce of its own, and an HMAC of both messages under the
//! token. The acceptor's *verdict* carries an HMAC too. So each side proves that it knows the token
//! without sending it. All three have a fixed size.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use hmac_sha256::HMAC;
use rondel_status::{Result, Status, status};
use rondel_sync::Deadline;
use socket2::{SockAddr, TcpKeepalive, Type};

use crate::link::{Link, Pipe, Stream};
use crate::sys::{self, Socket, Watch};

pub const MAGIC: u64 = u64::from_le_bytes(*b"\0rondel\0");
pub const VERSION: u64 = 4;

// The sizes of the messages, in bytes.
pub const CHALLENGE: usize = 4 * 8;
pub const HELLO: usize = 10 * 8;
pub const PROOF: usize = 32;

/// Asked about twenty times a second while a join or a call sleeps. An error ends the wait, and
/// aborts the group.
pub type Interrupt = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// How often a wait asks whether its caller has given up.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Above this many ranks, streams keep no buffer between messages.
const FRUGAL_ABOVE: u64 = 16;

pub fn encode(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn decode(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word))
}

pub fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let mut words = decode(bytes);
    std::array::from_fn(|_| words.next().unwrap_or(0))
}

/// What both ends must share.
#[derive(Clone)]
pub struct Credentials {
    pub job: u64,
    pub token: Vec<u8>,
}

/// What a dialler says about itself. At the meeting, processes are known by rank, and later by id.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hello {
    pub from: u64,
    pub to: u64,
    pub size: u64,
    pub channel: u64,
    pub max_message: u64,
}

impl Hello {
    pub fn link(self, socket: Arc<Socket>, pipe: Option<Pipe>) -> Box<dyn Link> {
        match pipe {
            Some(pipe) => Box::new(pipe),
            None => {
                Box::new(Stream::new(socket, self.max_message as usize, self.size > FRUGAL_ABOVE))
            }
        }
    }
}

/// The acceptor's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Stream,
    Pipe,
    /// The acceptor has this link already, or is dialling it and has priority.
    Crossed,
    /// The acceptor has left the group.
    Retired,
    DuplicateRank,
    OtherSize,
    OtherJob,
    WrongToken,
    /// The job has formed already, and an invitation follows.
    Running,
}

const VERDICTS: [Verdict; 9] = {
    use Verdict::*;
    [Stream, Pipe, Crossed, Retired, DuplicateRank, OtherSize, OtherJob, WrongToken, Running]
};

/// Why an exchange on a socket ended.
#[derive(Debug)]
pub enum Failure {
    Io(io::Error),
    TimedOut,
    Refused(Verdict),
    /// Trying again would not help.
    Fatal(Status),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// When a blocking exchange gives up: at the deadline, or when `check` fails.
#[derive(Clone, Copy)]
pub struct WaitLimit<'a> {
    pub deadline: Deadline,
    pub check: &'a dyn Fn() -> Result<()>,
}

impl WaitLimit<'_> {
    pub fn check(&self) -> Result<(), Failure> {
        (self.check)().map_err(Failure::Fatal)?;
        if self.deadline.has_passed() { Err(Failure::TimedOut) } else { Ok(()) }
    }

    /// Sleeps for a while, or until a socket is ready.
    pub fn poll(&self, watches: &mut [Watch]) -> Result<(), Failure> {
        self.check()?;
        sys::poll(watches, self.deadline.min(CHECK_INTERVAL.into()));
        Ok(())
    }

    pub fn read(&self, socket: &Arc<Socket>, mut buffer: &mut [u8]) -> Result<(), Failure> {
        while !buffer.is_empty() {
            match sys::recv(socket, buffer)? {
                0 => self.poll(&mut [Watch::read(socket)])?,
                count => buffer = &mut buffer[count..],
            }
        }
        Ok(())
    }

    pub fn write(
        &self,
        socket: &Arc<Socket>,
        mut bytes: &[u8],
        mut fd: Option<&OwnedFd>,
    ) -> Result<(), Failure> {
        while !bytes.is_empty() {
            match sys::send(socket, &[IoSlice::new(bytes)], fd.map(AsFd::as_fd))? {
                0 => self.poll(&mut [Watch::new(socket, false, true)])?,
                count => {
                    bytes = &bytes[count..];
                    fd = None;
                }
            }
        }
        Ok(())
    }
}

pub fn configure(socket: &Socket, local: bool) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    if !local {
        socket.set_tcp_nodelay(true)?;
        // A host that vanishes sends no reset. This notices it in about a minute, whatever the
        // deadline.
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(20))
            .with_interval(Duration::from_secs(5));
        socket.set_tcp_keepalive(&keepalive)?;
    }
    Ok(())
}

pub fn prove(credentials: &Credentials, transcript: &[&[u8]]) -> [u8; PROOF] {
    HMAC::mac(transcript.concat(), &credentials.token)
}

/// Compares in constant time.
pub fn proofs_match(expected: [u8; PROOF], given: &[u8]) -> bool {
    let mut difference = 0;
    for (a, b) in expected.iter().zip(given) {
        difference = std::hint::black_box(difference | (a ^ b));
    }
    difference == 0
}

/// Opens a connection, with nothing said yet.
pub fn connect(address: &SockAddr, limit: WaitLimit<'_>) -> Result<Arc<Socket>, Failure> {
    let socket = Socket::new(|| socket2::Socket::new(address.domain(), Type::STREAM, None))?;
    configure(&socket, address.is_unix())?;
    // The port that this end is given must not keep a coordinator from binding it.
    socket.set_reuse_address(!address.is_unix())?;
    loop {
        match socket.connect(address) {
            Ok(()) => break,
            // A local listener's backlog is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => limit.poll(&mut [])?,
            Err(error)
                if error.raw_os_error() == Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
            {
                let mut watch = [Watch::new(&socket, false, true)];
                while !watch[0].signalled {
                    limit.poll(&mut watch)?;
                }
                if let Some(error) = socket.take_error()? {
                    return Err(error.into());
                }
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    // TCP connects a socket to itself when it happens to get the port that nobody listens on yet.
    let acceptable = if address.is_unix() {
        sys::is_same_user(&socket)
    } else {
        socket.local_addr()? != *address
    };
    if acceptable { Ok(socket) } else { Err(Failure::Io(io::ErrorKind::ConnectionRefused.into())) }
}

/// Introduces the dialler. `memory` offers shared memory. Returns the verdict if it is a welcome.
pub fn introduce(
    socket: &Arc<Socket>,
    credentials: &Credentials,
    hello: Hello,
    memory: Option<&OwnedFd>,
    limit: WaitLimit<'_>,
) -> Result<Verdict, Failure> {
    let mut challenge = [0; CHALLENGE];
    limit.read(socket, &mut challenge[..16])?;
    match words(&challenge) {
        [MAGIC, VERSION] => limit.read(socket, &mut challenge[16..])?,
        [MAGIC, other] => {
            let status = status!(
                FailedPrecondition,
                "it speaks version {other} of rondel's protocol, not {VERSION}"
            );
            return Err(Failure::Fatal(status));
        }
        _ => {
            return Err(Failure::Fatal(status!(
                FailedPrecondition,
                "the program that listens there is not rondel"
            )));
        }
    }
    let Hello { from, to, size, channel, max_message } = hello;
    let nonce = [sys::random()?, sys::random()?];
    let hello = encode(&[
        MAGIC,
        VERSION,
        credentials.job,
        from,
        to,
        size,
        channel,
        max_message,
        nonce[0],
        nonce[1],
    ]);
    limit.write(
        socket,
        &[&hello[..], &prove(credentials, &[&challenge, &hello])].concat(),
        memory,
    )?;

    let mut answer = [0; 1 + PROOF];
    limit.read(socket, &mut answer)?;
    let proven =
        proofs_match(prove(credentials, &[&challenge, &hello, &answer[..1]]), &answer[1..]);
    match VERDICTS
        .get(usize::from(answer[0]))
        .filter(|_| proven)
        .copied()
        .unwrap_or(Verdict::WrongToken)
    {
        welcome @ (Verdict::Stream | Verdict::Pipe | Verdict::Running) => Ok(welcome),
        refusal => Err(Failure::Refused(refusal)),
    }
}

/// Makes a link: in shared memory if it may be, the address is local and both ends can map it, else on
/// the socket itself.
pub fn dial(
    address: &SockAddr,
    credentials: &Credentials,
    hello: Hello,
    may_share_memory: bool,
    limit: WaitLimit<'_>,
) -> Result<Box<dyn Link>, Failure> {
    let socket = connect(address, limit)?;
    let offer = if may_share_memory && address.is_unix() {
        Pipe::create(&socket, hello.max_message as usize)
    } else {
        None
    };
    let (pipe, memory) = offer.unzip();
    let verdict = introduce(&socket, credentials, hello, memory.as_ref(), limit)?;
    Ok(hello.link(socket, pipe.filter(|_| verdict == Verdict::Pipe)))
}
