//! What processes tell each other, as bytes. Numbers are little-endian words, and a list starts
//! with its length.
//!
//! Every length is checked against the bytes that remain before anything is allocated for it.

use std::sync::Arc;

use rondel_collective_executor::{Collective, Key as CollectiveKey, Signature, Subdivisions};
use rondel_collectives::Fault;
use rondel_rendezvous::{FrameIter, Key, Message};
use rondel_status::{Code, Result, Status, bail, ensure, status};
use rondel_tensor::{Allocator, DType, Shape, Tensor};

use crate::deadlock::Report;
use crate::parts::Part;

/// More than lists and optionals can nest, and few enough for the stack.
const MAX_DEPTH: usize = 128;

/// Room for names, shapes and small tensors, so that a header is usually allocated once.
const ROOM: usize = 512;

/// From this size, a tensor's elements are not copied into the header.
const ATTACHED_BYTES: usize = 2 << 10;

/// The first word of each kind of frame.
mod tag {
    pub const TENSOR: u64 = 0;
    pub const PART: u64 = 1;
    pub const SIGNAL: u64 = 2;
    pub const ABORT_STEP: u64 = 3;
    pub const ABORT_COLLECTIVE: u64 = 4;
    pub const JOIN: u64 = 5;
    pub const FAIL: u64 = 6;
    pub const PASSIVE: u64 = 7;
    pub const TURN: u64 = 8;
}

/// One message.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// What a `_Send` sent in a step.
    Tensor(i64, Key, Message<Tensor>),
    /// A named part of a collective.
    Part(CollectiveKey, String, Part),
    /// A named signal of a step, or of the job itself.
    Signal(i64, String, Vec<Tensor>),
    /// A step has failed.
    AbortStep(i64, Status),
    /// A collective outside any step has failed.
    AbortCollective(CollectiveKey, Status),
    /// A group's key and size, and a device that is in it.
    Join(i64, u64, String),
    /// The job has failed.
    Fail(Status),
    /// The sender has nothing to run in a step.
    Passive(i64, Report),
    /// This collective is the next call of the job's group.
    Turn(CollectiveKey),
}

impl Frame {
    /// Whether it may let a waiting node go on, so that it counts in the search for deadlocks.
    pub fn may_wake_a_node(&self) -> bool {
        matches!(self, Self::Tensor(..) | Self::Part(..) | Self::Join(..))
    }

    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Tensor(_, _, message) => std::slice::from_ref(&message.value),
            Self::Part(_, _, Part { tensors, .. }) | Self::Signal(_, _, tensors) => tensors,
            _ => &[],
        }
    }

    pub fn tensors_mut(&mut self) -> &mut [Tensor] {
        match self {
            Self::Tensor(_, _, message) => std::slice::from_mut(&mut message.value),
            Self::Part(_, _, Part { tensors, .. }) | Self::Signal(_, _, tensors) => tensors,
            _ => &mut [],
        }
    }

    /// The header: all but the elements of the tensors that [are attached](is_attached).
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut out = Writer(Vec::with_capacity(ROOM));
        match self {
            Self::Tensor(step, key, Message { value, is_dead }) => {
                let FrameIter { frame, iteration } = key.frame();
                out.words([
                    tag::TENSOR,
                    *step as u64,
                    key.incarnation(),
                    frame,
                    iteration,
                    u64::from(*is_dead),
                ]);
                for name in [key.source(), key.destination(), key.edge_name()] {
                    out.bytes(name);
                }
                out.tensor(value)?;
            }
            Self::Part(key, name, Part { signature, tensors }) => {
                out.words([tag::PART]).collective(key).bytes(name);
                out.words([u64::from(signature.is_some())]);
                if let Some(signature) = signature {
                    out.signature(signature);
                }
                out.tensors(tensors)?;
            }
            Self::Signal(step, name, tensors) => {
                out.words([tag::SIGNAL, *step as u64]).bytes(name);
                out.tensors(tensors)?;
            }
            Self::AbortStep(step, cause) => {
                out.words([tag::ABORT_STEP, *step as u64]).status(cause);
            }
            Self::AbortCollective(key, cause) => {
                out.words([tag::ABORT_COLLECTIVE]).collective(key).status(cause);
            }
            Self::Join(group, size, device) => {
                out.words([tag::JOIN, *group as u64, *size]).bytes(device);
            }
            Self::Turn(key) => _ = out.words([tag::TURN]).collective(key),
            Self::Fail(cause) => out.words([tag::FAIL]).status(cause),
            Self::Passive(step, Report { received, sent, waits }) => {
                out.words([tag::PASSIVE, *step as u64]);
                for counts in [received, sent] {
                    out.words([counts.len() as u64]).words(counts.iter().copied());
                }
                out.words([u64::from(waits.is_some())]);
                if let Some(waits) = waits {
                    out.status(waits);
                }
            }
        }
        Ok(out.0)
    }

    /// The frame with this header. Its attached tensors take `attached_len` bytes in all, which the
    /// caller must then write.
    pub fn decode(
        header: &[u8],
        attached_len: usize,
        allocator: &Arc<dyn Allocator>,
    ) -> Result<Self> {
        let mut input = Reader { bytes: header, attached_len, allocator };
        let frame = match input.word()? {
            tag::TENSOR => {
                let [step, incarnation, frame, iteration, is_dead] = input.words()?;
                let key = Key::new(input.text()?, incarnation, input.text()?, input.text()?);
                let message = Message { value: input.tensor()?, is_dead: is_dead != 0 };
                Self::Tensor(step as i64, key.at(FrameIter { frame, iteration }), message)
            }
            tag::PART => {
                let key = input.collective()?;
                let name = input.text()?.into();
                let signature = input.optional(Reader::signature)?;
                Self::Part(key, name, Part { signature, tensors: input.list(Reader::tensor)? })
            }
            tag::SIGNAL => Self::Signal(
                input.word()? as i64,
                input.text()?.into(),
                input.list(Reader::tensor)?,
            ),
            tag::ABORT_STEP => Self::AbortStep(input.word()? as i64, input.status()?),
            tag::ABORT_COLLECTIVE => Self::AbortCollective(input.collective()?, input.status()?),
            tag::JOIN => Self::Join(input.word()? as i64, input.word()?, input.text()?.into()),
            tag::TURN => Self::Turn(input.collective()?),
            tag::FAIL => Self::Fail(input.status()?),
            tag::PASSIVE => {
                let step = input.word()? as i64;
                let received = input.list(Reader::word)?;
                let sent = input.list(Reader::word)?;
                let waits = input.optional(Reader::status)?;
                Self::Passive(step, Report { received, sent, waits })
            }
            _ => return Err(damaged()),
        };
        if input.bytes.is_empty() && input.attached_len == 0 { Ok(frame) } else { Err(damaged()) }
    }
}

