//! Tensors as text.

use std::fmt;

use crate::{DType, Tensor, with_element};

/// Beyond this many elements, each dimension shows only its ends, and no more than this many are
/// shown in all.
const MAX_SHOWN: usize = 64;
const EDGE: usize = 3;

/// Prints `float32[2] [1 2]`, eliding the middle of a large tensor. The alternate form (`{:#}`)
/// prints the values alone, and a precision applies to floats.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !f.alternate() {
            write!(f, "{}{} ", self.dtype(), self.shape())?;
        }
        match self.device_buffer() {
            Some(buffer) => write!(f, "<on {}>", buffer.device()),
            None if self.is_empty() => f.write_str("[]"),
            None => nested(self, self.dims(), 0, &mut { MAX_SHOWN }, f),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

fn nested(
    tensor: &Tensor,
    dims: &[usize],
    start: usize,
    budget: &mut usize,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let Some((&size, inner)) = dims.split_first() else {
        *budget -= 1;
        return element(tensor, start, f);
    };
    let stride: usize = inner.iter().product();
    let elide = tensor.len() > MAX_SHOWN && size > 2 * EDGE;
    let (head, tail) = if elide { (EDGE, size - EDGE) } else { (size, size) };
    f.write_str("[")?;
    for index in (0..head).chain(tail..size) {
        if *budget == 0 {
            f.write_str(" ...")?;
            break;
        }
        f.write_str(if index == 0 {
            ""
        } else if index == tail {
            " ... "
        } else {
            " "
        })?;
        nested(tensor, inner, start + index * stride, budget, f)?;
    }
    f.write_str("]")
}

fn element(tensor: &Tensor, index: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let dtype = tensor.dtype();
    if dtype.part() != dtype {
        let parts = tensor.view(index, [1]).and_then(|it| it.parts()).map_err(|_| fmt::Error)?;
        element(&parts, 0, f)?;
        if dtype.is_complex() {
            let imaginary = fmt::from_fn(|f| element(&parts, 1, f)).to_string();
            write!(f, "{}{imaginary}j", if imaginary.starts_with('-') { "" } else { "+" })?;
        }
        return Ok(());
    }
    with_element!(dtype, T => match (tensor.as_slice::<T>(), f.precision()) {
        (Ok(values), Some(digits)) if dtype.is_float() => write!(f, "{:.digits$}", values[index]),
        // `Debug` switches to an exponent where `Display` would print hundreds of digits.
        (Ok(values), _) => f.write_str(format!("{:?}", values[index]).trim_end_matches(".0")),
        (Err(_), _) => f.write_str("?"),
    }, _ => match (dtype, tensor.as_strings()) {
        (DType::String, Ok(strings)) => match str::from_utf8(&strings[index]) {
            Ok(text) => write!(f, "{text:?}"),
            Err(_) => write!(f, "b\"{}\"", strings[index].escape_ascii()),
        },
        _ => write!(f, "<{dtype}>"),
    })
}
