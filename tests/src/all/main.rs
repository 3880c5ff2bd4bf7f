//! One test program, since each costs a link.

mod conformance;
