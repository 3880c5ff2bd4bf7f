//! Arithmetic operators on handles.

use std::borrow::Borrow;
use std::ops::{Add, Div, Mul, Neg, Sub};

use rondel_status::{Result, status};

use crate::handle::Handle;

fn apply<const N: usize>(op: &str, inputs: [&Handle; N]) -> Result<Handle> {
    match inputs[0].home.engine.upgrade() {
        Some(engine) => engine.apply(op, inputs),
        None => Err(status!(FailedPrecondition, "{op}: the handle's context was dropped")),
    }
}

macro_rules! binary_operator {
    ($trait:ident, $method:ident, $op:literal) => {
        impl<R: Borrow<Handle>> $trait<R> for &Handle {
            type Output = Result<Handle>;

            fn $method(self, right: R) -> Result<Handle> {
                apply($op, [self, right.borrow()])
            }
        }

        impl<R: Borrow<Handle>> $trait<R> for Handle {
            type Output = Result<Handle>;

            fn $method(self, right: R) -> Result<Handle> {
                (&self).$method(right)
            }
        }
    };
}

binary_operator!(Add, add, "AddV2");
binary_operator!(Sub, sub, "Sub");
binary_operator!(Mul, mul, "Mul");
binary_operator!(Div, div, "Div");

impl Neg for &Handle {
    type Output = Result<Handle>;

    fn neg(self) -> Result<Handle> {
        apply("Neg", [self])
    }
}

impl Neg for Handle {
    type Output = Result<Handle>;

    fn neg(self) -> Result<Handle> {
        -&self
    }
}
