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
    let &[.., rows, columns] = x.dims() else { bail!(InvalidArgument, "{} holds no matrices", x.shape()) };
    // A negative count, which keeps the whole triangle, becomes a huge one.
    let lower = args::int(context.input(1), "num_lower")? as usize;
    let upper = args::int(context.input(2), "num_upper")? as usize;
    let mut output = zeros(context, x.dtype(), x.shape().clone())?;
    let mut mover = Mover::new(&mut output, x)?;
    for line in 0..x.len() / columns.max(1) {
        let row = line % rows;
        let (first, end) = (row.saturating_sub(lower).min(columns), (row + 1).saturating_add(upper).min(columns));
        mover.run(line * columns + first, line * columns + first, end - first);
    }
    Ok(output)
}
