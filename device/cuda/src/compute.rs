//! The array operations of a [`Gpu`]. Each checks its operands, so that no command reaches outside
//! them.

use rondel_device::Streams;
use rondel_status::{Result, ensure, status};
use rondel_tensor::{DType, Tensor};
use smallvec::SmallVec;

use crate::command::SMALL_ELEMENTS;
use crate::command::{Command, KERNEL_TYPES, Kind};
use crate::layout::{count, describe, index};
use crate::stream::Access;
use crate::{Function, Gpu, Reduction, Strided};

/// The same for the multiplications in a matrix product.
const SMALL_PRODUCT: usize = 1 << 17;

/// A product with more multiplications, or more of them for each element, goes to cuBLAS. Its call
/// costs more.
const OWN_PRODUCT: (usize, usize) = (1 << 22, 256);

/// A reduction is cut into parts until it has about this many threads, or the parts get short.
const REDUCING_THREADS: usize = 1 << 17;

/// The sizes of `batch` products of an `m × k` matrix `a` and a `k × n` matrix `b`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct MatMul {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Whether `a` and `b` are stored transposed.
    pub transposed: [bool; 2],
    /// Whether `a` and `b` hold one matrix for the whole batch.
    pub shared: [bool; 2],
}

impl MatMul {
    /// Products of matrices that are neither transposed nor shared.
    pub fn new(batch: usize, m: usize, n: usize, k: usize) -> Self {
        Self { batch, m, n, k, ..Self::default() }
    }

    /// The strides by batch, row and column of `a` and of `b`.
    pub(crate) fn strides(&self) -> [[usize; 3]; 2] {
        [(0, self.m, self.k), (1, self.k, self.n)].map(|(side, rows, columns)| {
            let matrix = if self.shared[side] { 0 } else { rows * columns };
            if self.transposed[side] { [matrix, 1, rows] } else { [matrix, columns, 1] }
        })
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(Kind::MatMul, (self.batch * self.m * self.n) as u32);
        command.dims[..3].copy_from_slice(&[self.m, self.n, self.k].map(|size| size as u32));
        for (packed, strides) in command.strides[1..].iter_mut().zip(self.strides()) {
            packed[..3].copy_from_slice(&strides.map(|stride| stride as i32));
        }
        command
    }
}

/// The kernels that move elements of `dtype` without looking at them.
fn mover(dtype: DType) -> DType {
    match dtype.size() {
        _ if dtype.is_float() => dtype,
        Some(2) => DType::F16,
        Some(4) => DType::F32,
        Some(8) => DType::I64,
        _ => DType::U8,
    }
}

fn float(tensor: &Tensor) -> Result<DType> {
    ensure!(
        tensor.dtype().is_float(),
        Unimplemented,
        "this GPU kernel takes floats, not {}",
        tensor.dtype()
    );
    Ok(tensor.dtype())
}

fn expect(tensor: &Tensor, dtype: DType, dims: &[usize]) -> Result<()> {
    let fits = tensor.dtype() == dtype && tensor.len() == count(dims)? as usize;
    ensure!(
        fits,
        InvalidArgument,
        "expected {dtype}{dims:?}, but got {}{}",
        tensor.dtype(),
        tensor.shape()
    );
    Ok(())
}

/// The type of the kernels for `function`, given those of its result and inputs.
fn kernel_type(function: Function, result: DType, inputs: &[DType]) -> Result<DType> {
    ensure!(
        inputs.len() == function.arity(),
        InvalidArgument,
        "{function:?} takes {} inputs",
        function.arity()
    );
    let (dtype, fits) = match function {
        Function::Cast => (result, true),
        Function::Copy => (mover(result), inputs == [result]),
        Function::Select => (mover(result), inputs == [result, result, DType::Bool]),
        _ if function.compares() => (inputs[0], inputs[0] == inputs[1] && result == DType::Bool),
        _ => (result, inputs.iter().all(|&input| input == result)),
    };
    ensure!(fits, InvalidArgument, "{function:?} does not make {result} of {inputs:?}");
    let exists = dtype.is_float()
        || (KERNEL_TYPES.contains(&dtype) && (function as u8) < Function::Cast as u8);
    ensure!(exists, Unimplemented, "there is no GPU kernel for {function:?} on {dtype}");
    Ok(dtype)
}

