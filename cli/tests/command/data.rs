//! Feeds in the formats that people have, and results fed back.

use std::fs;

use rondel_graph::GraphBuilder;
use rondel_tensor::{DType, PartialShape, Tensor};

use crate::folder::{Folder, assert_has, case};
use crate::graphs::batch_folder;

/// `graph.pb` has the placeholders `text`, `size` and `file`, and `echo` repeats the last.
fn table_folder() -> Folder {
    let mut builder = GraphBuilder::new();
    builder.placeholder("text", DType::String, PartialShape::new([None]));
    builder.placeholder("size", DType::F32, PartialShape::new([None, Some(2)]));
    let file = builder.placeholder("file", DType::String, PartialShape::new([]));
    builder.op("Identity").name("echo").input(&file).finish();
    let folder = Folder::new();
    folder.write("graph.pb", builder);
    folder
}

fn write_numbers(folder: &Folder, name: &str, header: &str, count: i64) {
    let lines: String = (0..count).map(|number| format!("{number}\n")).collect();
    fs::write(folder.path(name), format!("{header}{lines}")).unwrap();
}

#[test]
fn every_format_gives_the_batches_of_an_array() {
    let folder = batch_folder();
    write_numbers(&folder, "x.csv", "x\n", 10);
    write_numbers(&folder, "x.txt", "", 10);
    write_numbers(&folder, "x.jsonl", "", 10);
    folder.write_array("narrow.npy", Vec::from_iter(0..10u8));
    let line =
        "run graph.pb --init init --batch 3 --shuffle 5 --epochs 2 --fetch update --fetch double";
    let run = |feed: &str| folder.succeeds(&format!("{line} --feed {feed}"), "");
    let expected = run("x=x.npy");
    for feed in ["x.csv", "x=x.txt", "x:0=x.jsonl", "x=narrow.npy", "x=[0,1,2,3,4,5,6,7,8,9]"] {
        assert_eq!(run(feed), expected, "{feed}");
    }
}

#[test]
fn a_run_resumes_from_the_same_rows_in_another_format() {
    let folder = batch_folder();
    write_numbers(&folder, "x.csv", "x\n", 10);
    let line = "run graph.pb --init init --batch 3 --shuffle 5 --epochs 2 --fetch update";
    let run = |options: &str| folder.succeeds(&format!("{line} {options}"), "");
    run("--feed x=x.npy --steps 3 --save state");
    assert_eq!(run("--feed x.csv --restore state"), run("--feed x.csv"));
}

