//! What all GPU kernels share: how they are registered, what they see, and the way back to the
//! CPU's kernel.

use std::borrow::Cow;
use std::sync::Arc;

use rondel_cuda::{Function, Gpu, Strided};
use rondel_device::Streams;
use rondel_kernel::{Context, Kernel, KernelSpec, Memory, Registry};
use rondel_status::{Code, Result, Status};
use rondel_tensor::{DType, Shape, Tensor};
use smallvec::SmallVec;

pub type Body = Box<dyn Fn(&mut Call<'_, '_>) -> Result<()> + Send + Sync>;

/// The CPU's kernel takes this node, or this run of it.
#[cold]
pub fn declined() -> Status {
    Status::new(Code::Unimplemented, "left to the CPU")
}

/// Declines unless `condition` holds. A kernel declines before it writes to anything that others
/// can see.
#[inline]
pub fn require(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(declined()) }
}

pub fn body(
    body: impl Fn(&mut Call<'_, '_>) -> Result<()> + Send + Sync + 'static,
) -> Result<Body> {
    Ok(Box::new(body))
}

/// Declines a node unless the type in an attribute is a float.
pub fn floats(spec: &KernelSpec<'_>, attr: &str) -> Result<()> {
    require(spec.attr::<DType>(attr)?.is_float())
}

pub struct Kernels<'a> {
    ops: &'a mut Registry,
    cpu: Arc<Registry>,
}

impl<'a> Kernels<'a> {
    pub fn new(ops: &'a mut Registry) -> Self {
        Self { cpu: Arc::new(ops.clone()), ops }
    }

    /// A kernel for each of the ops in `names`. `arguments` says where each of the signature's
    /// inputs must be, and its last entry repeats.
    pub fn define(
        &mut self,
        names: &str,
        arguments: &'static [Memory],
        factory: impl Fn(&KernelSpec<'_>) -> Result<Body> + Copy + Send + Sync + 'static,
    ) {
        self.specialize(names, move |spec, cpu| {
            let gpu = Gpu::shared(spec.device()).ok_or_else(declined)?;
            let node = spec.node();
            // A list, which these ops have only as their first argument, takes the inputs that the
            // others leave.
            let count = node.input_types().len();
            let repeats = count.saturating_sub(node.signature().inputs.len());
            let inputs = (0..count)
                .map(|index| arguments[index.saturating_sub(repeats).min(arguments.len() - 1)]);
            Ok(Box::new(GpuKernel { gpu, body: factory(spec)?, cpu, inputs: inputs.collect() }))
        });
    }

    /// Keeps the CPU's kernel, for ops that never read the elements of the inputs that may be in
    /// `Memory::Any`.
    pub fn pass(&mut self, names: &str, inputs: &'static [Memory], outputs: Memory) {
        self.specialize(names, move |_, cpu| Ok(Box::new(Passing { cpu, inputs, outputs })));
    }

    fn specialize(
        &mut self,
        names: &str,
        factory: impl Fn(&KernelSpec<'_>, Box<dyn Kernel>) -> Result<Box<dyn Kernel>>
        + Copy
        + Send
        + Sync
        + 'static,
    ) {
        for name in names.split_whitespace() {
            let cpu = self.cpu.clone();
            // If the CPU's factory refuses the node, the registry asks it again and reports why.
            let factory = move |spec: &KernelSpec<'_>| {
                factory(spec, cpu.create(spec).map_err(|_| declined())?)
            };
            let _a_registry_may_lack_the_op = self.ops.specialize(name, "GPU", factory);
        }
    }
}

struct GpuKernel {
    gpu: Arc<Gpu>,
    body: Body,
    cpu: Box<dyn Kernel>,
    inputs: Vec<Memory>,
}

impl Kernel for GpuKernel {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        match (self.body)(&mut Call { gpu: &self.gpu, context }) {
            Err(error)
                if matches!(
                    error.code(),
                    Code::Unimplemented | Code::InvalidArgument | Code::OutOfRange
                ) =>
            {
                for index in 0..context.input_count() {
                    let input = context.take_input(index);
                    context.set_input(index, context.to_host(input)?);
                }
                self.cpu.compute(context)
            }
            outcome => outcome,
        }
    }

    fn input_memory(&self, index: usize) -> Memory {
        self.inputs[index]
    }

    fn output_memory(&self, _: usize) -> Memory {
        Memory::Device
    }
}

struct Passing {
    cpu: Box<dyn Kernel>,
    inputs: &'static [Memory],
    outputs: Memory,
}

