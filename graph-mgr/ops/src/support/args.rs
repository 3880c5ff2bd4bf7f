//! Reading and checking the inputs that steer an op: axes, shapes and indices.

use rondel_kernel::Context;
use rondel_status::{Result, ensure, status};
use rondel_tensor::{DType, Element, Shape, Tensor};
use smallvec::SmallVec;

/// A list that is mostly short.
pub type List<T> = SmallVec<[T; 8]>;

/// The elements of a tensor of any integer type. The usual types are borrowed.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Ints<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
    Converted(Vec<i64>),
}

impl<'a> Ints<'a> {
    /// It fails on any other type.
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        match tensor.dtype() {
            DType::I32 => tensor.as_slice().map(Self::Narrow),
            DType::I64 => tensor.as_slice().map(Self::Wide),
            _ => convert(tensor).map(Self::Converted),
        }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Narrow(values) => values.len(),
            Self::Wide(values) => values.len(),
            Self::Converted(values) => values.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One element.
    #[inline]
    pub fn get(&self, at: usize) -> i64 {
        match self {
            Self::Narrow(values) => values[at].into(),
            Self::Wide(values) => values[at],
            Self::Converted(values) => values[at],
        }
    }

    /// All elements.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = i64> + Clone {
        (0..self.len()).map(|at| self.get(at))
    }

    /// Element `at` as a position below `size`.
    #[inline]
    pub fn index(&self, at: usize, size: usize) -> Result<usize> {
        let index = self.get(at);
        ensure!(
            (index as u64) < size as u64,
            InvalidArgument,
            "indices[{at}] = {index} is not in [0, {size})"
        );
        Ok(index as usize)
    }
}

#[cold]
fn convert(tensor: &Tensor) -> Result<Vec<i64>> {
    let dtype = tensor.dtype();
    ensure!(
        dtype.is_integer(),
        InvalidArgument,
        "expected integers, but got {dtype}{}",
        tensor.shape()
    );
    Ok(match dtype {
        DType::I8 => tensor.as_slice::<i8>()?.iter().map(|&value| value.into()).collect(),
        DType::I16 => tensor.as_slice::<i16>()?.iter().map(|&value| value.into()).collect(),
        DType::U8 => tensor.as_slice::<u8>()?.iter().map(|&value| value.into()).collect(),
        DType::U16 => tensor.as_slice::<u16>()?.iter().map(|&value| value.into()).collect(),
        DType::U32 => tensor.as_slice::<u32>()?.iter().map(|&value| value.into()).collect(),
        _ => tensor.as_slice::<u64>()?.iter().map(|&value| value as i64).collect(),
    })
}

/// One integer. Old graphs give it as a vector of one.
pub fn int(tensor: &Tensor, what: &str) -> Result<i64> {
    ensure!(
        tensor.len() == 1,
        InvalidArgument,
        "{what} must be a scalar, but has the shape {}",
        tensor.shape()
    );
    Ok(Ints::of(tensor)?.get(0))
}

/// One integer that is not negative.
pub fn size(tensor: &Tensor, what: &str) -> Result<usize> {
    let value = int(tensor, what)?;
    usize::try_from(value)
        .map_err(|_| status!(InvalidArgument, "{what} must not be negative, but is {value}"))
}

/// A vector of integers, or a scalar as a vector of one.
pub fn ints(tensor: &Tensor, what: &str) -> Result<List<i64>> {
    ensure!(
        tensor.rank() <= 1,
        InvalidArgument,
        "{what} must be a vector, but has the shape {}",
        tensor.shape()
    );
    Ok(Ints::of(tensor)?.iter().collect())
}

/// For each of `rank` axes, whether `axes` names it. None may be named twice.
pub fn axis_set(axes: impl Iterator<Item = i64>, rank: usize) -> Result<List<bool>> {
    let mut named = List::from_elem(false, rank);
    for given in axes {
        let axis = axis(given, rank)?;
        ensure!(
            !std::mem::replace(&mut named[axis], true),
            InvalidArgument,
            "the axis {axis} is given twice"
        );
    }
    Ok(named)
}

/// A vector with an integer for each of `count` axes.
pub fn per_axis(tensor: &Tensor, what: &str, count: usize) -> Result<List<i64>> {
    let values = ints(tensor, what)?;
    ensure!(
        values.len() == count,
        InvalidArgument,
        "{what} must have {count} elements, but has {}",
        values.len()
    );
    Ok(values)
}

/// The amounts before and after each of `count` axes.
pub fn margins(tensor: &Tensor, what: &str, count: usize) -> Result<List<[usize; 2]>> {
    expect_shape(tensor, what, &[count, 2])?;
    let values = Ints::of(tensor)?;
    let valid = values.iter().all(|value| (0..=Shape::MAX_ELEMENTS as i64).contains(&value));
    ensure!(valid, InvalidArgument, "{what} must be sizes, but are {tensor:#}");
    Ok((0..count)
        .map(|axis| [values.get(2 * axis) as usize, values.get(2 * axis + 1) as usize])
        .collect())
}

