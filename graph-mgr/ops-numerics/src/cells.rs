//! The fused recurrent cells of TensorFlow 1's `contrib`, forwards only.

use std::sync::Arc;

use rondel_graph::Attrs;
use rondel_ops::support::prelude::*;

const WEIGHTS: &str = "w: T, wci: T, wcf: T, wco: T, b: T";
const LSTM_OUTPUTS: &str = "(i: T, cs: T, f: T, o: T, ci: T, co: T, h: T)";

pub fn define(ops: &mut Registry) {
    let core = Arc::new(ops.clone());
    let step = format!("x: T, cs_prev: T, h_prev: T, {WEIGHTS}");
    let sequence = format!("seq_len_max: int64, {step}");
    let defaults = "forget_bias: float = 1, cell_clip: float = 3";
    for (name, inputs, attrs) in [
        ("LSTMBlockCell", &step, defaults),
        ("BlockLSTM", &sequence, defaults),
        ("BlockLSTMV2", &sequence, "cell_clip: float = 0"),
    ] {
        let attrs = format!("{{ {attrs}, use_peephole: bool = false, T: type }}");
        let core = core.clone();
        ops.define(&format!("{name}({inputs}) -> {LSTM_OUTPUTS} {attrs}"), move |spec| {
            let lstm = Lstm {
                core: core.clone(),
                forget_bias: spec.attr("forget_bias").unwrap_or(0.0),
                clip: spec.attr::<f32>("cell_clip").ok().filter(|&clip| clip > 0.0),
                has_peepholes: spec.attr("use_peephole")?,
                gates: if name.ends_with("V2") { [0, 1, 2, 3] } else { [0, 2, 1, 3] },
            };
            several(move |context| lstm.run(context))
        });
    }
    ops.define(
        "GRUBlockCell(x: T, h_prev: T, w_ru: T, w_c: T, b_ru: T, b_c: T) \
         -> (r: T, u: T, c: T, h: T) { T: type }",
        move |_| {
            let core = core.clone();
            several(move |context| gru(&core, context))
        },
    );
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// The elements of an input that must have the shape `dims`.
fn read(context: &Context, input: usize, what: &str, dims: &[usize]) -> Result<Vec<f32>> {
    args::expect_shape(context.input(input), what, dims)?;
    values::read(context, context.input(input))
}

/// Weights and a bias for an input beside a state.
struct Layer {
    weights: Tensor,
    bias: Vec<f32>,
    width: usize,
    cells: usize,
}

impl Layer {
    fn read(
        context: &Context,
        [weights, bias]: [usize; 2],
        [width, cells]: [usize; 2],
        gates: usize,
    ) -> Result<Self> {
        ensure!(width.min(cells) > 0, InvalidArgument, "the input and the state must have columns");
        let shape = args::joined(&[&[width + cells, gates * cells]])?;
        Ok(Self {
            weights: values::tensor(
                context,
                &shape,
                &read(context, weights, "the weights", &shape)?,
            )?,
            bias: read(context, bias, "the bias", &shape[1..])?,
            width,
            cells,
        })
    }

    fn apply(
        &self,
        core: &Registry,
        context: &Context,
        x: &[f32],
        state: &[f32],
    ) -> Result<Vec<f32>> {
        let rows = x.chunks(self.width).zip(state.chunks(self.cells));
        let shape = [rows.len(), self.width + self.cells];
        let joined = Vec::from_iter(rows.flat_map(|(x, state)| x.iter().chain(state)).copied());
        let operands = vec![values::tensor(context, shape, &joined)?, self.weights.clone()];
        let product = core.evaluate(context.device(), "MatMul", Attrs::new(), operands)?;
        let sums = product[0].as_slice::<f32>()?.iter().zip(self.bias.iter().cycle());
        Ok(sums.map(|(product, bias)| product + bias).collect())
    }
}

struct Lstm {
    core: Arc<Registry>,
    forget_bias: f32,
    clip: Option<f32>,
    has_peepholes: bool,
    /// The places of the input gate, the forget gate, the candidate and the output gate.
    gates: [usize; 4],
}

impl Lstm {
    /// The outputs are zero from the step `seq_len_max` on.
    fn run(&self, context: &Context) -> Result<Vec<Tensor>> {
        let first = context.input_count() - 8;
        let x = context.input(first);
        let (steps, [batch, width]) = if first == 0 {
            (1, args::dims(x, "x")?)
        } else {
            let [time, batch, width] = args::dims(x, "x")?;
            let steps = args::size(context.input(0), "seq_len_max")?;
            ensure!(steps <= time, InvalidArgument, "seq_len_max exceeds the {time} steps");
            (steps, [batch, width])
        };
        let [_, cells] = args::dims(context.input(first + 1), "cs_prev")?;
        let mut cell = read(context, first + 1, "cs_prev", &[batch, cells])?;
        let mut hidden = read(context, first + 2, "h_prev", &[batch, cells])?;
        let layer = Layer::read(context, [first + 3, first + 7], [width, cells], 4)?;
        let mut peepholes = vec![[0.0; 3]; cells];
        for gate in (0..3).filter(|_| self.has_peepholes) {
            let weights = read(context, first + 4 + gate, "a peephole", &[cells])?;
            peepholes.iter_mut().zip(weights).for_each(|(all, weight)| all[gate] = weight);
        }

        let shape = args::joined(&[&x.dims()[..x.rank() - 1], &[cells]])?;
        let mut results = values::zeros::<[f32; 7]>(context, &shape)?;
        let inputs = values::read::<f32>(context, x)?;
        let times =
            inputs.chunks((batch * width).max(1)).zip(results.chunks_mut(cell.len().max(1)));
        for (x, results) in times.take(steps) {
            let sums = layer.apply(&self.core, context, x, &hidden)?;
            for (at, result) in results.iter_mut().enumerate() {
                let sums =
                    self.gates.map(|gate| sums[(at / cells * 4 + gate) * cells + at % cells]);
                *result = self.advance(sums, peepholes[at % cells], cell[at]);
                cell[at] = result[1];
                hidden[at] = result[6];
            }
        }
        columns(context, &shape, &results)
    }

    /// The op's seven outputs for one cell.
    fn advance(&self, sums: [f32; 4], peepholes: [f32; 3], before: f32) -> [f32; 7] {
        let input = sigmoid(sums[0] + before * peepholes[0]);
        let forget = sigmoid(sums[1] + self.forget_bias + before * peepholes[1]);
        let candidate = sums[2].tanh();
        let cell = candidate * input + before * forget;
        let cell = self.clip.map_or(cell, |clip| cell.clamp(-clip, clip));
        let output = sigmoid(sums[3] + cell * peepholes[2]);
        [input, cell, forget, output, candidate, cell.tanh(), cell.tanh() * output]
    }
}

fn gru(core: &Registry, context: &Context) -> Result<Vec<Tensor>> {
    let [batch, width] = args::dims(context.input(0), "x")?;
    let [_, cells] = args::dims(context.input(1), "h_prev")?;
    let x = values::read(context, context.input(0))?;
    let hidden = read(context, 1, "h_prev", &[batch, cells])?;
    let gates =
        Layer::read(context, [2, 4], [width, cells], 2)?.apply(core, context, &x, &hidden)?;
    let gate =
        |gate: usize, at: usize| sigmoid(gates[(at / cells * 2 + gate) * cells + at % cells]);
    let kept = Vec::from_iter(hidden.iter().enumerate().map(|(at, state)| state * gate(0, at)));
    let sums = Layer::read(context, [3, 5], [width, cells], 1)?.apply(core, context, &x, &kept)?;
    let result = |at: usize| {
        let update = gate(1, at);
        let candidate = sums[at].tanh();
        [gate(0, at), update, candidate, candidate + update * (hidden[at] - candidate)]
    };
    columns(context, &[batch, cells].into(), &Vec::from_iter((0..hidden.len()).map(result)))
}

/// A tensor for each place in the results, of the weights' type.
fn columns<const N: usize>(
    context: &Context,
    shape: &Shape,
    results: &[[f32; N]],
) -> Result<Vec<Tensor>> {
    let dtype = context.input(context.input_count() - 1).dtype();
    let column = |place: usize| Vec::from_iter(results.iter().map(|result| result[place]));
    (0..N).map(|place| values::tensor_as(context, dtype, shape, &column(place))).collect()
}
