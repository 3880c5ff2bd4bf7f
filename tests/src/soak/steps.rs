//! The graph work of a rank in the soak test: steps, registrations, cancellations and outfeeds.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rondel_graph_mgr::{
    Algorithm, CancelToken, Client, Code, DType, GraphBuilder, GraphDef, Runtime, Session,
    StepOptions, Tensor,
};
use rondel_outfeed::{Receiver, Value};
use rondel_status::status;

use crate::{PATIENCE, below};

const LEN: usize = 2_000;

pub struct Steps {
    graph: GraphDef,
    session: Session,
    receiver: Receiver,
    /// Finished steps, interrupted steps and registrations.
    counts: [AtomicUsize; 3],
    items: Arc<AtomicUsize>,
}

/// `x` crosses to the second device and is squared there. An all-reduce adds the two, and each
/// device streams the sum.
fn graph(receiver: &Receiver) -> GraphDef {
    let mut builder = GraphBuilder::new();
    let x = builder.on("/cpu:0").placeholder("x", DType::I32, [LEN]);
    let square = builder.on("/cpu:1").apply("Square", &[&x]);
    for (device, value) in [x, square].into_iter().enumerate() {
        let keys = [2, 1, 1].map(|key| builder.on(&format!("/cpu:{device}")).constant(key));
        let sum = builder.op("CollectiveReduceV2").input(value).inputs(keys);
        let sum = sum.attr("merge_op", "Add").attr("final_op", "Id").finish();
        let token = Receiver::create_token(&mut builder);
        let token = receiver
            .add_outfeed(&mut builder, &token, 1, &[Value::new(&sum, DType::I32, [LEN])])
            .unwrap();
        builder.op("Identity").name(&format!("sum_{device}")).input(sum).after(token).finish();
    }
    builder.finish()
}

impl Steps {
    pub fn new() -> Self {
        let client = Client::builder().cpus(2).threads(2).build().unwrap();
        let runtime = Runtime::builder(client).algorithm(Algorithm::Ring).build().unwrap();
        let items = Arc::new(AtomicUsize::new(0));
        let seen = items.clone();
        let check = move |_: &str, _, values: Vec<Tensor>| {
            let values = values[0].as_slice::<i32>()?;
            assert!(
                values.iter().all(|&value| value == values[0] && value % 2 == 0),
                "an outfeed holds no x + x²"
            );
            seen.fetch_add(1, Relaxed);
            Ok(())
        };
        let mut receiver =
            Receiver::new(check, [runtime.client()], 3 * LEN * size_of::<i32>()).unwrap();
        receiver.start().unwrap();
        let graph = graph(&receiver);
        let session = Session::builder().runtime(runtime).build(graph.clone()).unwrap();
        Self { graph, session, receiver, counts: Default::default(), items }
    }

    /// Runs one step. `how` picks what else happens.
    pub fn act(&self, how: usize) {
        let x = below(1000) as i32;
        let token = CancelToken::new();
        let fresh = (how == 0).then(|| {
            self.counts[2].fetch_add(1, Relaxed);
            Session::builder()
                .runtime(self.session.runtime().clone())
                .build(self.graph.clone())
                .unwrap()
        });
        let timeout = if how == 1 { Duration::from_micros(below(300) as u64) } else { PATIENCE };
        let options = StepOptions::new().timeout(timeout).cancelled_by(token.clone());
        let outcome = std::thread::scope(|scope| {
            if how == 2 {
                scope.spawn(|| token.cancel(status!(Cancelled, "as planned")));
            }
            let session = fresh.as_ref().unwrap_or(&self.session);
            session.run_with(&[("x", [x; LEN].into())], &["sum_0", "sum_1"], &[], &options)
        });
        self.counts[usize::from(outcome.is_err())].fetch_add(1, Relaxed);
        match outcome {
            Ok(sums) => {
                assert!(
                    sums == vec![Tensor::from([x + x * x; LEN]); 2],
                    "a step gave wrong values"
                );
            }
            Err(error) => {
                assert!(
                    matches!(
                        (how, error.code()),
                        (1, Code::DeadlineExceeded) | (2, Code::Cancelled)
                    ),
                    "{error}"
                );
            }
        }
    }

    /// Checks that no outfeed was lost, and says how much was done.
    pub fn finish(self) -> String {
        self.receiver.finish().unwrap();
        let [finished, interrupted, graphs] = self.counts.map(AtomicUsize::into_inner);
        let items = self.items.load(Relaxed);
        assert!(
            (2 * finished..=2 * (finished + interrupted)).contains(&items),
            "{finished} steps gave {items} items"
        );
        format!(
            "{finished} steps, {interrupted} interrupted steps, {graphs} registrations and {items} outfeed items"
        )
    }
}
