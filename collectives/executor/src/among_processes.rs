//! Large collectives as one call among the processes, which the cluster runs by its own algorithms.
//! A process with several members folds their inputs first, so each byte leaves it once.

use std::sync::Arc;

use rondel_collective_call::{Collective, ReduceOp};
use rondel_device::Device;
use rondel_status::Result;
use rondel_sync::Registration;
use rondel_tensor::{DType, Tensor};

use crate::cluster::{Cluster, ProcessCall};
use crate::direct;
use crate::meeting::Meeting;
use crate::member::Member;
use crate::signature::{Signature, element_type};

/// The op that gives a reduction's result, if there is one.
fn whole_op(signature: &Signature) -> Option<ReduceOp> {
    match signature.collective.reduce_op()? {
        ReduceOp::Sum | ReduceOp::Mean if signature.divides => Some(ReduceOp::Mean),
        op => (!signature.divides).then_some(op),
    }
}

/// Whether each process has the member of its own rank, and no other.
fn is_one_to_one(meeting: &Meeting) -> bool {
    meeting.peers().into_iter().flatten().enumerate().all(|(rank, peer)| peer.process == rank)
}

/// Whether the meeting can run so. Every process gives the same answer.
pub fn is_possible(meeting: &Meeting) -> bool {
    let signature = meeting.request().signature();
    let can_reduce = whole_op(signature).is_some() && element_type(signature.dtype).is_ok();
    match signature.collective {
        Collective::Broadcast(_) => meeting.source().is_some_and(|source| source < signature.size),
        Collective::AllReduce(_) => can_reduce,
        Collective::ReduceScatter(_) => can_reduce && is_one_to_one(meeting),
        Collective::AllGather | Collective::AllToAll => is_one_to_one(meeting),
    }
}

pub fn run(mut meeting: Meeting, cluster: &Arc<dyn Cluster>) {
    let call = match prepare(&mut meeting) {
        Ok(call) => call,
        Err(error) => return meeting.fail(&error),
    };
    let key = meeting.request().key();
    let abort_on_cancel = |member: &Member| {
        let cluster = cluster.clone();
        member.token().on_cancel(move |cause| cluster.abort(key, &cause))
    };
    let registrations: Vec<Registration> = meeting.members().iter().map(abort_on_cancel).collect();
    let done = move |output: Result<Tensor>| {
        drop(registrations);
        match output.and_then(|output| complete(&meeting, output)) {
            Ok(output) => {
                let members = meeting.into_members();
                let outputs = std::iter::repeat_n(output, members.len());
                for (member, output) in members.into_iter().zip(outputs) {
                    member.finish(Ok(output));
                }
            }
            Err(error) => meeting.fail(&error),
        }
    };
    cluster.call(key, call, Box::new(done));
}

fn prepare(meeting: &mut Meeting) -> Result<ProcessCall> {
    let signature = meeting.request().signature().clone();
    let device = meeting.members()[0].device().clone();
    let mut inputs = Vec::from_iter(meeting.members.iter_mut().filter_map(|it| it.take_input()));
    let output = |rows: fn(usize, usize) -> usize| {
        let mut shape = signature.shape.to_vec();
        shape[0] = rows(shape[0], signature.size);
        device.allocate(signature.dtype, shape[..].into())
    };
    let op = whole_op(&signature).unwrap_or(ReduceOp::Sum);
    Ok(match signature.collective {
        Collective::Broadcast(_) => {
            let source = meeting.peers().zip(meeting.source());
            let root = source.map_or(0, |(peers, source)| peers[source].process);
            let allocate = || device.allocate(signature.dtype, signature.shape.clone());
            ProcessCall::Broadcast { values: inputs.pop().map_or_else(allocate, Ok)?, root }
        }
        Collective::AllReduce(_) if is_one_to_one(meeting) => {
            ProcessCall::AllReduce { values: inputs.remove(0), op }
        }
        Collective::AllReduce(_) => {
            let op = if op == ReduceOp::Mean { ReduceOp::Sum } else { op };
            ProcessCall::AllReduce { values: fold(&device, &signature, inputs)?, op }
        }
        Collective::ReduceScatter(_) => {
            let output = output(|rows, size| rows / size)?;
            ProcessCall::ReduceScatter { input: inputs.remove(0), output, op }
        }
        Collective::AllGather => ProcessCall::AllGather {
            input: inputs.remove(0),
            output: output(usize::saturating_mul)?,
        },
        Collective::AllToAll => {
            ProcessCall::AllToAll { input: inputs.remove(0), output: output(|rows, _| rows)? }
        }
    })
}

/// Merges this process's inputs, without dividing. Halves become `f32`, so that they are rounded once.
fn fold(device: &Device, signature: &Signature, mut inputs: Vec<Tensor>) -> Result<Tensor> {
    let element = element_type(signature.dtype)?;
    if element.is_half() {
        for input in &mut inputs {
            let mut wide = device.allocate(DType::F32, signature.shape.clone())?;
            element.widen(input.as_bytes()?, wide.as_bytes_mut()?);
            *input = wide;
        }
    }
    if inputs.len() == 1 {
        return Ok(inputs.remove(0));
    }
    direct::reduce(device, signature.arithmetic(inputs[0].dtype())?.merge, inputs.into())
}

/// Does what [`fold`] has left undone.
fn complete(meeting: &Meeting, mut output: Tensor) -> Result<Tensor> {
    let signature = meeting.request().signature();
    if !signature.reduces() || is_one_to_one(meeting) {
        return Ok(output);
    }
    signature.arithmetic(output.dtype())?.complete().finalize(output.as_bytes_mut()?);
    if output.dtype() == signature.dtype {
        return Ok(output);
    }
    let device = meeting.members()[0].device();
    let mut narrow = device.allocate(signature.dtype, signature.shape.clone())?;
    element_type(signature.dtype)?.narrow(output.as_bytes()?, narrow.as_bytes_mut()?);
    Ok(narrow)
}
