//! Outfeeds from running graphs.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use rondel_eager_ctx::Context;
use rondel_graph_mgr::{Client, Code, DType, GraphBuilder, Runtime, Session, StepOptions, Tensor};
use rondel_outfeed::{Receiver, Value};
use rondel_tensor::PartialShape;

/// A session whose node `last` sends the feed `x` to the consumers 1, 2 and 3 in turn.
fn three_outfeeds(runtime: &Runtime, receiver: &Receiver) -> Session {
    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::I32, PartialShape::UNKNOWN);
    let first = Receiver::create_token(&mut builder);
    let value = [Value::new(&x, DType::I32, PartialShape::new([None]))];
    let last = (1..=3).fold(first, |token, consumer| {
        receiver.add_outfeed(&mut builder, &token, consumer, &value).unwrap()
    });
    builder.op("NoOp").name("last").after(last).finish();
    Session::builder().runtime(runtime.clone()).build(builder.finish()).unwrap()
}

#[test]
fn items_arrive_in_order_across_steps_and_graphs_and_shapes_are_checked_again() {
    let runtime = Runtime::with_cpus(1).unwrap();
    let (sender, seen) = mpsc::channel();
    let record = move |_: &str, consumer, values| {
        sender.send((consumer, values)).unwrap();
        Ok(())
    };
    let mut receiver = Receiver::new(record, [runtime.client()], 0).unwrap();
    receiver.start().unwrap();
    let sessions = [(); 2].map(|()| three_outfeeds(&runtime, &receiver));
    let feed = |step: usize| Tensor::vector(&vec![7; step]);
    for step in 0..6 {
        _ = sessions[step % 2].run(&[("x", feed(step))], &[], &["last"]).unwrap();
    }
    let error = sessions[0].run(&[("x", 7.into())], &[], &["last"]).unwrap_err();
    assert!(
        error
            .message()
            .contains("Shape int32[] does not match the declared shape [?] of consumer 1"),
        "{error}"
    );
    drop(receiver);
    assert_eq!(
        Vec::from_iter(seen),
        Vec::from_iter(
            (0..6).flat_map(|step| (1..=3).map(move |consumer| (consumer, vec![feed(step)])))
        )
    );
}

#[test]
fn a_full_queue_parks_the_op_and_holds_no_thread() {
    let runtime = Runtime::builder(Client::builder().threads(1).build().unwrap()).build().unwrap();
    let receiver = Receiver::new(|_, _, _| Ok(()), [runtime.client()], 0).unwrap();
    // The only thread is free to notice the deadline, and finds the op parked.
    let options = StepOptions::new().timeout(Duration::from_millis(300));
    let error = three_outfeeds(&runtime, &receiver)
        .run_with(&[("x", [1].into())], &[], &["last"], &options)
        .unwrap_err();
    assert!(
        error.code() == Code::DeadlineExceeded
            && error.message().contains("waiting for the receiver to make room"),
        "{error}"
    );
}

#[test]
fn a_callback_can_run_eager_ops_on_the_context_that_is_sending() {
    let ctx = Arc::new(Context::new().unwrap());
    let (sender, seen) = mpsc::channel();
    let inner = ctx.clone();
    let square = move |_: &str, _, values: Vec<Tensor>| {
        sender.send(inner.square(&inner.constant(values[0].clone()))?.item::<i32>()?).unwrap();
        Ok(())
    };
    let mut receiver = Receiver::new(square, [ctx.runtime().client()], 0).unwrap();
    receiver.start().unwrap();
    for value in 1..=4 {
        ctx.op("Outfeed")
            .inputs([&ctx.constant(0), &ctx.constant(value)])
            .attr("consumer", 1)
            .run()
            .unwrap();
    }
    receiver.finish().unwrap();
    assert_eq!(Vec::from_iter(seen), [1, 4, 9, 16]);
}
