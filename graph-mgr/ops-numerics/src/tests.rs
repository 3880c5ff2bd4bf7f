use proptest::prelude::*;
use rondel_graph::Attrs;
use rondel_tensor::{DType, Tensor};

fn run(op: &str, attrs: Attrs, inputs: &[Tensor]) -> Tensor {
    rondel_ops::support::evaluate(crate::define, op, attrs, inputs).unwrap().remove(0)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn samples_have_the_mean_of_their_distribution(seed: [i64; 2], mean in 0.2..30.0f64) {
        const COUNT: i32 = 2000;
        for (op, parameters) in [
            ("StatelessRandomGammaV2", &[mean][..]),
            ("StatelessRandomPoisson", &[mean]),
            ("StatelessRandomBinomial", &[40.0, mean / 40.0]),
            ("StatelessParameterizedTruncatedNormal", &[mean, 0.3, mean - 0.1, mean + 0.1]),
        ] {
            let mut inputs = vec![[COUNT].into(), seed.into()];
            inputs.extend(parameters.iter().copied().map(Tensor::scalar));
            let samples = run(op, Attrs::new().with("dtype", DType::F64), &inputs);
            let observed = samples.as_slice::<f64>()?.iter().sum::<f64>() / f64::from(COUNT);
            // No variance here exceeds the mean.
            prop_assert!(
                (observed - mean).abs() < 7.0 * (mean / f64::from(COUNT)).sqrt(),
                "{op}: {observed}"
            );
        }
    }

    #[test]
    fn a_quantised_value_is_near_and_stays(x in -3.0..5.0f32, bits in 2..12i64) {
        let attrs = Attrs::new().with("min", -3.0f32).with("max", 5.0f32).with("num_bits", bits);
        let once = run("FakeQuantWithMinMaxArgs", attrs.clone(), &[x.into()]);
        prop_assert!((once.item::<f32>()? - x).abs() <= 4.001 / ((1 << bits) - 1) as f32);
        prop_assert_eq!(&run("FakeQuantWithMinMaxArgs", attrs, std::slice::from_ref(&once)), &once);
    }
}
