//! Runs the large collectives of graphs as calls of the job's [`Group`].
//!
//! A group's calls must be made in one order, whereas a graph's collectives become ready in any. So
//! rank 0 gives the order: once it has agreed on one with all processes, it announces its *turn*.
//! Turns arrive in order, and each process queues them on its group's background thread.
//!
//! A process may have given up on a collective by its turn, or may be about to. So a turn first waits
//! for this process's call or its failure, and the processes then vote. If any has failed, none
//! makes the call, and the others learn the cause as that process's abort reaches them.

use std::sync::Arc;

use rondel_collective_executor::{Key, ProcessCall};
use rondel_collectives::{Element, Group, ReduceOp, bf16, f16};
use rondel_device::Done;
use rondel_status::{Result, bail};
use rondel_sync::{Deadline, oneshot};
use rondel_tensor::{DType, Tensor};

use crate::hub::Hub;
use crate::wire::Frame;

impl Hub {
    /// Leaves a call for its turn. `done` gets the output, or the cause of the collective's abort.
    pub fn call(self: &Arc<Self>, key: Key, call: ProcessCall, done: Done<Tensor>) {
        let state = self.table.find_unless_ended(key.step);
        state.outputs.receive(key, (), done);
        state.calls.deliver(key, (), call);
        if self.is_first() {
            // The lock puts the turns in the same order here as on the links.
            let mut group = self.group.lock();
            let turn = Frame::Turn(key);
            for rank in self.others() {
                self.tell(rank, &turn);
            }
            self.queue_turn(&mut group, key);
        }
    }

    pub fn queue_turn(self: &Arc<Self>, group: &mut Group, key: Key) {
        let hub = self.clone();
        // The hub is its result, so that it outlives the call. Dropping the group earlier would
        // abort that.
        drop(group.start(move |group| {
            if let Err(error) = hub.take_turn(group, key) {
                hub.fail(&error.context(key), true);
            }
            Ok(hub)
        }));
    }

    fn take_turn(&self, group: &mut Group, key: Key) -> Result<()> {
        let state = self.table.find_unless_ended(key.step);
        let (promise, mut call) = oneshot();
        state.calls.receive(key, (), Box::new(|call| promise.set(call)));
        let call = call.wait(Deadline::NEVER).expect("a receiver is always called");
        let call = call.and_then(own_its_output).inspect_err(|error| {
            self.abort_collective(key, error, true);
        });
        let mut all_are_ready = [u8::from(call.is_ok())];
        group.all_reduce(&mut all_are_ready, ReduceOp::Min)?;
        if let (Ok(call), [1]) = (call, all_are_ready) {
            state.outputs.deliver(key, (), make(group, call)?);
        }
        Ok(())
    }
}

/// Copies the values of a call if they are shared and will be written. That can fail, so it comes
/// before the vote.
fn own_its_output(mut call: ProcessCall) -> Result<ProcessCall> {
    if let ProcessCall::AllReduce { values, .. } | ProcessCall::Broadcast { values, .. } = &mut call
    {
        values.as_bytes_mut()?;
    }
    Ok(call)
}

/// Calls a generic function with the element type that a `DType` names.
macro_rules! typed {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F16 => $function::<f16>($($argument),*),
            DType::BF16 => $function::<bf16>($($argument),*),
            DType::F32 => $function::<f32>($($argument),*),
            DType::F64 => $function::<f64>($($argument),*),
            DType::I8 => $function::<i8>($($argument),*),
            DType::I16 => $function::<i16>($($argument),*),
            DType::I32 => $function::<i32>($($argument),*),
            DType::I64 => $function::<i64>($($argument),*),
            DType::U8 => $function::<u8>($($argument),*),
            DType::U16 => $function::<u16>($($argument),*),
            DType::U32 => $function::<u32>($($argument),*),
            DType::U64 => $function::<u64>($($argument),*),
            other => bail!(InvalidArgument, "tensors of {other} cannot be reduced"),
        }
    };
}

fn make(group: &mut Group, call: ProcessCall) -> Result<Tensor> {
    Ok(match call {
        ProcessCall::AllReduce { mut values, op } => {
            typed!(values.dtype(), all_reduce(group, values.as_bytes_mut()?, op))?;
            values
        }
        ProcessCall::ReduceScatter { input, mut output, op } => {
            let mine = output.as_bytes_mut()?;
            typed!(input.dtype(), reduce_scatter(group, input.as_bytes()?, mine, op))?;
            output
        }
        ProcessCall::Broadcast { mut values, root } => {
            group.broadcast(values.as_bytes_mut()?, root)?;
            values
        }
        ProcessCall::AllGather { input, mut output } => {
            group.all_gather(input.as_bytes()?, output.as_bytes_mut()?)?;
            output
        }
        ProcessCall::AllToAll { input, mut output } => {
            group.all_to_all(input.as_bytes()?, output.as_bytes_mut()?)?;
            output
        }
    })
}

fn all_reduce<T: Element>(group: &mut Group, values: &mut [u8], op: ReduceOp) -> Result<()> {
    group.all_reduce::<T>(bytemuck::cast_slice_mut(values), op)
}

fn reduce_scatter<T: Element>(
    group: &mut Group,
    all: &[u8],
    mine: &mut [u8],
    op: ReduceOp,
) -> Result<()> {
    group.reduce_scatter::<T>(bytemuck::cast_slice(all), bytemuck::cast_slice_mut(mine), op)
}
