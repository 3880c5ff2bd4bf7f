//! Fits a line on two devices. Each has its own weights and its own half of the data, and an
//! all-reduce averages their gradients. In async mode, one thread drives both.

use rondel_eager_ctx::{Context, DType, Handle, Mode, Result};

const DEVICES: [&str; 2] = ["/cpu:0", "/cpu:1"];
const ROWS: usize = 32;

struct Replica {
    /// Rows of `[x, 1]`.
    inputs: Handle,
    targets: Handle,
    /// The slope and the intercept.
    weights: Handle,
}

impl Replica {
    fn new(ctx: &Context, shard: usize) -> Result<Self> {
        let xs = (0..ROWS).map(|row| (2 * row + shard) as f32 / ROWS as f32 - 1.0);
        let place = |columns: usize, values: Vec<f32>| {
            ctx.copy_to(&ctx.tensor([values.len() / columns, columns], &values)?, DEVICES[shard])
        };
        Ok(Self {
            inputs: place(2, xs.clone().flat_map(|x| [x, 1.0]).collect())?,
            targets: place(1, xs.map(|x| 3.0 * x - 0.5).collect())?,
            weights: ctx.variable(&place(1, vec![0.0; 2])?)?,
        })
    }

    /// Queues one step of gradient descent, and returns this shard's loss.
    fn step(&self, ctx: &Context) -> Result<Handle> {
        let errors = ctx.sub(
            &ctx.matmul(&self.inputs, &ctx.read(&self.weights, DType::F32)?)?,
            &self.targets,
        )?;
        let gradient =
            ctx.op("MatMul").inputs([&self.inputs, &errors]).attr("transpose_a", true).output()?;
        let gradient = ctx.all_reduce_mean(&gradient, 1, DEVICES.len() as i32)?;
        ctx.assign_sub(&self.weights, &ctx.mul(&gradient, &ctx.constant(0.5 / ROWS as f32))?)?;
        ctx.mean(&ctx.square(&errors)?)
    }
}

fn train() -> Result<[Vec<f32>; 2]> {
    let ctx = Context::builder().cpus(DEVICES.len()).mode(Mode::Async).build()?;
    let replicas = [Replica::new(&ctx, 0)?, Replica::new(&ctx, 1)?];
    for step in 0..=60 {
        let losses = [replicas[0].step(&ctx)?, replicas[1].step(&ctx)?];
        if step % 10 == 0 {
            println!("step {step}: loss = {:.6}", losses[0].item::<f32>()?);
        }
    }
    ctx.sync()?;
    let weights = |replica: &Replica| ctx.read(&replica.weights, DType::F32)?.to_vec();
    Ok([weights(&replicas[0])?, weights(&replicas[1])?])
}

fn main() -> Result<()> {
    let [weights, _] = train()?;
    println!("y = {:.3} x + {:.3}", weights[0], weights[1]);
    Ok(())
}

#[test]
fn both_replicas_find_the_line() {
    let [first, second] = train().unwrap();
    assert!(
        first == second && (first[0] - 3.0).abs() < 1e-2 && (first[1] + 0.5).abs() < 1e-2,
        "{first:?} and {second:?}"
    );
}
