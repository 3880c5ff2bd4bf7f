//! Send and Recv. Their keys are built once; a step only adds the iteration.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use rondel_device::Device;
use rondel_graph::{Node, Role};
use rondel_kernel::{Context, Kernel, KernelSpec, Memory, Outputs, Registry, Step};
use rondel_rendezvous::{FrameIter, Key, Message, Slots};
use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{DType, Tensor};

/// The service by which a Send finds a destination in its own process.
pub(crate) struct LocalDevices(pub Vec<Arc<Device>>);

pub(super) fn define(ops: &mut Registry) {
    for (op, memory) in [("_Send", Memory::Any), ("_HostSend", Memory::Host)] {
        ops.define(op, move |spec| {
            let (key, _) = resolve_key(spec)?;
            let destination = spec.service::<LocalDevices>().and_then(|local| {
                local.0.iter().find(|device| device.full_name() == key.destination()).cloned()
            });
            Ok(Box::new(Send { key, destination, memory }))
        });
    }
    for op in ["_Recv", "_HostRecv"] {
        ops.define(op, |spec| {
            let (key, slot) = resolve_key(spec)?;
            Ok(Box::new(Recv { key, slot, dtype: spec.attr("tensor_type")? }))
        });
    }
}

/// Gives a slot to each key that joins one Send to one Recv among the `nodes` of a process.
///
/// A slot takes its message as soon as that comes, and does not check it. So the Recv must have no
/// control input, which also keeps it out of loops, and must expect the type that is sent.
pub(crate) fn assign_slots<'a>(nodes: impl Iterator<Item = &'a Node>) -> Result<Slots> {
    let mut keys = Vec::new();
    let mut users = HashMap::<Key, Vec<&Node>>::new();
    for node in nodes.filter(|node| matches!(node.role(), Role::Send | Role::Recv)) {
        let key = key_of(node).context(|| node)?;
        users.entry(key.clone()).or_default().push(node);
        if node.role() == Role::Recv && node.controls.is_empty() {
            keys.push((key, node.output_types()));
        }
    }
    let mut slots = Slots::new();
    for (key, expected) in keys {
        let sends_it = |node: &&Node| node.role() == Role::Send && node.input_types() == expected;
        if users[&key].len() == 2 && users[&key].iter().any(sends_it) {
            slots.add(&key);
        }
    }
    Ok(slots)
}

/// The key of a Send or a Recv, outside loops.
fn key_of(node: &Node) -> Result<Key> {
    let attrs = &node.attrs;
    let incarnation = attrs.get::<i64>("send_device_incarnation")?.cast_unsigned();
    let edge = attrs.get("tensor_name")?;
    Ok(Key::new(attrs.get("send_device")?, incarnation, attrs.get("recv_device")?, edge))
}

/// A node's key, and its slot if it has one. The key is then the resolved one.
fn resolve_key(spec: &KernelSpec<'_>) -> Result<(Key, Option<usize>)> {
    let key = key_of(spec.node())?;
    if let Some(slots) = spec.service::<Slots>()
        && let Some(slot) = slots.find(&key)
    {
        return Ok((slots.keys()[slot].clone(), Some(slot)));
    }
    Ok((key, None))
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

impl Send {
    /// A tensor in a device's own memory goes as a copy: on the destination if that is in this
    /// process, and otherwise on the host.
    #[inline(never)]
    fn copy_and_send(&self, context: &mut Context<'_>, key: Key, value: Tensor) {
        let rendezvous = context.step().rendezvous().clone();
        let done = context.defer();
        let send = Box::new(move |copy: Result<Tensor>| {
            let sent = copy.and_then(|copy| rendezvous.send(&key, Message::live(copy)));
            done.finish(sent.map(|()| Outputs::new()));
        });
        match &self.destination {
            Some(destination) => context.device().transfer(value, destination, send),
            None => context.device().to_host(value, send),
        }
    }
}

impl Kernel for Send {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let key = key_at(&self.key, context.frame());
        let message = match context.try_take_input(0) {
            None => Message { value: Tensor::vector::<f32>(&[]), is_dead: true },
            Some(value) if value.device_buffer().is_none() => Message::live(value),
            Some(value) => {
                self.copy_and_send(context, key.into_owned(), value);
                return Ok(());
            }
        };
        context.step().rendezvous().send(&key, message)
    }

    fn is_transfer(&self) -> bool {
        true
    }

    fn input_memory(&self, _: usize) -> Memory {
        self.memory
    }
}

struct Recv {
    key: Key,
    slot: Option<usize>,
    dtype: DType,
}

impl Kernel for Recv {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let key = key_at(&self.key, context.frame());
        let dtype = self.dtype;
        if let Some(message) = context.step().rendezvous().try_recv(&key)? {
            if let Some(value) = open(message, dtype)? {
                context.set_output(0, value);
            }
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

    fn is_transfer(&self) -> bool {
        true
    }

    fn slot(&self) -> Option<usize> {
        self.slot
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
