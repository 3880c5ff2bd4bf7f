//! The kernels that apply a function to each element, with broadcasting.
//!
//! Only the innermost loops are compiled for each op; the rest is compiled once for each type.
//! Those loops know no broadcasting. An operand that repeats as a whole, such as a scalar or a
//! bias, is given to them a period at a time. Any other is first expanded, and then usually becomes
//! the output.

use rondel_device::{Device, Pool};
use rondel_kernel::Kernel;
use rondel_tensor::Element;

use crate::support::copy::expand;
use crate::support::number::vectorize;
use crate::support::prelude::*;
use crate::support::{GRAIN, pieces, rows_piece};

/// Short periods are repeated to about this many elements, which amortises the call of the inner
/// loop.
const BLOCK: usize = 256;

/// Up to this many elements, a scalar operand is not worth filling a whole block with.
const LINE: usize = 32;

/// The loops of a function of one element.
pub(crate) trait UnaryLoops<T, O>: Send + Sync + 'static {
    fn one(&self, x: T) -> O;

    /// Without `x`, the output holds the operand.
    fn many(&self, output: &mut [O], x: Option<&[T]>);
}

struct Each<F>(F);

impl<T: Element, O: Element, F: Fn(T) -> O + Copy + Send + Sync + 'static> UnaryLoops<T, O>
    for Each<F>
{
    fn one(&self, x: T) -> O {
        self.0(x)
    }

    fn many(&self, output: &mut [O], x: Option<&[T]>) {
        let f = self.0;
        vectorize::<T>(
            #[inline(always)]
            move || {
                if let Some(x) = x {
                    for at in 0..output.len().min(x.len()) {
                        output[at] = f(x[at]);
                    }
                } else {
                    for y in output {
                        *y = f(same(*y));
                    }
                }
            },
        );
    }
}

/// The output's element as an operand. Kernels work in place only if the two types are one.
#[inline(always)]
fn same<O: Element, T: Element>(value: O) -> T {
    (&value as &dyn std::any::Any).downcast_ref().copied().unwrap_or_default()
}

struct Unary<T, O>(Box<dyn UnaryLoops<T, O>>);

pub(crate) fn unary<T: Element, O: Element>(
    function: impl Fn(T) -> O + Copy + Send + Sync + 'static,
) -> Made {
    unary_loops(Box::new(Each(function)))
}

pub(crate) fn unary_loops<T: Element, O: Element>(loops: Box<dyn UnaryLoops<T, O>>) -> Made {
    Ok(Box::new(Unary(loops)))
}

impl<T: Element, O: Element> Kernel for Unary<T, O> {
    fn compute(&self, context: &mut Context) -> Result<()> {
        if let Some(x) = context.input(0).as_scalar() {
            context.set_output(0, Tensor::scalar(self.0.one(x)));
            return Ok(());
        }
        let mut x = context.take_input(0);
        if T::DTYPE == O::DTYPE && x.is_unique() {
            pieces(context.pool(), x.as_mut_slice()?, GRAIN, &|_, y| self.0.many(y, None));
            context.set_output(0, x);
        } else {
            let mut y = context.allocate(O::DTYPE, x.shape())?;
            let x = x.as_slice()?;
            pieces(context.pool(), y.as_mut_slice()?, GRAIN, &|start, y| {
                self.0.many(y, Some(&x[start..][..y.len()]));
            });
            context.set_output(0, y);
        }
        Ok(())
    }

    fn compute_borrowed(&self, device: &Device, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        let x = inputs[0];
        (x.rank() > 0 && x.len() <= GRAIN).then(|| {
            let mut output = Tensor::allocate_like(device.allocator(), O::DTYPE, x)?;
            self.0.many(output.as_mut_slice()?, Some(x.as_slice()?));
            Ok(output)
        })
    }
}

/// The loops of a function of two elements.
trait BinaryLoops<T, O>: Send + Sync + 'static {
    fn one(&self, x: T, y: T) -> O;

    /// The output holds the operand that is missing. The others are at least as long.
    fn many(&self, output: &mut [O], x: Option<&[T]>, y: Option<&[T]>);
}

impl<T: Element, O: Element, F: Fn(T, T) -> O + Copy + Send + Sync + 'static> BinaryLoops<T, O>
    for Each<F>
{
    fn one(&self, x: T, y: T) -> O {
        self.0(x, y)
    }

    fn many(&self, output: &mut [O], x: Option<&[T]>, y: Option<&[T]>) {
        let f = self.0;
        vectorize::<T>(
            #[inline(always)]
            move || match (x, y) {
                (Some(x), Some(y)) => {
                    for at in 0..output.len().min(x.len()).min(y.len()) {
                        output[at] = f(x[at], y[at]);
                    }
                }
                _ if const { size_of::<T>() != size_of::<O>() } => {
                    unreachable!("only its own type overwrites an operand")
                }
                (None, Some(y)) => {
                    for at in 0..output.len().min(y.len()) {
                        output[at] = f(same(output[at]), y[at]);
                    }
                }
                (Some(x), None) => {
                    for at in 0..output.len().min(x.len()) {
                        output[at] = f(x[at], same(output[at]));
                    }
                }
                (None, None) => unreachable!("at most one operand is overwritten"),
            },
        );
    }
}

/// Refuses some values of the second operand.
pub(crate) type Check<T> = fn(&[T]) -> Result<()>;

