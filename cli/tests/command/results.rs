//! What `rondel run` reports of its fetches, and what it writes to `--out`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rondel_graph::GraphBuilder;
use rondel_tensor::{DType, PartialShape, Tensor};
use serde_json::json;

use crate::folder::{Folder, Running, assert_has, case};
use crate::graphs::{batch_folder, numbers, variable};

const BATCHES: &str = "run graph.pb --feed x=x.npy --batch 4 --shuffle 1";

/// Eight rows, and fetches whose shapes mislead when a batch has four.
fn misleading_folder() -> Folder {
    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::I64, PartialShape::new([None]));
    let weights = variable(&mut builder, "weights", DType::I64);
    let values = builder.constant(numbers(4));
    builder.op("Assign").name("init").inputs([&weights, &values]).finish();

    let first_axis = builder.constant([0]);
    builder.op("ReverseV2").name("reversed").inputs([&x, &first_axis]).finish();

    let column_shape = builder.constant([-1, 1]);
    let column = builder.apply("Reshape", &[&x, &column_shape]);
    builder.op("MatrixDiag").name("wrapped").input(&column).finish();

    let largest = builder.apply("Max", &[&x, &first_axis]);
    let depth = builder.op("Cast").input(&largest).attr("DstT", DType::I32).finish();
    let on = builder.constant(1);
    let off = builder.constant(0);
    builder.op("OneHot").name("ragged").inputs([&x, &depth, &on, &off]).finish();

    let folder = Folder::new();
    folder.write("graph.pb", builder);
    folder.write_array("x.npy", numbers(8));
    folder
}

#[test]
fn rows_are_joined_in_the_files_order() {
    let printed = batch_folder().succeeds(&format!("{BATCHES} --fetch double --epochs 2"), "");
    assert_eq!(printed, "double = int64[10] [0 2 4 6 8 10 12 14 16 18]\n");
}

#[test]
fn a_variable_as_long_as_a_batch_is_not_taken_for_rows() {
    let line = format!("{BATCHES} --init init --fetch weights");
    assert_eq!(misleading_folder().succeeds(&line, ""), "weights = int64[4] [0 1 2 3]\n");
}

#[test]
fn rows_of_varying_width_are_refused() {
    let error = misleading_folder().fails(&format!("{BATCHES} --fetch ragged"), "", 1);
    assert_has(&error, "cannot join 'ragged'");
    assert_has(&error, "--last ragged");
}

