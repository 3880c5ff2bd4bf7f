//! `rondel bench`.

mod call;
mod collectives;
mod step;

use self::call::Call;
use self::collectives::Args;
use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time whole steps of a graph, as a user of the library runs them.
    Step(Box<step::Args>),
    /// Time an all-reduce. Like the calls below, it measures a launcher's job, or starts its own ranks.
    AllReduce(Args),
    /// Time a broadcast from rank 0.
    Broadcast(Args),
    /// Time a reduction to rank 0.
    Reduce(Args),
    /// Time an all-gather.
    AllGather(Args),
    /// Time a reduce-scatter.
    ReduceScatter(Args),
    /// Time an all-to-all.
    AllToAll(Args),
    /// Time a gather to rank 0.
    Gather(Args),
    /// Time a scatter from rank 0.
    Scatter(Args),
    /// Time a barrier, after writing a buffer.
    Barrier(Args),
    /// Time a message from rank 0 to rank 1, and one back.
    PingPong(Args),
    /// Time a message from each rank to the next.
    SendRecv(Args),
}

pub fn main(command: &Command) -> Outcome {
    let (call, args) = match command {
        Command::Step(args) => return step::main(args),
        Command::AllReduce(args) => (Call::AllReduce, args),
        Command::Broadcast(args) => (Call::Broadcast, args),
        Command::Reduce(args) => (Call::Reduce, args),
        Command::AllGather(args) => (Call::AllGather, args),
        Command::ReduceScatter(args) => (Call::ReduceScatter, args),
        Command::AllToAll(args) => (Call::AllToAll, args),
        Command::Gather(args) => (Call::Gather, args),
        Command::Scatter(args) => (Call::Scatter, args),
        Command::Barrier(args) => (Call::Barrier, args),
        Command::PingPong(args) => (Call::PingPong, args),
        Command::SendRecv(args) => (Call::SendRecv, args),
    };
    collectives::main(call, args)
}
