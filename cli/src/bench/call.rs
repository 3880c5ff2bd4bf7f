//! The calls that `rondel bench` times, and what each must give.

use rondel_collectives::{Group, ReduceOp};
use rondel_status::Result;

/// The length of the pattern that inputs repeat.
const PERIOD: usize = 256;

const ROOT: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    /// A message from rank 0 to rank 1, and one back.
    PingPong,
    /// Every rank sends to the next.
    SendRecv,
}

impl Call {
    /// Writes a rank's input, whose first value is `first`.
    pub fn fill(input: &mut [f32], first: usize) {
        for run in input.chunks_mut(PERIOD) {
            for (value, number) in run.iter_mut().zip(first as i32..) {
                *value = number as f32;
            }
        }
    }

    /// The length of the output beside an input of `len`.
    pub fn output_len(self, len: usize) -> usize {
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce | Self::Barrier => 0,
            _ => len,
        }
    }

    /// A call on parts leaves out what does not divide among the ranks.
    #[inline]
    pub fn make(self, group: &mut Group, input: &mut [f32], output: &mut [f32]) -> Result<()> {
        let rank = group.rank();
        let size = group.size();
        let part = input.len() / size;
        let whole = part * size;
        match self {
            Self::AllReduce => group.all_reduce(input, ReduceOp::Sum),
            Self::Broadcast => group.broadcast(input, ROOT),
            Self::Reduce => group.reduce(input, ReduceOp::Sum, ROOT),
            Self::AllGather => group.all_gather(&input[..part], &mut output[..whole]),
            Self::ReduceScatter => {
                group.reduce_scatter(&input[..whole], &mut output[..part], ReduceOp::Sum)
            }
            Self::AllToAll => group.all_to_all(&input[..whole], &mut output[..whole]),
            Self::Gather => group.gather(&input[..part], &mut output[..whole], ROOT),
            Self::Scatter => group.scatter(&input[..whole], &mut output[..part], ROOT),
            Self::Barrier => group.barrier(),
            Self::PingPong => match rank {
                0 => group.send(input, 1).and_then(|()| group.recv(output, 1)),
                1 => group.recv(output, 0).and_then(|()| group.send(input, 0)),
                _ => Ok(()),
            },
            Self::SendRecv => {
                group.send_recv(input, (rank + 1) % size, output, (rank + size - 1) % size)
            }
        }
    }

    /// Whether this rank has the right result, if each rank's input was [filled](Self::fill) from its
    /// number plus `round`.
    pub fn is_right(self, group: &Group, round: usize, input: &[f32], output: &[f32]) -> bool {
        let rank = group.rank();
        let size = group.size();
        let part = input.len() / size;
        let of = |rank: usize, index: usize| index % PERIOD + rank + round;
        let sum = |index| size * of(0, index) + size * (size - 1) / 2;
        let holds = |values: &[f32], expected: &dyn Fn(usize) -> usize| {
            values.iter().enumerate().all(|(index, &value)| value == expected(index) as f32)
        };
        match self {
            Self::Reduce if rank != ROOT => holds(input, &|index| of(rank, index)),
            Self::AllReduce | Self::Reduce => holds(input, &sum),
            Self::Broadcast => holds(input, &|index| of(ROOT, index)),
            Self::Gather if rank != ROOT => true,
            Self::AllGather | Self::Gather => {
                holds(&output[..part * size], &|it| of(it / part, it % part))
            }
            Self::ReduceScatter => holds(&output[..part], &|index| sum(rank * part + index)),
            Self::AllToAll => {
                holds(&output[..part * size], &|it| of(it / part, rank * part + it % part))
            }
            Self::Scatter => holds(&output[..part], &|index| of(ROOT, rank * part + index)),
            Self::Barrier => true,
            Self::PingPong => rank > 1 || holds(output, &|index| of(1 - rank, index)),
            Self::SendRecv => holds(output, &|index| of((rank + size - 1) % size, index)),
        }
    }
}