impl Kernel for Passing {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        self.cpu.compute(context)
    }

    fn input_memory(&self, index: usize) -> Memory {
        self.inputs[index.min(self.inputs.len() - 1)]
    }

    fn output_memory(&self, _: usize) -> Memory {
        self.outputs
    }
}

/// One run of a GPU kernel.
pub struct Call<'a, 'b> {
    pub gpu: &'a Gpu,
    pub context: &'a mut Context<'b>,
}

impl Call<'_, '_> {
    /// An input, wherever it is.
    #[inline]
    pub fn raw(&self, index: usize) -> &Tensor {
        self.context.input(index)
    }

    /// An input on the card. One that is still on the host is uploaded.
    #[inline]
    pub fn input(&self, index: usize) -> Result<Cow<'_, Tensor>> {
        self.gpu.reach(self.raw(index))
    }

    /// The same, but a single element stays where it is, since it can travel inside a command.
    #[inline]
    pub fn operand(&self, index: usize) -> Result<Cow<'_, Tensor>> {
        if self.raw(index).len() == 1 {
            Ok(Cow::Borrowed(self.raw(index)))
        } else {
            self.input(index)
        }
    }

    /// The elements of a host input of `int32` or `int64`.
    pub fn ints(&self, index: usize) -> Result<SmallVec<[i64; 8]>> {
        let input = self.context.to_host(self.raw(index).clone())?;
        match input.dtype() {
            DType::I32 => Ok(input.as_slice::<i32>()?.iter().map(|&value| value.into()).collect()),
            _ => input.as_slice().map(SmallVec::from_slice),
        }
    }

    /// The same of a vector.
    pub fn vector(&self, index: usize) -> Result<SmallVec<[i64; 8]>> {
        require(self.raw(index).rank() == 1).and_then(|()| self.ints(index))
    }

    /// The same of a scalar.
    pub fn scalar(&self, index: usize) -> Result<i64> {
        require(self.raw(index).rank() == 0).and_then(|()| Ok(self.ints(index)?[0]))
    }

    pub fn allocate(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        self.gpu.allocate(dtype, shape.into())
    }

    /// Room for a result whose every element depends on the same element of the inputs in
    /// `candidates`: one of those, if nobody else holds it.
    #[inline]
    pub fn reuse(
        &self,
        candidates: std::ops::Range<usize>,
        dtype: DType,
        shape: &Shape,
    ) -> Result<Tensor> {
        let is_spare = |input: &&Tensor| {
            input.device_buffer().is_some()
                && input.is_unique()
                && input.dtype() == dtype
                && input.shape() == shape
        };
        candidates
            .map(|index| self.raw(index))
            .find(is_spare)
            .cloned()
            .map_or_else(|| self.allocate(dtype, shape.clone()), Ok)
    }

    /// A new tensor of `shape` that holds a walk over `dims`.
    pub fn collect(
        &self,
        dtype: DType,
        shape: impl Into<Shape>,
        dims: &[usize],
        walk: Strided<'_>,
    ) -> Result<Tensor> {
        let result = self.allocate(dtype, shape)?;
        self.gpu.map(Function::Copy, dims, &Strided::dense(&result, dims), &[walk]).map(|()| result)
    }

    /// `input` with its dimensions in the order of a valid `permutation`.
    pub fn transpose(&self, input: &Tensor, permutation: &[usize]) -> Result<Tensor> {
        let shape: Shape = permutation.iter().map(|&axis| input.dims()[axis]).collect();
        if permutation.iter().filter(|&&axis| input.dims()[axis] != 1).is_sorted() {
            return input.clone().reshape(shape);
        }
        let strides = Strided::strides_of(input.dims());
        let walk = Strided::new(input, 0, permutation.iter().map(|&axis| strides[axis]).collect());
        self.collect(input.dtype(), shape.clone(), &shape, walk)
    }

    /// Sets the only output.
    #[inline]
    pub fn finish(&mut self, result: Tensor) -> Result<()> {
        self.context.set_output(0, result);
        Ok(())
    }
}

/// An axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let axis = if axis < 0 { axis + rank as i64 } else { axis };
    require((0..rank as i64).contains(&axis)).map(|()| axis as usize)
}

/// The elements before, along and after the axes in `range`.
pub fn around(dims: &[usize], range: std::ops::Range<usize>) -> [usize; 3] {
    [&dims[..range.start], &dims[range.clone()], &dims[range.end..]]
        .map(|part| part.iter().product())
}
