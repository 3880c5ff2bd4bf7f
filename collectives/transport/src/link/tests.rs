//! One suite for every kind of link.

use std::collections::VecDeque;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use rondel_sync::Deadline;
use socket2::{Domain, Type};

use super::flags::{Word, Words};
use super::*;
use crate::handshake::encode;
use crate::mutation::{assert_no_huge_allocation, edgy_word, mutate, mutations};
use crate::sys::{self, Socket};

const MAX: usize = 20_000;

type Ends = [Box<dyn Link>; 2];

fn nonblocking(sockets: [socket2::Socket; 2]) -> [Arc<Socket>; 2] {
    for socket in &sockets {
        socket.set_nonblocking(true).unwrap();
    }
    sockets.map(|socket| Socket::new(|| Ok(socket)).unwrap())
}

fn local_sockets() -> [Arc<Socket>; 2] {
    let sockets: [socket2::Socket; 2] =
        socket2::Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap().into();
    for socket in &sockets {
        socket.set_send_buffer_size(1).unwrap();
    }
    nonblocking(sockets)
}

fn every_kind() -> Vec<Ends> {
    let streams = |sockets: [Arc<Socket>; 2], frugal| {
        sockets.map(|s| Box::new(Stream::new(s, MAX, frugal)) as _)
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp =
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    for socket in &tcp {
        socket.set_nodelay(true).unwrap();
    }
    let mut kinds: Vec<Ends> = vec![
        Pipe::pair(MAX).unwrap().map(|pipe| Box::new(pipe) as _),
        streams(nonblocking(tcp.map(Into::into)), false),
        streams(local_sockets(), true),
    ];
    if cfg!(target_os = "linux") {
        let [a, b] = local_sockets();
        let (first, file) = Pipe::create(&a, MAX).unwrap();
        kinds.push([Box::new(first), Box::new(Pipe::open(&b, &file, MAX).unwrap())]);
    }
    kinds
}

/// Sleeps as a mesh does, with no deadline, so that a lost wake-up shows.
fn block<F>(
    link: &mut dyn Link,
    want: Want,
    waker: &Arc<Waker>,
    mut attempt: F,
) -> Result<(), Closed>
where
    F: FnMut(&mut dyn Link) -> Result<bool, Closed>,
{
    loop {
        let mut watches: Vec<_> =
            [waker.watch()].into_iter().chain(link.arm(want, waker)).collect();
        if attempt(link)? {
            return Ok(());
        }
        sys::poll(&mut watches, Deadline::NEVER);
        waker.reset();
        link.disarm(watches.get(1).is_some_and(|watch| watch.signalled));
    }
}

const MESSAGE: Want = Want { message: true, room: false };
const ROOM: Want = Want { message: false, room: true };

fn body(index: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| (i + index) as u8).collect()
}

fn send(link: &mut dyn Link, waker: &Arc<Waker>, index: usize, len: usize) {
    let body = body(index, len);
    block(link, ROOM, waker, |link| link.try_send(&[index as u64, 7, u64::MAX], &body)).unwrap();
}

fn expect(link: &mut dyn Link, waker: &Arc<Waker>, index: usize, len: usize) {
    block(link, MESSAGE, waker, |link| link.try_recv(100)).unwrap();
    assert_eq!(link.message(), ([index as u64, 7, u64::MAX], &body(index, len)[..]));
    assert!(link.message().1.as_ptr().cast::<u64>().is_aligned());
    link.release();
}

#[test]
fn both_ends_can_send_their_full_depth_before_receiving() {
    for ends in every_kind() {
        let run = |mut link: Box<dyn Link>| {
            let waker = Waker::new().unwrap();
            for index in 0..DEPTH {
                send(&mut *link, &waker, index, MAX);
            }
            for index in 0..DEPTH {
                expect(&mut *link, &waker, index, MAX);
            }
        };
        for thread in ends.map(|link| std::thread::spawn(move || run(link))) {
            thread.join().unwrap();
        }
    }
}

#[test]
fn a_pipes_counters_wrap_around() {
    let [mut a, mut b] = Pipe::pair(8).unwrap();
    for index in 0..70_000 {
        assert_eq!((a.try_send(&[index; 3], &[]), b.try_recv(0)), (Ok(true), Ok(true)));
        assert_eq!(b.message().0, [index; 3]);
        b.release();
        assert_eq!(b.try_recv(0), Ok(false));
    }
}

