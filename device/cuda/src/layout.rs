//! How an operation walks its operands: pure arithmetic on sizes and strides.

use rondel_status::{Result, ensure, status};
use rondel_tensor::{Shape, Tensor};
use smallvec::SmallVec;

use crate::command::{Command, MAX_RANK};

/// The elements between neighbours along each dimension.
pub type Strides = SmallVec<[isize; MAX_RANK]>;

/// A tensor's elements in another order: transposed, sliced, reversed or repeated.
#[derive(Clone, Debug)]
pub struct Strided<'a> {
    pub(crate) tensor: &'a Tensor,
    pub(crate) start: usize,
    pub(crate) strides: Strides,
}

impl<'a> Strided<'a> {
    /// Element `i` of the walk is element `start + Σ i[d] * strides[d]` of `tensor`.
    pub fn new(tensor: &'a Tensor, start: usize, strides: Strides) -> Self {
        Self { tensor, start, strides }
    }

    /// The elements in the order in which they are stored, as an array of `dims`.
    pub fn dense(tensor: &'a Tensor, dims: &[usize]) -> Self {
        Self::new(tensor, 0, Self::strides_of(dims))
    }

    /// The tensor repeated to fill `dims`, by NumPy's rule.
    pub fn broadcast(tensor: &'a Tensor, dims: &[usize]) -> Result<Self> {
        let mut strides = Strides::from_elem(0, dims.len());
        let mut step = 1;
        let mut fits = tensor.rank() <= dims.len();
        for ((stride, &wanted), &size) in
            strides.iter_mut().zip(dims).rev().zip(tensor.dims().iter().rev())
        {
            fits &= size == wanted || size == 1;
            *stride = if size == 1 { 0 } else { step };
            step = step.wrapping_mul(size as isize);
        }
        ensure!(fits, InvalidArgument, "cannot broadcast {} to {dims:?}", tensor.shape());
        Ok(Self::new(tensor, 0, strides))
    }

    /// The strides of a row-major array.
    pub fn strides_of(dims: &[usize]) -> Strides {
        let mut strides = Strides::from_elem(0, dims.len());
        let mut step = 1isize;
        for (stride, &size) in strides.iter_mut().zip(dims).rev() {
            *stride = step;
            step = step.wrapping_mul(size as isize);
        }
        strides
    }

    /// Fails unless a walk over `dims`, none of which is zero, stays within the tensor.
    pub(crate) fn check(&self, dims: &[usize]) -> Result<()> {
        let mut low = self.start as i128;
        let mut high = self.start as i128;
        for (&size, &stride) in dims.iter().zip(&self.strides) {
            *(if stride < 0 { &mut low } else { &mut high }) += (size as i128 - 1) * stride as i128;
        }
        let len = index(self.tensor.len())?;
        let fits = dims.len() == self.strides.len() && low >= 0 && high < len.into();
        ensure!(
            fits,
            InvalidArgument,
            "a walk over {dims:?} leaves the shape {}",
            self.tensor.shape()
        );
        Ok(())
    }
}

/// The shape to which all of `shapes` broadcast.
pub fn broadcast_shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Shape> {
    let mut result = Shape::SCALAR;
    for dims in shapes {
        while result.rank() < dims.len() {
            result.insert(0, 1);
        }
        for (joint, &size) in result.iter_mut().rev().zip(dims.iter().rev()) {
            ensure!(
                *joint == size || *joint == 1 || size == 1,
                InvalidArgument,
                "{dims:?} does not broadcast"
            );
            *joint = if size == 1 { *joint } else { size };
        }
    }
    Ok(result)
}

/// A size as the kernels count. They index with 32 bits, which is several times faster than with
/// 64.
#[inline]
pub(crate) fn index(size: usize) -> Result<u32> {
    i32::try_from(size).map(|size| size as u32).map_err(|_| {
        status!(Unimplemented, "GPU kernels take fewer than 2^31 elements, not {size}")
    })
}

/// The product of `dims`, as the kernels count.
#[inline]
pub(crate) fn count(dims: &[usize]) -> Result<u32> {
    index(dims.iter().fold(1, |product: usize, &size| product.saturating_mul(size)))
}

/// Writes a checked walk into `command`, dropping dimensions of one and merging those that every
/// operand walks as one.
pub(crate) fn describe(command: &mut Command, dims: &[usize], operands: &[&[isize]]) -> Result<()> {
    let mut rank = 0;
    for (axis, &size) in dims.iter().enumerate().filter(|&(_, &size)| size != 1) {
        let continues = |(strides, packed): (&&[isize], &[i32; MAX_RANK])| {
            i64::from(packed[rank - 1]) == strides[axis] as i64 * size as i64
        };
        if rank > 0 && operands.iter().zip(&command.strides).all(continues) {
            command.dims[rank - 1] *= size as u32;
        } else {
            ensure!(
                rank < MAX_RANK,
                Unimplemented,
                "GPU kernels walk at most {MAX_RANK} dimensions, not {dims:?}"
            );
            command.dims[rank] = size as u32;
            rank += 1;
        }
        for (strides, packed) in operands.iter().zip(&mut command.strides) {
            packed[rank - 1] = strides[axis] as i32;
        }
    }
    command.rank = rank as u8;
    Ok(())
}
