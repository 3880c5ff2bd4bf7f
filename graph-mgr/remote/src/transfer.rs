//! A frame as a transfer of the mailbox.
//!
//! The [encoded](Frame::encode) header goes first, and the elements of its large tensors follow,
//! from the sender's tensors straight into the receiver's. The transfer's label is the header's
//! length, or zero if nothing follows it.

use std::sync::Arc;

use rondel_collectives::transport::{Collector, Envelope, Sink, Source, copy_piece};
use rondel_status::{Result, Status, ensure, status};
use rondel_tensor::{Allocator, Tensor};
use smallvec::SmallVec;

use crate::wire::{Frame, is_attached};

pub struct FrameSource {
    header: Vec<u8>,
    attached: SmallVec<[Tensor; 1]>,
}

impl FrameSource {
    pub fn new(frame: &Frame) -> Result<Box<Self>> {
        let header = frame.encode()?;
        let attached: SmallVec<[Tensor; 1]> =
            frame.tensors().iter().filter(|it| is_attached(it)).cloned().collect();
        for tensor in &attached {
            tensor.as_bytes()?;
        }
        ensure!(
            attached.is_empty() || u32::try_from(header.len()).is_ok(),
            ResourceExhausted,
            "a message has over 4 GiB of strings and lists beside its numbers"
        );
        Ok(Box::new(Self { header, attached }))
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let attached = self.attached.iter().map(|tensor| tensor.as_bytes().unwrap_or_default());
        [&self.header[..]].into_iter().chain(attached)
    }
}

impl Source for FrameSource {
    fn envelope(&self) -> Envelope {
        let label = if self.attached.is_empty() { 0 } else { self.header.len() as u32 };
        Envelope { len: self.parts().map(<[u8]>::len).sum(), label }
    }

    fn bytes_from(&self, mut offset: usize) -> &[u8] {
        for part in self.parts() {
            if offset < part.len() {
                return &part[offset..];
            }
            offset -= part.len();
        }
        &[]
    }

    /// A failure needs no report: the peer has gone, and rank 0 fails the job.
    fn finish(self: Box<Self>, _: Result<()>) {}
}

/// Who gets the frames of one lane.
pub trait Listener: Send + 'static {
    /// For the tensors that arrive on this thread.
    fn allocator(&self) -> &Arc<dyn Allocator>;

    /// Takes the next frame, or why it could not be read.
    fn receive(&mut self, frame: Result<Frame>);

    /// Takes the reason why no more will come.
    fn end(self, cause: Status);
}

/// How far a frame has come.
enum Stage {
    Header {
        collector: Collector,
        attached_len: usize,
    },
    /// The tensor with this index is being filled, from this offset on.
    Tensors {
        frame: Frame,
        index: usize,
        offset: usize,
    },
    Failed(Status),
}

pub struct FrameSink<L> {
    listener: L,
    stage: Stage,
}

impl<L: Listener> FrameSink<L> {
    pub fn new(listener: L) -> Box<Self> {
        Box::new(Self { listener, stage: Stage::empty() })
    }

    fn advance(&mut self, mut bytes: &[u8]) -> Result<()> {
        if let Stage::Header { collector, attached_len } = &mut self.stage {
            let (header, rest) = bytes.split_at(collector.missing().min(bytes.len()));
            let gathered;
            let header = if collector.is_empty() && header.len() == collector.missing() {
                header
            } else {
                collector.write(header)?;
                if collector.missing() > 0 {
                    return Ok(());
                }
                gathered = collector.take();
                &gathered
            };
            let frame = Frame::decode(header, *attached_len, self.listener.allocator())?;
            self.stage = Stage::Tensors { frame, index: 0, offset: 0 };
            bytes = rest;
        }
        let Stage::Tensors { frame, index, offset } = &mut self.stage else { return Ok(()) };
        while !bytes.is_empty() {
            // `decode` has checked that the tensors take just the bytes that follow.
            let tensor = &mut frame.tensors_mut()[*index];
            if !is_attached(tensor) || *offset == tensor.byte_len() {
                *index += 1;
                *offset = 0;
                continue;
            }
            let whole_len = tensor.byte_len();
            let target = &mut tensor.as_bytes_mut()?[*offset..];
            let (piece, rest) = bytes.split_at(target.len().min(bytes.len()));
            copy_piece(&mut target[..piece.len()], piece, whole_len);
            *offset += piece.len();
            bytes = rest;
        }
        Ok(())
    }
}

impl Stage {
    fn empty() -> Self {
        Self::Header { collector: Collector::default(), attached_len: 0 }
    }
}

impl<L: Listener> Sink for FrameSink<L> {
    fn begin(&mut self, Envelope { len, label }: Envelope) -> Result<()> {
        let header_len = if label == 0 { len } else { len.min(label as usize) };
        let collector = Collector::new(header_len);
        self.stage = Stage::Header { collector, attached_len: len - header_len };
        Ok(())
    }

    /// An error waits for the transfer's end, so that it fails the job and not only its group.
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if let Err(error) = self.advance(bytes) {
            self.stage = Stage::Failed(error);
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Sink>> {
        if let Err(cause) = outcome {
            self.listener.end(cause);
            return None;
        }
        self.listener.receive(match std::mem::replace(&mut self.stage, Stage::empty()) {
            Stage::Tensors { frame, .. } => Ok(frame),
            Stage::Failed(error) => Err(error),
            Stage::Header { .. } => Err(status!(DataLoss, "a message ends within its header")),
        });
        Some(self)
    }
}
