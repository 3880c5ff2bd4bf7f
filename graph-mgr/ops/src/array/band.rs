//! Bands of matrices, of which attention masks are made.

use crate::support::copy::{Mover, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "MatrixBandPart(input: T, num_lower: Tindex, num_upper: Tindex) -> (band: T) { T: type, Tindex: type = int64 }",
        |_| single(band_part),
    );
}

fn band_part(context: &mut Context) -> Result<Tensor> {
    let x = context.input(0);
    let &[.., rows, columns] = x.dims() else {
        bail!(InvalidArgument, "{} holds no matrices", x.shape())
    };
    let count = |input, what, most: usize| {
        let count = args::int(context.input(input), what)?;
        ensure!(
            count <= most as i64,
            InvalidArgument,
            "{what} is {count}, which exceeds the shape {}",
            x.shape()
        );
        Ok(count as usize) // A negative count, which keeps the whole triangle, becomes a huge one.
    };
    let lower = count(1, "num_lower", rows)?;
    let upper = count(2, "num_upper", columns)?;
    let mut output = zeros(context, x.dtype(), x.shape().clone())?;
    let mut mover = Mover::new(&mut output, x)?;
    for line in 0..x.len() / columns.max(1) {
        let row = line % rows;
        let first = row.saturating_sub(lower).min(columns);
        let end = (row + 1).saturating_add(upper).min(columns);
        mover.run(line * columns + first, line * columns + first, end - first);
    }
    Ok(output)
}
