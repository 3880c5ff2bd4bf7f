//! Right operands that are packed once, and serve until their elements are next written.
//!
//! The packed copy is [attached](Tensor::attachment) to the operand's buffer, so it is shared by all
//! nodes and callers, and goes when the buffer is written or freed. It is made when the operand is
//! seen for the second time. So neither activations nor weights in training are ever packed.

use rondel_gemm::{PANEL_COLUMNS, Packed};
use rondel_sync::Mutex;

use super::gemm::{Matrix, Right};
use crate::support::number::Real;
use crate::support::prelude::*;
use crate::support::{GRAIN, pieces};

/// A matrix with fewer elements stays in the first cache, in any layout.
const SMALLEST: usize = 1 << 11;
/// The most ways in which one buffer is packed.
const MAX_VIEWS: usize = 8;
/// Copies are made only while the device's memory is this many times what is in use.
const SPARE_MEMORY: usize = 4;

/// What is made of a matrix.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Panels,
    Winograd,
}

/// Which of a buffer's elements make a matrix, and what is made of that.
#[derive(Clone, Copy, PartialEq)]
struct View {
    form: Form,
    dtype: DType,
    size: [usize; 2],
    /// The addresses of its first element, and of the last in its first row.
    corners: [usize; 2],
}

enum State {
    SeenOnce,
    /// Another thread is at it, or there was no room.
    Unpacked,
    Packed(Tensor),
}

#[derive(Default)]
struct Views(Mutex<Vec<(View, State)>>);

/// A right operand, with its packed copy if it has one.
pub(crate) struct Weights<'a, T> {
    matrix: Matrix<'a, T>,
    packed: Option<Tensor>,
}

impl<'a, T: Real> Weights<'a, T> {
    /// `matrix` must hold elements of `tensor`.
    pub fn new(context: &Context, tensor: &Tensor, matrix: Matrix<'a, T>) -> Self {
        let room = Packed::<T>::room(matrix.rows(), matrix.columns());
        let pack = || pack(context, matrix, room);
        Self { matrix, packed: derived(context, tensor, matrix, Form::Panels, room, &pack) }
    }

    pub fn right(&self) -> Right<'_, T> {
        match self.packed.as_ref().map(Tensor::as_slice) {
            Some(Ok(data)) => {
                Right::Packed(Packed::new(data, self.matrix.rows(), self.matrix.columns()))
            }
            _ => Right::Matrix(self.matrix),
        }
    }
}

/// The `room` elements that `make` derives from a matrix in `tensor`, if they are worth keeping.
pub(crate) fn derived<T: Real>(
    context: &Context,
    tensor: &Tensor,
    matrix: Matrix<T>,
    form: Form,
    room: usize,
    make: &dyn Fn() -> Result<Tensor>,
) -> Option<Tensor> {
    if matrix.rows() * matrix.columns() < SMALLEST {
        return None;
    }
    let address = |column| std::ptr::from_ref(matrix.get(0, column)).addr();
    let view = View {
        form,
        dtype: T::DTYPE,
        size: [matrix.rows(), matrix.columns()],
        corners: [0, matrix.columns() - 1].map(address),
    };
    let Views(shared) = tensor.attachment()?;
    let mut views = shared.lock();
    let Some(index) = views.iter().position(|(known, _)| *known == view) else {
        if views.len() < MAX_VIEWS {
            views.push((view, State::SeenOnce));
        }
        return None;
    };
    match &mut views[index].1 {
        State::Packed(packed) => return Some(packed.clone()),
        State::Unpacked => return None,
        state @ State::SeenOnce => *state = State::Unpacked,
    }
    drop(views);

    let allocator = context.device().allocator();
    let needed = allocator.stats().bytes_in_use + room * size_of::<T>();
    let packed = (needed <= allocator.limit() / SPARE_MEMORY).then(make)?.ok()?;
    shared.lock()[index].1 = State::Packed(packed.clone());
    Some(packed)
}

fn pack<T: Real>(context: &Context, matrix: Matrix<T>, room: usize) -> Result<Tensor> {
    let rows = matrix.rows();
    let mut packed = context.allocate(T::DTYPE, [room])?;
    let piece = GRAIN.next_multiple_of(rows * PANEL_COLUMNS);
    pieces(context.pool(), packed.as_mut_slice()?, piece, &|start, panels| {
        let columns = start / rows..matrix.columns().min((start + piece) / rows);
        Packed::pack(matrix.slice_columns(columns), panels);
    });
    Ok(packed)
}
