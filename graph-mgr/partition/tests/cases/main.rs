//! Tables of small graphs, each with what one pass must make of it.
#![cfg(not(rondel_loom))]

mod extract;
mod inline;
mod notation;
mod optimize;
mod place;
mod split;
