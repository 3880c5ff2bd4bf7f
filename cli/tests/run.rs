//! `rondel run` and `rondel inspect`, as a user calls them.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rondel_graph::{FunctionRef, GraphBuilder};
use rondel_tensor::{DType, PartialShape, Tensor};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn case(name: &str) -> String {
    root().join("tests/conformance/cases").join(name).display().to_string()
}

/// A scratch folder in which commands run.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is split at spaces, and `GRAPH` in it stands for `graph`.
    fn command(&self, line: &str, graph: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rondel"));
        command
            .args(line.split(' ').map(|word| word.replace("GRAPH", graph)))
            .current_dir(self.0.path());
        command
    }

    fn succeeds(&self, line: &str, graph: &str) -> String {
        let output = self.command(line, graph).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn fails(&self, line: &str, graph: &str, status: i32) -> String {
        let output = self.command(line, graph).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn write(&self, name: &str, builder: GraphBuilder) {
        std::fs::write(self.path(name), rondel_formats::encode_graph(&builder.finish()).unwrap())
            .unwrap();
    }
}

#[test]
fn the_readmes_first_command_trains_the_classifier() {
    let readme = std::fs::read_to_string(root().join("README.md")).unwrap().replace("\\\n", "");
    let line =
        readme.lines().find_map(|line| line.strip_prefix("cargo run --release -- ")).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_rondel"))
        .args(line.split_whitespace())
        .current_dir(root())
        .output()
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let (watched, fetched): (Vec<_>, Vec<_>) =
        printed.lines().partition(|line| line.starts_with("step "));
    assert!(
        watched.len() == 300 && watched[299].starts_with("step 300: loss = "),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(fetched[0].strip_prefix("accuracy = ").unwrap().parse::<f32>().unwrap() > 0.95);
}

#[test]
fn bad_files_and_names_get_one_error_that_names_them() {
    let folder = Folder::new();
    let digits = case("models/train-digits/graph.pb");
    let whole = std::fs::read(&digits).unwrap();
    for (name, bytes) in [
        ("empty.pb", &[][..]),
        ("cut.pb", &whole[..whole.len() / 2]),
        ("photo.pb", b"\x89PNG\r\n\x1a\n...."),
    ] {
        std::fs::write(folder.path(name), bytes).unwrap();
        let error = folder.fails("run GRAPH --fetch loss", name, 1);
        assert!(error.contains(name) && error.lines().count() == 1, "{error}");
    }
    assert!(
        folder.fails("run GRAPH --fetch acuracy", &digits, 1).contains("did you mean 'accuracy'?")
    );
    assert!(folder.fails("run GRAPH --watch lost", &digits, 1).contains("did you mean 'loss'?"));
    assert!(
        folder
            .fails("run GRAPH --fetch loss --out no/where.npz", &digits, 1)
            .contains("there is no folder no")
    );
    assert!(folder.fails("run GRAPH --fetch loss", &digits, 1).contains("FailedPrecondition"));
    assert!(folder.fails("run GRAPH", &digits, 2).contains("nothing to run"));
    assert!(folder.fails("run GRAPH --fetch loss --feed x", &digits, 2).contains("TENSOR=FILE"));
}

/// A loop that never ends, and sends an outfeed first.
fn endless() -> GraphBuilder {
    let mut graph = GraphBuilder::new();
    let mut cond = GraphBuilder::new();
    let always = cond.constant(true);
    graph.define(cond.into_function("cond(i: int32) -> (going: bool)".parse().unwrap(), [always]));
    graph.define(
        GraphBuilder::new().into_function("body(i: int32) -> (j: int32)".parse().unwrap(), ["i"]),
    );
    let start = graph
        .op("Const")
        .name("start")
        .attr("value", Tensor::scalar(1))
        .attr("dtype", DType::I32)
        .finish();
    graph
        .op("While")
        .input(start)
        .attr("cond", FunctionRef::from("cond"))
        .attr("body", FunctionRef::from("body"))
        .finish();
    graph
}

#[test]
fn an_endless_step_ends_at_ctrl_c_or_at_the_timeout() {
    let folder = Folder::new();
    folder.write("endless.pb", endless());
    let error = folder.fails("run endless.pb --fetch While --timeout 0.2", "", 1);
    assert!(
        error.contains("DeadlineExceeded") && error.contains("CPU:0 was still computing"),
        "{error}"
    );

    let mut command =
        folder.command("run endless.pb --fetch While --watch start --timeout 100", "");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert_eq!(
        BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(),
        "step 1: start = 1"
    );
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -INT {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
        (Some(130), "Cancelled: interrupted\n")
    );
}

/// `state = 3 * state + sum(x)`, which depends on every batch and on their order; and
/// `double = 2 * x`.
fn write_batch_graph(folder: &Folder) {
    let mut b = GraphBuilder::new();
    let x = b.placeholder("x", DType::I64, PartialShape::new([None]));
    let state = b
        .op("VariableV2")
        .name("state")
        .attr("dtype", DType::I64)
        .attr("shape", PartialShape::from([]))
        .finish();
    let [zero, three] = [0i64, 3].map(|value| b.constant(value));
    b.op("Assign").name("init").inputs([&state, &zero]).finish();
    let scaled = b.apply("Mul", &[&state, &three]);
    let sum = b.apply("Sum", &[&x, &zero]);
    let next = b.apply("AddV2", &[&scaled, &sum]);
    b.op("Assign").name("update").inputs([state, next]).finish();
    b.op("AddV2").name("double").inputs([&x, &x]).finish();
    folder.write("graph.pb", b);
    rondel_npy::write(folder.path("x.npy"), &Tensor::vector(&Vec::from_iter(0..10i64))).unwrap();
}

#[test]
fn batches_are_joined_in_the_files_order_and_a_restore_resumes_at_the_same_batch() {
    let folder = Folder::new();
    write_batch_graph(&folder);
    let run = |options: &str| {
        folder.succeeds(&format!("run graph.pb --feed x=x.npy --batch 4 --shuffle 5 {options}"), "")
    };
    assert_eq!(run("--fetch double"), "double = int64[10] [0 2 4 6 8 10 12 14 16 18]\n");

    let train =
        |options: &str| run(&format!("--init init --target update --fetch update {options}"));
    let unbroken = train("--epochs 3");
    for (first, second) in [
        ("--epochs 3 --steps 4", "--epochs 3"),
        ("--epochs 1", "--epochs 2"),
        ("--steps 5", "--steps 4"),
    ] {
        assert_ne!(train(&format!("{first} --save half")), unbroken);
        assert_eq!(train(&format!("{second} --restore half")), unbroken, "{first}, then {second}");
    }
    assert_eq!(
        run("--fetch double --restore half"),
        run("--fetch double"),
        "other work starts from the top"
    );
}

/// `stored/1` was written by the first release, with `--steps 3 --save`. No later one may read it
/// differently.
#[test]
fn a_checkpoint_of_the_first_format_resumes_its_variables_its_draws_and_its_batches() {
    let folder = Folder::new();
    let mut builder = GraphBuilder::new();
    let [total, _never_set] = ["total", "never_set"].map(|name| {
        builder
            .op("VariableV2")
            .name(name)
            .attr("dtype", DType::I32)
            .attr("shape", PartialShape::UNKNOWN)
            .finish()
    });
    let [zero, thousand] = [0, 1000].map(|value| builder.constant(value));
    builder.op("Assign").name("init").inputs([&total, &zero]).finish();
    let rows = builder.placeholder("x", DType::I32, PartialShape::UNKNOWN);
    let scalar = builder.constant([0; 0]);
    let draw =
        builder.op("RandomUniformInt").inputs([&scalar, &zero, &thousand]).attr("seed", 1).finish();
    let sum = builder.apply("Sum", &[&rows, &zero]);
    let term = builder.apply("Mul", &[&draw, &sum]);
    builder.op("AssignAdd").name("train").inputs([&total, &term]).finish();
    folder.write("graph.pb", builder);
    rondel_npy::write(folder.path("x.npy"), &Tensor::from([1, 2, 4, 8, 16, 32, 64, 128])).unwrap();

    let line =
        "run graph.pb --init init --feed x=x.npy --batch 2 --shuffle 5 --epochs 2 --fetch train";
    let stored = root().join("cli/tests/stored/1/checkpoint").display().to_string();
    let unbroken = folder.succeeds(line, "");
    let resumed = folder.command(&format!("{line} --restore GRAPH"), &stored).output().unwrap();
    assert!(
        String::from_utf8_lossy(&resumed.stderr).contains("resuming with step 4, up to step 8"),
        "{resumed:?}"
    );
    assert_eq!([&*unbroken, str::from_utf8(&resumed.stdout).unwrap()], ["train = 233991\n"; 2]);
}

#[test]
fn a_saved_model_that_is_saved_halfway_trains_to_the_same_bits() {
    let folder = Folder::new();
    let model = case("models/saved-module-training");
    let train = |options: &str| {
        folder.succeeds(
            &format!("run GRAPH/model --signature train --feed x=GRAPH/x.npy --feed y=GRAPH/y.npy {options}"),
            &model,
        )
    };
    train("--steps 7 --save saved/half");
    assert_eq!(train("--steps 13 --restore saved/half"), train("--steps 20"));
    assert_eq!(
        std::fs::read_dir(folder.path("saved")).unwrap().count(),
        2,
        "an index and a shard, and no scratch folder"
    );
}

#[test]
fn a_trace_has_a_lane_for_each_device_with_collectives_and_memory() {
    let folder = Folder::new();
    folder.succeeds(
        "run GRAPH --init init --target train --steps 2 --trace trace.json",
        &case("models/train-digits/graph.pb"),
    );
    let trace: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.path("trace.json")).unwrap()).unwrap();
    let has = |pid: u32, key: &str, value: &str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .any(|event| event["pid"] == pid && event[key] == value)
    };
    assert!([1, 2].into_iter().all(|pid| has(pid, "cat", "collective")
        && has(pid, "cat", "transfer")
        && has(pid, "name", "memory")));
}

#[test]
fn inspect_lists_all_unsupported_ops_and_the_partitions_of_the_rest() {
    let folder = Folder::new();
    let text = folder.succeeds("inspect GRAPH", &case("partition/prune-unknown-ops/graph.pb"));
    assert!(
        ["DecodeJpeg: 1 node", "ScalarSummary: 1 node", "FFT: 1 node"]
            .iter()
            .all(|line| text.contains(line)),
        "{text}"
    );
    let text = folder.succeeds("inspect GRAPH", &case("partition/one-edge/graph.pbtxt"));
    assert!(
        text.contains("x: float32[") && text.contains("CPU:0 -> CPU:1: x/_0 (float32)"),
        "{text}"
    );
    let drawing = folder.succeeds("inspect GRAPH --dot", &case("partition/one-edge/graph.pbtxt"));
    assert!(
        drawing.starts_with("digraph")
            && drawing.matches("subgraph").count() == 2
            && drawing.contains("color=red"),
        "{drawing}"
    );
    assert!(
        folder
            .succeeds("inspect GRAPH", &case("models/saved-module-training/model"))
            .contains("output loss: float32[]")
    );
}
