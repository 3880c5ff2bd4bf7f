//! Calls every op with arbitrary types, shapes, values and attributes. Each call must end in an
//! error, or in outputs of the declared types. The draws lean towards what fits together, so that
//! calls get past the first checks.

use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;
use rondel_device::Device;
use rondel_graph::{Attr, AttrKind, AttrSpec, Attrs, Node, Signature, Signatures};
use rondel_kernel::{Services, Step, Variable, call_kernel};
use rondel_status::Code;
use rondel_tensor::PartialShape;

use super::{OPS, client};
use crate::support::prelude::*;

struct Draw {
    state: u64,
    /// The rank and the shape that most tensors of this call have.
    rank: usize,
    shape: Shape,
    /// The resources and variants that earlier calls gave.
    objects: Vec<Tensor>,
}

impl Draw {
    fn below(&mut self, count: usize) -> usize {
        self.state = self
            .state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 33) as usize % count
    }

    fn of<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    fn int(&mut self) -> i64 {
        match self.below(16) {
            0 => self.of(&[i64::MIN, i64::MAX, i32::MIN.into(), i32::MAX.into(), 1 << 29, 1 << 40]),
            _ => self.of(&[-2, -1, 0, 0, 1, 1, 1, 2, 2, 3]),
        }
    }

    fn dims(&mut self, rank: usize) -> Shape {
        let mut shape: Shape =
            (0..rank).map(|_| self.of(&[0, 1, 1, 2, 2, 2, 2, 2, 2, 3])).collect();
        if shape.contains(&0) && self.below(4) == 0 {
            let axis = self.below(rank);
            shape[axis] <<= 40; // It takes no memory, and must take no time.
        }
        shape
    }

    fn attr(&mut self, op: &str, spec: &AttrSpec) -> Attr {
        let rank = if op.contains("3D") { 5 } else { 4 };
        if spec.is_list && spec.kind == AttrKind::Int && self.below(8) > 0 {
            let (pairs, ends) = if spec.name == "explicit_paddings" { (2, 0) } else { (1, 1) };
            let value =
                |at| if at < pairs || at >= (rank - 1) * pairs { ends } else { self.int().max(1) };
            return (0..rank * pairs).map(value).collect::<Vec<i64>>().into();
        }
        if spec.is_list {
            return Attr::List((0..self.below(3)).map(|_| self.value(op, spec)).collect());
        }
        self.value(op, spec)
    }

    fn value(&mut self, op: &str, spec: &AttrSpec) -> Attr {
        let name = &*spec.name;
        let is_index = name.len() > 1 && name.starts_with('T')
            || ["Index", "shape_type"].contains(&name)
            || op.contains("Random");
        match spec.kind {
            AttrKind::Type if self.below(6) == 0 => {
                DType::from_number(self.below(24) as i32).into()
            }
            AttrKind::Type => {
                if is_index { self.of(&[DType::I32, DType::I64, DType::F32]) } else { DType::F32 }
                    .into()
            }
            AttrKind::Int if name == "N" || name.starts_with("num") || name.starts_with("Nord") => {
                self.below(4).into()
            }
            AttrKind::Int => self.int().into(),
            AttrKind::Float => self.of(&[0.0, 0.5, 1.0, -1.0, f32::NAN]).into(),
            AttrKind::Bool => (self.below(2) == 0).into(),
            AttrKind::Shape => self.of(&[PartialShape::UNKNOWN, self.shape.clone().into()]).into(),
            AttrKind::Tensor => self.tensor(DType::F32).into(),
            _ => self
                .of::<&str>(match name {
                    "padding" => &["SAME", "VALID", "EXPLICIT"],
                    "data_format" => &["NHWC", "NCHW"],
                    "mode" => &["REFLECT", "SYMMETRIC"],
                    "fused_ops" => &["BiasAdd", "Add", "Relu", "Mul"],
                    "equation" => &[
                        "ab,bc->ac",
                        "...a,...a->...",
                        "aa->a",
                        "...->...",
                        "a...->aa...",
                        "a,b->",
                        "->",
                    ],
                    _ => &["", "%s", "IGNORE", "("],
                })
                .into(),
        }
    }

    fn tensor(&mut self, dtype: DType) -> Tensor {
        let rank = self.rank;
        let any_rank = self.below(6);
        let shape = match self.below(8) + if dtype.is_integer() { 3 } else { 0 } {
            0..=3 => self.shape.clone(),
            4 => self.dims(rank),
            5 => self.dims(any_rank),
            6 | 8 => Shape::SCALAR,
            7 => [self.shape.last().map_or(2, |&size| size.min(3))].into(),
            9 => [rank].into(),
            _ => [rank, 2].into(),
        };
        let bytes: Vec<u8> = match dtype.size() {
            _ if dtype == DType::F32 => (0..shape.elements())
                .flat_map(|_| self.of(&[0.0, 1.0, -2.5, 3.0, f32::NAN]).to_ne_bytes())
                .collect(),
            Some(size) => (0..shape.elements())
                .flat_map(|_| self.int().to_le_bytes().into_iter().take(size))
                .collect(),
            None if dtype == DType::String => return Tensor::zeros(dtype, shape).unwrap(),
            None => return self.object(dtype),
        };
        Tensor::from_bytes(dtype, shape, &bytes).unwrap_or_else(|_| self.object(dtype)) // There is no complex scalar.
    }

    fn object(&mut self, dtype: DType) -> Tensor {
        let made: Vec<_> = self
            .objects
            .iter()
            .rev()
            .filter(|object| object.dtype() == dtype)
            .take(16)
            .cloned()
            .collect();
        match dtype {
            _ if !made.is_empty() && (dtype == DType::Variant || self.below(2) == 0) => {
                self.of(&made)
            }
            DType::Resource => self.variable(DType::F32),
            _ => Tensor::variant(()),
        }
    }

    fn variable(&mut self, dtype: DType) -> Tensor {
        let variable = Variable::new("v", dtype);
        variable.lock().set(self.tensor(dtype));
        Tensor::resource(Arc::new(variable))
    }

    /// Makes one call, and returns what went wrong with it.
    fn call(&mut self, device: &Arc<Device>, signature: &Signature) -> Option<String> {
        let op = &*signature.name;
        self.rank = self.of(&[0, 1, 2, 2, 3, 4, 4, 5]);
        self.shape = self.dims(self.rank);
        let mut attrs = Attrs::new();
        for spec in &signature.attrs {
            if spec.default.is_none() || self.below(3) == 0 {
                attrs.set(&spec.name, self.attr(op, spec));
            }
        }
        let node = Node::new(op.into(), OPS.signature(op)?.clone(), attrs, &[]).ok()?;
        let kernel = OPS.create(&KernelSpec::new(&node, device, &Services::default())).ok()?;
        let input = |(at, &dtype)| {
            if node.is_ref_input(at) { self.variable(dtype) } else { self.tensor(dtype) }
        };
        let inputs: Vec<Tensor> = node.input_types().iter().enumerate().map(input).collect();
        let typed = |(at, (tensor, &dtype)): (usize, (&Tensor, _))| {
            tensor.dtype() == dtype || node.is_ref_input(at)
        };
        inputs.iter().zip(node.input_types()).enumerate().all(typed).then_some(())?;

        let mut slots: Vec<_> = inputs.iter().cloned().map(Some).collect();
        let mut outputs = vec![None; node.output_types().len()];
        let fault = match call_kernel(
            &*kernel,
            device,
            &Step::builder(0).build(),
            &mut slots,
            &mut outputs,
        ) {
            Err(error) => (error.code() == Code::Internal || error.message().contains("dead"))
                .then_some(error.to_string())?,
            Ok(()) => {
                let outputs: Vec<Tensor> = outputs.into_iter().flatten().collect();
                self.objects.extend(
                    outputs.iter().filter(|output| output.dtype().size().is_none()).cloned(),
                );
                let wrong = |&at: &usize| {
                    outputs[at].dtype() != node.output_types()[at] && !node.is_ref_output(at)
                };
                format!("output {} has the wrong type", (0..outputs.len()).find(wrong)?)
            }
        };
        Some(format!("{fault}, given {inputs:?} and {:?}", node.attrs))
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::with_cases(4) })]

    #[test]
    fn no_call_panics(state: u64) {
        let mut draw = Draw { state, rank: 0, shape: Shape::SCALAR, objects: Vec::new() };
        let client = client(1);
        let mut faults = BTreeMap::new();
        for _ in 0..5 {
            for signature in OPS.signatures() {
                faults.extend((0..20).filter_map(|_| draw.call(&client.devices()[0], signature)).map(|it| (&signature.name, it)));
            }
        }
        prop_assert!(faults.is_empty(), "{faults:#?}");
    }
}
