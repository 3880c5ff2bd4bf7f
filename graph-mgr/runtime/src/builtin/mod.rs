//! The kernels that the runtime itself relies on, whatever ops a user's graph has.

mod outfeed;
mod transfer;

use rondel_kernel::{Registry, kernel};
use rondel_status::{Result, bail};
use rondel_tensor::{Tensor, with_element};
pub(crate) use transfer::{LocalDevices, assign_slots};

pub(crate) fn define(ops: &mut Registry) {
    transfer::define(ops);
    outfeed::define(ops);
    ops.define("ToBool(input: T) -> (output: bool) { T: type }", |_| {
        kernel(|context| {
            context.set_output(0, truth(context.input(0))?.into());
            Ok(())
        })
    });
}

/// How If and While read a condition that is not a boolean: a scalar by its value, anything else by
/// its size.
fn truth(tensor: &Tensor) -> Result<bool> {
    if tensor.rank() > 0 {
        return Ok(!tensor.is_empty());
    }
    with_element!(tensor.dtype(), T => Ok(tensor.item::<T>()? != T::default()), _ => match tensor.as_strings() {
        Ok(strings) => Ok(!strings[0].is_empty()),
        Err(_) => bail!(InvalidArgument, "a {} is neither true nor false", tensor.dtype()),
    })
}
