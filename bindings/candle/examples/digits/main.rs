//! Learns handwritten digits, with each rank on its share of every batch. Start it under any
//! launcher, or alone.

mod training;

use std::error::Error;
use std::process::ExitCode;

use rondel_candle::{DataParallel, Group, ReduceOp, all_reduce};
use training::{BATCH, Batch, Model};

const STEPS: usize = 150;

fn train() -> Result<(), Box<dyn Error>> {
    let mut group = Group::from_env()?;
    let rank = group.rank();
    let size = group.size();
    if !BATCH.is_multiple_of(size) {
        return Err(format!("{size} ranks cannot share a batch of {BATCH} equally").into());
    }
    // Each rank draws its own weights, and then gets rank 0's.
    let model = Model::new(rank as u64)?;
    let mut parallel = DataParallel::new(&mut group, model.variables.clone())?;

    for step in 1..=STEPS {
        let loss = model.loss(&Batch::training(step, rank, size)?)?;
        let mut gradients = loss.backward()?;
        parallel.average_gradients(&mut group, &mut gradients)?;
        model.descend(&gradients)?;

        if step.is_multiple_of(30) {
            let loss: f32 = all_reduce(&mut group, &loss, ReduceOp::Mean)?.to_scalar()?;
            if rank == 0 {
                println!("step {step}: loss {loss:.6}");
            }
        }
    }
    println!("rank {rank} of {size}: accuracy {:.3}", model.accuracy(&Batch::held_out()?)?);
    Ok(())
}

fn main() -> ExitCode {
    train()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