/// A vector of sizes.
pub fn shape(tensor: &Tensor) -> Result<Shape> {
    Shape::from_signed(&ints(tensor, "a shape")?)
}

/// An axis, counted from the end if it is negative.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!(
        (-count..count).contains(&axis),
        InvalidArgument,
        "the axis {axis} is not in [-{rank}, {rank})"
    );
    Ok(if axis < 0 { axis + count } else { axis } as usize)
}

/// The dimensions of a tensor that must have `N`.
pub fn dims<const N: usize>(tensor: &Tensor, what: &str) -> Result<[usize; N]> {
    let wrong = |_| {
        status!(
            InvalidArgument,
            "{what} must have the rank {N}, but has the shape {}",
            tensor.shape()
        )
    };
    tensor.dims().try_into().map_err(wrong)
}

/// Fails unless the rank is at least `least`.
pub fn expect_rank(tensor: &Tensor, what: &str, least: usize) -> Result<()> {
    let shape = tensor.shape();
    ensure!(
        shape.rank() >= least,
        InvalidArgument,
        "{what} needs a rank of {least} or more, but has the shape {shape}"
    );
    Ok(())
}

/// Fails unless the shape is `dims`.
pub fn expect_shape(tensor: &Tensor, what: &str, dims: &[usize]) -> Result<()> {
    let same = tensor.rank() == dims.len() && tensor.dims().iter().zip(dims).all(|(a, b)| a == b);
    ensure!(
        same,
        InvalidArgument,
        "{what} must have the shape {}, not {}",
        Shape::from(dims),
        tensor.shape()
    );
    Ok(())
}

/// The elements before an axis, along it, and after it.
pub fn around(dims: &[usize], axis: usize) -> [usize; 3] {
    [dims[..axis].iter().product(), dims[axis], dims[axis + 1..].iter().product()]
}

/// Several lists of sizes as one shape, checked against the limits.
pub fn joined(parts: &[&[usize]]) -> Result<Shape> {
    let mut shape = Shape::SCALAR;
    for part in parts {
        part.iter().for_each(|&size| shape.push(size));
    }
    shape.checked_elements()?;
    Ok(shape)
}

/// The shape that two broadcast to.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Shape> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = Shape::from(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let fits = *size == other || *size == 1 || other == 1;
        ensure!(
            fits,
            InvalidArgument,
            "Incompatible shapes: {} and {}",
            Shape::from(a),
            Shape::from(b)
        );
        *size = if *size == 1 { other } else { *size };
    }
    shape.checked_elements()?;
    Ok(shape)
}

/// A tensor of the integer type `dtype` from as many values as `shape` holds.
pub fn int_tensor(
    context: &Context,
    dtype: DType,
    shape: Shape,
    values: &mut dyn Iterator<Item = i64>,
) -> Result<Tensor> {
    fn fill<T: Element + TryFrom<i64>>(
        tensor: &mut Tensor,
        values: &mut dyn Iterator<Item = i64>,
    ) -> Result<()> {
        for (slot, value) in tensor.as_mut_slice::<T>()?.iter_mut().zip(values) {
            *slot = value
                .try_into()
                .map_err(|_| status!(InvalidArgument, "{value} does not fit {}", T::DTYPE))?;
        }
        Ok(())
    }
    let mut tensor = context.allocate(dtype, shape)?;
    match dtype {
        DType::I32 => fill::<i32>(&mut tensor, values),
        DType::I64 => fill::<i64>(&mut tensor, values),
        _ => Err(status!(InvalidArgument, "sizes and indices cannot be given as {dtype}")),
    }?;
    Ok(tensor)
}

/// A vector of sizes or positions.
pub fn size_vector(context: &Context, dtype: DType, sizes: &[usize]) -> Result<Tensor> {
    int_tensor(context, dtype, [sizes.len()].into(), &mut sizes.iter().map(|&size| size as i64))
}

/// The bounds of a ragged tensor's rows, which must rise from 0 to `count`.
pub fn splits(tensor: &Tensor, count: usize) -> Result<Vec<usize>> {
    dims::<1>(tensor, "the row splits")?;
    let splits = Vec::from_iter(Ints::of(tensor)?.iter().map(|split| split as usize));
    ensure!(
        splits.is_sorted() && splits.first() == Some(&0) && splits.last() == Some(&count),
        InvalidArgument,
        "the row splits must rise from 0 to the {count} values, but are {tensor:#}"
    );
    Ok(splits)
}
