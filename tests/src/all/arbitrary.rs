//! Calls every op with arbitrary types, shapes, values and attributes. Each call must end in an
//! error, or in outputs of the declared types, soon, and within bounded memory. The draws lean
//! towards what fits together, so that calls get past the first checks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use proptest::prelude::*;
use rondel_device::{Client, Device};
use rondel_graph::{Attr, AttrKind, AttrSpec, Attrs, Node, Signature, Signatures};
use rondel_kernel::{KernelSpec, Registry, Services, Step, Variable, call_kernel};
use rondel_status::{Code, Result, Status};
use rondel_tensor::{ByteString, DType, PartialShape, Shape, Tensor};

use crate::memory::peak_of_this_thread;

/// For each op, in a round.
const CALLS: usize = 400;
const HANG: Duration = Duration::from_secs(120);
const DEVICE_BYTES: usize = 16 << 20;
/// Strings live outside the device's memory, and have limits of their own.
const MAX_BYTES: isize = 3 << 29;

static OPS: LazyLock<Registry> = LazyLock::new(crate::listing::every_op);

/// What the deployed models are fed: images, sounds, Examples, records and sentences.
static FILES: LazyLock<Vec<ByteString>> = LazyLock::new(|| {
    let mut files = Vec::new();
    for case in rondel_tests::deployed() {
        for (_, path) in case.feeds() {
            let feed = rondel_npy::read(path).unwrap();
            let strings = feed.as_strings().unwrap_or_default();
            let is_file = |string: &&ByteString| str::from_utf8(string).is_err();
            files.extend(
                strings.iter().take(1).chain(strings.iter().filter(is_file).take(3)).cloned(),
            );
        }
    }
    files
});

const WORDS: [&str; 12] =
    ["", "", "a", "a b", "1", "-2.5", "1,2", "é\0", "(a)|", r"\1", "farmhash64", "{}"];

struct Draw {
    state: u64,
    /// The rank and the shape that most tensors of this call have.
    rank: usize,
    shape: Shape,
    /// Likewise the element type, and the length of lists.
    dtype: DType,
    usual_count: usize,
    /// The strings, resources and variants that earlier calls gave.
    objects: HashMap<DType, Vec<Tensor>>,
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

    /// The length of a list, or the number of inputs of one kind.
    fn count(&mut self) -> usize {
        if self.below(8) == 0 { self.below(4) } else { self.usual_count }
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
        let is_window = ["ksize", "strides", "rates", "dilations", "paddings"]
            .iter()
            .any(|word| spec.name.contains(word));
        if spec.is_list && is_window && self.below(8) > 0 {
            let (pairs, ends) = if spec.name == "explicit_paddings" { (2, 0) } else { (1, 1) };
            let value =
                |at| if at < pairs || at >= (rank - 1) * pairs { ends } else { self.int().max(1) };
            return (0..rank * pairs).map(value).collect::<Vec<i64>>().into();
        }
        if spec.is_list {
            return Attr::List((0..self.count()).map(|_| self.value(op, spec)).collect());
        }
        self.value(op, spec)
    }