pub(crate) struct Binary<T, O> {
    loops: Box<dyn BinaryLoops<T, O>>,
    check: Option<Check<T>>,
}

pub(crate) fn binary<T: Element, O: Element>(
    function: impl Fn(T, T) -> O + Copy + Send + Sync + 'static,
) -> Made {
    Ok(Box::new(Binary::new(function)))
}

pub(crate) fn checked_binary<T: Element>(
    check: Check<T>,
    function: impl Fn(T, T) -> T + Copy + Send + Sync + 'static,
) -> Made {
    Ok(Box::new(Binary { check: Some(check), ..Binary::new(function) }))
}

impl<T: Element, O: Element> Binary<T, O> {
    pub fn new(function: impl Fn(T, T) -> O + Copy + Send + Sync + 'static) -> Self {
        Self { loops: Box::new(Each(function)), check: None }
    }

    pub fn apply(&self, context: &Context, mut x: Tensor, mut y: Tensor) -> Result<Tensor> {
        let shape = align(context, &mut x, &mut y)?;
        let count = shape.elements();
        if count == 0 {
            return context.allocate(O::DTYPE, shape);
        }
        if let Some(check) = self.check {
            check(y.as_slice()?)?;
        }
        let reusable = |operand: &Tensor| {
            T::DTYPE == O::DTYPE && operand.len() == count && operand.is_unique()
        };
        let pool = context.pool();
        if reusable(&x) {
            self.run(pool, x.as_mut_slice()?, [None, Some(y.as_slice()?)]);
            x.reshape(shape)
        } else if reusable(&y) {
            self.run(pool, y.as_mut_slice()?, [Some(x.as_slice()?), None]);
            y.reshape(shape)
        } else {
            let mut output = context.allocate(O::DTYPE, shape)?;
            self.run(pool, output.as_mut_slice()?, [Some(x.as_slice()?), Some(y.as_slice()?)]);
            Ok(output)
        }
    }

    /// One operand may be shorter than the output, and repeats.
    fn run(&self, pool: &Pool, output: &mut [O], operands: [Option<&[T]>; 2]) {
        let count = output.len();
        let from = |side: usize, start: usize| operands[side].map(|all| &all[start..]);
        let short = (0..2)
            .find_map(|side| Some((side, operands[side].filter(|operand| operand.len() < count)?)));
        let Some((side, mut period)) = short else {
            return pieces(pool, output, GRAIN, &|start, output| {
                self.loops.many(output, from(0, start), from(1, start));
            });
        };
        let (mut block, line);
        if period.len() == 1 && count <= LINE {
            line = [period[0]; LINE];
            period = &line[..count];
        } else if period.len() <= BLOCK / 2 {
            block = [period[0]; BLOCK];
            let block = &mut block[..(BLOCK / period.len() * period.len()).min(count)];
            if period.len() > 1 {
                for copy in block.chunks_exact_mut(period.len()) {
                    copy.copy_from_slice(period);
                }
            }
            period = block;
        }
        let piece = if count <= GRAIN { count } else { rows_piece(period.len(), 1) };
        pieces(pool, output, piece, &|mut start, output| {
            for output in output.chunks_mut(period.len()) {
                let (x, y) = if side == 0 {
                    (Some(period), from(1, start))
                } else {
                    (from(0, start), Some(period))
                };
                self.loops.many(output, x, y);
                start += period.len();
            }
        });
    }

    /// Out of line, so that the path of scalars needs no frame.
    #[inline(never)]
    fn compute_any(&self, context: &mut Context) -> Result<()> {
        let x = context.take_input(0);
        let y = context.take_input(1);
        self.apply(context, x, y).map(|output| context.set_output(0, output))
    }
}

/// Expands operands until one has the result's size and the other repeats as a whole. Returns the
/// result's shape.
fn align(context: &Context, x: &mut Tensor, y: &mut Tensor) -> Result<Shape> {
    if x.shape() == y.shape() || y.rank() == 0 {
        return Ok(x.shape().clone());
    }
    let shape = args::broadcast(x.dims(), y.dims())?;
    let count = shape.elements();
    let repeats = |operand: &Tensor| {
        let ones = operand.dims().iter().take_while(|&&size| size == 1).count();
        operand.dims()[ones..].iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b)
    };
    for operand in [x, y] {
        if operand.len() < count && !repeats(operand) {
            *operand = expand(context, operand, &shape)?;
        }
    }
    Ok(shape)
}

impl<T: Element, O: Element> Kernel for Binary<T, O> {
    fn compute(&self, context: &mut Context) -> Result<()> {
        let (Some(x), Some(y)) = (context.input(0).as_scalar(), context.input(1).as_scalar())
        else {
            return self.compute_any(context);
        };
        if let Some(check) = self.check {
            check(&[y])?;
        }
        context.set_output(0, Tensor::scalar(self.loops.one(x, y)));
        Ok(())
    }

    fn compute_borrowed(&self, device: &Device, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        let x = inputs[0];
        let y = inputs[1];
        (x.len() <= GRAIN && x.shape() == y.shape() && self.check.is_none()).then(|| {
            let mut output = Tensor::allocate_like(device.allocator(), O::DTYPE, x)?;
            self.loops.many(output.as_mut_slice()?, Some(x.as_slice()?), Some(y.as_slice()?));
            Ok(output)
        })
    }
}
