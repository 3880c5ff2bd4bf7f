//! Send and receive between two ranks. A message is one transfer of the mailbox, labelled with the
//! type of its elements.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use rondel_collective_call::{Call, Kind};
use rondel_simd::{Element, ElementType};
use rondel_status::{Result, ResultExt, Status, ensure, status};
use rondel_transport::{Address, Envelope, Fault, Patience, Sink, Source, copy_piece};

use crate::group::Group;
use crate::request::Request;

impl Group {
    /// Sends `values` to one rank, which receives its messages from this rank in order. Messages
    /// are independent of collective calls. Once this has returned Ok, the message arrives even if
    /// this rank exits.
    ///
    /// A small message is buffered, so this may return before the receiver has called. A large one
    /// waits for it: two ranks that send to each other should use [`send_recv`](Self::send_recv).
    pub fn send<T: Element>(&mut self, values: &[T], to: usize) -> Result<()> {
        self.exchange::<T, T>(Some((values, to)), None)
    }

    /// Fills `values` with the next message from one rank. Another type or count is an error, and
    /// fails the group.
    pub fn recv<T: Element>(&mut self, values: &mut [T], from: usize) -> Result<()> {
        self.exchange::<T, T>(None, Some((values, from)))
    }

    /// Does a [`send`](Self::send) and a [`recv`](Self::recv) at once, so that neither waits for
    /// the other. The two ranks may be the same, and may be this one.
    ///
    /// ```
    /// # let mut group = rondel_collectives::Group::from_env()?;
    /// let next = (group.rank() + 1) % group.size();
    /// let previous = (group.rank() + group.size() - 1) % group.size();
    /// let mut received = [0];
    /// group.send_recv(&[group.rank()], next, &mut received, previous)?;
    /// assert_eq!(received, [previous]);
    /// # Ok::<(), rondel_collectives::Status>(())
    /// ```
    pub fn send_recv<S: Element, R: Element>(
        &mut self,
        sent: &[S],
        to: usize,
        received: &mut [R],
        from: usize,
    ) -> Result<()> {
        self.exchange(Some((sent, to)), Some((received, from)))
    }

    /// Starts a [`send`](Self::send). It waits behind no other call.
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + 'static>(
        &mut self,
        values: B,
        to: usize,
    ) -> Request<B> {
        let call = Call::of::<T>(Kind::Send, values.as_ref().len()).root(to);
        self.start_message(call, to, |done| {
            self.mailbox().send_from(to, Address::Ordered, Outgoing::new(values, done));
        })
    }

    /// Starts a [`recv`](Self::recv). It waits behind no other call.
    pub fn start_recv<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut values: B,
        from: usize,
    ) -> Request<B> {
        let call = Call::of::<T>(Kind::Recv, values.as_mut().len()).root(from);
        self.start_message(call, from, |done| {
            let sink = Incoming::new(values, from, self.rank(), done);
            self.mailbox().recv_into(from, Address::Ordered, sink);
        })
    }

    #[inline(always)]
    fn exchange<S: Element, R: Element>(
        &self,
        send: Option<(&[S], usize)>,
        recv: Option<(&mut [R], usize)>,
    ) -> Result<()> {
        let calls = [
            recv.as_ref()
                .map(|(it, from)| (Call::of::<R>(Kind::Recv, it.len()).root(*from), *from)),
            send.map(|(values, to)| (Call::of::<S>(Kind::Send, values.len()).root(to), to)),
        ];
        for &(call, peer) in calls.iter().flatten() {
            self.check_peer(call, peer)?;
        }

        // The peer does not wait while the record is written.
        let mailbox = self.mailbox();
        let send = send.filter(|&(it, to)| !mailbox.try_send(to, S::TYPE as u32, cast_slice(it)));
        let record = &self.handle.record;
        let numbers = calls.map(|call| Some(record.begin(call?.0)));
        let mut recv = recv;
        if send.is_none() {
            recv.take_if(|(it, from)| mailbox.try_recv(*from, R::TYPE as u32, cast_slice_mut(it)));
        }

        let mut outcome = Ok(());
        if send.is_some() || recv.is_some() {
            let source = send.map(|(values, to)| (to, Outgoing::new(values, drop) as _));
            let sink =
                recv.map(|(it, from)| (from, Incoming::new(it, from, self.rank(), drop) as _));
            let timed_out = |peer| {
                let mut calls = calls.iter().flatten();
                let (call, _) =
                    calls.find(|call| call.1 == peer).expect("it is a peer of this call");
                self.timed_out(*call, peer)
            };
            let interrupt = self.settings.interrupt.as_ref();
            let patience =
                Patience { timeout: self.settings.timeout, timed_out: &timed_out, interrupt };
            let names = || Vec::from_iter(calls.iter().flatten().map(|(call, _)| call.to_string()));
            outcome =
                mailbox.send_and_recv(source, sink, patience).context(|| names().join(" and "));
        }
        for number in numbers.into_iter().flatten() {
            record.end(number, outcome.as_ref().copied());
        }
        outcome
    }

    /// `start` gets the callback that ends the request.
    fn start_message<B: Send + 'static>(
        &self,
        call: Call,
        peer: usize,
        start: impl FnOnce(Box<dyn FnOnce(Result<B>) + Send>),
    ) -> Request<B> {
        let (promise, request) = Request::new();
        let deadline = self.settings.timeout.into();
        let alarm = self.check_peer(call, peer);
        match alarm.and_then(|()| self.mailbox().fail_at(deadline, self.timed_out(call, peer))) {
            Ok(alarm) => {
                let record = self.handle.record.clone();
                let number = record.begin(call);
                start(Box::new(move |outcome| {
                    drop(alarm);
                    let outcome = outcome.context(|| call);
                    record.end(number, outcome.as_ref().map(drop));
                    promise.set(outcome);
                }));
            }
            Err(error) => promise.set(Err(error)),
        }
        request.polling(self.mailbox().clone())
    }

    #[inline]
    fn check_peer(&self, call: Call, peer: usize) -> Result<()> {
        self.mailbox().check_process()?;
        let size = self.size();
        ensure!(
            peer < size,
            InvalidArgument,
            "{call}: there is no rank {peer} in a group of {size}"
        );
        Ok(())
    }

    fn timed_out(&self, call: Call, peer: usize) -> Status {
        let timeout = self.settings.timeout;
        let rank = self.rank();
        // Every rank gets this behind the name of its own call, so it says whose call it is about.
        status!(
            DeadlineExceeded,
            "rank {rank} timed out after {timeout:?} waiting for rank {peer} in its {call}"
        )
    }
}

