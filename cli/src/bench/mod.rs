//! `rondel bench`.

mod step;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time whole steps of a graph, as a user of the library runs them.
    Step(step::Args),
}

pub fn main(command: &Command) -> Outcome {
    match command {
        Command::Step(args) => step::main(args),
    }
}
