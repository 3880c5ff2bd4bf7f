//! `rondel bench`.

mod all_reduce;
mod step;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time whole steps of a graph, as a user of the library runs them.
    Step(Box<step::Args>),
    /// Time an all-reduce. Under a launcher it measures that job; otherwise it starts its own
    /// ranks.
    AllReduce(all_reduce::Args),
}

pub fn main(command: &Command) -> Outcome {
    match command {
        Command::Step(args) => step::main(args),
        Command::AllReduce(args) => all_reduce::main(args),
    }
}
