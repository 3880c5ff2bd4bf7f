use std::collections::BTreeMap;

use proptest::prelude::*;
use rondel_graph::Attrs;
use rondel_tensor::{DType, Tensor};

fn run(op: &str, attrs: Attrs, inputs: &[&Tensor]) -> Vec<Tensor> {
    let inputs = Vec::from_iter(inputs.iter().copied().cloned());
    rondel_ops::support::evaluate(crate::define, op, attrs, inputs).unwrap()
}

fn table(is_dense: bool) -> Tensor {
    let attrs = Attrs::new().with("key_dtype", DType::I64).with("value_dtype", DType::I32);
    if !is_dense {
        return run("MutableHashTableV2", attrs, &[]).remove(0);
    }
    let reserved = [-1i64, -2].map(Tensor::scalar);
    run("MutableDenseHashTableV2", attrs.with("initial_num_buckets", 4), &reserved.each_ref())
        .remove(0)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn a_table_and_its_restored_copy_behave_as_a_map(
        is_dense: bool,
        changes in prop::collection::vec((0..12i64, prop::option::weighted(0.7, 0..100i32)), 0..20),
    ) {
        let [original, copy] = [table(is_dense), table(is_dense)];
        let mut model = BTreeMap::new();
        for (key, value) in changes {
            match value {
                Some(value) => {
                    run(
                        "LookupTableInsertV2",
                        Attrs::new(),
                        &[&original, &key.into(), &value.into()],
                    );
                    model.insert(key, value)
                }
                None => {
                    run("LookupTableRemoveV2", Attrs::new(), &[&original, &key.into()]);
                    model.remove(&key)
                }
            };
        }
        let types = Attrs::new().with("Tkeys", DType::I64).with("Tvalues", DType::I32);
        let stored = run("LookupTableExportV2", types, &[&original]);
        run("LookupTableImportV2", Attrs::new(), &[&copy, &stored[0], &stored[1]]);
        let keys = Tensor::from(Vec::from_iter(0..12i64));
        let expected = Vec::from_iter((0..12).map(|key| *model.get(&key).unwrap_or(&-1)));
        let found = run("LookupTableFindV2", Attrs::new(), &[&copy, &keys, &(-1).into()]);
        prop_assert_eq!(found, [expected.into()]);
        prop_assert_eq!(
            run("LookupTableSizeV2", Attrs::new(), &[&copy]),
            [(model.len() as i64).into()]
        );
    }
}
