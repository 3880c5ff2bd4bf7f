//! Finding the other ranks at the meeting.
//!
//! Rank 0 accepts a connection from each other rank, stops listening, and says *start*. A rank that
//! fails before that says why, and rank 0 tells the others. If the job turns out to be running already,
//! all who have come get an invitation to it in place of the start.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rondel_status::{Code, Result, Status, status};

use super::settings::Settings;
use super::star::{Star, blame, own_address};
use super::waiting::Waiter;
use crate::acceptor::{Acceptor, Request};
use crate::handshake::{self, Failure, Hello, Verdict, WaitLimit};
use crate::meeting::{Frame, INVITING, Invitation};
use crate::sys::{Socket, Watch};

/// How long a rank whose deadline has passed waits to be told who is missing.
const GRACE: Duration = Duration::from_millis(200);

/// How long a rank that has failed waits for those to come that it must tell.
pub const TIME_TO_TELL: Duration = Duration::from_secs(2);

/// How long rank 0 tries to find out who has its address.
const TIME_TO_ASK: Duration = Duration::from_secs(1);

/// The most missing ranks that a message names.
const MAX_NAMED: usize = 8;

/// Whom a rank finds at the meeting.
pub enum Met<'a> {
    Founders(Star<'a>),
    /// A job that is running. The address is that of this host.
    Members(Invitation, IpAddr),
}

pub fn meet<'a>(settings: &mut Settings, waiter: Waiter<'a>) -> Result<Met<'a>> {
    if settings.rank != 0 {
        return call_centre(settings, waiter);
    }
    let listener = match settings.listener.take().map_or_else(|| bind(settings, waiter), Ok) {
        Ok(listener) => listener,
        Err(taken) if taken.code() == Code::AlreadyExists => {
            // The members of a running job may have it, or may be letting go of it.
            let waiter = waiter.within(TIME_TO_ASK);
            loop {
                match call(settings, waiter.limit) {
                    Ok((socket, Verdict::Running)) => return await_start(socket, settings, waiter),
                    Err(Failure::Io(_)) if waiter.limit.poll(&mut []).is_ok() => {}
                    _ => return Err(taken),
                }
                if let Ok(listener) = bind(settings, waiter) {
                    break listener;
                }
            }
        }
        Err(error) => return Err(error),
    };
    Centre::new(listener, settings)?.gather(waiter)
}

/// Tells the job why this rank will not join it, if the others come soon.
pub fn decline(settings: &Settings, cause: &Status, waiter: Waiter<'_>) -> Result<()> {
    if settings.rank == 0 {
        Centre::new(bind(settings, waiter)?, settings)?.fail(0, cause.clone(), waiter);
    } else {
        let (socket, _) = waiter.retry("rank 0", || call(settings, waiter.limit))?;
        Frame::Failure(cause.clone()).write_last(&socket);
    }
    Ok(())
}

/// Makes the socket on which rank 0 listens.
pub fn bind(settings: &Settings, waiter: Waiter<'_>) -> Result<socket2::Socket> {
    let endpoint = settings.endpoint()?;
    let addresses =
        waiter.retry(format_args!("the name of {endpoint}"), || Ok(endpoint.look_up()?))?;
    endpoint.listen(&addresses).map_err(|error| {
        let taken = error.kind() == std::io::ErrorKind::AddrInUse;
        let hint = if taken { " (is it another job's, or is there a second rank 0?)" } else { "" };
        Status::from(error).context(format!("listening on {endpoint}{hint}"))
    })
}

fn call(settings: &Settings, limit: WaitLimit<'_>) -> Result<(Arc<Socket>, Verdict), Failure> {
    let socket = settings.endpoint().map_err(Failure::Fatal)?.connect(limit)?;
    let hello =
        Hello { from: settings.rank as u64, size: settings.size as u64, ..Hello::default() };
    let verdict = handshake::introduce(&socket, &settings.credentials(), hello, None, limit)?;
    Ok((socket, verdict))
}

fn call_centre<'a>(settings: &Settings, waiter: Waiter<'a>) -> Result<Met<'a>> {
    let endpoint = settings.endpoint()?;
    let (socket, _) =
        waiter.retry(format_args!("rank 0 at {endpoint}"), || call(settings, waiter.limit))?;
    await_start(socket, settings, waiter)
}

fn await_start<'a>(
    socket: Arc<Socket>,
    settings: &Settings,
    waiter: Waiter<'a>,
) -> Result<Met<'a>> {
    waiter.expect("rank 0 to gather the others");
    let mut frame = Frame::read(&socket, waiter.limit).map_err(|failure| waiter.explain(failure));
    if let Err(cause) = &frame {
        // Rank 0 knows who is missing.
        let limit = WaitLimit { deadline: GRACE.into(), check: &|| Ok(()) };
        if Frame::Failure(cause.clone()).write(&socket, limit).is_ok()
            && cause.code() == Code::DeadlineExceeded
            && let Ok(answer @ Frame::Failure(_)) = Frame::read(&socket, limit)
        {
            frame = Ok(answer);
        }
    }
    match frame? {
        Frame::Failure(cause) => Err(cause),
        Frame::Invitation(invitation) => Ok(Met::Members(invitation, own_address(&[socket]))),
        Frame::Words(_) => {
            Ok(Met::Founders(Star::new(vec![socket], settings.rank, settings.size, waiter)))
        }
    }
}

/// Rank 0, while it listens.
struct Centre {
    acceptor: Acceptor,
    /// By rank, from 1.
    arrived: Vec<Option<Arc<Socket>>>,
    /// Whether a caller that knows the job's name and token is surely of this job.
    is_named: bool,
}

