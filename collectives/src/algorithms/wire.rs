//! What the algorithms run on.

use rondel_status::Result;
use rondel_transport::{Mesh, Topology, copy_piece};

/// What an algorithm needs of a [`Mesh`], whose methods these are. The simulation records them
/// instead.
pub trait Wire {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn topology(&self) -> &Topology;
    fn send(&mut self, to: usize, body: &[u8]) -> Result<()>;
    fn recv(&mut self, from: usize, len: usize) -> Result<()>;
    fn body(&self, from: usize) -> &[u8];
    fn release(&mut self, from: usize);

    /// The mesh itself, for work on the peers' own buffers.
    fn as_mesh(&mut self) -> Option<&mut Mesh> {
        None
    }

    /// Receives a message, and passes its body to `read`.
    #[inline]
    fn take(&mut self, from: usize, len: usize, read: impl FnOnce(&[u8])) -> Result<()> {
        self.recv(from, len)?;
        read(self.body(from));
        self.release(from);
        Ok(())
    }

    #[inline]
    fn copy(&mut self, from: usize, target: &mut [u8]) -> Result<()> {
        self.take(from, target.len(), |body| copy_piece(target, body, body.len()))
    }
}

/// The other ranks, starting after this one, so that not all turn to the same one first.
#[inline]
pub fn others<W: Wire>(wire: &W) -> impl DoubleEndedIterator<Item = usize> + Clone + use<W> {
    (wire.rank() + 1..wire.size()).chain(0..wire.rank())
}

impl Wire for Mesh {
    #[inline]
    fn rank(&self) -> usize {
        self.rank()
    }

    #[inline]
    fn size(&self) -> usize {
        self.size()
    }

    #[inline]
    fn topology(&self) -> &Topology {
        self.topology()
    }

    #[inline]
    fn send(&mut self, to: usize, body: &[u8]) -> Result<()> {
        self.send(to, body)
    }

    #[inline]
    fn recv(&mut self, from: usize, len: usize) -> Result<()> {
        self.recv(from, len)
    }

    #[inline]
    fn body(&self, from: usize) -> &[u8] {
        self.body(from)
    }

    #[inline]
    fn release(&mut self, from: usize) {
        self.release(from);
    }

    #[inline]
    fn as_mesh(&mut self) -> Option<&mut Mesh> {
        Some(self)
    }
}
