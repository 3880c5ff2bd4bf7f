//! The address at which a job's processes find each other.
//!
//! While the job forms, rank 0 listens there. Later, a [`Registrar`] may do so for newcomers.

mod address;
mod endpoint;
mod frame;
mod registrar;

pub use self::address::{PeerAddress, host_and_port, port_of_job, split_port};
pub use self::endpoint::Endpoint;
pub use self::frame::{Frame, Invitation};
pub use self::registrar::{INVITING, Reception, Registrar};