impl Centre {
    fn new(listener: socket2::Socket, settings: &Settings) -> Result<Self> {
        Ok(Self {
            acceptor: Acceptor::new(vec![listener], settings.credentials(), 0, settings.size)?,
            arrived: vec![None; settings.size - 1],
            is_named: !(settings.job.is_empty() && settings.token.is_empty()),
        })
    }

    fn gather(mut self, waiter: Waiter<'_>) -> Result<Met<'_>> {
        while self.arrived.iter().any(Option::is_none) {
            match self.acceptor.accept_error() {
                Some(error) => {
                    waiter.expect(format!("{} (cannot accept: {error})", self.missing()))
                }
                None => waiter.expect(self.missing()),
            }
            let mut watches = Vec::from_iter(self.arrived.iter().flatten().map(Watch::read));
            watches.extend(self.acceptor.watches());
            if let Err(failure) = waiter.limit.poll(&mut watches) {
                return Err(self.fail(0, waiter.explain(failure), waiter));
            }
            let mut failure = self.hear_failure(&watches, waiter);
            for request in self.acceptor.accept() {
                if request.hello.channel != INVITING {
                    failure = failure.or(self.admit(request).err());
                } else if let Some(members) = self.take_invitation(request, waiter) {
                    return Ok(members);
                }
            }
            if let Some((rank, cause)) = failure {
                return Err(self.fail(rank, cause, waiter));
            }
        }
        // A rank that goes on to its next job must not find this listener.
        drop(self.acceptor);
        let size = self.arrived.len() + 1;
        let star = Star::new(self.arrived.into_iter().flatten().collect(), 0, size, waiter);
        star.announce(Vec::new()).inspect_err(|cause| star.fail(cause))?;
        Ok(Met::Founders(star))
    }

    /// Before the start, a rank speaks only to give up. One that just goes may be started again.
    fn hear_failure(&mut self, watches: &[Watch], waiter: Waiter<'_>) -> Option<(usize, Status)> {
        let connected = (1..).zip(&mut self.arrived).filter(|(_, socket)| socket.is_some());
        for ((rank, slot), _) in connected.zip(watches).filter(|(_, watch)| watch.signalled) {
            match Frame::read(slot.as_ref()?, waiter.within(GRACE).limit) {
                Ok(Frame::Failure(cause)) if cause.code() == Code::DeadlineExceeded => {
                    return Some((rank, waiter.explain(Failure::TimedOut)));
                }
                Ok(Frame::Failure(cause)) => return Some((rank, cause)),
                _ => *slot = None,
            }
        }
        None
    }

    /// Fails if the caller is a rank that the job needs, and can never join it.
    fn admit(&mut self, request: Request) -> Result<(), (usize, Status)> {
        let size = self.arrived.len() as u64 + 1;
        let Hello { from: rank, size: their_size, .. } = request.hello;
        let slot = rank.checked_sub(1).and_then(|index| self.arrived.get_mut(index as usize));
        let verdict = match &slot {
            _ if their_size != size || rank >= size => Verdict::OtherSize,
            Some(None) => Verdict::Stream,
            _ => Verdict::DuplicateRank,
        };
        request.answer(&self.acceptor.credentials, verdict);
        match slot {
            Some(slot @ None) if verdict == Verdict::Stream => *slot = Some(request.socket),
            Some(slot @ None) if self.is_named => {
                *slot = Some(request.socket);
                let cause =
                    status!(InvalidArgument, "it expects {their_size} ranks, and rank 0 {size}");
                return Err((rank as usize, cause));
            }
            _ => {}
        }
        Ok(())
    }

    /// Passes a member's invitation on to all who have come.
    fn take_invitation(&mut self, request: Request, waiter: Waiter<'_>) -> Option<Met<'static>> {
        request.answer(&self.acceptor.credentials, Verdict::Stream);
        let frame = Frame::read(&request.socket, waiter.within(TIME_TO_ASK).limit);
        let Ok(Frame::Invitation(mut invitation)) = frame else { return None };
        let own = own_address(&[request.socket]);
        if !own.is_loopback() {
            invitation.meeting_host = own;
        }
        let frame = Frame::Invitation(invitation.clone());
        for socket in self.arrived.iter().flatten() {
            _ = frame.write(socket, waiter.within(TIME_TO_ASK).limit);
        }
        Some(Met::Members(invitation, own))
    }

    /// Tells all ranks why `rank` has failed, those that come a moment later too. Returns this rank's
    /// error.
    fn fail(mut self, rank: usize, cause: Status, waiter: Waiter<'_>) -> Status {
        let told = blame(rank, &cause);
        let frame = Frame::Failure(told.clone());
        let mut untold = self.arrived.iter().filter(|socket| socket.is_none()).count();
        for socket in self.arrived.into_iter().flatten() {
            frame.write_last(&socket);
        }
        let limit = waiter.within(TIME_TO_TELL).limit;
        while untold > 0 && limit.poll(&mut Vec::from_iter(self.acceptor.watches())).is_ok() {
            for request in self.acceptor.accept() {
                request.answer(&self.acceptor.credentials, Verdict::Stream);
                untold = untold.saturating_sub((request.hello.channel != INVITING).into());
                frame.write_last(&request.socket);
            }
        }
        if rank == 0 { cause } else { told }
    }

    /// Names the ranks that have not connected.
    fn missing(&self) -> String {
        let mut absent = (1..).zip(&self.arrived).filter(|(_, socket)| socket.is_none());
        let named = absent.by_ref().take(MAX_NAMED).map(|(rank, _)| format!("rank {rank}"));
        let named = Vec::from_iter(named).join(", ");
        match absent.count() {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }
}
