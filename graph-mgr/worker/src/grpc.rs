//! gRPC's framing of unary calls.
//!
//! tonic's codecs copy a whole message into one buffer. Here a message is a list of pieces, so a
//! tensor goes from its own memory to the socket.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body::{Body as _, Frame};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use rondel_status::{Code, Result, Status, bail, ensure, status};
use tonic::body::Body;

/// Protobuf's limit on a message: 2 GiB less a byte.
pub const MAX_MESSAGE: usize = i32::MAX as usize;

/// A peer may refuse a call whose status is longer.
const MAX_STATUS_TEXT: usize = 3072;

/// A flag for compression, and the length.
const PREFIX: usize = 5;

/// A message gets at most this many times the memory of what has arrived, whatever length it
/// declares.
const GROWTH: usize = 16;

pub const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");

/// An encoded message whose last field may end in shared bytes.
#[derive(Default)]
pub struct Encoded {
    head: Vec<u8>,
    tail: Bytes,
}

impl Encoded {
    pub fn new(message: &impl Message) -> Self {
        Self { head: message.encode_to_vec(), tail: Bytes::new() }
    }

    pub fn raw(tail: Bytes) -> Self {
        Self { head: Vec::new(), tail }
    }

    /// Makes this the last field of `outer`.
    pub fn inside(self, field: u32, outer: &impl Message) -> Self {
        let mut head = outer.encode_to_vec();
        encode_key(field, WireType::LengthDelimited, &mut head);
        encode_varint(self.len() as u64, &mut head);
        head.extend(self.head);
        Self { head, tail: self.tail }
    }

    fn len(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub fn into_bytes(self) -> Result<Bytes> {
        check_len(self.len())?;
        Ok([&self.head[..], &self.tail].concat().into())
    }

    /// The body of a request. Only small ones are made.
    pub fn into_request(self) -> Result<Body> {
        self.into_body(End::Close).map(Body::new)
    }

    pub fn into_body(self, end: End) -> Result<Pieces> {
        check_len(self.len())?;
        let head = [&[0], &(self.len() as u32).to_be_bytes()[..], &self.head].concat();
        let pieces = [head.into(), self.tail]
            .into_iter()
            .filter(|piece: &Bytes| !piece.is_empty())
            .collect();
        Ok(Pieces { pieces, end })
    }
}

fn check_len(len: usize) -> Result<()> {
    ensure!(
        len <= MAX_MESSAGE,
        ResourceExhausted,
        "a message of {len} bytes exceeds protobuf's limit of 2 GiB; split the tensor, or partition the variable"
    );
    Ok(())
}

/// What follows a body's message.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum End {
    /// Nothing.
    #[default]
    Close,
    /// The status OK.
    Ok,
    /// Silence, for a stream that stays open.
    Never,
}

#[derive(Default)]
pub struct Pieces {
    pub pieces: VecDeque<Bytes>,
    pub end: End,
}

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Poll::Ready(match (self.pieces.pop_front(), self.end) {
            (Some(piece), _) => Some(Ok(Frame::data(piece))),
            (None, End::Close) => None,
            (None, End::Never) => return Poll::Pending,
            (None, End::Ok) => {
                self.end = End::Close;
                let ok = (tonic::Status::GRPC_STATUS, HeaderValue::from_static("0"));
                Some(Ok(Frame::trailers(HeaderMap::from_iter([ok]))))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.pieces.is_empty() && self.end == End::Close
    }
}

/// Reads a body to its end, and returns its one message. A status among its trailers is an error.
pub async fn read(mut body: Body) -> Result<Bytes> {
    let mut first = Bytes::new();
    let mut joined = Vec::new();
    while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
        match frame.map_err(|error| broken(&error))?.into_data() {
            Ok(data) if first.is_empty() && joined.is_empty() => first = data,
            Ok(data) if data.is_empty() => {}
            Ok(data) => {
                joined.extend_from_slice(&std::mem::take(&mut first));
                if let Some(len) = declared(&joined)? {
                    let arrived = joined.len() + data.len();
                    ensure!(arrived <= PREFIX + len, InvalidArgument, "{NOT_ONE}");
                    if arrived > joined.capacity() {
                        let room = joined.try_reserve_exact(
                            arrived.saturating_mul(GROWTH).min(PREFIX + len) - joined.len(),
                        );
                        room.map_err(|_| {
                            status!(ResourceExhausted, "no memory for a message of {len} bytes")
                        })?;
                    }
                }
                joined.extend_from_slice(&data);
            }
            Err(frame) => frame.trailers_ref().map_or(Ok(()), check_status)?,
        }
    }
    let whole = if joined.is_empty() { first } else { joined.into() };
    ensure!(
        declared(&whole)?.map(|len| PREFIX + len) == Some(whole.len()),
        InvalidArgument,
        "{NOT_ONE}"
    );
    Ok(whole.slice(PREFIX..))
}

const NOT_ONE: &str = "the call does not hold exactly one whole message";

fn declared(start: &[u8]) -> Result<Option<usize>> {
    let Some(&[compressed, a, b, c, d]) = start.first_chunk() else { return Ok(None) };
    ensure!(compressed == 0, Unimplemented, "compressed messages are not supported");
    let len = u32::from_be_bytes([a, b, c, d]) as usize;
    check_len(len).map(|()| Some(len))
}

pub fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|error| status!(InvalidArgument, "the message is malformed: {error}"))
}

/// Fails if the headers hold a status other than OK.
pub fn check_status(headers: &HeaderMap) -> Result<()> {
    let Some(status) =
        tonic::Status::from_header_map(headers).filter(|status| status.code() != tonic::Code::Ok)
    else {
        return Ok(());
    };
    match Code::from_number(status.code() as i32) {
        Some(code) => Err(Status::new(code, status.message())),
        None => bail!(Unknown, "{}", status.message()),
    }
}

/// A failure of the connection, by its deepest cause.
pub fn broken(error: &(dyn std::error::Error + 'static)) -> Status {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    status!(Unavailable, "the connection failed: {cause}")
}

/// An error's text, ending in the tag by which TensorFlow's client finds the Python stack that
/// built the node.
pub fn tagged(error: &Status) -> String {
    let text = error.message();
    let node =
        text.strip_prefix("node '").and_then(|rest| rest.split_once("' (")).map(|(node, _)| node);
    let tag = node
        .filter(|_| !text.contains("[[{{node "))
        .map(|node| format!("\n\t [[{{{{node {node}}}}}]]"));
    let tag = tag.filter(|tag| tag.len() < MAX_STATUS_TEXT / 2).unwrap_or_default();
    format!("{}{tag}", &text[..text.floor_char_boundary(MAX_STATUS_TEXT - tag.len())])
}

pub fn respond(outcome: Result<Pieces>) -> http::Response<Pieces> {
    match outcome {
        Ok(body) => {
            let mut response = http::Response::new(body);
            response.headers_mut().insert(http::header::CONTENT_TYPE, CONTENT_TYPE);
            response
        }
        Err(error) => tonic::Status::new(error.code().number().into(), tagged(&error)).into_http(),
    }
}
