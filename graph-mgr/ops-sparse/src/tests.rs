use proptest::prelude::*;
use rondel_graph::{Attr, Attrs};
use rondel_tensor::{DType, Tensor};

fn run(op: &str, attrs: Attrs, inputs: &[Tensor]) -> Vec<Tensor> {
    rondel_ops::support::evaluate(crate::define, op, attrs, inputs).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn the_forms_of_a_ragged_tensor_agree(
        rows in prop::collection::vec(prop::collection::vec(1..9i32, 0..4), 1..5),
    ) {
        let splits = Tensor::from(Vec::from_iter(
            (0..=rows.len()).map(|row| rows[..row].concat().len() as i64),
        ));
        let ragged = [splits, rows.concat().into()];
        let [splits, values] = ragged.clone();

        let attrs = Attrs::new().with("row_partition_types", Attr::List(vec!["ROW_SPLITS".into()]));
        let dense = run("RaggedTensorToTensor", attrs, &[(-1).into(), values, 0.into(), splits]);
        let mut sparse = run("RaggedTensorToSparse", Attrs::new(), &ragged);
        sparse.push(Tensor::zeros(DType::I32, dense[0].shape())?);
        prop_assert_eq!(run("SparseTensorDenseAdd", Attrs::new(), &sparse), dense);

        let serialised = run("SerializeManySparse", Attrs::new(), &sparse[..3]);
        prop_assert_eq!(
            &run("DeserializeSparse", Attrs::new().with("dtype", DType::I32), &serialised),
            &sparse[..3]
        );

        let encoded =
            run("RaggedTensorToVariant", Attrs::new().with("batched_input", true), &ragged);
        let attrs = Attrs::new().with("input_ragged_rank", 0).with("output_ragged_rank", 1);
        prop_assert_eq!(
            run("RaggedTensorFromVariant", attrs.with("Tvalues", DType::I32), &encoded),
            ragged
        );
    }
}

#[test]
fn segments_of_strings_keep_to_the_limit() {
    let data = Tensor::string("a").reshape([1]).unwrap();
    let inputs = [data, [0].into(), [0].into(), i32::MAX.into()];
    let op = "SparseSegmentSumWithNumSegments";
    let error = rondel_ops::support::evaluate(crate::define, op, Attrs::new(), inputs).unwrap_err();
    assert!(error.message().contains("limit of 67108864 strings"), "{error}");
}
