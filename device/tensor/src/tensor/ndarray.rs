//! Conversions to and from `ndarray`.

use ndarray::{ArrayBase, ArrayViewD, ArrayViewMutD, Data, Dimension};
use rondel_status::{Result, Status};

use super::Tensor;
use crate::Element;

const FILLS_SHAPE: &str = "a tensor's elements fill its shape";

/// With the feature `ndarray`.
impl Tensor {
    /// The elements as an array, without a copy.
    ///
    /// ```
    /// use rondel_tensor::Tensor;
    ///
    /// let matrix = ndarray::array![[1.0f32, 2.0], [3.0, 4.0]];
    /// let transposed = Tensor::try_from(matrix.t())?;
    /// assert_eq!(transposed.to_vec::<f32>()?, [1.0, 3.0, 2.0, 4.0]);
    /// assert_eq!(transposed.as_array::<f32>()?[[0, 1]], 3.0);
    /// # Ok::<(), rondel_status::Status>(())
    /// ```
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        Ok(ArrayViewD::from_shape(self.dims(), self.as_slice()?).expect(FILLS_SHAPE))
    }

    /// Like [`as_array`](Self::as_array), for writing. It copies a buffer that is shared.
    pub fn as_mut_array<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = self.shape().clone();
        Ok(ArrayViewMutD::from_shape(&shape[..], self.as_mut_slice()?).expect(FILLS_SHAPE))
    }
}

/// Copies an array of any layout.
impl<T: Element, S: Data<Elem = T>, D: Dimension> TryFrom<ArrayBase<S, D>> for Tensor {
    type Error = Status;

    fn try_from(array: ArrayBase<S, D>) -> Result<Self> {
        let mut tensor = Self::zeros(T::DTYPE, array.shape())?;
        tensor.as_mut_array()?.assign(&array);
        Ok(tensor)
    }
}
