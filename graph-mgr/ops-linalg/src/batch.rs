//! Running a routine on each matrix of a batch.

use nalgebra::{ComplexField, DMatrix};
use num_complex::Complex64;
use rondel_ops::support::copy::expand;
use rondel_ops::support::prelude::*;

/// `f64` or `Complex64`.
pub trait Scalar: ComplexField<RealField = f64> + Copy {
    fn from_parts(parts: [f64; 2]) -> Self;

    fn widen(self) -> Complex64 {
        Complex64::new(self.real(), self.imaginary())
    }
}

impl Scalar for f64 {
    fn from_parts([real, _]: [f64; 2]) -> Self {
        real
    }
}

impl Scalar for Complex64 {
    fn from_parts([real, imaginary]: [f64; 2]) -> Self {
        Self::new(real, imaginary)
    }
}

/// The rows and the columns of a matrix.
pub type Size = [usize; 2];

/// The outputs for one matrix, each in row-major order.
#[derive(Default)]
pub struct Results(Vec<Vec<[f64; 2]>>);

impl Results {
    pub fn list<T: Scalar>(mut self, values: impl IntoIterator<Item = T>) -> Self {
        self.0.push(values.into_iter().map(|it| [it.real(), it.imaginary()]).collect());
        self
    }

    pub fn matrix<T: Scalar>(self, matrix: &DMatrix<T>) -> Self {
        self.list(matrix.transpose().iter().copied())
    }
}

pub trait Routine: Send + Sync + 'static {
    /// How many of the inputs are matrices.
    const MATRICES: usize = 1;
    /// Whether their batches broadcast.
    const BROADCASTS: bool = false;

    /// The shape of each output for one matrix. `None` stands for an output that is not wanted.
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>>;

    /// No matrix is empty.
    fn run<T: Scalar>(&self, context: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results>;

    /// What fills each output if a matrix is empty.
    fn if_empty(&self, _output: usize) -> f64 {
        0.0
    }
}

pub fn square([rows, columns]: Size) -> Result<usize> {
    ensure!(rows == columns, InvalidArgument, "the matrix must be square, not [{rows},{columns}]");
    Ok(rows)
}

pub fn batched<R: Routine>(spec: &KernelSpec, routine: R) -> Made {
    let types = spec.node().output_types().to_vec();
    match spec.node().input_types()[0] {
        dtype if dtype.is_float() => {
            several(move |context| run::<f64, R>(context, &routine, &types))
        }
        dtype if dtype.is_complex() => {
            several(move |context| run::<Complex64, R>(context, &routine, &types))
        }
        other => Err(spec.unsupported(other)),
    }
}

fn run<T: Scalar, R: Routine>(
    context: &Context,
    routine: &R,
    types: &[DType],
) -> Result<Vec<Tensor>> {
    let (batch, inputs) = align(context, R::MATRICES, R::BROADCASTS)?;
    let sizes = Vec::from_iter(inputs.iter().map(|input| input.0));
    let shapes = routine.shapes(&sizes)?;
    let whole = |shape: &Option<Shape>| {
        shape.as_ref().map_or(Ok([0].into()), |it| args::joined(&[&batch, it]))
    };
    let shapes = shapes.iter().map(whole).collect::<Result<Vec<Shape>>>()?;
    let mut outputs = Vec::new();
    for (output, shape) in shapes.iter().enumerate() {
        outputs.push(values::zeros::<[f64; 2]>(context, shape)?);
        outputs[output].fill([routine.if_empty(output), 0.0]);
    }
    let is_empty = inputs.iter().any(|(_, values)| values.is_empty());
    for index in 0..if is_empty { 0 } else { batch.elements() } {
        let matrix = |([rows, columns], values): &(Size, Vec<[f64; 2]>)| {
            let values = values[index * rows * columns..].iter().copied().map(T::from_parts);
            DMatrix::from_row_iterator(*rows, *columns, values)
        };
        let Results(results) = routine.run(context, inputs.iter().map(matrix).collect())?;
        for (output, result) in
            outputs.iter_mut().zip(results).filter(|(output, _)| !output.is_empty())
        {
            output[index * result.len()..][..result.len()].copy_from_slice(&result);
        }
    }
    let tensor = |((values, shape), &dtype): ((Vec<_>, Shape), &DType)| {
        values::complex_tensor(context, dtype, shape, &values)
    };
    outputs.into_iter().zip(shapes).zip(types).map(tensor).collect()
}

type Input = (Size, Vec<[f64; 2]>);

/// The shape of the batch, and each input's matrices in it.
fn align(context: &Context, count: usize, broadcasts: bool) -> Result<(Shape, Vec<Input>)> {
    let mut batch = None::<Shape>;
    for input in context.inputs().take(count) {
        args::expect_rank(input, "a matrix", 2)?;
        let own = Shape::from(&input.dims()[..input.rank() - 2]);
        let so_far = batch.unwrap_or_else(|| own.clone());
        ensure!(
            broadcasts || so_far == own,
            InvalidArgument,
            "the batches {so_far} and {own} differ"
        );
        batch = Some(args::broadcast(&so_far, &own)?);
    }
    let batch = batch.unwrap_or(Shape::SCALAR);
    let read = |input: &Tensor| {
        let size = [2, 1].map(|back| input.dims()[input.rank() - back]);
        let whole = expand(context, input, &args::joined(&[&batch, &size])?)?;
        Ok((size, values::read_complex(context, &whole)?))
    };
    let inputs = context.inputs().take(count).map(read).collect::<Result<_>>()?;
    Ok((batch, inputs))
}