/// A message in the sender's buffer, which `done` gets back.
struct Outgoing<T, B, F> {
    values: B,
    done: F,
    element: PhantomData<T>,
}

impl<T: Element, B: AsRef<[T]>, F: FnOnce(Result<B>)> Outgoing<T, B, F> {
    fn new(values: B, done: F) -> Box<Self> {
        Box::new(Self { values, done, element: PhantomData })
    }
}

impl<T: Element, B: AsRef<[T]> + Send, F: FnOnce(Result<B>) + Send> Source for Outgoing<T, B, F> {
    fn envelope(&self) -> Envelope {
        Envelope { len: size_of_val(self.values.as_ref()), label: T::TYPE as u32 }
    }

    fn bytes_from(&self, offset: usize) -> &[u8] {
        cast_slice(self.values.as_ref()).get(offset..).unwrap_or_default()
    }

    fn finish(self: Box<Self>, outcome: Result<()>) {
        let Self { values, done, .. } = *self;
        done(outcome.map(|()| values));
    }
}

/// The receiver's buffer, which `done` gets back.
struct Incoming<T, B, F> {
    values: B,
    /// In bytes.
    filled: usize,
    from: usize,
    to: usize,
    done: F,
    element: PhantomData<T>,
}

impl<T: Element, B: AsMut<[T]>, F: FnOnce(Result<B>)> Incoming<T, B, F> {
    fn new(values: B, from: usize, to: usize, done: F) -> Box<Self> {
        Box::new(Self { values, filled: 0, from, to, done, element: PhantomData })
    }

    #[cold]
    fn mismatch(&mut self, Envelope { len, label }: Envelope) -> Status {
        let Self { from, to, .. } = *self;
        let element = ElementType::ALL.get(label as usize).copied().unwrap_or(ElementType::U8);
        let theirs = Call::on(element, Kind::Send, len / element.size()).root(to);
        let mine = Call::of::<T>(Kind::Recv, self.values.as_mut().len()).root(from);
        status!(
            InvalidArgument,
            "the ranks' calls differ: rank {from} called {theirs}, but rank {to} called {mine}"
        )
        .with_cause(Fault::CallsDiffer(from.min(to), from.max(to)))
    }
}

impl<T: Element, B: AsMut<[T]> + Send, F: FnOnce(Result<B>) + Send> Sink for Incoming<T, B, F> {
    fn begin(&mut self, envelope: Envelope) -> Result<()> {
        let expected = Envelope { len: size_of_val(self.values.as_mut()), label: T::TYPE as u32 };
        if envelope == expected { Ok(()) } else { Err(self.mismatch(envelope)) }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let range = self.filled..self.filled + bytes.len();
        self.filled = range.end;
        let whole = cast_slice_mut(self.values.as_mut());
        let whole_len = whole.len();
        let target = whole
            .get_mut(range)
            .ok_or_else(|| status!(InvalidArgument, "the buffer has shrunk"))?;
        copy_piece(target, bytes, whole_len);
        Ok(())
    }

    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Sink>> {
        let Self { values, done, .. } = *self;
        done(outcome.map(|()| values));
        None
    }
}
