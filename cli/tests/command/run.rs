//! `rondel run` and `rondel inspect`, as a user calls them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rondel_graph::GraphBuilder;
use rondel_graph_mgr::Session;
use rondel_tensor::DType;

use crate::folder::{Folder, RONDEL, assert_has, case};

#[test]
fn the_digits_are_learnt_on_a_ring() {
    let line = "run GRAPH --cpus 2 --algorithm ring --init init --steps 300 --target train \
                --watch loss --fetch accuracy";
    let printed = Folder::new().succeeds(line, &case("models/train-digits/graph.pb"));
    let lines = Vec::from_iter(printed.lines());
    assert_eq!(lines.len(), 301);
    assert_has(lines[299], "step 300: loss = ");
    let accuracy: f32 = lines[300].strip_prefix("accuracy = ").unwrap().parse().unwrap();
    assert!(accuracy > 0.95);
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
    for (line, status, part) in [
        ("run GRAPH --fetch acuracy", 1, "did you mean 'accuracy'?"),
        ("run GRAPH --watch lost", 1, "did you mean 'loss'?"),
        ("run GRAPH --fetch loss --out no/where.npz", 1, "there is no folder no"),
        ("run GRAPH --fetch loss", 1, "FailedPrecondition"),
        ("run GRAPH", 2, "nothing to run"),
        ("run GRAPH --fetch loss --feed x", 2, "TENSOR=FILE"),
    ] {
        assert_has(&folder.fails(line, &digits, status), part);
    }
}

#[test]
fn a_step_that_nothing_can_wake_fails_at_once_and_says_what_it_awaited() {
    let digits = case("models/train-digits/graph.pb");
    let alone = "run GRAPH --init init --fetch loss";
    for line in [alone, &format!("launch -n 2 -- {RONDEL} {alone}")] {
        let error = Folder::new().fails(line, &digits, 1);
        for part in ["FailedPrecondition", "can never finish", "(CollectiveReduce", "of group"] {
            assert_has(&error, part);
        }
    }
}

#[test]
fn a_tensor_beyond_the_memory_limit_is_an_error() {
    let mut builder = GraphBuilder::new();
    let dims = builder.placeholder("dims", DType::I64, [1]);
    let one = builder.constant(1.0f32);
    builder.op("Fill").name("ones").inputs([dims, one]).finish();
    let folder = Folder::new();
    folder.write("graph.pb", builder);
    folder.write_array("large.npy", [1i64 << 20]);
    folder.write_array("huge.npy", [1i64 << 44]);

    folder.succeeds("run graph.pb --feed dims=large.npy --fetch ones", "");
    for options in ["dims=large.npy --memory 1MiB", "dims=huge.npy"] {
        let error = folder.fails(&format!("run graph.pb --fetch ones --feed {options}"), "", 1);
        assert_has(&error, "ResourceExhausted");
    }
}

#[test]
fn paths_need_not_be_utf8() {
    let folder = Folder::new();
    let model = folder.path(OsStr::from_bytes(b"mod\xe8le"));
    let prefix = folder.path(OsStr::from_bytes(b"sauv\xe9/model"));
    std::os::unix::fs::symlink(case("models/saved-module-training/model"), &model).unwrap();
    let session = Session::load(&model).unwrap();
    session.save(&prefix).unwrap();
    session.restore(&prefix).unwrap();

    let status = folder.command("inspect", "").arg(&model).output().unwrap().status;
    assert!(status.success());
}

#[test]
fn inspect_shows_signatures_first_and_fails_where_run_would() {
    let folder = Folder::new();
    let model = case("models/saved-module-training/model");
    let text = folder.succeeds("inspect GRAPH", &model);
    assert_eq!(text.lines().nth(2), Some("Signatures"));
    assert_has(
        &folder.fails("inspect GRAPH --signature trian", &model, 1),
        "did you mean 'train'?",
    );

    let graph = case("partition/prune-unknown-ops/graph.pb");
    let unsupported = folder.succeeds("inspect GRAPH", &graph);
    let (_, rest) = unsupported.split_once("ScalarSummary: 1 node, such as '").unwrap();
    let (node, _) = rest.split_once('\'').unwrap();
    let [inspected, ran] = ["inspect", "run"]
        .map(|command| folder.fails(&format!("{command} GRAPH --fetch {node}"), &graph, 1));
    assert_eq!(inspected, ran);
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
    assert_has(&text, "ScalarSummary: 1 node");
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
