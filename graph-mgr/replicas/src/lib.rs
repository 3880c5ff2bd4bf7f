//! Data parallelism as a pass over a step's graph: each *replica* runs a copy of the step on its
//! *share* of the batch, and on its own copy of the variables.
//!
//! One invariant holds it together: **the replicas' variables are equal after every step.** So
//! whatever a step writes to a variable must be the same in all replicas, and the pass adds the
//! collectives that make it so:
//!
//! | A value that differs between replicas | Becomes |
//! |---|---|
//! | An input of the [mark](rondel_rows::is_mark), or of an optimiser's op as its gradient | the mean, weighted by rows |
//! | The rows of a sparse update | those of all replicas, joined |
//! | A sum, a count or an extreme over the rows | that of the whole batch |
//! | Any other statistic of the rows | the mean, weighted by rows |
//! | Random, but not computed from the rows, as an initial value is | the first replica's |
//!
//! [`Template::new`] does that once, on a graph that is placed on the first replica's devices.
//! [`Template::instantiate`] then gives each replica's graph. Nodes keep their names there, so
//! loops have the same frames in all replicas, and errors name the nodes that the author knows.
//!
//! ```
//! use rondel_replicas::Shares;
//!
//! let shares = Shares::new(7, 3);
//! assert_eq!([0, 1, 2].map(|replica| shares.rows(replica)), [0..3, 3..5, 5..7]);
//! ```
#![forbid(unsafe_code)]

mod assignment;
mod buckets;
mod editor;
mod instantiate;
mod scopes;
mod shares;
mod sparse;
mod spread;
mod statistics;
mod template;
mod writes;

pub use assignment::Assignment;
pub use rondel_rows::{Batch, Input};
pub use shares::Shares;
pub use template::{Replication, Template};
