//! Making, reading and writing diagonals of each matrix in a batch. The newer versions choose them
//! in input `k`.
//!
//! Outside its matrix, a band of diagonals is *packed*: a row for each, the uppermost first, padded
//! to the longest. A band of one has no axis for those rows.

use crate::support::copy::{Layout, Mover, filled, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    type Compute = fn(&mut Context, Band) -> Result<Tensor>;
    for (version, align) in [("", ""), ("V2", ""), ("V3", ", align: string = 'RIGHT_LEFT'")] {
        let mut define = |name, inputs: &str, newer, output, compute: Compute| {
            let (newer, k) = if version.is_empty() {
                ("", None)
            } else {
                (newer, Some(inputs.split(',').count()))
            };
            let signature = format!(
                "Matrix{name}{version}({inputs}{newer}) -> ({output}: T) {{ T: type{align} }}"
            );
            ops.define(&signature, move |spec| {
                let left =
                    alignment(if align.is_empty() { "LEFT_LEFT" } else { spec.attr("align")? })?;
                single(move |context| {
                    compute(context, Band::new(k.map(|k| context.input(k)), left)?)
                })
            });
        };
        define(
            "Diag",
            "diagonal: T",
            ", k: int32, num_rows: int32, num_cols: int32, padding_value: T",
            "output",
            make,
        );
        define("DiagPart", "input: T", ", k: int32, padding_value: T", "diagonal", read);
        define("SetDiag", "input: T, diagonal: T", ", k: int32", "output", |context, band| {
            let matrices = context.take_input(0);
            args::expect_shape(
                context.input(1),
                "the diagonal",
                &band.packed_shape(matrices.dims())?,
            )?;
            band.write(matrices, context.input(1))
        });
    }
}

/// Whether the diagonals above the main one, and those below it, are packed to the left.
fn alignment(align: &str) -> Result<[bool; 2]> {
    match align.split_once('_') {
        Some((above @ ("LEFT" | "RIGHT"), below @ ("LEFT" | "RIGHT"))) => {
            Ok([above, below].map(|side| side == "LEFT"))
        }
        _ => bail!(
            InvalidArgument,
            "align must be LEFT_LEFT, LEFT_RIGHT, RIGHT_LEFT or RIGHT_RIGHT, not {align:?}"
        ),
    }
}

/// The diagonals from `low` to `high` places above the main one.
#[derive(Clone, Copy)]
struct Band {
    low: i64,
    high: i64,
    left: [bool; 2],
}

impl Band {
    fn new(k: Option<&Tensor>, left: [bool; 2]) -> Result<Self> {
        match k.map(|k| args::ints(k, "k")).transpose()?.as_deref() {
            None => Ok(Self { low: 0, high: 0, left }),
            Some(&[k]) => Ok(Self { low: k, high: k, left }),
            Some(&[low, high]) if low <= high => Ok(Self { low, high, left }),
            Some(k) => bail!(
                InvalidArgument,
                "k must be a diagonal, or a lower and an upper one, but is {k:?}"
            ),
        }
    }

    /// The axis for its rows when it is packed, if it has one.
    fn rows(self) -> Option<usize> {
        (self.low < self.high).then(|| (self.high - self.low) as usize + 1)
    }

    /// The row and the column at which its longest diagonal starts.
    fn corner(self) -> [usize; 2] {
        [-self.high, self.low].map(|start| start.max(0) as usize)
    }

    /// The packed shape for matrices of `dims`, which must have all its diagonals.
    fn packed_shape(self, dims: &[usize]) -> Result<Shape> {
        let &[ref batch @ .., rows, columns] = dims else {
            bail!(InvalidArgument, "{} holds no matrices", Shape::from(dims));
        };
        for offset in [self.low, self.high] {
            let inside = offset == 0 || -(rows as i64) < offset && offset < columns as i64;
            ensure!(
                inside,
                InvalidArgument,
                "the matrices of {} have no diagonal {offset}",
                Shape::from(dims)
            );
        }
        let [row, column] = self.corner();
        args::joined(&[batch, self.rows().as_slice(), &[(rows - row).min(columns - column)]])
    }

