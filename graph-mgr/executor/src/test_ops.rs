//! A few ops on `int32` scalars, and graphs of them.

use std::sync::Arc;

use rondel_device::Client;
use rondel_graph::{Graph, GraphBuilder, Output};
use rondel_kernel::{KernelSpec, Outputs, Registry, Services, kernel};
use rondel_rendezvous::{Key, Message};
use rondel_status::bail;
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
    ops.define("Put(x: int32) { key: string }", |spec| {
        let key = Key::new("a", 1, "b", spec.attr("key")?);
        kernel(move |context| {
            context.step().rendezvous().send(&key, Message::live(context.input(0).clone()))
        })
    });
    ops.define("Get() -> (x: int32) { key: string }", |spec| {
        let key = Key::new("a", 1, "b", spec.attr("key")?);
        kernel(move |context| {
            let done = context.defer();
            let finish = |message: Message<Tensor>| Outputs::from_buf([Some(message.value)]);
            context
                .step()
                .rendezvous()
                .recv_then(&key, Box::new(move |message| done.finish(message.map(finish))));
            Ok(())
        })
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
    for op in ["_Send", "_Recv"] {
        ops.define(op, |_| kernel(|_| bail!(Internal, "it was not linked")));
    }
    ops
}

fn transfer(builder: &mut GraphBuilder, key: &str, sent: Option<&str>) -> Output {
    let node = match sent {
        Some(tensor) => builder.op("_Send").input(tensor),
        None => builder.op("_Recv").attr("tensor_type", DType::I32),
    };
    let node = node.attr("tensor_name", key).attr("send_device", "a").attr("recv_device", "b");
    node.attr("send_device_incarnation", 1).finish()
}

/// A Send that works only if it is linked.
pub fn send(builder: &mut GraphBuilder, key: &str, tensor: &str) {
    transfer(builder, key, Some(tensor));
}

pub fn recv(builder: &mut GraphBuilder, key: &str) -> Output {
    transfer(builder, key, None)
}

/// Two partitions, each of which waits for the other.
pub fn deadlock() -> Vec<GraphBuilder> {
    let relay = |[from, to]: [&str; 2]| {
        let mut builder = GraphBuilder::new();
        let received = recv(&mut builder, from);
        send(&mut builder, to, &received);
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

/// An executor with a device for each graph.
pub fn executor(ops: &Registry, threads: usize, graphs: Vec<GraphBuilder>) -> Executor {
    let client = Client::builder().cpus(graphs.len()).threads(threads).build().unwrap();
    let plans = graphs.into_iter().zip(client.devices()).map(|(builder, device)| {
        let graph = Graph::resolve(builder.finish().nodes, ops).unwrap();
        let services = Services::default();
        Plan::new(&graph, device.clone(), |id| {
            ops.create(&KernelSpec::new(&graph[id], device, &services)).map(Arc::from)
        })
        .unwrap()
    });
    Executor::new(plans.collect(), client.pool().clone()).unwrap()
}
