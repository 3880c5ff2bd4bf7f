//! Mutable tables in checkpoints and on replicas, and the rows of deployed models.

use rondel_graph::{GraphDef, Output};
use rondel_graph_mgr::{Code, DType, GraphBuilder, Session, Tensor};
use rondel_tensor::PartialShape;
use rondel_tests::{assert_all, deployed};

const KINDS: [&str; 3] = ["MutableHashTable", "MutableHashTableV2", "MutableDenseHashTableV2"];

/// `found` has the value of each key, or -1. `insert` gives each its square, and `insert_sum` does
/// that for the sum of the keys.
fn squares(kind: &str) -> GraphDef {
    let mut builder = GraphBuilder::new();
    let reserved = [-1i64, -2].map(|key| builder.constant(key));
    let table =
        builder.op(kind).name("table").inputs(reserved.iter().filter(|_| kind.contains("Dense")));
    let table = table.attr("key_dtype", DType::I64).attr("value_dtype", DType::I64);
    let table = table.attr("initial_num_buckets", 8).finish();
    let op =
        |action| format!("LookupTable{action}{}", if kind.ends_with("V2") { "V2" } else { "" });

    let keys = builder.placeholder("keys", DType::I64, PartialShape::new([None]));
    let found =
        builder.op(&op("Find")).name("found").inputs([&table, &keys, &reserved[0]]).finish();
    let axis = builder.constant(0);
    let sum = builder.apply("Sum", &[&keys, &axis]);
    let mut insert = |name: &str, keys: &Output| {
        let values = builder.apply("Square", &[keys]);
        builder.op(&op("Insert")).name(name).inputs([&table, keys, &values]).after(&found).finish();
    };
    insert("insert", &keys);
    insert("insert_sum", &sum);
    builder.finish()
}

fn find(session: &Session, keys: &[i64], targets: &[&str]) -> Vec<i64> {
    let found = session.run(&[("keys", Tensor::vector(keys))], &["found"], targets).unwrap();
    found[0].to_vec().unwrap()
}

#[test]
fn a_plain_graph_keeps_its_tables_in_a_checkpoint() {
    for kind in KINDS {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("model");
        let [first, second] = [(); 2].map(|()| Session::builder().build(squares(kind)).unwrap());
        find(&first, &[2, 3], &["insert"]);
        first.save(&prefix).unwrap();
        find(&second, &[4], &["insert"]);
        second.restore(&prefix).unwrap();
        assert_eq!(find(&second, &[2, 3, 4], &[]), [4, 9, -1], "{kind}");
    }
}

#[test]
fn a_checkpoint_without_a_table_leaves_it_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let mut other = GraphBuilder::new();
    other.constant(0);
    Session::builder().build(other.finish()).unwrap().save(&prefix).unwrap();
    let session = Session::builder().build(squares(KINDS[1])).unwrap();
    find(&session, &[4], &["insert"]);
    session.restore(&prefix).unwrap();
    assert_eq!(find(&session, &[4], &[]), [16]);
}

#[test]
fn every_replica_finds_what_any_has_inserted() {
    for kind in KINDS {
        let session = Session::builder().replicas(3).build(squares(kind)).unwrap();
        assert_eq!(find(&session, &[1, 2, 3, 4], &["insert"]), [-1; 4], "{kind}");
        assert_eq!(find(&session, &[5], &["insert"]), [-1], "{kind}");
        assert_eq!(find(&session, &[4, 3, 2, 1, 5, 6], &[]), [16, 9, 4, 1, 25, -1], "{kind}");
    }
}

#[test]
fn replicas_refuse_an_insertion_that_is_not_by_rows() {
    let session = Session::builder().replicas(2).build(squares(KINDS[1])).unwrap();
    let error = session.run(&[("keys", [1i64, 2].into())], &[], &["insert_sum"]).unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().contains("would leave each replica with another table"), "{error}");
}

#[test]
fn replicas_join_the_rows_of_deployed_models() {
    let mut cases = deployed();
    let families =
        ["preprocessing/", "tabular/", "audio/", "-bytes", "session-", "feature-columns"];
    // These have feeds that are no rows, or pad to the longest row of whatever batch they get.
    let others = [
        "-signature",
        "string-cleanup",
        "ctc-transcript",
        "wav-keywords",
        "example-sparse",
        "example-ragged",
    ];
    let is_among = |name: &str, words: &[&str]| words.iter().any(|word| name.contains(word));
    cases.retain(|case| is_among(&case.name(), &families) && !is_among(&case.name(), &others));
    assert_all(&cases, |_| Session::builder().replicas(2));
}