/// Inputs must be on the card (see [`reach`](Self::reach)), except where said otherwise.
impl Gpu {
    /// Applies `function` to `inputs`, broadcast to the shape of `result`, which may be one of
    /// them. An input of one element may be on the host, unless it is cast.
    pub fn apply(&self, function: Function, result: &Tensor, inputs: &[&Tensor]) -> Result<()> {
        let dims = result.dims();
        if inputs.iter().all(|input| input.dims() == dims || input.rank() == 0) {
            // The common case is one flat run, which needs no checks of its own.
            let mut command = Command { rank: 1, ..Command::new(Kind::Map, index(result.len())?) };
            let mut operands = SmallVec::<[_; 4]>::new();
            for (slot, &tensor) in [result].iter().chain(inputs).enumerate().take(4) {
                command.strides[slot][0] = (tensor.rank() > 0).into();
                operands.push((tensor, 0));
            }
            command.dims[0] = command.count;
            ensure!(
                inputs.len() < 4,
                InvalidArgument,
                "{function:?} takes {} inputs",
                function.arity()
            );
            return self.run_map(function, command, &operands);
        }
        let inputs: SmallVec<[_; 3]> =
            inputs.iter().map(|input| Strided::broadcast(input, dims)).collect::<Result<_>>()?;
        self.map(function, dims, &Strided::dense(result, dims), &inputs)
    }

