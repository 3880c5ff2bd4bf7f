//! Checkpoints in TensorFlow's bundle format.
//!
//! A checkpoint is named by a *prefix*. `prefix.index` is a sorted [`table`] from each tensor's
//! name to an entry, which says where in a *shard*, `prefix.data-00000-of-00001`, its bytes lie.
//! The empty name holds a header with the number of shards. A partitioned tensor has one entry that
//! lists its [`Slice`]s, and one more for each of them.
//!
//! [`transaction`] has the protocol by which writers, readers and kills leave a checkpoint whole.

mod folder;
mod latest;
mod layout;
mod read;
mod slice;
mod table;
#[cfg(test)]
mod tests;
mod transaction;
mod write;

pub use read::Checkpoint;
pub use slice::Slice;
pub use transaction::Transaction;
pub use write::CheckpointWriter;