    fn value(&mut self, op: &str, spec: &AttrSpec) -> Attr {
        let name = &*spec.name;
        let is_index = name.len() > 1 && name.starts_with('T')
            || ["Index", "shape_type"].contains(&name)
            || op.contains("Random");
        let is_count = name.starts_with('N')
            || name.ends_with("RANK")
            || [
                "num",
                "num_split",
                "num_sparse",
                "num_partitions",
                "num_row_partition_tensors",
                "top_paths",
                "output_ragged_rank",
            ]
            .contains(&name);
        match spec.kind {
            AttrKind::Type if self.below(6) == 0 => {
                DType::from_number(self.below(24) as i32).into()
            }
            AttrKind::Type => {
                if is_index { self.of(&[DType::I32, DType::I64, DType::F32]) } else { self.dtype }
                    .into()
            }
            AttrKind::Int if is_count => self.count().into(),
            AttrKind::Int => self.int().into(),
            AttrKind::Float => self.of(&[0.0, 0.5, 1.0, -1.0, f32::NAN]).into(),
            AttrKind::Bool => (self.below(2) == 0).into(),
            AttrKind::Shape => self.of(&[PartialShape::UNKNOWN, self.shape.clone().into()]).into(),
            AttrKind::Tensor => self.tensor(DType::F32).into(),
            _ => self
                .of::<&str>(match name {
                    "padding" => &["SAME", "VALID", "EXPLICIT"],
                    "data_format" => &["NHWC", "NCHW"],
                    "mode" if op.contains("Pad") => &["REFLECT", "SYMMETRIC"],
                    "mode" => &["MIN_COMBINED", "MIN_FIRST", "SCALED"],
                    "input_encoding" | "output_encoding" => {
                        &["UTF-8", "UTF-16-BE", "UTF-32-BE", "shift_jis"]
                    }
                    "errors" => &["strict", "replace", "ignore"],
                    "unit" => &["BYTE", "UTF8_CHAR"],
                    "compression_type" => &["ZLIB", "GZIP"],
                    "set_operation" => &["a-b", "union", "intersection"],
                    "row_partition_types" => &["ROW_SPLITS", "FIRST_DIM_SIZE", "VALUE_ROWIDS"],
                    "input_order" => &["", "RSD", "DDSSRR"],
                    "kernel_type" => &["box", "lanczos5", "triangle"],
                    "method" => &["bilinear", "nearest"],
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
        self.tensor_of(dtype, shape)
    }

    fn tensor_of(&mut self, dtype: DType, shape: Shape) -> Tensor {
        let bytes: Vec<u8> = match dtype.size() {
            Some(size) if dtype.part() == DType::F32 => (0..shape.elements() * size / 4)
                .flat_map(|_| (self.float() as f32).to_ne_bytes())
                .collect(),
            Some(size) if dtype.part() == DType::F64 => {
                (0..shape.elements() * size / 8).flat_map(|_| self.float().to_ne_bytes()).collect()
            }
            Some(_) if dtype == DType::Bool => {
                (0..shape.elements()).map(|_| self.of(&[0, 1])).collect()
            }
            Some(size) if self.below(3) == 0 => {
                let value = self.of(&[0i64, 1, 2]).to_le_bytes();
                value[..size].repeat(shape.elements())
            }
            Some(size) => (0..shape.elements())
                .flat_map(|_| self.int().to_le_bytes().into_iter().take(size))
                .collect(),
            None if dtype == DType::String => {
                let strings = (0..shape.elements()).map(|_| self.string()).collect();
                return Tensor::from_strings(shape, strings).unwrap();
            }
            None => return self.object(dtype),
        };
        Tensor::from_bytes(dtype, shape, &bytes).unwrap_or_else(|_| self.object(dtype))
    }

    fn float(&mut self) -> f64 {
        match self.below(16) {
            0 => {
                self.of(&[f64::NAN, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e30, -1e30, 1e-30])
            }
            _ => self.of(&[0.0, 0.5, 1.0, 1.0, -2.5, 3.0]),
        }
    }

    /// A word, a file, or what an earlier call has encoded. It may be damaged.
    fn string(&mut self) -> ByteString {
        let mut bytes = match self.below(3) {
            0 => return self.of(&WORDS).as_bytes().into(),
            1 => self.of(&FILES).to_vec(),
            _ => self
                .object(DType::String)
                .as_strings()
                .unwrap_or_default()
                .first()
                .map_or(Vec::new(), |it| it.to_vec()),
        };
        for _ in 0..self.below(3).min(bytes.len()) {
            // Headers come first, and hold the sizes.
            let reach = self.of(&[48, 200, usize::MAX]).min(bytes.len());
            let at = self.below(reach);
            match self.below(8) {
                0 => bytes.truncate(at + 1),
                _ => bytes[at] = self.of(&[0, 1, 2, 0x7f, 0x80, 0xff]),
            }
        }
        bytes[..].into()
    }

    /// The indices, the values and the shape of a valid sparse tensor.
    fn sparse(&mut self, dtype: DType) -> Option<[Tensor; 3]> {
        let count = self.shape.elements();
        let entries = Vec::from_iter((0..count).filter(|_| self.below(2) == 0));
        let shape = self.shape.clone();
        let coordinate = |entry: usize, axis: usize| {
            (entry / shape[axis + 1..].iter().product::<usize>() % shape[axis]) as i64
        };
        let indices = entries
            .iter()
            .flat_map(|&entry| (0..shape.rank()).map(move |axis| coordinate(entry, axis)));
        Some([
            Tensor::from_slice([entries.len(), shape.rank()], &Vec::from_iter(indices)).ok()?,
            self.tensor_of(dtype, [entries.len()].into()),
            Vec::from_iter(shape.iter().map(|&size| size as i64)).into(),
        ])
    }

    /// Mends most of the inputs that together are a sparse or a ragged tensor, since few draws are.
    fn mend(&mut self, node: &Node, inputs: &mut [Tensor]) {
        let mut names = Vec::new();
        for argument in &node.signature().inputs {
            names.extend(vec![&*argument.name; argument.len(&node.attrs).unwrap_or(0)]);
        }
        let types = node.input_types();
        for (at, name) in names.iter().enumerate() {
            if self.below(8) == 0 || types[at] != DType::I64 {
                continue;
            }
            if name.ends_with("indices")
                && types.get(at + 2) == Some(&DType::I64)
                && let Some(parts) = self.sparse(types[at + 1])
            {
                inputs[at..at + 3].clone_from_slice(&parts);
            } else if name.ends_with("splits") || name.starts_with("row_partition") {
                let values = self.of(&[at + 1, at.saturating_sub(1), 1]);
                let count =
                    inputs.get(values).and_then(|it| it.dims().first().copied()).unwrap_or(0)
                        as i64;
                inputs[at] = [0, count / 2, count].into();
            }
        }
    }

    fn object(&mut self, dtype: DType) -> Tensor {
        let count = self.objects.get(&dtype).map_or(0, Vec::len);
        match dtype {
            _ if count > 0 && (dtype != DType::Resource || self.below(2) == 0) => {
                let reach = self.of(&[16, usize::MAX]).min(count);
                let pick = count - 1 - self.below(reach);
                self.objects[&dtype][pick].clone()
            }
            DType::Resource => self.variable(DType::F32),
            _ => Tensor::variant(()),
        }
    }

    fn variable(&mut self, dtype: DType) -> Tensor {
        let value = self.tensor(dtype);
        let variable = Variable::new("v", value.dtype());
        variable.lock().set(value);
        Tensor::resource(Arc::new(variable))
    }

    /// A call that owes nothing to an earlier one.
    fn fresh(&mut self, signature: &Signature) -> Option<Call> {
        self.rank = self.of(&[0, 1, 2, 2, 3, 4, 4, 5]);
        self.shape = self.dims(self.rank);
        self.dtype =
            self.of(&[DType::F32, DType::F32, DType::F32, DType::I64, DType::String, DType::C64]);
        self.usual_count = self.of(&[0, 1, 1, 2, 3]);
        let mut attrs = Attrs::new();
        for spec in &signature.attrs {
            if spec.default.is_none() || self.below(3) == 0 {
                attrs.set(&spec.name, self.attr(&signature.name, spec));
            }
        }
        let mut call = self.complete(&signature.name, attrs, &[])?;
        self.mend(&call.node, &mut call.inputs);
        Some(call)
    }

    /// A call that has those of the inputs that are of the right types.
    fn complete(&mut self, op: &str, attrs: Attrs, inputs: &[Tensor]) -> Option<Call> {
        let node = Node::new(op.into(), OPS.signature(op)?.clone(), attrs, &[]).ok()?;
        let mut call = Call { node, inputs: Vec::new() };
        for (at, &dtype) in call.node.input_types().iter().enumerate() {
            let input = match inputs.get(at) {
                _ if call.node.is_ref_input(at) => self.variable(dtype),
                Some(input) if input.dtype() == dtype => input.clone(),
                _ => Some(self.tensor(dtype)).filter(|input| input.dtype() == dtype)?,
            };
            call.inputs.push(input);
        }
        Some(call)
    }

    /// A call that differs from `parent` in one attribute or input. The shapes that its error names
    /// are likely to be the wanted ones.
    fn varied(&mut self, parent: &Call, error: &str) -> Option<Call> {
        let node = &parent.node;
        let mut attrs = node.attrs.clone();
        let mut inputs = parent.inputs.clone();
        let specs = &node.signature().attrs;
        if inputs.is_empty() || !specs.is_empty() && self.below(5) == 0 {
            let spec = specs.get(self.below(specs.len().max(1)))?;
            attrs.set(&spec.name, self.attr(node.op(), spec));
        } else {
            let at = self.below(inputs.len());
            let dtype = inputs[at].dtype();
            let mut shape = match self.below(6) {
                0..3 => shape_named_in(error).unwrap_or(Shape::SCALAR),
                3 => self.of(&inputs).shape().clone(),
                _ => inputs[at].shape().clone(),
            };
            if shape.rank() > 0 && self.below(4) == 0 {
                let axis = self.below(shape.rank());
                shape[axis] = self.of(&[0, 1, 2, 3, 4, 1 << 40]);
            }
            let is_small = shape.checked_elements().is_ok_and(|count| count < 1000);
            inputs[at] = if is_small && self.below(5) > 0 {
                self.tensor_of(dtype, shape)
            } else {
                self.tensor(dtype)
            };
        }
        self.complete(node.op(), attrs, &inputs)
    }

    /// Searches for a faulty call of one op. A call whose outcome is new has got further than
    /// others, or elsewhere, so later ones are varied from it.
    fn search(&mut self, device: &Arc<Device>, signature: &Signature) -> Option<String> {
        let mut parents = Vec::<(Call, String)>::new();
        let mut outcomes = HashSet::new();
        for _ in 0..CALLS {
            let call = if parents.is_empty() || self.below(6) == 0 {
                self.fresh(signature)
            } else {
                let reach = self.of(&[1, 1, 3, usize::MAX]).min(parents.len());
                let (parent, error) = &parents[parents.len() - 1 - self.below(reach)];
                self.varied(parent, error)
            };
            let Some(call) = call else { continue };
            let outcome = call.run(device);
            if let Some(fault) = call.fault(&outcome) {
                return Some(format!("{fault}, given {:?} and {:?}", call.inputs, call.node.attrs));
            }
            let error = outcome.as_ref().err().map_or("", Status::message);
            let gist = error
                .split('"')
                .next()
                .unwrap_or_default()
                .replace(|it: char| !it.is_alphabetic(), "");
            if outcomes.insert(gist) || outcome.is_ok() && self.below(4) == 0 {
                parents.push((call, error.into()));

                for object in outcome.into_iter().flatten().filter(is_small_object) {
                    self.objects.entry(object.dtype()).or_default().push(object);
                }
            }
        }
        None
    }
}

/// Text that is fed back without a bound grows to its limit, which takes an unoptimised build
/// minutes.
fn is_small_object(tensor: &Tensor) -> bool {
    let is_short = tensor.as_strings().unwrap_or_default().iter().all(|it| it.len() < 1 << 12);
    tensor.dtype().size().is_none() && tensor.len() < 100 && is_short
}

/// The first shape in a message, or one of the first rank in it.
fn shape_named_in(message: &str) -> Option<Shape> {
    let rank = |text: &str| text.chars().next()?.to_digit(10);
    if let Some((_, after)) = message.split_once("rank ")
        && let Some(rank) = rank(after.trim_start_matches("of "))
    {
        return Some((0..rank).map(|_| 2).collect());
    }
    let (sizes, _) = message.split_once('[')?.1.split_once(']')?;
    sizes.split_terminator(',').map(|size| size.parse().ok()).collect()
}

struct Call {
    node: Node,
    inputs: Vec<Tensor>,
}

impl Call {
    fn run(&self, device: &Arc<Device>) -> Result<Vec<Tensor>> {
        let kernel = OPS.create(&KernelSpec::new(&self.node, device, &Services::default()))?;
        let mut inputs = Vec::from_iter(self.inputs.iter().cloned().map(Some));
        let mut outputs = vec![None; self.node.output_types().len()];
        call_kernel(&*kernel, device, &Step::builder(0).build(), &mut inputs, &mut outputs)?;
        Ok(outputs.into_iter().flatten().collect())
    }

    fn fault(&self, outcome: &Result<Vec<Tensor>>) -> Option<String> {
        match outcome {
            Err(error) => (error.code() == Code::Internal || error.message().contains("dead"))
                .then(|| error.to_string()),
            Ok(outputs) => {
                let is_wrong = |&at: &usize| {
                    outputs[at].dtype() != self.node.output_types()[at]
                        && !self.node.is_ref_output(at)
                };
                Some(format!("output {} has the wrong type", (0..outputs.len()).find(is_wrong)?))
            }
        }
    }
}

/// Calls each op, and tells `progress` which is next. With one thread, this one does all the work.
fn faults(state: u64, progress: &mpsc::Sender<&'static str>) -> BTreeMap<&'static str, String> {
    let mut draw = Draw {
        state,
        rank: 0,
        shape: Shape::SCALAR,
        dtype: DType::F32,
        usual_count: 0,
        objects: HashMap::new(),
    };
    let client = Client::builder().threads(1).memory_limit(DEVICE_BYTES).build().unwrap();
    let mut faults = BTreeMap::new();
    // In the second round, every op can get what any other makes.
    for signature in OPS.signatures().repeat(2) {
        let op = &*signature.name;
        progress.send(op).unwrap();
        faults.extend(draw.search(&client.devices()[0], signature).map(|fault| (op, fault)));
        let peak = peak_of_this_thread();
        assert!(peak < MAX_BYTES, "{op} allocates {peak} bytes");
    }
    faults
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::with_cases(1) })]

    #[test]
    fn no_call_panics(state: u64) {
        let (progress, ops) = mpsc::channel();
        let calls = std::thread::spawn(move || faults(state, &progress));
        let mut op = "";
        loop {
            match ops.recv_timeout(HANG) {
                Ok(next) => op = next,
                Err(mpsc::RecvTimeoutError::Timeout) => prop_assert!(false, "{op} hangs"),
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
        }
        let faults = calls.join().map_err(|_| TestCaseError::fail(format!("it failed at {op}")))?;
        prop_assert!(faults.is_empty(), "{faults:#?}");
    }
}
