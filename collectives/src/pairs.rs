//! Send and receive between two ranks, over the mailbox.
//!
//! A message is a header with its type and count, and then pieces; a small one's values ride with
//! the header. Each is one keyed transfer, whose key holds the message's number among those between
//! the two ranks. The receiver asks for one piece at a time, which bounds its memory.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use rondel_simd::Element;
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::{Mutex, Promise};
use rondel_transport::Alarm;

use crate::{Group, GroupHandle, Request};
use rondel_collective_call::{Call, Kind};

const HEADER_BYTES: usize = 16;
/// The most values that ride with the header.
const INLINE_BYTES: usize = 16 << 10;
const PIECE_BYTES: usize = 2 << 20;
/// How long a blocking call serves the link itself before it sleeps.
const POLLING: Duration = Duration::from_micros(100);

/// The next message's number, by peer and direction.
#[derive(Default)]
pub(crate) struct Sequences(Mutex<HashMap<(usize, Kind), u64>>);

/// One side of one message. Dropping it completes the record.
struct Message {
    group: GroupHandle,
    peer: usize,
    sequence: u64,
    /// The sender's call, as both sides expect it to be.
    sent: Call,
    call: Call,
    len: usize,
    number: u64,
    failure: Mutex<Option<Status>>,
    _alarm: Alarm,
}

impl Message {
    fn open<T: Element>(group: &Group, kind: Kind, peer: usize, count: usize) -> Result<Self> {
        let call = Call::of::<T>(kind, count).root(peer);
        let size = group.size();
        let timeout = group.settings.timeout;
        let what = call.to_string();
        ensure!(
            peer < size,
            InvalidArgument,
            "{what}: there is no rank {peer} in a group of {size}"
        );
        let late = status!(
            DeadlineExceeded,
            "{what}: timed out after {timeout:?} waiting for rank {peer}"
        );
        let _alarm = group.mailbox().fail_at(timeout.into(), late)?;
        let sent = Call::of::<T>(Kind::Send, count).root(if kind == Kind::Send {
            peer
        } else {
            group.rank()
        });
        let group = group.handle();
        let sequence = *group
            .sequences
            .0
            .lock()
            .entry((peer, kind))
            .and_modify(|next| *next += 1)
            .or_default();
        let number = group.record.begin(call);
        Ok(Self {
            group,
            peer,
            sequence,
            sent,
            call,
            len: count * size_of::<T>(),
            number,
            failure: Mutex::default(),
            _alarm,
        })
    }

    /// Piece 0 is the header.
    fn key(&self, piece: usize) -> Vec<u8> {
        [&[255][..], &self.sequence.to_le_bytes(), &(piece as u64).to_le_bytes()].concat()
    }

    fn pieces(&self) -> Range<usize> {
        0..1 + (self.len - self.inline()).div_ceil(PIECE_BYTES)
    }

    fn inline(&self) -> usize {
        if self.len <= INLINE_BYTES { self.len } else { 0 }
    }

    fn range(&self, piece: usize) -> Range<usize> {
        if piece == 0 {
            0..self.inline()
        } else {
            (piece - 1) * PIECE_BYTES..self.len.min(piece * PIECE_BYTES)
        }
    }

    fn encode(&self, piece: usize, values: &[u8]) -> Vec<u8> {
        let header = self.sent.words().map(u64::to_le);
        [if piece == 0 { cast_slice(&header) } else { &[] }, &values[self.range(piece)]].concat()
    }

    fn accept(&self, piece: usize, data: &[u8], values: &mut [u8]) -> Result<()> {
        let (header, data) =
            data.split_at(if piece == 0 { HEADER_BYTES.min(data.len()) } else { 0 });
        let theirs =
            bytemuck::try_pod_read_unaligned(header).unwrap_or([u64::MAX; 2]).map(u64::from_le);
        if piece == 0 && theirs != self.sent.words() {
            let theirs = Call::from_words(theirs);
            let peer = self.peer;
            let rank = self.group.mailbox.rank();
            let mine = self.call;
            let cause = status!(
                InvalidArgument,
                "the ranks' calls differ: rank {peer} called {theirs}, but rank {rank} called {mine}"
            );
            return Err(self.group.mailbox.abort(cause));
        }
        let Some(target) =
            values.get_mut(self.range(piece)).filter(|target| target.len() == data.len())
        else {
            bail!(
                DataLoss,
                "rank {} sent a piece of {} bytes, which does not fit",
                self.peer,
                data.len()
            );
        };
        target.copy_from_slice(data);
        Ok(())
    }

    fn note(&self, result: Result<()>) -> Result<()> {
        result.map_err(|status| self.failure.lock().get_or_insert(status).clone())
    }

    fn result(&self) -> Result<()> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        self.group.record.end(self.number, self.result().as_ref().copied());
    }
}