    /// Like [`apply`](Self::apply), over an array of `dims` that each operand is walked as.
    pub fn map(
        &self,
        function: Function,
        dims: &[usize],
        result: &Strided<'_>,
        inputs: &[Strided<'_>],
    ) -> Result<()> {
        ensure!(
            inputs.len() < 4,
            InvalidArgument,
            "{function:?} takes {} inputs",
            function.arity()
        );
        let mut command = Command::new(Kind::Map, count(dims)?);
        let walks = || [result].into_iter().chain(inputs);
        if command.count > 0 {
            walks().try_for_each(|walk| walk.check(dims))?;
            describe(
                &mut command,
                dims,
                &walks().map(|walk| &walk.strides[..]).collect::<SmallVec<[_; 4]>>(),
            )?;
        }
        self.run_map(
            function,
            command,
            &walks().map(|walk| (walk.tensor, walk.start)).collect::<SmallVec<[_; 4]>>(),
        )
    }

    /// Takes the result and then the inputs, each with the element that it starts at.
    fn run_map(
        &self,
        function: Function,
        mut command: Command,
        operands: &[(&Tensor, usize)],
    ) -> Result<()> {
        let types: SmallVec<[_; 4]> = operands.iter().map(|(tensor, _)| tensor.dtype()).collect();
        let dtype = kernel_type(function, types[0], &types[1..])?;
        if command.count == 0 {
            return Ok(());
        }
        command.function = function as u8;
        command.other = types[1].number() as u8;
        command.immediates = 0b1110;
        let mut is_vector = command.rank == 1 && !function.compares();
        let mut accesses = SmallVec::<[_; 4]>::new();
        for (slot, &(tensor, start)) in operands.iter().enumerate() {
            if slot > 0
                && tensor.device_buffer().is_none()
                && tensor.len() == 1
                && function != Function::Cast
            {
                let bytes = tensor.as_bytes()?;
                bytemuck::bytes_of_mut(&mut command.operands[slot])[..bytes.len()]
                    .copy_from_slice(bytes);
                continue;
            }
            let place = self.place(tensor)?;
            command.operands[slot] =
                place.address + (start * tensor.dtype().size().unwrap_or(0)) as u64;
            command.immediates &= !(1 << slot);
            is_vector &= command.operands[slot].is_multiple_of(16) && command.strides[slot][0] == 1;
            accesses.push(if slot == 0 {
                Access::Write(place.history)
            } else {
                Access::Read(place.history)
            });
        }
        let is_small = command.count as usize <= SMALL_ELEMENTS;
        if is_vector && !is_small && !matches!(function, Function::Cast | Function::Select) {
            command.kind = Kind::Vector as u8;
        }
        self.issue(dtype, &command, &accesses, is_small)
    }

    /// Reduces the middle axis of `input`, seen as an array of `[outer, axis, inner]`. Indices are
    /// `int32` or `int64`.
    pub fn reduce(
        &self,
        reduction: Reduction,
        result: &Tensor,
        input: &Tensor,
        dims: [usize; 3],
    ) -> Result<()> {
        let dtype = float(input)?;
        let [outer, axis, inner] = dims;
        let finds = matches!(reduction, Reduction::ArgMin | Reduction::ArgMax);
        let index_type = if result.dtype() == DType::I32 { DType::I32 } else { DType::I64 };
        expect(input, dtype, &dims)?;
        expect(result, if finds { index_type } else { dtype }, &[outer, inner])?;

        // Partial results of half precision would be rounded twice, so those are cut only when very
        // long.
        let lanes = if inner == 1 && axis >= 16 { 32 } else { 1 };
        let shortest = lanes * if dtype.size() == Some(2) { 1024 } else { 64 };
        let parts = if finds {
            1
        } else {
            (REDUCING_THREADS / (result.len() * lanes).max(1)).min(axis / shortest).max(1)
        };
        let partial =
            (parts > 1).then(|| self.allocate(dtype, [outer, parts, inner].into())).transpose()?;
        let mut command = Command::new(Kind::Reduce, count(&[outer, parts, inner])?);
        command.function = reduction as u8;
        command.other = index_type.number() as u8;
        command.extra = lanes as u32;
        command.dims[..4].copy_from_slice(&[
            index(axis)?,
            inner as u32,
            parts as u32,
            axis.div_ceil(parts) as u32,
        ]);
        command.operands[2] = axis as u64;
        self.run(dtype, command, &[partial.as_ref().unwrap_or(result), input], input.len())?;
        let rest = if reduction == Reduction::Mean { Reduction::Sum } else { reduction };
        partial.map_or(Ok(()), |partial| self.reduce(rest, result, &partial, [outer, parts, inner]))
    }

    /// Picks `indices` along the middle axis of `input`, seen as an array of
    /// `[outer, axis, inner]`.
    pub fn gather(
        &self,
        result: &Tensor,
        input: &Tensor,
        dims: [usize; 3],
        indices: &[i64],
    ) -> Result<()> {
        let [outer, axis, inner] = dims;
        expect(input, result.dtype(), &dims)?;
        expect(result, input.dtype(), &[outer, indices.len(), inner])?;
        let mut command = Command::new(Kind::Gather, result.len() as u32);
        command.dims[..3].copy_from_slice(&[axis, indices.len(), inner].map(|size| size as u32));
        self.run(
            mover(input.dtype()),
            command,
            &[result, input, &self.upload_indices(indices, axis)?],
            result.len(),
        )
    }

    /// Adds each row of `input` to the row of `result` that `ids` names, of which there are
    /// `segments`. Negative ids are skipped. The sums are the same on every run.
    pub fn segment_sum(
        &self,
        result: &Tensor,
        input: &Tensor,
        ids: &[i64],
        segments: usize,
    ) -> Result<()> {
        let dtype = float(input)?;
        let inner = result.len().checked_div(segments).unwrap_or(0);
        ensure!(
            ids.iter().all(|&id| id < segments as i64),
            InvalidArgument,
            "a segment id is not below {segments}"
        );
        expect(result, dtype, &[segments, inner])?;
        if result.is_empty() {
            return Ok(());
        }
        expect(input, dtype, &[ids.len(), inner])?;
        let mut rows: Vec<_> =
            (0..ids.len() as u32).filter(|&row| ids[row as usize] >= 0).collect();
        rows.sort_by_key(|&row| ids[row as usize]);
        let starts = (0..=segments as i64)
            .map(|id| rows.partition_point(|&row| ids[row as usize] < id) as u32);
        let table =
            self.upload(&Tensor::vector(&starts.chain(rows.iter().copied()).collect::<Vec<_>>()))?;
        let mut command = Command::new(Kind::Segments, result.len() as u32);
        command.dims[..2].copy_from_slice(&[segments as u32, inner as u32]);
        self.run(dtype, command, &[result, input, &table], result.len().max(input.len()))
    }

    /// The softmax along the last axis, or its logarithm. The result may be the input.
    pub fn softmax(&self, result: &Tensor, input: &Tensor, log: bool) -> Result<()> {
        let command = Command { extra: log.into(), ..rows(Kind::Softmax, result, input)? };
        self.run(
            input.dtype(),
            command,
            &[result, input],
            input.len().max(command.threads() as usize),
        )
    }

    /// The cross-entropy of each row of `logits` with its label, and the gradient, which may
    /// replace the logits.
    pub fn cross_entropy(
        &self,
        losses: &Tensor,
        gradient: &Tensor,
        logits: &Tensor,
        labels: &[i64],
    ) -> Result<()> {
        let command = rows(Kind::CrossEntropy, gradient, logits)?;
        expect(logits, losses.dtype(), &[labels.len(), command.dims[0] as usize])?;
        expect(losses, logits.dtype(), &[labels.len()])?;
        let labels = self.upload_indices(labels, command.dims[0] as usize)?;
        let work = logits.len().max(command.threads() as usize);
        self.run(logits.dtype(), command, &[gradient, logits, &labels, losses], work)
    }

    /// Matrix products, accumulated in at least single precision and never in TF32.
    pub fn matmul(&self, result: &Tensor, a: &Tensor, b: &Tensor, product: &MatMul) -> Result<()> {
        let dtype = float(result)?;
        let &MatMul { batch, m, n, k, shared, .. } = product;
        expect(result, dtype, &[batch, m, n])?;
        expect(a, dtype, &[if shared[0] { 1 } else { batch }, m, k])?;
        expect(b, dtype, &[if shared[1] { 1 } else { batch }, k, n])?;
        if result.is_empty() {
            return Ok(());
        }
        let work = result.len() * k;
        if work <= OWN_PRODUCT.0 && k <= OWN_PRODUCT.1 {
            let elements = result.len().max(work / (SMALL_PRODUCT / SMALL_ELEMENTS));
            return self.run(dtype, product.command(), &[result, a, b], elements);
        }
        let [result, a, b] = [self.place(result)?, self.place(a)?, self.place(b)?];
        let accesses =
            [Access::Write(result.history), Access::Read(a.history), Access::Read(b.history)];
        let operands = [result.address, a.address, b.address];
        self.compute
            .enqueue(&accesses, |driver, stream| driver.gemm(stream, dtype, product, operands))
    }

    fn upload_indices(&self, indices: &[i64], bound: usize) -> Result<Tensor> {
        let check = |&index: &i64| {
            let valid = u32::try_from(index).ok().filter(|&index| (index as usize) < bound);
            valid
                .ok_or_else(|| status!(InvalidArgument, "the index {index} is not in [0, {bound})"))
        };
        self.upload(&Tensor::vector(&indices.iter().map(check).collect::<Result<Vec<_>>>()?))
    }

    /// Runs a command on whole tensors, of which it writes the first and any fourth. `work` counts
    /// elements.
    fn run(
        &self,
        dtype: DType,
        mut command: Command,
        operands: &[&Tensor],
        work: usize,
    ) -> Result<()> {
        let mut accesses = SmallVec::<[_; 4]>::new();
        for (slot, tensor) in operands.iter().enumerate() {
            let place = self.place(tensor)?;
            command.operands[slot] = place.address;
            accesses.push(if slot % 3 == 0 {
                Access::Write(place.history)
            } else {
                Access::Read(place.history)
            });
        }
        if command.count == 0 {
            Ok(())
        } else {
            self.issue(dtype, &command, &accesses, work <= SMALL_ELEMENTS)
        }
    }

    fn issue(
        &self,
        dtype: DType,
        command: &Command,
        accesses: &[Access<'_>],
        is_small: bool,
    ) -> Result<()> {
        if is_small {
            return self.compute.append(accesses, Some(dtype), command);
        }
        self.compute.enqueue(accesses, |driver, stream| {
            driver.launch(stream, dtype, std::slice::from_ref(command))
        })
    }
}

/// A command on the rows along the last axis.
fn rows(kind: Kind, result: &Tensor, input: &Tensor) -> Result<Command> {
    expect(result, float(input)?, input.dims())?;
    let length =
        *input.dims().last().ok_or_else(|| status!(InvalidArgument, "a scalar has no rows"))?;
    let mut command = Command::new(kind, input.len().checked_div(length).unwrap_or(0) as u32);
    command.dims[0] = index(length)?;
    Ok(command)
}