/// Whether the elements of one of a frame's [tensors](Frame::tensors) follow its header.
pub fn is_attached(tensor: &Tensor) -> bool {
    can_attach(tensor.dtype()) && tensor.byte_len() >= ATTACHED_BYTES
}

/// Whether any bytes are valid elements.
fn can_attach(dtype: DType) -> bool {
    !matches!(dtype, DType::Bool | DType::String | DType::Variant | DType::Resource)
}

fn damaged() -> Status {
    status!(DataLoss, "a message is damaged")
}

struct Writer(Vec<u8>);

impl Writer {
    fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        for word in words {
            self.0.extend(word.to_le_bytes());
        }
        self
    }

    fn bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.words([bytes.as_ref().len() as u64]).0.extend_from_slice(bytes.as_ref());
    }

    fn status(&mut self, status: &Status) {
        let fault = Fault::of(status).map_or(0, Fault::to_word);
        self.words([status.code().number() as u64, fault]).bytes(status.message());
    }

    fn collective(&mut self, key: &CollectiveKey) -> &mut Self {
        self.words([
            key.group as u64,
            key.instance as u64,
            key.step as u64,
            key.frame,
            key.iteration,
        ])
    }

    fn signature(&mut self, signature: &Signature) {
        let Signature { collective, size, dtype, shape, divides, subdivisions } = signature;
        self.words(collective.to_words());
        self.words([*size as u64, dtype.number() as u64, u64::from(*divides), shape.rank() as u64]);
        self.words(shape.iter().map(|&size| size as u64));
        match subdivisions {
            Subdivisions::One => self.words([0]),
            Subdivisions::PerDevice(limit) => self.words([1, *limit as u64]),
            Subdivisions::Offsets(offsets) => {
                self.words([2, offsets.len() as u64]).words(offsets.iter().map(|&at| at as u64))
            }
        };
    }

    fn tensors(&mut self, tensors: &[Tensor]) -> Result<()> {
        self.words([tensors.len() as u64]);
        tensors.iter().try_for_each(|tensor| self.tensor(tensor))
    }

    fn tensor(&mut self, tensor: &Tensor) -> Result<()> {
        if !is_attached(tensor) {
            return self.whole(tensor);
        }
        self.type_and_shape(tensor).words([tensor.byte_len() as u64]);
        Ok(())
    }

    fn type_and_shape(&mut self, tensor: &Tensor) -> &mut Self {
        self.words([tensor.dtype().number() as u64, tensor.rank() as u64]);
        self.words(tensor.dims().iter().map(|&size| size as u64))
    }

    fn whole(&mut self, tensor: &Tensor) -> Result<()> {
        self.type_and_shape(tensor);
        match tensor.dtype() {
            DType::String => {
                self.words([tensor.len() as u64]);
                for string in tensor.as_strings()? {
                    self.bytes(string);
                }
            }
            DType::Variant => {
                let parts = rondel_ops::variant_parts(tensor)?;
                self.words([parts.len() as u64]);
                for part in parts.iter() {
                    self.whole(part)?;
                }
            }
            DType::Resource => bail!(Unimplemented, "a resource cannot leave its process"),
            _ => self.bytes(tensor.as_bytes()?),
        }
        Ok(())
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    /// The bytes after the header that no tensor has accounted for yet.
    attached_len: usize,
    allocator: &'a Arc<dyn Allocator>,
}

