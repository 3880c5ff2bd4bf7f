//! The files that are generated from the registry: `docs/ops.md`, and the list by which the runtime
//! names the feature of a missing op.

use std::collections::BTreeSet;
use std::path::Path;

use rondel_graph::{Signature, Signatures};
use rondel_graph_mgr::Runtime;
use rondel_kernel::Registry;
use rondel_ops::Define;

const INTRODUCTION: &str = include_str!("listing.md");

/// The title, the feature and the ops of each family that is not always there.
const OPTIONAL: [(&str, &str, Define); 8] = [
    ("Text and hashing", "text", rondel_ops_text::define),
    ("Lookup tables", "tables", rondel_ops_tables::define),
    ("Parsing", "parsing", rondel_ops_parsing::define),
    ("Sparse and ragged tensors", "sparse", rondel_ops_sparse::define),
    ("Images", "images", rondel_ops_images::define),
    ("Complex numbers and signals", "signal", rondel_ops_signal::define),
    ("Linear algebra", "linalg", rondel_ops_linalg::define),
    ("Quantisation, distributions and special functions", "numerics", rondel_ops_numerics::define),
];

/// The ops of all families.
pub fn every_op() -> Registry {
    let mut ops = rondel_ops::registry();
    for (_, _, define) in OPTIONAL {
        define(&mut ops);
    }
    ops
}

/// The signatures that a family adds to `ops`.
fn added(ops: &mut Registry, define: Define) -> Vec<Signature> {
    let before = BTreeSet::from_iter(ops.signatures().iter().map(ToString::to_string));
    define(ops);
    let is_new = |signature: &&Signature| !before.contains(&signature.to_string());
    ops.signatures().into_iter().filter(is_new).cloned().collect()
}

fn section(title: &str, remark: &str, signatures: &[Signature]) -> String {
    let line = |it: &Signature| it.to_string().replace('\n', "\\n").replace('\t', "\\t") + "\n";
    let lines = String::from_iter(signatures.iter().map(line));
    format!("\n## {title} ({})\n\n{remark}```text\n{lines}```\n", signatures.len())
}

fn assert_fresh(file: &str, text: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file);
    if std::env::var_os("RONDEL_UPDATE").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    let is_fresh = std::fs::read_to_string(path).unwrap().lines().eq(text.lines());
    assert!(is_fresh, "{file} is stale: run this test with RONDEL_UPDATE=1");
}

#[test]
fn the_lists_of_ops_are_fresh() {
    let mut ops = Registry::new();
    let mut page = INTRODUCTION.to_owned();
    let mut features = String::new();
    let mut listed = 0;
    for (title, define) in rondel_ops::FAMILIES {
        let signatures = added(&mut ops, define);
        page += &section(title, "", &signatures);
        listed += signatures.len();
    }
    for (title, feature, define) in OPTIONAL {
        let signatures = added(&mut ops, define);
        page += &section(title, &format!("The feature is `{feature}`.\n\n"), &signatures);
        let names = Vec::from_iter(signatures.iter().map(|signature| &*signature.name));
        features += &format!("{feature} {}\n", names.join(" "));
        listed += signatures.len();
    }
    assert_eq!(listed, ops.signatures().len(), "two families define one op");
    assert_fresh("docs/ops.md", &page);
    assert_fresh("graph-mgr/runtime/src/families.txt", &features);
}

#[test]
fn the_runtime_has_every_listed_op() {
    let runtime = Runtime::with_cpus(1).unwrap();
    for signature in every_op().signatures() {
        assert!(runtime.ops().signature(&signature.name).is_some(), "{}", signature.name);
    }
}
