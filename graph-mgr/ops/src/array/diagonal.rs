//! Making, reading and writing a diagonal of each matrix in a batch. The newer versions choose the diagonal in input `k`.

use crate::support::copy::{Layout, Mover, extract, filled, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    for (version, align) in [("", ""), ("V2", ""), ("V3", ", align: string = 'RIGHT_LEFT'")] {
        let mut define = |name, inputs, newer, output, compute: fn(&mut Context) -> Result<Tensor>| {
            let newer = if version.is_empty() { "" } else { newer };
            let signature = format!("Matrix{name}{version}({inputs}{newer}) -> ({output}: T) {{ T: type{align} }}");
            ops.define(&signature, move |_| single(compute));
        };
        define("Diag", "diagonal: T", ", k: int32, num_rows: int32, num_cols: int32, padding_value: T", "output", make);
        define("DiagPart", "input: T", ", k: int32, padding_value: T", "diagonal", |context| {
            let (layout, shape) = locate(context.input(0).dims(), offset(context, 1)?)?;
            extract(context, context.input(0), &layout, shape)
        });
        define("SetDiag", "input: T, diagonal: T", ", k: int32", "output", |context| {
            let offset = offset(context, 2)?;
            write(context.take_input(0), context.input(1), offset)
        });
    }
}

/// How far above the main diagonal the one in an input lies.
fn offset(context: &Context, input: usize) -> Result<i64> {
    if input >= context.input_count() {
        return Ok(0);
    }
    match args::ints(context.input(input), "k")?[..] {
        [k] => Ok(k),
        [low, high] if low == high => Ok(low),
        [low, high] if low < high => bail!(Unimplemented, "a band of several diagonals is not supported"),
        _ => bail!(InvalidArgument, "k must be a diagonal, or a lower and an upper one"),
    }
}

/// The row and the column at which a diagonal starts.
fn corner(offset: i64) -> [usize; 2] {
    [-offset, offset].map(|start| start.max(0) as usize)
}

/// Where a diagonal of each matrix lies, and the shape of them all.
fn locate(dims: &[usize], offset: i64) -> Result<(Layout, Shape)> {
    let ([batch @ .., rows, columns], [row, column]) = (dims, corner(offset)) else {
        bail!(InvalidArgument, "{} holds no matrices", Shape::from(dims));
    };
    let inside = offset == 0 || row < *rows && column < *columns;
    ensure!(inside, InvalidArgument, "the matrices of {} have no diagonal {offset}", Shape::from(dims));
    let mut layout = Layout { start: row * columns + column, ..Layout::dense(dims) };
    layout.strides.pop();
    layout.strides[batch.len()] += 1;
    Ok((layout, args::joined(&[batch, &[(rows - row).min(columns - column)]])?))
}

fn write(mut matrices: Tensor, diagonal: &Tensor, offset: i64) -> Result<Tensor> {
    let (layout, shape) = locate(matrices.dims(), offset)?;
    args::expect_shape(diagonal, "the diagonal", &shape)?;
    Mover::new(&mut matrices, diagonal)?.copy(&layout, &Layout::dense(&shape), &shape);
    Ok(matrices)
}

fn make(context: &mut Context) -> Result<Tensor> {
    let (diagonal, offset) = (context.input(0), offset(context, 1)?);
    let Some((len, batch)) = diagonal.dims().split_last() else { bail!(InvalidArgument, "a diagonal is not a scalar") };
    if context.input_count() == 1 {
        return write(zeros(context, diagonal.dtype(), args::joined(&[batch, &[*len; 2]])?)?, diagonal, 0);
    }
    // A negative size is the least that fits, and two of them make a square.
    let [rows, columns] = corner(offset).map(|start| start + len);
    let given = |input| args::int(context.input(input), "a size").map(|size| usize::try_from(size).ok());
    let sizes = match (given(2)?, given(3)?) {
        (None, None) => [rows.max(columns); 2],
        (height, width) => [height.unwrap_or(rows), width.unwrap_or(columns)],
    };
    let matrices = filled(context, args::joined(&[batch, &sizes])?, context.input(4))?;
    if *len == 0 && (sizes[0] == rows || sizes[1] == columns) {
        Ok(matrices)
    } else {
        write(matrices, diagonal, offset)
    }
}