/// A non-blocking message with its buffer. Dropping it ends the request.
struct Flight<T, B> {
    parts: Option<(Message, B, Promise<Result<B>>)>,
    element: PhantomData<T>,
}

impl<T, B> Drop for Flight<T, B> {
    fn drop(&mut self) {
        if let Some((message, values, promise)) = self.parts.take() {
            let result = message.result();
            drop(message);
            promise.set(result.map(|()| values));
        }
    }
}

struct Piece<T, B>(Arc<Flight<T, B>>, Range<usize>);

impl<T: Element, B: AsRef<[T]>> AsRef<[u8]> for Piece<T, B> {
    fn as_ref(&self) -> &[u8] {
        self.0
            .parts
            .as_ref()
            .map_or(&[], |(_, values, _)| &cast_slice(values.as_ref())[self.1.clone()])
    }
}

fn receive_from<T: Element, B: AsMut<[T]> + Send + 'static>(
    piece: usize,
    mut flight: Flight<T, B>,
) {
    let Some((message, ..)) =
        flight.parts.as_ref().filter(|(message, ..)| message.pieces().contains(&piece))
    else {
        return;
    };
    let mailbox = message.group.mailbox.clone();
    let peer = message.peer;
    let key = message.key(piece);
    mailbox.recv(peer, &key, move |data| {
        let Some((message, values, _)) = &mut flight.parts else { return };
        if message
            .note(
                data.and_then(|data| message.accept(piece, &data, cast_slice_mut(values.as_mut()))),
            )
            .is_ok()
        {
            receive_from(piece + 1, flight);
        }
    });
}

impl Group {
    /// Sends `values` to one rank, which receives its messages from this rank in order. Messages
    /// are independent of collective calls.
    ///
    /// A small message is buffered, so this may return before the receiver has called. A large one
    /// waits for it: two ranks that send to each other should use [`start_send`](Self::start_send).
    pub fn send<T: Element>(&mut self, values: &[T], to: usize) -> Result<()> {
        let message = Message::open::<T>(self, Kind::Send, to, values.len())?;
        message.note(message.pieces().try_for_each(|piece| {
            let data = message.encode(piece, cast_slice(values));
            let (promise, request) = Request::new();
            self.mailbox().send(to, &message.key(piece), data, |result| promise.set(result));
            self.await_transfer(to, request)
        }))
    }

    /// Fills `values` with the next message from one rank. Another type or count is an error, and
    /// fails the group.
    pub fn recv<T: Element>(&mut self, values: &mut [T], from: usize) -> Result<()> {
        let message = Message::open::<T>(self, Kind::Recv, from, values.len())?;
        message.note(message.pieces().try_for_each(|piece| {
            let (promise, request) = Request::new();
            self.mailbox().recv(from, &message.key(piece), |result| promise.set(result));
            message.accept(piece, &self.await_transfer(from, request)?, cast_slice_mut(values))
        }))
    }

    /// Starts a [`send`](Self::send). It waits behind no other call.
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + Sync + 'static>(
        &mut self,
        values: B,
        to: usize,
    ) -> Request<B> {
        let (flight, request) = self.take_off(Kind::Send, to, values.as_ref().len(), values);
        let flight = Arc::new(flight);
        let Some((message, values, _)) = &flight.parts else { return request };
        for piece in message.pieces() {
            let key = message.key(piece);
            let shared = flight.clone();
            let done = move |result: Result<()>| {
                if let Some((message, ..)) = &shared.parts {
                    drop(message.note(result.clone()));
                }
            };
            match piece {
                0 => self.mailbox().send(
                    to,
                    &key,
                    message.encode(0, cast_slice(values.as_ref())),
                    done,
                ),
                _ => self.mailbox().send(
                    to,
                    &key,
                    Piece::<T, B>(flight.clone(), message.range(piece)),
                    done,
                ),
            }
        }
        request
    }

    /// Starts a [`recv`](Self::recv). It waits behind no other call.
    pub fn start_recv<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut values: B,
        from: usize,
    ) -> Request<B> {
        let (flight, request) =
            self.take_off::<T, B>(Kind::Recv, from, values.as_mut().len(), values);
        receive_from(0, flight);
        request
    }

    fn await_transfer<B>(&self, peer: usize, request: Request<B>) -> Result<B> {
        let start = Instant::now();
        while !request.is_finished() && start.elapsed() < POLLING {
            self.mailbox().poll(peer);
            std::thread::yield_now();
        }
        self.block_on(request)
    }

    fn take_off<T: Element, B>(
        &self,
        kind: Kind,
        peer: usize,
        count: usize,
        values: B,
    ) -> (Flight<T, B>, Request<B>) {
        let (promise, request) = Request::new();
        let parts = match Message::open::<T>(self, kind, peer, count) {
            Ok(message) => Some((message, values, promise)),
            Err(status) => {
                promise.set(Err(status));
                None
            }
        };
        (Flight { parts, element: PhantomData }, request)
    }
}
