//! Loading, saving and restoring SavedModels.
#![cfg(not(rondel_loom))]

use std::path::Path;

use rondel_formats::CheckpointWriter;
use rondel_graph::{Attr, GraphBuilder, Output};
use rondel_graph_mgr::{Client, Runtime, Session, StepOptions};
use rondel_tensor::{DType, PartialShape, Tensor};

fn variable(builder: &mut GraphBuilder, name: &str) -> Output {
    let node = builder.op("VarHandleOp").name(name).attr("dtype", DType::F32);
    node.attr("shape", PartialShape::UNKNOWN).finish()
}

fn read(builder: &mut GraphBuilder, variable: &str) -> Output {
    builder.op("ReadVariableOp").input(variable).attr("dtype", DType::F32).finish()
}

/// Writes a model as TensorFlow 1 would. Its saver covers `weight`, which is 2, but not `total`,
/// which its init op sets to 0. The signature adds `weight * x` to `total`, and returns that.
///
/// `extend` adds nodes, and returns those that the init op also runs.
fn write_model(folder: &Path, extend: impl FnOnce(&mut GraphBuilder) -> Vec<Output>) {
    let mut builder = GraphBuilder::new();
    let weight = variable(&mut builder, "weight");
    let total = variable(&mut builder, "total");
    let x = builder.placeholder("serving_default_x", DType::F32, []);
    let weight_value = read(&mut builder, &weight);
    let product = builder.apply("Mul", &[&weight_value, &x]);
    let added = builder.apply("AssignAddVariableOp", &[&total, &product]);
    let sum = builder.op("ReadVariableOp").name("sum").input(&total).after(added);
    sum.attr("dtype", DType::F32).finish();

    let prefix = builder.placeholder("prefix", DType::String, []);
    let names = builder.constant(Tensor::from_strings([1], vec![b"weight"[..].into()]).unwrap());
    let slices = builder.constant(Tensor::zeros(DType::String, [1]).unwrap());
    let entries = [&prefix, &names, &slices];
    builder.op("SaveV2").name("save").inputs(entries).input(&weight_value).finish();
    let dtypes = Attr::List(vec![DType::F32.into()]);
    let restored = builder.op("RestoreV2").inputs(entries).attr("dtypes", dtypes).finish();
    builder.op("AssignVariableOp").name("restore").inputs([&weight, &restored]).finish();

    let zero = builder.constant(0f32);
    let mut initialisers = vec![builder.apply("AssignVariableOp", &[&total, &zero])];
    initialisers.extend(extend(&mut builder));
    let controls = initialisers.iter().map(|node| format!("^{node}"));
    builder.op("NoOp").name("init").inputs(controls).finish();

    let graph = rondel_formats::print_graph(&builder.finish()).unwrap();
    let text = format!(
        r#"meta_graphs {{
          graph_def {{ {graph} }}
          saver_def {{ filename_tensor_name: "prefix:0" save_tensor_name: "save" restore_op_name: "restore" }}
          collection_def {{ key: "legacy_init_op" value {{ node_list {{ value: "init" }} }} }}
          signature_def {{ key: "serving_default" value {{
            inputs {{ key: "x" value {{ name: "serving_default_x:0" dtype: DT_FLOAT tensor_shape {{}} }} }}
            outputs {{ key: "total" value {{ name: "sum:0" dtype: DT_FLOAT tensor_shape {{}} }} }}
          }} }}
        }}"#
    );
    std::fs::write(folder.join("saved_model.pbtxt"), text).unwrap();
    let mut variables = CheckpointWriter::new();
    variables.add("weight", 2f32.into()).unwrap();
    variables.write(folder.join("variables/variables")).unwrap();
}

fn add(session: &Session, x: f32) -> f32 {
    session.call("serving_default", &[("x", x.into())]).unwrap()["total"].item().unwrap()
}

#[test]
fn a_variable_that_the_saver_leaves_out_is_saved_too() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path(), |_| Vec::new());
    let prefix = folder.path().join("trained");
    let first = Session::load(folder.path()).unwrap();
    assert_eq!(add(&first, 5.0), 10.0);
    first.save(&prefix).unwrap();

    let second = Session::load(folder.path()).unwrap();
    second.restore(&prefix).unwrap();
    assert_eq!(add(&second, 1.0), 12.0);
    // TensorFlow's own checkpoint lacks it, and so leaves it alone.
    second.restore(folder.path()).unwrap();
    assert_eq!(add(&second, 1.0), 14.0);
}

