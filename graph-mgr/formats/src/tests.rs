use proptest::prelude::*;
use proptest::sample::Index;
use rondel_graph::Attr;
use rondel_status::Code;
use rondel_tensor::{DType, PartialShape};

use super::*;
use crate::schema::{attr_value, entry, graph_def, name_attr_list, node_def};

const GRAPH: &str = r#"
# Every kind of attribute.
node {
  name: "x" op: "Placeholder" device: "/cpu:0"
  attr { key: "shape" value { shape { } } }
}
node <
  name: 'c' "\x61t\u00e9"; op: "Const", input: ["^x"]
  attr { key: "value" value { tensor { dtype: DT_INT8 tensor_shape { dim { size: 3 } } int_val: [-1, 0x10] } } }
  attr { key: "floats" value { list { f: [1.5f, -inf, 1e-3] } } }
  attr { key: "f" value { func { name: "g" attr { key: "T" value { type: DT_FLOAT_REF } } } } }
  attr { key: "flag" value { b: True } }
>
library { function {
  signature {
    name: "g" input_arg { name: "a" type_attr: "T" } output_arg { name: "b" type: DT_BOOL } is_stateful: true
    attr { name: "T" type: "type" default_value { type: DT_HALF } }
  }
  node_def { name: "n" op: "Neg" input: "a" attr { key: "T" value { placeholder: "T" } } }
  ret { key: "b" value: "n:y:0" } control_ret { key: "n" value: "n" }
} }
versions { producer: 27 }
"#;

fn load(bytes: &[u8]) -> Result<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Model::load(&file)
}

fn constant(tensor: &str) -> String {
    format!(
        "node {{ name: 'c' op: 'Const' attr {{ key: 'value' value {{ tensor {{ {tensor} }} }} }} }}"
    )
}

#[test]
fn text_gives_the_values_that_it_spells() {
    let graph = parse_graph(GRAPH).unwrap();
    let node = &graph.nodes[1];
    assert_eq!((&*node.name, &node.inputs[..]), ("caté", &["^x".to_owned()][..]));
    assert_eq!(node.attrs.get::<Tensor>("value").unwrap(), Tensor::from([-1i8, 16, 16]));
    assert_eq!(node.attrs.get::<Vec<f32>>("floats").unwrap(), [1.5, f32::NEG_INFINITY, 1e-3]);
    let function = &graph.library["g"];
    assert_eq!(
        function.signature.to_string(),
        "stateful g(a: T) -> (b: bool) { T: type = float16 }"
    );
    assert_eq!((&*function.returns["b"], &*function.control_returns[0]), ("n:y:0", "n"));
}

