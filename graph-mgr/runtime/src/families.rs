//! The families of ops that are behind features.

use rondel_kernel::Registry;

/// A line for each family: its feature, and then its ops. The list of ops' test keeps it fresh.
const FAMILIES: &str = include_str!("families.txt");

/// Adds the families that are on, and advice that names the feature for the ops of the others.
pub fn define(ops: &mut Registry) {
    #[cfg(feature = "text")]
    rondel_ops_text::define(ops);
    #[cfg(feature = "tables")]
    rondel_ops_tables::define(ops);
    #[cfg(feature = "parsing")]
    rondel_ops_parsing::define(ops);
    #[cfg(feature = "sparse")]
    rondel_ops_sparse::define(ops);
    #[cfg(feature = "images")]
    rondel_ops_images::define(ops);
    #[cfg(feature = "signal")]
    rondel_ops_signal::define(ops);
    #[cfg(feature = "linalg")]
    rondel_ops_linalg::define(ops);
    #[cfg(feature = "numerics")]
    rondel_ops_numerics::define(ops);
    for (feature, names) in FAMILIES.lines().filter_map(|line| line.split_once(' ')) {
        let advice = format!("turn on the feature `{feature}` of rondel-graph-mgr, or `all-ops`");
        ops.add_advice(move |op| names.split(' ').any(|name| name == op), advice);
    }
}

#[cfg(test)]
mod tests {
    use rondel_graph::Signatures;

    use super::*;

    #[test]
    fn the_advice_for_an_op_names_its_feature() {
        let mut ops = rondel_ops::registry();
        define(&mut ops);
        for (op, feature) in [("ParseExampleV2", "`parsing`"), ("HashTableV2", "`tables`")] {
            assert!(ops.advice(op).contains(feature), "{op}{}", ops.advice(op));
        }
    }
}
