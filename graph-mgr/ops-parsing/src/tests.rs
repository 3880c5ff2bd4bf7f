use proptest::prelude::*;
use rondel_graph::{Attr, Attrs};
use rondel_ops::support::evaluate;
use rondel_tensor::{DType, Tensor};
use serde_json::json;

fn strings<S: AsRef<[u8]>>(items: &[S]) -> Tensor {
    Tensor::from_strings([items.len()], items.iter().map(|it| it.as_ref().into()).collect())
        .unwrap()
}

/// The values and the row splits of the feature `ids`.
fn parse_ids(examples: Tensor) -> rondel_ops::support::prelude::Result<Vec<Tensor>> {
    let none = Attr::List(Vec::new());
    let int64 = Attr::List(vec![DType::I64.into()]);
    let attrs = Attrs::new().with("num_sparse", 0).with("ragged_value_types", int64.clone());
    let attrs = attrs.with("ragged_split_types", int64).with("Tdense", none.clone());
    let attrs = attrs.with("sparse_types", none.clone()).with("dense_shapes", none);
    let no_keys = strings::<&str>(&[]);
    let inputs = [examples, no_keys.clone(), no_keys.clone(), no_keys, strings(&["ids"])];
    evaluate(crate::define, "ParseExampleV2", attrs, inputs)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn examples_give_their_values_and_damaged_ones_no_panic(
        rows in prop::collection::vec(prop::collection::vec(any::<i64>(), 0..4), 1..4),
        (place, byte) in any::<(prop::sample::Index, u8)>(),
    ) {
        let json = |ids| {
            json!({"features": {"feature": {"ids": {"int64List": {"value": ids}}}}}).to_string()
        };
        let texts = strings(&Vec::from_iter(rows.iter().map(json)));
        let examples =
            evaluate(crate::define, "DecodeJSONExample", Attrs::new(), [texts])?.remove(0);
        let splits = (0..=rows.len()).map(|row| rows[..row].concat().len() as i64);
        prop_assert_eq!(
            parse_ids(examples.clone())?,
            [rows.concat().into(), Vec::from_iter(splits).into()]
        );

        let mut damaged = examples.as_strings()?[0].to_vec();
        *place.get_mut(&mut damaged) = byte;
        if let Err(error) = parse_ids(strings(&[damaged])) {
            prop_assert!(error.to_string().starts_with("InvalidArgument"), "{error}");
        }
    }

    #[test]
    fn quoted_fields_come_back(fields in prop::collection::vec("[a,\"\n]{1,5}", 1..4)) {
        let quoted = Vec::from_iter(
            fields.iter().map(|field| format!("\"{}\"", field.replace('"', "\"\""))),
        );
        let mut inputs = vec![Tensor::string(quoted.join(","))];
        inputs.extend(fields.iter().map(|_| strings::<&str>(&[])));
        let decoded = evaluate(crate::define, "DecodeCSV", Attrs::new(), inputs)?;
        prop_assert_eq!(decoded, Vec::from_iter(fields.iter().map(Tensor::string)));
    }
}