    /// Visits each diagonal that the matrices have: where it lies in them, where it lies packed,
    /// and its shape.
    fn for_each(
        self,
        matrices: &[usize],
        packed: &[usize],
        mut visit: impl FnMut(&Layout, &Layout, &[usize]),
    ) {
        let (&[ref batch @ .., rows, columns], &[.., longest], false) =
            (matrices, packed, packed.contains(&0))
        else {
            return;
        };
        let count = batch.iter().product();
        let size = rows * columns;
        let lines = self.rows().unwrap_or(1);
        let layout = |start, strides: [usize; 2]| Layout {
            start,
            strides: strides.iter().map(|&it| it as _).collect(),
        };
        for (line, offset) in (self.low..=self.high).rev().enumerate() {
            let [row, column] = Self { low: offset, high: offset, ..self }.corner();
            let len = rows.saturating_sub(row).min(columns.saturating_sub(column));
            let padding = if self.left[usize::from(offset < 0)] { 0 } else { longest - len };
            let inside = layout(row * columns + column, [size, columns + 1]);
            visit(&inside, &layout(line * longest + padding, [lines * longest, 1]), &[count, len]);
        }
    }

    fn write(self, mut matrices: Tensor, packed: &Tensor) -> Result<Tensor> {
        let shape = matrices.shape().clone();
        let mut mover = Mover::new(&mut matrices, packed)?;
        self.for_each(&shape, packed.dims(), |inside, outside, dims| {
            mover.copy(inside, outside, dims);
        });
        Ok(matrices)
    }
}

/// A tensor full of the padding in an input, or of zeros in the version that has none.
fn background(context: &Context, shape: Shape, input: usize) -> Result<Tensor> {
    match context.inputs().nth(input) {
        Some(padding) => filled(context, shape, padding),
        None => zeros(context, context.input(0).dtype(), shape),
    }
}

fn read(context: &mut Context, band: Band) -> Result<Tensor> {
    let matrices = context.input(0);
    let shape = band.packed_shape(matrices.dims())?;
    let mut packed = background(context, shape.clone(), 2)?;
    let mut mover = Mover::new(&mut packed, matrices)?;
    band.for_each(matrices.dims(), &shape, |inside, outside, dims| {
        mover.copy(outside, inside, dims);
    });
    Ok(packed)
}

fn make(context: &mut Context, band: Band) -> Result<Tensor> {
    let packed = context.input(0);
    let Some((len, rest)) = packed.dims().split_last() else {
        bail!(InvalidArgument, "a diagonal is not a scalar")
    };
    let Some(batch) = rest.strip_suffix(band.rows().as_slice()) else {
        bail!(
            InvalidArgument,
            "{} lacks a row for each diagonal from {} to {}",
            packed.shape(),
            band.low,
            band.high
        );
    };
    // A size of -1 is the least that fits, and two of them make a square.
    let [rows, columns] = band.corner().map(|start| (start + len) as i64);
    let given =
        |input, what| context.inputs().nth(input).map_or(Ok(-1), |size| args::int(size, what));
    let sizes = match [given(2, "num_rows")?, given(3, "num_cols")?] {
        [-1, -1] => [rows.max(columns); 2],
        [-1, width] => [rows, width],
        [height, -1] => [height, columns],
        sizes => sizes,
    };
    let fits = (sizes[0] - rows).min(sizes[1] - columns) == 0;
    ensure!(
        fits,
        InvalidArgument,
        "diagonals of {len} need {rows} by {columns}, or more of one, but not {sizes:?}"
    );
    band.write(
        background(context, args::joined(&[batch, &Shape::from_signed(&sizes)?])?, 4)?,
        packed,
    )
}
