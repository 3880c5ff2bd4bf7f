//! `RaggedTensorToTensor`: padding and cutting a ragged tensor to a shape.

use rondel_ops::support::copy::{Layout, Mover, expand};
use rondel_ops::support::prelude::*;

/// The input at which the partitions start.
const PARTITIONS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Partition {
    RowCount,
    RowIds,
    Splits,
}

pub fn define(ops: &mut Registry) {
    ops.define(
        "RaggedTensorToTensor(shape: Tshape, values: T, default_value: T, \
         row_partition_tensors: num_row_partition_tensors*Tindex) -> (result: T) { T: type, \
         Tindex: type, Tshape: type, num_row_partition_tensors: int, \
         row_partition_types: list(string) }",
        |spec| {
            let parse = |name| match name {
                "FIRST_DIM_SIZE" => Ok(Partition::RowCount),
                "VALUE_ROWIDS" => Ok(Partition::RowIds),
                "ROW_SPLITS" => Ok(Partition::Splits),
                other => bail!(InvalidArgument, "rows cannot be partitioned by {other:?}"),
            };
            let names: Vec<&str> = spec.attr("row_partition_types")?;
            let partitions = names.into_iter().map(parse).collect::<Result<Vec<_>>>()?;
            let is_valid = partitions.len() + PARTITIONS == spec.node().input_types().len()
                && matches!(partitions[..], [Partition::RowCount, _, ..] | [Partition::Splits, ..])
                && !partitions[1..].contains(&Partition::RowCount);
            ensure!(is_valid, InvalidArgument, "row_partition_types does not describe the inputs");
            single(move |context| to_dense(context, &partitions))
        },
    );
}

/// For each item of a level, its row and its place there.
fn places(partition: Partition, tensor: &Tensor, rows: usize) -> Result<Vec<[usize; 2]>> {
    let numbers = Vec::from_iter(args::Ints::of(tensor)?.iter().map(|number| number as usize));
    ensure!(numbers.is_sorted(), InvalidArgument, "the partition {tensor:#} must rise");
    let mut places = Vec::new();
    if partition == Partition::RowIds {
        for run in numbers.chunk_by(usize::eq) {
            places.extend((0..run.len()).map(|at| [run[0], at]));
        }
    } else {
        for (row, bounds) in numbers.windows(2).enumerate() {
            places.extend((0..bounds[1] - bounds[0]).map(|at| [row, at]));
        }
    }
    let fits = places.last().is_none_or(|&[row, _]| row < rows);
    ensure!(fits, InvalidArgument, "the partition {tensor:#} has more than {rows} rows");
    Ok(places)
}

fn to_dense(context: &Context, partitions: &[Partition]) -> Result<Tensor> {
    let values = context.input(1);
    args::expect_rank(values, "the values", 1)?;
    let first = context.input(PARTITIONS);
    let skipped = usize::from(partitions[0] == Partition::RowCount);
    let rows = if skipped == 1 {
        args::size(first, "the row count")?
    } else {
        first.len().saturating_sub(1)
    };
    let mut levels = Vec::<Vec<[usize; 2]>>::new();
    let mut shape = Shape::from([rows]);
    for (index, &partition) in partitions.iter().enumerate().skip(skipped) {
        let tensor = context.input(PARTITIONS + index);
        if partition == Partition::Splits {
            let last = args::Ints::of(tensor)?.iter().last().unwrap_or(0);
            values::check_room(context, last as usize, size_of::<[usize; 2]>())?;
        }
        let level = places(partition, tensor, levels.last().map_or(rows, Vec::len))?;
        shape.push(level.iter().map(|&[_, at]| at + 1).max().unwrap_or(0));
        levels.push(level);
    }
    let items = levels.last().map_or(0, Vec::len);
    ensure!(
        items <= values.dims()[0],
        InvalidArgument,
        "the rows hold {items} values, but there are fewer"
    );
    let inner = &values.dims()[1..];
    let mut shape = args::joined(&[&shape, inner])?;
    if context.input(0).rank() > 0 {
        let wanted = args::per_axis(context.input(0), "the shape", shape.rank())?;
        for (size, wanted) in shape.iter_mut().zip(wanted) {
            *size = usize::try_from(wanted).unwrap_or(*size);
        }
    }

    let (outer, new_inner) = shape.split_at(levels.len() + 1);
    let default = expand(context, context.input(2), &new_inner.into())?;
    let mut dense = expand(context, &default, &shape)?;
    if dense.is_empty() {
        return Ok(dense);
    }
    // For each item of the current level, its position in the result, unless it is cut off.
    let mut positions = Vec::from_iter((0..rows.min(outer[0])).map(Some));
    for (level, &size) in levels.iter().zip(&outer[1..]) {
        let position = |&[row, at]: &[usize; 2]| {
            Some((*positions.get(row)?)? * size + at).filter(|_| at < size)
        };
        positions = level.iter().map(position).collect();
    }
    let kept = Vec::from_iter(inner.iter().zip(new_inner).map(|(a, b)| *a.min(b)));
    let [mut to, mut from] = [new_inner, inner].map(Layout::dense);
    let [to_width, from_width] = [new_inner, inner].map(|dims| dims.iter().product::<usize>());
    let mut mover = Mover::new(&mut dense, values)?;
    for (item, position) in positions.into_iter().enumerate() {
        let Some(position) = position else { continue };
        to.start = position * to_width;
        from.start = item * from_width;
        if inner == new_inner {
            mover.run(to.start, from.start, to_width);
        } else {
            mover.copy(&to, &from, &kept);
        }
    }
    Ok(dense)
}
