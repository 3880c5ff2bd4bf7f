use proptest::prelude::*;
use rondel_graph::Attrs;
use rondel_tensor::Tensor;

fn run<const N: usize>(op: &str, attrs: Attrs, inputs: [Tensor; N]) -> Vec<Tensor> {
    rondel_ops::support::evaluate(crate::define, op, attrs, inputs).unwrap()
}

fn vector(text: &str) -> Tensor {
    Tensor::string(text).reshape([1]).unwrap()
}

#[test]
fn patterns_are_read_as_re2_reads_them() {
    for (pattern, text, expected) in [
        (r"\w+", "naïve 4", "_ï_ _"),
        (r"[[\]&&]", "a[&]", "a___"),
        (r"\<\>|a{|\Q.*\E", "<> a{ .*", "_ _ _"),
        (r"\p{^L}|\101", "é1A", "é__"),
        ("", "né", "_n_é_"),
    ] {
        let attrs = Attrs::new().with("pattern", pattern).with("rewrite", "_");
        assert_eq!(
            run("StaticRegexReplace", attrs, [vector(text)]),
            [vector(expected)],
            "{pattern}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn joining_undoes_splitting(text in "[ab,é]{0,12}", separator in "[a,]{1,2}") {
        let tokens =
            run("StringSplitV2", Attrs::new(), [vector(&text), Tensor::string(&separator)]);
        let attrs = Attrs::new().with("separator", &*separator);
        prop_assert_eq!(
            run("ReduceJoin", attrs, [tokens[1].clone(), 0.into()]),
            [Tensor::string(text)]
        );
    }

    #[test]
    fn code_points_survive_each_encoding(
        text in "\\PC{0,8}",
        encoding in prop::sample::select(&["UTF-8", "UTF-16-BE", "UTF-32-BE"][..]),
    ) {
        let points = Tensor::from(Vec::from_iter(text.chars().map(|point| point as i32)));
        let splits = Tensor::from([0, points.len() as i64]);
        let attrs = Attrs::new().with("output_encoding", encoding);
        let encoded = run("UnicodeEncode", attrs, [points.clone(), splits.clone()]).remove(0);
        let attrs = Attrs::new().with("input_encoding", encoding);
        prop_assert_eq!(run("UnicodeDecode", attrs, [encoded]), [splits, points]);
    }
}