#[test]
fn a_graph_loads_alike_however_it_was_saved() {
    let graph = parse_graph(GRAPH).unwrap();
    let utf16: Vec<u8> =
        format!("\u{feff}{GRAPH}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let unknown = GRAPH.replace("device:", "future { a: [1, -2] b { c: 'd' } } [x.y]: Z device:");
    let windows = format!("\u{feff}{}", GRAPH.replace('\n', "\r\n"));
    let binary = encode_graph(&graph).unwrap();
    let printed = print_graph(&graph).unwrap();
    for bytes in [binary, printed.into(), utf16, unknown.into(), windows.into()] {
        assert_eq!(load(&bytes).unwrap().graph, graph);
    }
}

#[test]
fn an_old_placeholder_with_an_empty_shape_takes_any() {
    let shape = |text: &str| {
        parse_graph(text).unwrap().nodes[0].attrs.get::<PartialShape>("shape").unwrap()
    };
    assert_eq!(shape(&GRAPH.replace("producer: 27", "producer: 21")), PartialShape::UNKNOWN);
    assert_eq!(shape(&GRAPH.replace("producer: 27", "producer: 22")), PartialShape::new([]));
}

#[test]
fn a_constant_of_a_foreign_type_fails_only_when_used() {
    let graph = parse_graph(constant("dtype: DT_FLOAT8_E5M2 float8_val: 'a'")).unwrap();
    let value = graph.nodes[0].attrs.raw("value");
    assert!(matches!(value, Some(Attr::Invalid(why)) if why.code() == Code::Unimplemented));
}

#[test]
fn declared_tensors_share_one_limit() {
    let large = constant("dtype: DT_FLOAT tensor_shape { dim { size: 200000000 } }");
    assert_eq!(parse_graph(&large).unwrap().nodes.len(), 1);
    assert_eq!(parse_graph(large.repeat(2)).unwrap_err().code(), Code::ResourceExhausted);
    let strings =
        constant("dtype: DT_STRING tensor_shape { dim { size: 9000000000000 } } string_val: 'a'");
    assert_eq!(parse_graph(strings).unwrap_err().code(), Code::ResourceExhausted);
}

#[test]
fn bad_files_are_named_for_what_they_are() {
    let binary = encode_graph(&parse_graph(GRAPH).unwrap()).unwrap();
    let meta = text::to_wire(
        format!("meta_info_def {{ tags: 'a' }} graph_def {{ {GRAPH} }}").as_bytes(),
        &schema::meta_graph::SCHEMA,
    );
    let mut nested = Vec::new();
    for _ in 0..200 {
        let mut out = wire::Writer::default();
        out.message(attr_value::FUNC, |out| {
            out.message(name_attr_list::ATTR, |out| out.bytes(entry::VALUE, nested));
        });
        nested = out.finish();
    }
    let mut deep = wire::Writer::default();
    deep.message(graph_def::NODE, |out| {
        out.message(node_def::ATTR, |out| out.bytes(entry::VALUE, nested));
    });
    let cases: [(&[u8], &str); 16] = [
        (b"", "empty"),
        (b"# Nothing.\n", "no nodes"),
        (&binary[..binary.len() / 2], "truncated"),
        (&binary[..9], "truncated"),
        (&GRAPH.as_bytes()[..100], "line 5, column"),
        (b"node { name: 'a' op: 3 }", "line 1, column 22: expected a quoted string"),
        (b"Dear reader,", "this is text, not a GraphDef"),
        (b"PK\x03\x04 config.json", ".keras"),
        (b"\x89HDF\r\n\x1a\n", ".h5"),
        (b"\x1c\0\0\0TFL3", ".tflite"),
        (b"\x08\x01\x12\x02tf\x3a\x00", "ONNX"),
        (&meta.unwrap(), "MetaGraph"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "web page"),
        (&b"a{".repeat(100_000), "limit of 100"),
        (&deep.finish(), "limit of 100"),
    ];
    for (bytes, expected) in cases {
        let error = load(bytes).unwrap_err();
        assert!(error.message().contains(expected), "{expected}: {error}");
    }
}

#[test]
fn a_saved_model_gives_its_signatures_assets_and_init_op() {
    let meta = |tag: &str, asset: &str| {
        format!(
            "meta_graphs {{
               meta_info_def {{ tags: '{tag}' }} graph_def {{ {GRAPH} }}
               signature_def {{ key: 'f' value {{ inputs {{ key: 'in' value {{ name: 'x:0' dtype: DT_INT32 }} }} }} }}
               collection_def {{ key: 'legacy_init_op' value {{ node_list {{ value: 'init:0' }} }} }}
               collection_def {{ key: 'saved_model_assets' value {{ any_list {{ value {{
                 [type.googleapis.com/tensorflow.AssetFileDef] {{ tensor_info {{ name: 'a:0' }} filename: '{asset}' }}
               }} }} }} }}
             }}"
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("saved_model.pbtxt");
    std::fs::write(&file, meta("train", "../../secret") + &meta("serve", "words.txt")).unwrap();
    for path in [folder.path(), &file] {
        let model = Model::load(path).unwrap();
        assert_eq!(
            (&model.tags[..], model.init_op.as_deref()),
            (&["serve".to_owned()][..], Some("init"))
        );
        assert_eq!(model.signatures["f"].inputs["in"].dtype, DType::I32);
        assert_eq!(model.assets[0].path, folder.path().join("assets/words.txt"));
    }
    assert_eq!(
        Model::load_with_tags(&folder, &["train"]).unwrap_err().code(),
        Code::PermissionDenied
    );
    let error = Model::load_with_tags(&folder, &["eval"]).unwrap_err();
    assert!(error.message().ends_with("those present have [train] and [serve]"), "{error}");
}

#[test]
fn a_signature_has_a_key_for_each_part_of_a_sparse_or_ragged_tensor() {
    let text = format!(
        "meta_graphs {{ graph_def {{ {GRAPH} }} signature_def {{ key: 'f' value {{
           inputs {{ key: 'x' value {{
             dtype: DT_FLOAT tensor_shape {{ dim {{ size: -1 }} dim {{ size: 9 }} }}
             coo_sparse {{
               values_tensor_name: 'v:0' indices_tensor_name: 'i:0' dense_shape_tensor_name: 's:0'
             }}
           }} }}
           outputs {{ key: 'y' value {{ composite_tensor {{
             type_spec {{ type_spec_class_name: 'RaggedTensorSpec' }}
             components {{ name: 'r:0' dtype: DT_STRING }}
             components {{ name: 'r:1' dtype: DT_INT64 }}
             components {{ name: 'r:2' dtype: DT_INT64 }}
           }} }} }}
         }} }} }}"
    );
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("saved_model.pbtxt"), text).unwrap();
    let signature = &Model::load(&folder).unwrap().signatures["f"];
    let parts = signature.inputs.iter().chain(&signature.outputs);
    let shown = parts.map(|(key, it)| format!("{key} {} {}{}", it.name, it.dtype, it.shape));
    assert_eq!(
        Vec::from_iter(shown),
        [
            "x.dense_shape s:0 int64[2]",
            "x.indices i:0 int64[?,2]",
            "x.values v:0 float32[?]",
            "y.row_splits r:1 int64[..]",
            "y.row_splits_1 r:2 int64[..]",
            "y.values r:0 string[..]"
        ]
    );
}

