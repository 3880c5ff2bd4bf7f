//! Send and Recv. Their keys are built once; a step only adds the iteration.

use std::borrow::Cow;
use std::sync::Arc;

use rondel_device::Device;
use rondel_kernel::{Context, Kernel, Memory, Outputs, Registry, Step, transfer_key};
use rondel_rendezvous::{FrameIter, Key, Message};
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Tensor};

/// The service by which a Send finds a destination in its own process.
pub(crate) struct LocalDevices(pub Vec<Arc<Device>>);

pub(super) fn define(ops: &mut Registry) {
    for (op, memory) in [("_Send", Memory::Any), ("_HostSend", Memory::Host)] {
        ops.define(op, move |spec| {
            let key = transfer_key(spec.node())?;
            let local = spec.service::<LocalDevices>();
            let destination = local.and_then(|local| {
                local.0.iter().find(|device| device.full_name() == key.destination()).cloned()
            });
            Ok(Box::new(Send { key, destination, memory }))
        });
    }
    for op in ["_Recv", "_HostRecv"] {
        ops.define(op, |spec| {
            Ok(Box::new(Recv { key: transfer_key(spec.node())?, dtype: spec.attr("tensor_type")? }))
        });
    }
}

#[inline]
fn key_at(key: &Key, frame: FrameIter) -> Cow<'_, Key> {
    if frame == key.frame() { Cow::Borrowed(key) } else { Cow::Owned(key.at(frame)) }
}

struct Send {
    key: Key,
    destination: Option<Arc<Device>>,
    memory: Memory,
}

impl Kernel for Send {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let key = key_at(&self.key, context.frame());
        let message = match context.try_take_input(0) {
            None => Message { value: Tensor::vector::<f32>(&[]), is_dead: true },
            Some(value) if value.device_buffer().is_none() => Message::live(value),
            Some(value) => {
                let key = key.into_owned();
                let rendezvous = context.step().rendezvous().clone();
                let done = context.defer();
                let send =
                    move |copy| rendezvous.send(&key, Message::live(copy)).map(|()| Outputs::new());
                let send = Box::new(|copy: Result<Tensor>| done.finish(copy.and_then(send)));
                match &self.destination {
                    Some(destination) => context.device().transfer(value, destination, send),
                    None => context.device().to_host(value, send),
                }
                return Ok(());
            }
        };
        context.step().rendezvous().send(&key, message)
    }

    fn input_memory(&self, _: usize) -> Memory {
        self.memory
    }
}

struct Recv {
    key: Key,
    dtype: DType,
}

impl Kernel for Recv {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let key = key_at(&self.key, context.frame());
        let dtype = self.dtype;
        if let Some(message) = context.step().rendezvous().try_recv(&key)? {
            open(message, dtype)?.into_iter().for_each(|value| context.set_output(0, value));
        } else {
            let done = context.defer();
            let blocked = context.step().block();
            let arrived = move |message: Result<Message<Tensor>>| {
                drop(blocked);
                let value = message.and_then(|message| open(message, dtype));
                done.finish(value.map(|value| Outputs::from_buf([value])));
            };
            context.step().rendezvous().recv_then(&key, Box::new(arrived));
        }
        Ok(())
    }

    fn output_memory(&self, _: usize) -> Memory {
        Memory::Any
    }

    fn waits_for(&self, _: &Step, frame: FrameIter) -> Option<String> {
        let iteration = if frame == FrameIter::default() {
            String::new()
        } else {
            format!(" in iteration {}", frame.iteration)
        };
        Some(format!("'{}' from {}{iteration}", self.key.edge_name(), self.key.source()))
    }
}

#[inline]
fn open(Message { value, is_dead }: Message<Tensor>, dtype: DType) -> Result<Option<Tensor>> {
    ensure!(
        is_dead || value.dtype() == dtype,
        InvalidArgument,
        "it expects {dtype}, but received {}{}",
        value.dtype(),
        value.shape()
    );
    Ok((!is_dead).then_some(value))
}
