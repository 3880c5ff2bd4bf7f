//! JAX's collectives on CPUs, through rondel.
//!
//! jaxlib can leave those to MPI, which it reaches through MPItrampoline: a loader that takes every MPI
//! function and constant from a shared library. This crate exports them all, so whatever links it is such
//! a library. The few that XLA calls run on a [`Group`], and the others fail by name.
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | The functions that work, as C calls them |
//! | `symbols` | The constants, and the functions that only have to exist |
//! | `communicator` | A communicator, and how one is split off |
//! | `reduction` | MPI's types and ops, as rondel's |
//! | `trampoline` | Making a loader that has run already run again |

mod abi;
mod communicator;
mod reduction;
mod symbols;
mod trampoline;

use rondel_collectives::Group;
use rondel_status::Result;

pub use trampoline::reload;

/// Makes `group` the world communicator. `check` runs before the first communicator is made, and its
/// error is that of all calls.
pub fn install(group: Group, check: impl FnOnce() -> Result<()> + Send + 'static) {
    communicator::set_world(group, Box::new(check));
}
