//! What a runtime holds after many steps, and what it costs while it has none. Only Linux can tell.

use std::fs;
use std::time::Duration;

use rondel_graph::GraphBuilder;
use rondel_graph_mgr::{CancelToken, Client, DType, Result, Runtime, Session, StepOptions, Tensor};
use rondel_outfeed::{Receiver, Value};
use rondel_status::{ensure, status};

const STEPS: usize = if cfg!(debug_assertions) { 1_000 } else { 1_000_000 };
const IDLE: Duration =
    if cfg!(debug_assertions) { Duration::from_millis(10) } else { Duration::from_secs(2) };

fn print(what: &str, value: u64, unit: &str) {
    println!("{}", serde_json::json!({"footprint": what, "value": value, "unit": unit}));
}

fn first_number(text: &str) -> Result<u64> {
    text.split_whitespace()
        .next()
        .and_then(|word| word.parse().ok())
        .ok_or_else(|| status!(DataLoss, "{text:?}"))
}

fn resident_kib() -> Result<u64> {
    first_number(
        fs::read_to_string("/proc/self/status")?.split_once("VmRSS:").unwrap_or_default().1,
    )
}

/// The nanoseconds that the other threads have run for.
fn others_nanos() -> Result<u64> {
    let others = fs::read_dir("/proc/self/task")?
        .flatten()
        .filter(|task| task.file_name() != *std::process::id().to_string());
    others.map(|task| first_number(&fs::read_to_string(task.path().join("schedstat"))?)).sum()
}

/// A tensor goes to a second device and back, and is streamed to the host. Of twenty steps, one
/// fails and one is cancelled.
pub fn main() -> Result<()> {
    if !cfg!(target_os = "linux") {
        return Ok(());
    }
    let runtime = Runtime::builder(Client::builder().cpus(2).build()?).build()?;
    let mut receiver = Receiver::new(|_, _, _| Ok(()), [runtime.client()], 64 << 10)?;
    receiver.start()?;
    let mut graph = GraphBuilder::new();
    let divisor = graph.on("/cpu:0").placeholder("divisor", DType::I32, []);
    let x = graph.constant([6; 100]);
    let sent = graph.apply("Neg", &[&x]);
    let quotient = graph.on("/cpu:1").apply("FloorDiv", &[&sent, &divisor]);
    let sum = graph.on("/cpu:0").apply("AddV2", &[&quotient, &sent]);
    let token =
        receiver.add_outfeed(&mut graph, &divisor, 1, &[Value::new(&sum, DType::I32, [100])])?;
    let session = Session::builder().runtime(runtime).optimize(false).build(graph.finish())?;

    for step in 1..=STEPS {
        let cancel = CancelToken::new();
        let [fails, is_cancelled] = [0, 10].map(|turn| step % 20 == turn);
        if is_cancelled {
            cancel.cancel(status!(Cancelled, "as planned"));
        }
        let feeds = [("divisor", Tensor::from(i32::from(!fails)))];
        let options = StepOptions::new().cancelled_by(cancel);
        let outcome = session.run_with(&feeds, &[&sum], &[&token], &options);
        ensure!(
            outcome.is_err() == (fails || is_cancelled),
            Internal,
            "step {step} gave {outcome:?}"
        );
        if [STEPS / 10, STEPS].contains(&step) {
            print(&format!("Resident memory after {step} steps"), resident_kib()?, "KiB");
        }
    }
    std::thread::sleep(IDLE / 10);
    let before = others_nanos()?;
    std::thread::sleep(IDLE);
    print(&format!("Processor time in {IDLE:?} without a step"), others_nanos()? - before, "ns");
    Ok(())
}
