//! Every GPU kernel beside the CPU's, at sizes that reach each of its paths.

use std::cell::Cell;

use rondel_cuda::Platform;
use rondel_graph::Attrs;
use rondel_graph_mgr::Runtime;
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

const UNARY: &str = "Neg Abs Square Sqrt Rsqrt Reciprocal Exp Log Log1p Tanh Sigmoid Erf Erfc Sin Cos Floor Relu \
                     ZerosLike OnesLike Softmax LogSoftmax";
const BINARY: &str = "AddV2 Sub Mul RealDiv Minimum Maximum SquaredDifference Pow Equal NotEqual Less LessEqual \
                      Greater GreaterEqual";
const SAME_SHAPE: &str = "ReluGrad TanhGrad SigmoidGrad SqrtGrad RsqrtGrad AddN";

struct Bench {
    runtime: Runtime,
    dtype: DType,
    random: Cell<u64>,
    cases: usize,
    faults: Vec<String>,
}

/// Returns the number of cases and their faults. `large` adds sizes that would take the fake
/// minutes.
pub fn compare(platform: &Platform, large: bool) -> (usize, Vec<String>) {
    let runtime = super::runtime(platform, 1).build().expect("a runtime");
    let mut bench =
        Bench { runtime, dtype: DType::F32, random: Cell::new(1), cases: 0, faults: Vec::new() };
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        bench.dtype = dtype;
        bench.cover(3, 5, 7);
        bench.cover(1, 1, 1);
        if large || dtype == DType::F32 {
            bench.cover(2, 37, 131);
        }
        if large {
            bench.cover(3, 301, 517);
        }
        bench.extremes(if large { 3_000_001 } else { 40_001 });
    }
    (bench.cases, bench.faults)
}

fn ints(values: &[i64]) -> Tensor {
    Tensor::vector(&values.iter().map(|&value| value as i32).collect::<Vec<_>>())
}