#[test]
fn where_the_graph_does_not_show_the_rows_an_option_says() {
    let folder = misleading_folder();
    for fetch in ["reversed", "wrapped"] {
        let error = folder.fails(&format!("{BATCHES} --fetch {fetch}"), "", 1);
        assert_has(&error, &format!("`--join {fetch}` if it has, or `--last {fetch}`"));
    }
    let joined = folder.succeeds(&format!("{BATCHES} --fetch wrapped --join wrapped"), "");
    assert_has(&joined, "wrapped = int64[8,1,1] [[[0]] [[1]] [[2]] ");
    let line = "run graph.pb --feed x=x.npy --batch 4 --fetch reversed --last reversed";
    assert_eq!(folder.succeeds(line, ""), "reversed = int64[4] [7 6 5 4]\n");
    let error = folder.fails(&format!("{BATCHES} --fetch wrapped --join wraped"), "", 1);
    assert_has(&error, "did you mean 'wrapped'?");
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_the_rows() {
    const ROWS: i64 = 4 << 20;
    let folder = batch_folder();
    let peak_kib = |rows: i64| {
        folder.write_array("x.npy", numbers(rows));
        let line = "run graph.pb --feed x=x.npy --batch 8192 --fetch double --out -";
        let mut run = Running::start(&mut folder.command(line, ""));
        // All steps are done, and the run waits for us to read on.
        run.await_line("double");
        run.status_field("VmHWM").parse::<i64>().unwrap()
    };
    let growth = (peak_kib(ROWS) - peak_kib(ROWS / 16)) * 1024;
    assert!(growth < ROWS, "{growth} bytes more");
}

#[test]
fn damage_anywhere_in_an_archive_is_found() {
    let folder = batch_folder();
    let path = folder.path("x.npz");
    rondel_npy::write_npz(&path, [("x", &numbers(1 << 20))]).unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[4 << 20] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    let error = folder.fails("run graph.pb --feed x=x.npz --batch 65536 --fetch double", "", 1);
    assert_has(&error, "DataLoss");
    assert_has(&error, "x.npz");
}

#[test]
fn a_file_is_what_its_name_says() {
    let folder = batch_folder();
    let doubled = Vec::from_iter((0..10i64).map(|number| 2 * number));
    let write = |out: &str| folder.succeeds(&format!("{BATCHES} --fetch double --out {out}"), "");
    let read = |name: &str| std::fs::read(folder.path(name)).unwrap();

    for (name, magic) in [("out.npy", &b"\x93NUMPY"[..]), ("out.npz", b"PK")] {
        write(name);
        assert!(read(name).starts_with(magic), "{name}");
        let array = rondel_npy::Array::open_preferring(folder.path(name), "double").unwrap();
        assert_eq!(array.read().unwrap(), Tensor::vector(&doubled));
    }
    write("out.json");
    let parsed: serde_json::Value = serde_json::from_slice(&read("out.json")).unwrap();
    assert_eq!(parsed, json!({ "double": doubled }));
    assert_eq!(write("-").into_bytes(), read("out.json"));
    assert!(!folder.path("-").exists());

    let error = folder.fails(&format!("{BATCHES} --fetch double --out out.txt"), "", 2);
    assert_has(&error, ".npz, .npy, .json, .jsonl and .csv");
    let error = folder.fails(&format!("{BATCHES} --fetch double --fetch x --out two.npy"), "", 1);
    assert_has(&error, "holds one array");
}

#[test]
fn no_value_is_altered_on_its_way_out() {
    let mut builder = GraphBuilder::new();
    for (name, value) in [
        ("padded", Tensor::string(b"ab\0\0")),
        ("binary", Tensor::string(b"\xff")),
        ("floats", Tensor::from([0.1f32, f32::NAN, f32::NEG_INFINITY])),
    ] {
        builder.op("Const").name(name).attr("dtype", value.dtype()).attr("value", value).finish();
    }
    let folder = Folder::new();
    folder.write("graph.pb", builder);

    let error = folder.fails("run graph.pb --fetch padded --out out.npz", "", 1);
    assert_has(&error, "write a .json file");
    assert!(!folder.path("out.npz").exists());
    let line = "run graph.pb --fetch padded --fetch binary --fetch floats --out -";
    let parsed: serde_json::Value = serde_json::from_str(&folder.succeeds(line, "")).unwrap();
    let expected = json!({
        "padded": "ab\0\0",
        "binary": { "b64": "/w==" },
        "floats": [0.1, "NaN", "-Infinity"],
    });
    assert_eq!(parsed, expected);
}

#[test]
fn a_reader_that_has_had_enough_is_no_failure() {
    let folder = batch_folder();
    for out in ["", " --out -"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = folder.command(&format!("{BATCHES} --fetch double{out}"), "");
        let output = command.stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn a_fetch_keeps_the_default_signature() {
    let folder = Folder::new();
    let model = case("models/saved-keras-mlp");
    let line = "run GRAPH/model --feed features=GRAPH/features.npy";
    let one = folder.succeeds(&format!("{line} --fetch logits"), &model);
    assert!(one.starts_with("logits = ") && one.lines().count() == 1, "{one}");
    assert_has(&folder.succeeds(line, &model), &one);
    let error = folder.fails(&format!("{line} --fetch logit"), &model, 1);
    assert_has(&error, "did you mean 'logits'?");
}

#[cfg(target_os = "linux")]
#[test]
fn paths_need_not_be_utf8() {
    let folder = batch_folder();
    let latin1 = |text: &str| {
        let bytes = Vec::from_iter(text.chars().map(|letter| letter as u8));
        OsStr::from_bytes(&bytes).to_owned()
    };
    for (from, to) in [("graph.pb", "é.pb"), ("x.npy", "é.npy")] {
        std::fs::rename(folder.path(from), folder.path(latin1(to))).unwrap();
    }
    let line = "é.pb --init init --feed x=é.npy --fetch update --out é.json --trace è.json";
    for (checkpoint, state) in [("--save é/é", 45), ("--restore é/é", 180)] {
        let words = line.split(' ').chain(checkpoint.split(' ')).map(latin1);
        let output = folder.command("run", "").args(words).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let written = std::fs::read_to_string(folder.path(latin1("é.json"))).unwrap();
        assert_has(&written, &format!("\"update\": {state}"));
    }
}