#[test]
fn an_oversized_frame_closes_the_link() {
    let [a, b] = local_sockets();
    Stream::new(a.clone(), 100, false).try_send(&[0; 3], &[0; 100]).unwrap();
    assert_eq!(Stream::new(b, 10, false).try_recv(0), Err(Closed));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn messages_arrive_in_order_and_before_the_close(lens in vec(prop_oneof![0..70usize, 0..=MAX], 0..20)) {
        for [mut sender, mut receiver] in every_kind() {
            let lens = &lens;
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    let waker = Waker::new().unwrap();
                    for (index, &len) in lens.iter().enumerate() {
                        send(&mut *sender, &waker, index, len);
                    }
                });
                let waker = Waker::new().unwrap();
                for (index, &len) in lens.iter().enumerate() {
                    expect(&mut *receiver, &waker, index, len);
                }
                assert_eq!(block(&mut *receiver, MESSAGE, &waker, |link| link.try_recv(0)), Err(Closed));
            });
        }
    }
}

proptest! {
    #[test]
    fn a_damaged_stream_delivers_what_came_before_and_then_ends(
        lens in vec(prop_oneof![0..20usize, 0..=100usize], 1..6),
        mutations in mutations(),
        burst in 1..200usize,
        frugal: bool,
    ) {
        let frame = |(index, &len): (usize, &usize)| {
            let padding = vec![0; len.next_multiple_of(8) - len];
            [encode(&[len as u64, index as u64, 7, u64::MAX]), body(index, len), padding].concat()
        };
        let frames: Vec<_> = lens.iter().enumerate().map(frame).collect();
        let damaged = mutate(frames.clone(), &mutations);
        let intact = frames.iter().zip(&damaged).take_while(|(a, b)| a == b).count();

        let [raw, socket] = local_sockets();
        let mut link = Stream::new(socket, 100, frugal);
        let mut received = Vec::new();
        let mut drain = || loop {
            if !link.try_recv(burst)? {
                return Ok(());
            }
            received.push((link.message().0, link.message().1.to_vec()));
            link.release();
        };
        let _: Result<(), Closed> = damaged.concat().chunks(burst).try_for_each(|bytes| {
            assert_eq!(raw.send(bytes).unwrap(), bytes.len());
            drain()
        });
        drop(raw);
        prop_assert_eq!(drain(), Err(Closed));
        let sent: Vec<_> = (0..intact).map(|index| ([index as u64, 7, u64::MAX], body(index, lens[index]))).collect();
        prop_assert!(received.starts_with(&sent) && received.iter().all(|(_, body)| body.len() <= 100));
        assert_no_huge_allocation();
    }

    #[test]
    fn no_flag_takes_a_pipe_outside_its_buffers(
        slots in vec(([0..10u32, 0..3u32, 0..200u32], any::<Option<[u32; 3]>>(), any::<u8>(), edgy_word()), 1..=DEPTH),
    ) {
        let [mut peer, mut link] = Pipe::pair(300).unwrap();
        for (slot, ([buffer, line, len], wild, tag, receipt)) in slots.into_iter().enumerate() {
            // A short body lies where the place of a long one would.
            let place = wild.unwrap_or([buffer, 128 * line, len]);
            prop_assert_eq!(peer.try_send(&[0; 3], bytemuck::bytes_of(&place)), Ok(true));
            let store = |word, value| peer.flags().words.store(0, word, value, std::sync::atomic::Ordering::Release);
            store(Word::Flag(slot), u64::from(tag) << 48 | (slot as u64 + 1) << 32 | u64::from(receipt as u32));
            store(Word::Consumed, receipt);
            _ = link.try_send(&[0; 3], &[1; 300]);
            if link.try_recv(0) == Ok(true) {
                let is_buffered = tag > 32;
                let body = link.message().1;
                prop_assert!(body.len() <= 300 && (!is_buffered || body.iter().all(|&byte| byte <= 1)));
                link.release();
            }
        }
    }

    #[test]
    fn a_pipe_keeps_its_depth_and_its_bytes_as_buffers_change_sides(
        turns in vec((0..2usize, prop::option::of(prop_oneof![0..70usize, 0..=20_000usize])), 0..120),
    ) {
        let mut ends = Pipe::pair(20_000).unwrap();
        let mut in_flight = [VecDeque::new(), VecDeque::new()];
        for (index, (side, sent_len)) in turns.into_iter().enumerate() {
            let end = &mut ends[side];
            if let Some(len) = sent_len {
                let has_room = in_flight[side].len() < DEPTH;
                prop_assert_eq!(end.try_send(&[0; 3], &body(index, len)), Ok(has_room));
                in_flight[side].extend(has_room.then_some((index, len)));
            } else if let Some((index, len)) = in_flight[1 - side].pop_front() {
                prop_assert!(end.try_recv(0) == Ok(true) && end.message().1 == body(index, len));
                end.release();
            }
        }
    }
}
