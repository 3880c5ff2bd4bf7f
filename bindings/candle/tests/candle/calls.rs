use candle_core::{DType, Device, Result, Tensor};
use rondel_candle::{
    ReduceOp, all_gather, all_reduce, all_to_all, broadcast, reduce, reduce_scatter,
};

use crate::{fail, succeed, values};

const CPU: &Device = &Device::Cpu;

/// Shaped 6 by 2: whole, at an offset, transposed, or with a stride of zero.
fn view(layout: usize, rank: usize, dtype: DType) -> Result<Tensor> {
    let all = Tensor::arange(rank as u32, rank as u32 + 24, CPU)?.to_dtype(dtype)?;
    match layout {
        0 => all.narrow(0, 0, 12)?.reshape((6, 2))?.force_contiguous(),
        1 => all.reshape((12, 2))?.narrow(0, 3, 6),
        2 => all.reshape((2, 12))?.narrow(1, 1, 6)?.t(),
        _ => all.narrow(0, 5, 2)?.broadcast_as((6, 2)),
    }
}

#[test]
fn every_call_agrees_with_candle_on_every_type_and_layout() {
    use DType::*;
    for size in [1, 2, 3] {
        succeed(size, |group| {
            let rank = group.rank();
            let root = size - 1;
            let rows = 6 / size;
            for (dtype, layout) in [U8, U32, I16, I32, I64, F16, BF16, F32, F64]
                .into_iter()
                .flat_map(|t| [0, 1, 2, 3].map(|l| (t, l)))
            {
                let everyone =
                    (0..size).map(|rank| view(layout, rank, F64)).collect::<Result<Vec<_>>>()?;
                let mine = view(layout, rank, dtype)?;
                let stacked = Tensor::stack(&everyone, 0)?;
                let sum = stacked.sum(0)?;
                for (got, expected) in [
                    (all_reduce(group, &mine, ReduceOp::Sum)?, &sum),
                    (all_reduce(group, &mine, ReduceOp::Max)?, &stacked.max(0)?),
                    (
                        reduce(group, &mine, ReduceOp::Sum, root)?,
                        if rank == root { &sum } else { &everyone[rank] },
                    ),
                    (broadcast(group, &mine, root)?, &everyone[root]),
                    (all_gather(group, &mine)?, &stacked),
                    (
                        reduce_scatter(group, &mine, ReduceOp::Sum)?,
                        &sum.narrow(0, rank * rows, rows)?,
                    ),
                    (
                        all_to_all(group, &mine)?,
                        &stacked.narrow(1, rank * rows, rows)?.reshape((6, 2))?,
                    ),
                    (mine, &everyone[rank]),
                ] {
                    assert_eq!(
                        (got.dtype(), got.dims(), values(&got)),
                        (dtype, expected.dims(), values(expected))
                    );
                }
            }
            Ok(())
        });
    }
}

#[test]
fn scalars_and_empty_tensors_work() {
    succeed(2, |group| {
        let gathered = all_gather(group, &Tensor::new(group.rank() as f32, CPU)?)?;
        assert_eq!(gathered.to_vec1::<f32>()?, [0.0, 1.0]);
        let empty = Tensor::ones((2, 3), DType::F32, CPU)?.narrow(0, 2, 0)?.narrow(1, 2, 1)?;
        assert_eq!(all_reduce(group, &empty, ReduceOp::Mean)?.dims(), [0, 1]);
        assert_eq!(all_gather(group, &empty)?.dims(), [2, 0, 1]);
        Ok(())
    });
}

#[test]
fn one_ranks_mistake_reaches_all() {
    let zeros = |len: usize, dtype| Tensor::zeros(len, dtype, CPU);
    fail(2, &["f32[2]", "f32[3]"], |group| {
        all_reduce(group, &zeros(2 + group.rank(), DType::F32)?, ReduceOp::Sum)
    });
    fail(2, &["F8E4M3 is not supported"], |group| {
        broadcast(group, &zeros(2, [DType::F32, DType::F8E4M3][group.rank()])?, 0)
    });
    fail(2, &["the shape [3]", "2 ranks"], |group| {
        all_to_all(group, &zeros(2 + group.rank(), DType::F32)?)
    });
    fail(2, &["the shape []"], |group| {
        reduce_scatter(group, &Tensor::new(1f32, CPU)?, ReduceOp::Sum)
    });
    fail(1, &["root 7"], |group| broadcast(group, &zeros(2, DType::F32)?, 7));
}