impl Bench {
    fn draw(&self, bound: usize) -> usize {
        self.random.set(
            self.random.get().wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407),
        );
        (self.random.get() >> 33) as usize % bound
    }

    fn cast(&self, tensor: Tensor, dtype: DType) -> Result<Tensor> {
        let cpu = &self.runtime.client().devices()[0];
        Ok(self
            .runtime
            .ops()
            .evaluate(cpu, "Cast", Attrs::new().with("DstT", dtype), vec![tensor])?
            .remove(0))
    }

    fn floats(&self, dims: &[usize], values: &[f32]) -> Tensor {
        Tensor::from_slice(dims, values)
            .and_then(|tensor| self.cast(tensor, self.dtype))
            .expect("floats")
    }

    /// Numbers between -2 and 2.
    fn any(&self, dims: &[usize]) -> Tensor {
        self.floats(
            dims,
            &Vec::from_iter(
                (0..dims.iter().product()).map(|_| self.draw(4001) as f32 / 1000.0 - 2.0),
            ),
        )
    }

    fn indices(&self, dims: &[usize], bound: usize) -> Tensor {
        let values = Vec::from_iter((0..dims.iter().product()).map(|_| self.draw(bound) as i64));
        Tensor::from_slice(dims, &values).expect("indices")
    }

    /// Runs each op on both devices. An element is the sum of `terms` numbers, whose errors add up.
    fn check(&mut self, ops: &str, attrs: &Attrs, inputs: &[Tensor], terms: usize) {
        for op in ops.split_whitespace() {
            self.cases += 1;
            if let Err(fault) = self.differ(op, attrs, inputs, terms) {
                let shapes: Vec<_> = inputs
                    .iter()
                    .map(|input| format!("{}{}", input.dtype(), input.shape()))
                    .collect();
                self.faults.push(format!("{op}({}) {attrs:?}: {fault}", shapes.join(", ")));
            }
        }
    }

    fn differ(
        &self,
        op: &str,
        attrs: &Attrs,
        inputs: &[Tensor],
        terms: usize,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let [cpu, gpu] = self.runtime.client().devices() else { unreachable!("one of each") };
        let [wanted, got] = [cpu, gpu]
            .map(|device| self.runtime.ops().evaluate(device, op, attrs.clone(), inputs.into()));
        for (want, got) in wanted?.into_iter().zip(got?) {
            got.device_buffer().ok_or("it fell back to the CPU")?;
            let got = gpu.read(got, super::soon())?;
            let tolerance = match want.dtype() {
                _ if got == want => continue,
                _ if (got.dtype(), got.shape()) != (want.dtype(), want.shape()) || terms == 0 => {
                    None
                }
                DType::F64 => Some(1e-13),
                DType::F32 => Some(4e-6), // TF32 would be a hundred times over this.
                DType::F16 => Some(2e-3),
                DType::BF16 => Some(1.6e-2),
                _ => None,
            };
            let tolerance: f64 = tolerance.ok_or_else(|| format!("got {got}, expected {want}"))?;
            let got = self.cast(got, DType::F64)?;
            let want = self.cast(want, DType::F64)?;
            for (index, (&got, &want)) in
                got.as_slice::<f64>()?.iter().zip(want.as_slice::<f64>()?).enumerate()
            {
                let is_close = (got - want).abs()
                    <= tolerance * (want.abs() + (terms as f64).sqrt())
                    && want.is_finite();
                if !(is_close || got == want || (got.is_nan() && want.is_nan())) {
                    return Err(format!("element {index} is {got}, not {want}").into());
                }
            }
        }
        Ok(())
    }

    fn cover(&mut self, a: usize, b: usize, c: usize) {
        let none = &Attrs::new();
        let x = self.any(&[a, b, c]);
        let y = self.any(&[a, b, c]);
        let with = |name: &str, value: i64| Attrs::new().with(name, value);
        let x_and = |other: Tensor| [x.clone(), other];
        let [i, j, k] = [a, b, c].map(|size| size as i64);
        self.check(UNARY, none, std::slice::from_ref(&x), 1);
        self.check(SAME_SHAPE, none, &x_and(y.clone()), 1);
        for other in [y.clone(), self.any(&[]), self.any(&[c]), self.any(&[a, 1, c])] {
            self.check(BINARY, none, &x_and(other), 1);
        }
        self.check("BiasAdd", none, &x_and(self.any(&[c])), 1);
        self.check("BiasAdd", &Attrs::new().with("data_format", "NCHW"), &x_and(self.any(&[b])), 1);
        self.check("BiasAddGrad", none, std::slice::from_ref(&x), a * b);
        self.check(
            "BiasAddGrad",
            &Attrs::new().with("data_format", "NCHW"),
            std::slice::from_ref(&x),
            a * c,
        );
        let condition = self.cast(self.indices(&[b, c], 2), DType::Bool).expect("booleans");
        self.check("SelectV2", none, &[condition.clone(), x.clone(), self.any(&[])], 0);
        self.check("Equal", none, &[self.indices(&[b, c], 3), self.indices(&[c], 3)], 0);
        for source in [
            DType::I8,
            DType::U16,
            DType::I32,
            DType::I64,
            DType::F16,
            DType::BF16,
            DType::F32,
            DType::F64,
        ] {
            let source = self.cast(x.clone(), source).expect("numbers");
            self.check("Cast", &Attrs::new().with("DstT", self.dtype), &[source], 1);
        }
        self.check("Cast", &Attrs::new().with("DstT", self.dtype), &[condition], 0);

        for axes in [&[0][..], &[1], &[-1], &[0, 2], &[1, 2], &[0, 1, 2]] {
            let terms =
                axes.iter().map(|&axis: &i64| [a, b, c][axis.rem_euclid(3) as usize]).product();
            self.check("Sum", none, &x_and(ints(axes)), terms);
            self.check("Mean", &Attrs::new().with("keep_dims", true), &x_and(ints(axes)), 1);
            self.check("Min Max", none, &x_and(ints(axes)), 0);
        }
        self.check("Prod", none, &x_and(ints(&[0])), 1);
        for axis in 0..3 {
            self.check("ArgMax ArgMin", none, &x_and(Tensor::scalar(axis)), 0);
        }
        self.check(
            "SparseSoftmaxCrossEntropyWithLogits",
            none,
            &[self.any(&[b, c]), self.indices(&[b], c)],
            4,
        );
        self.check(
            "UnsortedSegmentSum",
            none,
            &[x.clone(), self.indices(&[a, b], b), Tensor::scalar(b as i32 + 1)],
            16,
        );

        self.check("Fill", none, &[ints(&[j, k]), self.any(&[])], 0);
        self.check("BroadcastTo", none, &[self.any(&[b, 1]), ints(&[i, j, k])], 0);
        self.check("Tile", none, &x_and(ints(&[2, 1, 2])), 0);
        self.check("Transpose", none, &x_and(ints(&[2, 0, 1])), 0);
        self.check("Slice", none, &[x.clone(), ints(&[0, j / 2, k / 3]), ints(&[-1, 1, k / 2])], 0);
        let masks = with("shrink_axis_mask", 1).with("end_mask", 4).with("new_axis_mask", 2);
        self.check(
            "StridedSlice",
            &masks,
            &[x.clone(), ints(&[-1, 0, -1]), ints(&[0, 0, 0]), ints(&[1, 1, -2])],
            0,
        );
        for (axis, size) in [a, b, c].into_iter().enumerate() {
            let along = Tensor::scalar(axis as i32);
            self.check("ConcatV2", none, &[x.clone(), y.clone(), along.clone()], 0);
            self.check("Pack", &with("axis", axis as i64), &x_and(y.clone()), 0);
            self.check(
                "GatherV2",
                none,
                &[x.clone(), self.indices(&[2, size], size), along.clone()],
                0,
            );
            self.check("GatherV2", none, &[x.clone(), self.indices(&[], size), along.clone()], 0);
            self.check("Split", &with("num_split", 2), &[along, self.any(&[2 * a, 2 * b, 2])], 0);
        }
        self.check("Unpack", &with("num", i), std::slice::from_ref(&x), 0);

        for (flip_a, flip_b) in [(false, false), (false, true), (true, false), (true, true)] {
            let left = if flip_a { [c, b] } else { [b, c] };
            let right = if flip_b { [b + 2, c] } else { [c, b + 2] };
            let attrs = Attrs::new().with("transpose_a", flip_a).with("transpose_b", flip_b);
            self.check("MatMul", &attrs, &[self.any(&left), self.any(&right)], c);
            for batches in [[&[a][..], &[a]], [&[a], &[]], [&[], &[a]], [&[2, 1], &[a]]]
                .into_iter()
                .take(if b == 37 { 1 } else { 4 })
            {
                let inputs = [
                    self.any(&[batches[0], &left].concat()),
                    self.any(&[batches[1], &right].concat()),
                ];
                self.check(
                    "BatchMatMulV2",
                    &Attrs::new().with("adj_x", flip_a).with("adj_y", flip_b),
                    &inputs,
                    c,
                );
            }
        }
        self.check("Einsum", &Attrs::new().with("equation", "aqd,akd->kaq"), &x_and(y), c);
    }

    /// Special values, no elements, and one long axis.
    fn extremes(&mut self, long: usize) {
        let none = &Attrs::new();
        let nan = f32::NAN;
        let inf = f32::INFINITY;
        let values = [0.0, -0.0, 1.0, -1.0, 20.0, -20.0, inf, -inf, nan];
        let row = self.floats(&[9], &values);
        let column = self.floats(&[9, 1], &values);
        self.check(UNARY, none, std::slice::from_ref(&row), 1);
        self.check(BINARY, none, &[row.clone(), column], 1);
        self.check("Sum Min Max ArgMax ArgMin", none, &[row, Tensor::scalar(0)], 1);

        let empty = self.any(&[3, 0]);
        self.check("Neg ZerosLike", none, std::slice::from_ref(&empty), 0);
        for axis in 0..2 {
            self.check("Sum Prod Mean", none, &[empty.clone(), Tensor::scalar(axis)], 1);
        }
        self.check("MatMul", none, &[empty, self.any(&[0, 2])], 0);

        let x = self.any(&[long]);
        self.check("Sum", none, &[x.clone(), Tensor::scalar(0)], long);
        self.check("Max ArgMax Mean", none, &[x, Tensor::scalar(0)], 1);
        self.check("MatMul", none, &[self.any(&[3, 1000]), self.any(&[1000, 2])], 1000);
    }
}
