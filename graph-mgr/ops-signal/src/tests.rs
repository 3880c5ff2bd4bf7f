use proptest::prelude::*;
use rondel_graph::Attrs;
use rondel_ops::support::prelude::Result;
use rondel_tensor::{DType, Tensor};

fn run(op: &str, attrs: Attrs, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    rondel_ops::support::evaluate(crate::define, op, attrs, inputs)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn the_inverse_transform_gives_the_signal_back(
        signal in prop::collection::vec(-1.0..1.0f64, 1..40),
    ) {
        let attrs = Attrs::new().with("Treal", DType::F64).with("Tcomplex", DType::C128);
        let len = Tensor::from([signal.len() as i32]);
        let spectrum = run("RFFT", attrs.clone(), &[signal.clone().into(), len.clone()])?.remove(0);
        let back = run("IRFFT", attrs, &[spectrum, len])?.remove(0);
        prop_assert!(
            back.as_slice::<f64>()?.iter().zip(signal).all(|(a, b)| (a - b).abs() < 1e-12)
        );
    }

    #[test]
    fn a_wav_file_keeps_its_samples_and_a_damaged_one_gives_no_panic(
        levels in prop::collection::vec(any::<i16>(), 0..9),
        (place, byte) in any::<(prop::sample::Index, u8)>(),
    ) {
        let samples = Vec::from_iter(levels.iter().map(|&level| f32::from(level) / 32768.0));
        let sound = [Tensor::from_slice([samples.len(), 1], &samples)?, 8000.into()];
        let file = run("EncodeWav", Attrs::new(), &sound)?;
        prop_assert_eq!(run("DecodeWav", Attrs::new(), &file)?, sound);

        let mut damaged = file[0].as_strings()?[0].to_vec();
        *place.get_mut(&mut damaged) = byte;
        if let Err(error) = run("DecodeWav", Attrs::new(), &[Tensor::string(damaged)]) {
            prop_assert!(error.to_string().starts_with("InvalidArgument"), "{error}");
        }
    }

    /// With a beam that holds every transcript, the search and the loss count the same paths.
    #[test]
    fn the_best_transcript_has_the_probability_that_its_loss_says(
        logits in prop::array::uniform12(-2.0..2.0f64),
    ) {
        let logits = Tensor::from_slice([4, 1, 3], &logits)?;
        let attrs =
            Attrs::new().with("beam_width", 100).with("top_paths", 1).with("merge_repeated", false);
        let best = run("CTCBeamSearchDecoder", attrs, &[logits.clone(), [4].into()])?;
        let labels = Vec::from_iter(best[1].as_slice::<i64>()?.iter().map(|&label| label as i32));
        let loss =
            run("CTCLoss", Attrs::new(), &[logits, best[0].clone(), labels.into(), [4].into()])?;
        prop_assert!((loss[0].item::<f64>()? + best[3].item::<f64>()?).abs() < 1e-9);
    }
}
