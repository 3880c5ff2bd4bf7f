use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use rondel_candle::{DataParallel, Group};

use crate::training::{Batch, Model};
use crate::{fail, succeed, values};

const CPU: &Device = &Device::Cpu;
const STEPS: usize = 40;

fn weights(model: &Model) -> Vec<f64> {
    model.variables.iter().flat_map(|(_, var)| values(var)).collect()
}

#[test]
fn ranks_match_one_process_on_the_joined_batch() -> Result<()> {
    let alone = Model::new(0)?;
    for step in 0..STEPS {
        alone.descend(&alone.loss(&Batch::training(step, 0, 1)?)?.backward()?)?;
    }
    assert!(alone.accuracy(&Batch::held_out()?)? > 0.8);

    for (size, bucket_bytes) in [(2, usize::MAX), (3, 1500)] {
        let trained = succeed(size, |group| {
            let rank = group.rank();
            let model = Model::new(group.rank() as u64)?;
            let mut variables = model.variables.clone();
            variables.rotate_left(rank);
            let mut parallel = DataParallel::with_bucket_bytes(group, variables, bucket_bytes)?;
            for step in 0..STEPS {
                let mut gradients = model.loss(&Batch::training(step, rank, size)?)?.backward()?;
                parallel.average_gradients(group, &mut gradients)?;
                model.descend(&gradients)?;
            }
            Ok(weights(&model))
        });
        assert!(
            trained.iter().all(|weights| *weights == trained[0]),
            "the ranks have drifted apart"
        );
        let errors = trained[0].iter().zip(weights(&alone)).map(|(a, b)| (a - b).abs());
        let largest = errors.max_by(f64::total_cmp).unwrap();
        assert!(largest < 1e-5, "{size} ranks differ from one by {largest}");
    }
    Ok(())
}

fn filled(value: usize, len: usize, dtype: DType) -> Result<Var> {
    Var::from_tensor(&Tensor::full(value as f64, len, CPU)?.to_dtype(dtype)?)
}

#[test]
fn buckets_hold_one_type_up_to_their_limit() {
    succeed(2, |group| {
        use DType::{BF16, F32, F64};
        let sizes = [
            ("a", 9, F32),
            ("b", 3, BF16),
            ("c", 9, F32),
            ("d", 9000, F32),
            ("e", 0, F64),
            ("f", 2, F32),
        ];
        let variables =
            sizes.map(|(name, len, dtype)| (name, filled(group.rank(), len, dtype).unwrap()));
        let mut parallel = DataParallel::with_bucket_bytes(group, variables.clone(), 80)?;
        assert!(variables.iter().all(|(_, var)| values(var).iter().all(|&value| value == 0.0)));

        let mut gradients = GradStore::default();
        for (index, (_, var)) in variables.iter().enumerate() {
            gradients.insert(
                var,
                filled(index + 2 * group.rank(), var.elem_count(), var.dtype())?.into_inner(),
            );
        }
        let before = group.recent_calls().len();
        parallel.average_gradients(group, &mut gradients)?;
        let calls: Vec<_> =
            group.recent_calls().split_off(before).into_iter().map(|record| record.call).collect();
        let buckets = ["bf16[4]", "f32[20]", "f32[9001]", "f32[3]", "f64[1]"];
        assert_eq!(calls, buckets.map(|bucket| format!("all_reduce({bucket}, Mean)")));
        for (index, (_, var)) in variables.iter().enumerate() {
            assert_eq!(
                values(gradients.get(var).unwrap()),
                vec![index as f64 + 1.0; var.elem_count()]
            );
        }

        variables[0].1.set(filled(5 + group.rank(), 9, F32)?.as_tensor())?;
        parallel.broadcast_weights(group, 1)?;
        assert_eq!(values(&variables[0].1), [6.0; 9]);
        Ok(())
    });
}

#[test]
fn a_gradient_that_some_ranks_lack_counts_as_zeros() {
    succeed(2, |group| {
        let [always, sometimes, never] =
            [1, 2, 3].map(|value| filled(value, 2, DType::F32).unwrap());
        let named = [("always", &always), ("sometimes", &sometimes), ("never", &never)];
        let mut parallel = DataParallel::new(group, named.map(|(name, var)| (name, var.clone())))?;
        let output =
            if group.rank() == 1 { always.mul(&sometimes)? } else { always.affine(4.0, 0.0)? };
        let mut gradients = output.sum_all()?.backward()?;
        parallel.average_gradients(group, &mut gradients)?;
        assert_eq!(
            named.map(|(_, var)| gradients.get(var).map(values)),
            [Some(vec![3.0; 2]), Some(vec![0.5; 2]), None]
        );
        Ok(())
    });
}

#[test]
fn models_that_differ_fail_on_every_rank_and_name_the_variable() {
    fn start(group: &mut Group, odd: &[(&str, [usize; 2])]) -> Result<DataParallel> {
        let shapes = if group.rank() == 2 { odd } else { &[("w", [2, 3])] };
        DataParallel::new(
            group,
            shapes.iter().map(|(name, dims)| (*name, Var::zeros(dims, DType::F32, CPU).unwrap())),
        )
    }
    fail(3, &[r#"rank 0 has "w" as f32[2, 3], but rank 2 has "w" as f32[3, 2]"#], |g| {
        start(g, &[("w", [3, 2])])
    });
    fail(3, &[r#"rank 2 has "v""#], |g| start(g, &[("v", [2, 3])]));
    fail(3, &["rank 2 has no more variables"], |g| start(g, &[]));
    fail(3, &[r#"two variables are named "w""#], |g| start(g, &[("w", [2, 3]); 2]));
}

#[test]
fn a_gradient_of_another_shape_fails_every_rank() {
    fail(2, &[r#"the gradient of "w" is f32[3]"#], |group| {
        let var = filled(0, 2, DType::F32)?;
        let mut gradients = GradStore::default();
        gradients.insert(&var, Tensor::zeros(2 + group.rank(), DType::F32, CPU)?);
        DataParallel::new(group, [("w", var)])?.average_gradients(group, &mut gradients)
    });
}
