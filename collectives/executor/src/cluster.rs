//! The way to members in other processes.

use std::sync::Arc;

use rondel_collective_call::ReduceOp;
use rondel_device::{Device, Done};
use rondel_status::Status;
use rondel_tensor::{DType, Tensor};

use crate::Peer;
use crate::{Key, Meeting};

/// One transfer between processes. Its two ends get equal values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The collective.
    pub key: Key,
    /// Tells the transfer from all others in its step. For the ring it is TensorFlow's buffer key.
    pub buffer: String,
    /// The sender.
    pub from: Peer,
    /// The receiver.
    pub to: Peer,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of elements.
    pub len: usize,
}

/// One process's part in a collective among processes, which are its ranks. Tensors are on the host.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum ProcessCall {
    AllReduce { values: Tensor, op: ReduceOp },
    ReduceScatter { input: Tensor, output: Tensor, op: ReduceOp },
    AllGather { input: Tensor, output: Tensor },
    AllToAll { input: Tensor, output: Tensor },
    Broadcast { values: Tensor, root: usize },
}

/// Finds a group's members and moves tensors between processes, for instance over a mailbox or
/// TensorFlow's RecvBuf.
///
/// No method blocks, and each callback is called exactly once.
pub trait Cluster: Send + Sync + 'static {
    /// The members of a group, if they are known without asking anyone.
    fn known(&self, _group: i64) -> Option<Arc<[Peer]>> {
        None
    }

    /// Gives all members, in any order, of the group that `device` belongs to. It is asked for
    /// every call whose group is not [known](Self::known).
    fn resolve(&self, group: i64, size: usize, device: &Device, done: Done<Arc<[Peer]>>);

    /// Checks that the other processes' calls match the meeting's, and gives the rank of a
    /// broadcast's sender.
    fn agree(&self, meeting: &Meeting, done: Done<Option<usize>>);

    /// Whether the cluster can [`share`](Self::share).
    fn can_share(&self) -> bool {
        false
    }

    /// Agrees on a small collective, and in the same exchange gives every member's input, in rank
    /// order.
    fn share(&self, _meeting: &Meeting, done: Done<Vec<Tensor>>) {
        done(Err(rondel_status::status!(Unimplemented, "this cluster cannot share inputs")));
    }

    /// Whether the cluster can [`call`](Self::call) among the processes of these members.
    fn can_call(&self, _members: &[Peer]) -> bool {
        false
    }

    /// Runs a collective that the processes have agreed on, and gives its values or its output.
    fn call(&self, _key: Key, _call: ProcessCall, done: Done<Tensor>) {
        done(Err(rondel_status::status!(Unimplemented, "this cluster has no calls of its own")));
    }

    /// Sends a host tensor. Transfers on equal routes arrive in order.
    fn send(&self, route: &Route, tensor: Tensor, done: Done<()>);

    /// Receives a host tensor, in any shape.
    fn recv(&self, route: &Route, done: Done<Tensor>);

    /// Fails the agreement and the transfers of a collective, waiting and later ones, in every
    /// process.
    fn abort(&self, key: Key, cause: &Status);

    /// Whether TensorFlow may be on the ring. Fields are then cut as it does, and halves travel
    /// unwidened.
    fn includes_tensorflow(&self) -> bool {
        false
    }
}
