//! Learns handwritten digits, and goes on while ranks die and come back.
//!
//! ```text
//! cargo build --release --example elastic_digits
//! rondel launch -n 4 --restarts 3 -- target/release/examples/elastic_digits [RANK@STEP]...
//! ```
//!
//! Each argument has a rank run `kill -9` on itself at a step, unless it has been restarted. Any rank
//! can be killed by hand as well.

mod model;

use std::process::{Command, ExitCode};
use std::time::Duration;

use model::Model;
use rondel_collectives::{Group, ReduceOp, Result};

const STEPS: u32 = 1500;
const BATCH: usize = 60;

/// All that a rank needs in order to go on.
struct State {
    step: u32,
    model: Model,
}

enum Pause {
    Finished,
    ForNewcomers,
}

fn train(group: &mut Group, state: &mut State, fatal_step: Option<u32>) -> Result<Pause> {
    // Survivors may have failed at different steps, and newcomers have nothing. Rank 0's state is
    // taken only once all of it has come, since a failed call leaves its buffer unspecified.
    let mut step = [state.step];
    let mut weights = state.model.weights.clone();
    group.broadcast(&mut step, 0)?;
    group.broadcast(&mut weights, 0)?;
    *state = State { step: step[0], model: Model { weights } };

    while state.step < STEPS {
        if Some(state.step) == fatal_step {
            Command::new("sh").args(["-c", "kill -9 $PPID"]).status()?;
        }
        // However many ranks there are, they share one batch.
        let first = state.step as usize * BATCH;
        let mine = (first..first + BATCH).skip(group.rank()).step_by(group.size());
        let mut gradients = state.model.gradients(mine);
        group.all_reduce(&mut gradients, ReduceOp::Sum)?;
        state.model.descend(&gradients, BATCH);
        state.step += 1;

        // A real model would take its time.
        std::thread::sleep(Duration::from_millis(2));
        if state.step.is_multiple_of(10) && group.newcomers()? > 0 {
            return Ok(Pause::ForNewcomers);
        }
    }
    Ok(Pause::Finished)
}

fn run() -> Result<()> {
    let mut group = Group::from_env()?;
    let is_restarted = std::env::var_os("RONDEL_RESTART_COUNT").is_some();
    let prefix = format!("{}@", group.rank());
    let fatal_step = std::env::args()
        .find_map(|argument| argument.strip_prefix(&prefix)?.parse().ok())
        .filter(|_| !is_restarted);

    let mut state = State { step: 0, model: Model::new() };
    loop {
        match train(&mut group, &mut state, fatal_step) {
            Ok(Pause::Finished) => break,
            Ok(Pause::ForNewcomers) => {}
            Err(error) => eprintln!("{error}"),
        }
        let changes = group.regroup()?;
        if group.rank() == 0 {
            println!("step {}: {:?} left, {:?} came", state.step, changes.left, changes.came);
        }
    }
    let size = group.size();
    let model = state.model;
    println!("one of {size}: weights {:016x}, accuracy {:.3}", model.checksum(), model.accuracy());
    Ok(())
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