impl<'a> Reader<'a> {
    fn word(&mut self) -> Result<u64> {
        let (word, rest) = self.bytes.split_first_chunk().ok_or_else(damaged)?;
        self.bytes = rest;
        Ok(u64::from_le_bytes(*word))
    }

    fn words<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut words = [0; N];
        for word in &mut words {
            *word = self.word()?;
        }
        Ok(words)
    }

    fn size(&mut self) -> Result<usize> {
        usize::try_from(self.word()?).map_err(|_| damaged())
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.size()?;
        self.bytes.split_off(..len).ok_or_else(damaged)
    }

    fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| damaged())
    }

    /// The list grows only as its items are read.
    fn list<T, L: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<L> {
        (0..self.word()?).map(|_| item(self)).collect()
    }

    fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        (self.word()? != 0).then(|| read(self)).transpose()
    }

    fn signature(&mut self) -> Result<Signature> {
        Ok(Signature {
            collective: Collective::from_words(self.words()?).ok_or_else(damaged)?,
            size: self.size()?,
            dtype: DType::from_number(self.word()? as i32),
            divides: self.word()? != 0,
            shape: self.list(Self::size)?,
            subdivisions: match self.word()? {
                0 => Subdivisions::One,
                1 => Subdivisions::PerDevice(self.size()?),
                _ => Subdivisions::Offsets(self.list(|input| Ok(input.word()? as i64))?),
            },
        })
    }

    fn status(&mut self) -> Result<Status> {
        let [code, fault] = self.words()?;
        let status = Status::new(Code::from_number(code as i32).ok_or_else(damaged)?, self.text()?);
        Ok(match Fault::from_word(fault) {
            Some(fault) => status.with_cause(fault),
            None => status,
        })
    }

    fn collective(&mut self) -> Result<CollectiveKey> {
        let [group, instance, step, frame, iteration] = self.words()?;
        Ok(CollectiveKey::new(group as i64, instance as i64).in_scope(
            step as i64,
            frame,
            iteration,
        ))
    }

    fn tensor(&mut self) -> Result<Tensor> {
        self.nested(0)
    }

    fn nested(&mut self, depth: usize) -> Result<Tensor> {
        ensure!(depth <= MAX_DEPTH, DataLoss, "variants nest deeper than the limit of {MAX_DEPTH}");
        let dtype = DType::from_number(self.word()? as i32);
        let shape: Shape = self.list(Self::size)?;
        ensure!(
            shape.rank() <= Shape::MAX_RANK,
            DataLoss,
            "a tensor has {} dimensions",
            shape.rank()
        );
        match dtype {
            DType::String => {
                Tensor::from_strings(shape, self.list(|input| input.bytes().map(Into::into))?)
            }
            DType::Variant => rondel_ops::variant_from_parts(
                &self.list::<_, Vec<_>>(|input| input.nested(depth + 1))?,
            ),
            _ => match self.size()? {
                len @ ATTACHED_BYTES.. if depth == 0 && can_attach(dtype) => {
                    self.attached(dtype, shape, len)
                }
                len => {
                    let bytes = self.bytes.split_off(..len).ok_or_else(damaged)?;
                    Tensor::from_bytes_in(self.allocator, dtype, shape, bytes)
                }
            },
        }
    }

    fn attached(&mut self, dtype: DType, shape: Shape, len: usize) -> Result<Tensor> {
        self.attached_len = self.attached_len.checked_sub(len).ok_or_else(damaged)?;
        let shape_len = dtype
            .size()
            .and_then(|size| shape.iter().try_fold(size, |len, &dim| len.checked_mul(dim)));
        if shape_len != Some(len) {
            return Err(damaged());
        }
        Tensor::allocate(self.allocator, dtype, shape)
    }
}