#[test]
fn an_unsupported_initialiser_stops_the_load_only_if_a_variable_depends_on_it() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path(), |builder| {
        let table = builder.op("FutureTable").finish();
        let alias = builder.apply("Identity", &[&table]);
        vec![builder.apply("FutureImport", &[&alias])]
    });
    assert_eq!(add(&Session::load(folder.path()).unwrap(), 1.0), 2.0);

    write_model(folder.path(), |builder| {
        let value = builder.op("FutureValue").finish();
        vec![builder.apply("AssignVariableOp", &["weight", &value])]
    });
    let error = Session::load(folder.path()).err().unwrap();
    assert!(error.message().contains("needs the op FutureValue"), "{error}");
}

#[test]
fn errors_name_the_inputs_of_a_signature_by_their_keys() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path(), |_| Vec::new());
    let session = Session::load(folder.path()).unwrap();
    let cases = [
        (vec![], "the signature 'serving_default' needs its input 'x', float32[], to be fed"),
        (vec![("x", 1i32.into())], "the feed 'x' holds int32, but the graph wants float32"),
        (vec![("x", [1f32].into())], "the feed 'x' is float32[1], but the graph wants float32[]"),
    ];
    for (inputs, expected) in cases {
        assert_eq!(session.call("serving_default", &inputs).unwrap_err().message(), expected);
    }
}

#[test]
fn a_model_of_links_reads_its_own_assets_and_no_other_file() {
    let cache = tempfile::tempdir().unwrap();
    let [blobs, model, assets] = ["blobs", "model", "model/assets"].map(|name| {
        std::fs::create_dir(cache.path().join(name)).unwrap();
        cache.path().join(name)
    });
    write_model(&model, |builder| {
        let path = builder.placeholder("path", DType::String, []);
        builder.op("ReadFile").name("contents").input(path).finish();
        Vec::new()
    });
    std::fs::rename(model.join("saved_model.pbtxt"), blobs.join("1")).unwrap();
    for file in ["blobs/2", "blobs/3", "secret"] {
        std::fs::write(cache.path().join(file), file).unwrap();
    }
    for (link, target) in [
        (model.join("saved_model.pbtxt"), "../blobs/1"),
        (assets.join("words"), "../../blobs/2"),
        (assets.join("escape"), "../../secret"),
    ] {
        std::os::unix::fs::symlink(target, link).unwrap();
    }

    let session = Session::load(&model).unwrap();
    let read = |path: &Path| {
        session.run(&[("path", Tensor::string(path.to_str().unwrap()))], &["contents"], &[])
    };
    assert_eq!(read(&assets.join("words")).unwrap(), [Tensor::string("blobs/2")]);
    for path in [assets.join("escape"), blobs.join("3")] {
        assert_eq!(read(&path).unwrap_err().code(), rondel_graph_mgr::Code::PermissionDenied);
    }
}

#[test]
fn an_initialiser_and_a_restore_hold_a_variable_only_once() {
    const BYTES: usize = 4 << 20;
    let mut builder = GraphBuilder::new();
    let large = variable(&mut builder, "large");
    let dims = builder.constant([BYTES as i64 / 4]);
    let one = builder.constant(1f32);
    let ones = builder.apply("Fill", &[&dims, &one]);
    builder.op("AssignVariableOp").name("init").inputs([&large, &ones]).finish();
    let client = Client::builder().memory_limit(BYTES * 3 / 2).build().unwrap();
    let session = Session::builder().runtime(Runtime::builder(client).build().unwrap());
    let session = session.optimize(false).build(builder.finish()).unwrap();

    let folder = tempfile::tempdir().unwrap();
    session.initialise(&["init"], &StepOptions::new()).unwrap();
    session.save(folder.path().join("model")).unwrap();
    session.restore(folder.path().join("model")).unwrap();
    assert_eq!(session.runtime().client().devices()[0].memory_stats().peak_bytes, BYTES);
}