pub(crate) fn tensors() -> impl Strategy<Value = Tensor> {
    let dtypes = (1..24).map(DType::from_number).filter(|dtype| {
        dtype.is_float() || dtype.is_integer() || matches!(dtype, DType::Bool | DType::String)
    });
    let parts = (
        prop::sample::select(Vec::from_iter(dtypes)),
        prop::collection::vec(0..4usize, 0..3),
        any::<[u8; 72]>(),
    );
    parts.prop_map(|(dtype, dims, bytes)| {
        let count = dims.iter().product();
        match dtype.size() {
            Some(size) => Tensor::from_bytes(dtype, dims, &bytes[..count * size]),
            None => Tensor::from_strings(
                dims,
                (0..count).map(|at| bytes[..usize::from(bytes[at] % 9)].into()).collect(),
            ),
        }
        .unwrap()
    })
}

/// Overwrites a few bytes, and sometimes cuts the end off.
pub(crate) fn damage() -> impl Strategy<Value = Vec<(usize, Option<u8>)>> {
    prop::collection::vec((0..1usize << 20, prop::option::weighted(0.9, any::<u8>())), 1..4)
}

pub(crate) fn damaged(mut bytes: Vec<u8>, edits: &[(usize, Option<u8>)]) -> Vec<u8> {
    for &(at, byte) in edits {
        let at = at % bytes.len();
        match byte {
            Some(byte) => bytes[at] = byte,
            None => bytes.truncate(at + 1),
        }
    }
    bytes
}

proptest! {
    #[test]
    fn tensors_round_trip(tensor in tensors()) {
        prop_assert_eq!(decode_tensor(&encode_tensor(&tensor)?)?, tensor);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn misplaced_tokens_give_an_error_with_its_place_or_a_graph(moves in prop::collection::vec(any::<[Index; 2]>(), 1..4)) {
        let mut tokens = Vec::from_iter(GRAPH.split_inclusive([' ', '\n', '[', ']', '"', '\\']));
        let spare = [&tokens[..], &["", "-", "99999999999999999999 ", "1e999 ", "0x ", "\\U", "[", "'"]].concat();
        for [to, from] in moves {
            *to.get_mut(&mut tokens) = *from.get(&spare);
        }
        match text::to_wire(tokens.concat().as_bytes(), &graph_def::SCHEMA) {
            Err(error) => prop_assert!(error.message().starts_with("line "), "{}", error),
            Ok(bytes) => prop_assert!(decode_graph(&bytes).err().is_none_or(|error| error.code() != Code::Internal)),
        }
    }

    #[test]
    fn a_damaged_file_is_refused_or_is_a_graph_that_round_trips(edits in damage(), form in 0..4) {
        let saved = format!("meta_graphs {{ graph_def {{ {GRAPH} }} signature_def {{ key: 'f' }} }}");
        let clean = match form {
            0 => GRAPH.into(),
            1 => encode_graph(&parse_graph(GRAPH)?)?,
            2 => text::to_wire(saved.as_bytes(), &schema::saved_model::SCHEMA)?,
            _ => saved.into(),
        };
        let graph = sniff::identify(&damaged(clean, &edits)).and_then(|content| match content {
            sniff::Content::Graph(bytes) => decode_graph(&bytes),
            sniff::Content::SavedModel(bytes) => Ok(saved_model::decode(&bytes, "absent".as_ref(), &[])?.graph),
        });
        if let Ok(bytes) = graph.and_then(|graph| encode_graph(&graph)) {
            prop_assert_eq!(decode_graph(&bytes)?.nodes.len(), parse_graph(print_graph(&decode_graph(&bytes)?)?)?.nodes.len());
        }
    }
}