#[test]
fn results_in_every_format_feed_all_inputs_again() {
    let folder = table_folder();
    let json = r#"{"text": ["=1+1", " a,\"b\"\n", {"b64": "/wA="}], "size": [[0.1, -2], [3, 4], [5, "NaN"]]}"#;
    fs::write(folder.path("in.json"), json).unwrap();
    let run = |options: &str| {
        folder.succeeds(&format!("run graph.pb --fetch text --fetch size --batch 2 {options}"), "")
    };
    let expected = run("--feed in.json --out csv:-");
    let rows =
        ["\"'=1+1\",0.1,-2.0", "\" a,\"\"b\"\"\n\",3.0,4.0", r#""{""b64"": ""/wA=""}",5.0,NaN"#];
    assert_eq!(expected, format!("text,size[0],size[1]\n{}\n", rows.join("\n")));
    for name in ["out.json", "out.jsonl", "out.csv"] {
        run(&format!("--feed in.json --out {name}"));
        assert_eq!(run(&format!("--feed {name} --out csv:-")), expected, "{name}");
    }

    let literal = r#"--feed {"text":["a=b"],"size":[1,2]}"#;
    run(&format!("{literal} --out out.npz"));
    assert_eq!(run("--feed out.npz --out jsonl:-"), "{\"text\": \"a=b\", \"size\": [1.0, 2.0]}\n");
}

#[test]
fn files_are_fed_as_bytes() {
    let folder = table_folder();
    fs::create_dir_all(folder.path("photos/cats")).unwrap();
    for (name, content) in [("b.jpg", "B"), ("a.jpg", "A"), ("cats/c.jpg", "C"), (".DS_Store", "?")]
    {
        fs::write(folder.path("photos").join(name), content).unwrap();
    }
    fs::write(folder.path("photos/.list"), "cats/c.jpg\r\na.jpg\r\n").unwrap();
    for (options, expected) in [
        ("text=photos --fetch text --batch 2", r#"text = string[3] ["A" "B" "C"]"#),
        ("text=files:photos/.list --fetch text", r#"text = string[2] ["C" "A"]"#),
        ("text=photos/b.jpg --fetch text", r#"text = string[1] ["B"]"#),
        ("file=photos/b.jpg --fetch echo", r#"echo = "B""#),
        ("file=photos --fetch echo --batch 1 --shuffle 1", r#"echo = string[3] ["A" "B" "C"]"#),
    ] {
        assert_eq!(folder.succeeds(&format!("run graph.pb --feed {options}"), "").trim(), expected);
    }
}

#[test]
fn an_error_names_the_feed_the_place_and_the_cure() {
    let folder = table_folder();
    fs::write(folder.path("a.csv"), "width,height\n1,2\n3,tall\n").unwrap();
    folder.write_array("a.npy", Tensor::from_slice([1, 2], &[1.0, 1e300f64]).unwrap());
    for (options, part) in [
        ("size=a.csv", r#"the feed 'size': a.csv: line 3, column "height""#),
        ("size=a.npy --batch 1", "1e300 does not fit float32"),
        ("sise=a.csv", "did you mean 'size'?"),
        ("a.csv", r#"there are: "width", "height""#),
        ("text=hello", "double quotes"),
        ("echo=a.csv", "declares no type"),
        (r#"size=[[1,2]] --feed text=["a","b"] --fetch text --out a.csv"#, "make no table"),
    ] {
        let error = folder.fails(&format!("run graph.pb --fetch size --feed {options}"), "", 1);
        assert_has(&error, part);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn replicas_in_two_processes_share_a_table_that_feeds_a_signature() {
    let folder = Folder::new();
    let model = case("models/saved-keras-mlp");
    let features = rondel_npy::read(format!("{model}/features.npy")).unwrap();
    let mut table = fs::File::create(folder.path("a.csv")).unwrap();
    rondel_records::write::csv(&mut table, &[("features", &features)]).unwrap();
    let line = "run GRAPH/model --replicas 2 --batch 3 --out csv:-";
    let expected = folder.succeeds(&format!("{line} --feed features=GRAPH/features.npy"), &model);
    assert_eq!(expected.lines().count(), features.dims()[0] + 1);
    let launch = format!("launch -n 2 -- {} {line} --feed a.csv", crate::folder::RONDEL);
    let launched = folder.succeeds(&launch.replace("csv:-", "out.csv"), &model);
    assert_eq!(fs::read_to_string(folder.path("out.csv")).unwrap(), expected, "{launched}");
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_a_table() {
    const ROWS: usize = 16 << 10;
    let folder = table_folder();
    let peak_kib = |rows: usize| {
        let row = format!("{}\n", "word ".repeat(100));
        fs::write(folder.path("a.csv"), format!("text\n{}", row.repeat(rows))).unwrap();
        let line = "run graph.pb --feed a.csv --batch 512 --steps 1 --fetch text --out -";
        let mut run = crate::folder::Running::start(&mut folder.command(line, ""));
        // The file has been read, and the run waits for us to read on.
        run.await_line("text");
        run.status_field("VmHWM").parse::<i64>().unwrap()
    };
    let growth_kib = peak_kib(ROWS) - peak_kib(ROWS / 16);
    assert!(growth_kib < 4 << 10, "{growth_kib} KiB more");
}
