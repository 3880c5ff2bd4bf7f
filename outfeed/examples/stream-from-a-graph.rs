//! Builds a graph in Rust that runs Newton's method for a square root, and streams each estimate to
//! the host.

use std::sync::mpsc;

use rondel_graph_mgr::{DType, GraphBuilder, Result, Runtime, Session, Tensor};
use rondel_outfeed::{Receiver, Value};

const ESTIMATES: u32 = 1;

fn estimates(of: f64) -> Result<Vec<f64>> {
    let runtime = Runtime::with_cpus(2)?;
    let (sender, seen) = mpsc::channel();
    let on_item = move |device: &str, _consumer, values: Vec<Tensor>| {
        println!("{device}: {:#}", values[0]);
        _ = sender.send(values[0].item()?);
        Ok(())
    };
    let mut receiver = Receiver::new(on_item, [runtime.client()], 1 << 20)?;
    receiver.start()?;

    let mut graph = GraphBuilder::new();
    let target = graph.on("/cpu:1").placeholder("target", DType::F64, []);
    let half = graph.constant(0.5);
    let mut x = graph.constant(1.0);
    let mut token = Receiver::create_token(&mut graph);
    for _ in 0..5 {
        let quotient = graph.apply("RealDiv", &[&target, &x]);
        let sum = graph.apply("AddV2", &[&x, &quotient]);
        x = graph.apply("Mul", &[&sum, &half]);
        token = receiver.add_outfeed(
            &mut graph,
            &token,
            ESTIMATES,
            &[Value::new(&x, DType::F64, [])],
        )?;
    }

    let session = Session::builder().runtime(runtime).build(graph.finish())?;
    session.run(&[("target", of.into())], &[], &[&token])?; // The last token stands for the whole chain.
    receiver.finish()?;
    Ok(seen.into_iter().collect())
}

fn main() -> Result<()> {
    estimates(2.0).map(drop)
}

#[test]
fn the_estimates_arrive_in_order() {
    let expected = std::iter::successors(Some(1.0), |x| Some((x + 2.0 / x) * 0.5));
    assert_eq!(estimates(2.0).unwrap(), Vec::from_iter(expected.skip(1).take(5)));
}
