//! A few ops on `int32` scalars, and graphs of them.

use std::sync::Arc;

use rondel_device::Client;
use rondel_graph::{Graph, GraphBuilder, Output};
use rondel_kernel::{Context, Kernel, KernelSpec, Outputs, Registry, Services, kernel};
use rondel_rendezvous::{Key, Message, Slots};
use rondel_status::{Result, bail};
use rondel_tensor::{DType, Tensor};

use crate::{Executor, Plan};

pub fn ops() -> Registry {
    let mut ops = Registry::new();
    let mut binary = |signature, apply: fn(i32, i32) -> Tensor| {
        ops.define(signature, move |_| {
            kernel(move |context| {
                context.set_output(0, apply(context.input(0).item()?, context.input(1).item()?));
                Ok(())
            })
        });
    };
    binary("Add(x: int32, y: int32) -> (z: int32)", |x, y| x.wrapping_add(y).into());
    binary("Less(x: int32, y: int32) -> (z: bool)", |x, y| (x < y).into());
    ops.define("Fail()", |_| kernel(|_| bail!(DataLoss, "as asked")));
    ops.define("Put(x: int32) { key: string }", |spec| Ok(Box::new(Put(key(spec.attr("key")?)))));
    ops.define("Get() -> (x: int32) { key: string, has_slot: bool = false }", |spec| {
        let key = key(spec.attr("key")?);
        let slots = spec.service::<Slots>().unwrap();
        let slot = slots.find(&key);
        Ok(Box::new(Get { key, slot }))
    });
    // Defers if its input is a multiple of `every`, and fails at `fails_at`.
    ops.define("Hiccup(x: int32) -> (y: int32) { every: int, fails_at: int = -1000 }", |spec| {
        let every: i32 = spec.attr("every")?;
        let fails_at: i32 = spec.attr("fails_at")?;
        kernel(move |context| {
            let x = context.take_input(0);
            match x.item::<i32>()? {
                value if value == fails_at => {
                    bail!(DataLoss, "in iteration {}", context.frame().iteration)
                }
                value if value % every == 0 => context.defer().finish_with(Ok(x)),
                _ => context.set_output(0, x),
            }
            Ok(())
        })
    });
    ops
}

pub fn key(name: &str) -> Key {
    Key::new("a", 1, "b", name)
}

struct Put(Key);

impl Kernel for Put {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let message = match context.try_take_input(0) {
            Some(value) => Message::live(value),
            None => Message { value: 0.into(), is_dead: true },
        };
        context.step().rendezvous().send(&self.0, message)
    }

    fn is_transfer(&self) -> bool {
        true
    }
}

struct Get {
    key: Key,
    slot: Option<usize>,
}

impl Kernel for Get {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let done = context.defer();
        let outputs = |message: Message<Tensor>| {
            Outputs::from_buf([(!message.is_dead).then_some(message.value)])
        };
        let arrived = move |message: Result<_>| done.finish(message.map(outputs));
        context.step().rendezvous().recv_then(&self.key, Box::new(arrived));
        Ok(())
    }

    fn is_transfer(&self) -> bool {
        true
    }

    fn slot(&self) -> Option<usize> {
        self.slot
    }
}

/// Like [`get`], but its key has a slot.
pub fn get_from_slot(builder: &mut GraphBuilder, key: &str) -> Output {
    builder.op("Get").attr("key", key).attr("has_slot", true).finish()
}

/// Two partitions, each of which waits for the other.
pub fn deadlock() -> Vec<GraphBuilder> {
    let relay = |[from, to]: [&str; 2]| {
        let mut builder = GraphBuilder::new();
        let received = get_from_slot(&mut builder, from);
        put(&mut builder, to, &received);
        builder
    };
    [["x", "y"], ["y", "x"]].map(relay).into()
}

pub fn arg(builder: &mut GraphBuilder, index: usize) -> Output {
    builder.op("_Arg").attr("index", index).attr("T", DType::I32).finish()
}

pub fn fetch(builder: &mut GraphBuilder, index: usize, tensor: &str) {
    builder.op("_Retval").attr("index", index).input(tensor).finish();
}

pub fn get(builder: &mut GraphBuilder, key: &str) -> Output {
    builder.op("Get").attr("key", key).finish()
}

pub fn put(builder: &mut GraphBuilder, key: &str, tensor: &str) {
    builder.op("Put").attr("key", key).input(tensor).finish();
}

/// Adds `while total < limit { total = body(total, step) }`, and returns the last total.
pub fn add_loop(
    builder: &mut GraphBuilder,
    (frame, width): (&str, usize),
    [start, step, limit]: [&str; 3],
    body: impl FnOnce(&mut GraphBuilder, [&str; 3]) -> Output,
) -> Output {
    let [start, step, limit] =
        [(start, false), (step, true), (limit, true)].map(|(input, is_constant)| {
            let enter = builder.op("Enter").input(input).attr("frame_name", frame);
            enter.attr("is_constant", is_constant).attr("parallel_iterations", width).finish()
        });
    let total = builder.apply("Merge", &[&start, &format!("{frame}/next")]);
    let less = builder.apply("Less", &[&total, &limit]);
    let going = builder.apply("LoopCond", &[&less]);
    let switch = builder.apply("Switch", &[&total, &going]);
    let next = body(builder, [&switch.output(1), &step, &limit]);
    builder.op("NextIteration").name(&format!("{frame}/next")).input(next).finish();
    builder.apply("Exit", &[&switch])
}

pub fn counting_loop() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    let [start, step, limit] = [0, 1, 2].map(|index| arg(&mut builder, index));
    let total =
        add_loop(&mut builder, ("loop", 4), [&start, &step, &limit], |b, [total, step, _]| {
            b.apply("Add", &[total, step])
        });
    fetch(&mut builder, 0, &total);
    builder
}

/// An executor with a device for each graph.
pub fn executor(ops: &Registry, threads: usize, graphs: Vec<GraphBuilder>) -> Executor {
    let client = Client::builder().cpus(graphs.len()).threads(threads).build().unwrap();
    let resolve = |builder: GraphBuilder| Graph::resolve(builder.finish().nodes, ops).unwrap();
    let graphs = Vec::from_iter(graphs.into_iter().map(resolve));
    let mut slots = Slots::new();
    for node in graphs.iter().flat_map(Graph::nodes) {
        if node.attrs.get("has_slot") == Ok(true) {
            slots.add(&key(node.attrs.get("key").unwrap()));
        }
    }
    let slots = Arc::new(slots);
    let mut services = Services::default();
    services.insert(slots.clone());

    let mut plans = Vec::new();
    for (graph, device) in graphs.iter().zip(client.devices()) {
        let kernel = |id| ops.create(&KernelSpec::new(&graph[id], device, &services));
        plans.push(Plan::new(graph, device.clone(), |id| kernel(id).map(Arc::from)).unwrap());
    }
    Executor::new(plans, slots, client.pool().clone()).unwrap()
}
