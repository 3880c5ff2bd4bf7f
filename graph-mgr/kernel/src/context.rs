//! What a kernel sees while it runs.

use std::fmt;
use std::sync::Arc;

use rondel_device::{Device, Pool};
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Shape, Tensor};

use crate::{Completion, Step, Variable, VariableGuard};

/// Where and when a kernel runs. Whoever runs kernels implements it; most kernels never ask.
pub trait Site {
    /// The step.
    fn step(&self) -> &Arc<Step>;

    /// The iteration of the surrounding loop.
    fn frame(&self) -> FrameIter;

    /// Notes that the kernel finishes later, and returns the means.
    fn defer(&mut self) -> Completion;
}

/// The inputs, outputs and surroundings of one run of a kernel.
///
/// The inputs are as many, and of the types, that the signature says. Their shapes are the kernel's
/// to check.
pub struct Context<'a> {
    inputs: &'a mut [Option<Tensor>],
    outputs: &'a mut [Option<Tensor>],
    device: &'a Arc<Device>,
    site: &'a mut dyn Site,
}

const TAKEN: &str = "the kernel has already taken this input";

impl<'a> Context<'a> {
    /// A context over the caller's slots. `outputs` start empty.
    #[inline]
    pub fn new(
        inputs: &'a mut [Option<Tensor>],
        outputs: &'a mut [Option<Tensor>],
        device: &'a Arc<Device>,
        site: &'a mut dyn Site,
    ) -> Self {
        Self { inputs, outputs, device, site }
    }

    /// The number of inputs.
    #[inline]
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The number of outputs.
    #[inline]
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// An input. Panics if it was taken.
    #[inline]
    pub fn input(&self, index: usize) -> &Tensor {
        self.inputs[index].as_ref().expect(TAKEN)
    }

    /// The inputs that have not been taken.
    #[inline]
    pub fn inputs(&self) -> impl Iterator<Item = &Tensor> + Clone {
        self.inputs.iter().flatten()
    }

    /// Takes an input, to pass it on or to overwrite it. Panics if it was taken.
    #[inline]
    pub fn take_input(&mut self, index: usize) -> Tensor {
        self.inputs[index].take().expect(TAKEN)
    }

    /// Takes an input if it is there. Only a Send runs with an input that is not, a dead one.
    #[inline]
    pub fn try_take_input(&mut self, index: usize) -> Option<Tensor> {
        self.inputs[index].take()
    }

    /// Puts back an input, for a kernel that hands over to another.
    pub fn set_input(&mut self, index: usize, tensor: Tensor) {
        self.inputs[index] = Some(tensor);
    }

    /// Sets an output.
    #[inline]
    pub fn set_output(&mut self, index: usize, tensor: Tensor) {
        drop(self.outputs[index].replace(tensor)); // Storing first lets the tensor go there straight from registers.
    }

    /// Takes back an output, for a kernel that finishes what another began.
    pub fn take_output(&mut self, index: usize) -> Option<Tensor> {
        self.outputs[index].take()
    }

    /// A host tensor with any contents, from the device's allocator. The kernel writes every
    /// element.
    #[inline]
    pub fn allocate(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        self.device.allocate(dtype, shape.into())
    }

    /// A host tensor of zeros or empty strings.
    pub fn zeros(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        if dtype == DType::String {
            return Tensor::zeros(dtype, shape);
        }
        let mut tensor = self.allocate(dtype, shape)?;
        tensor.as_bytes_mut()?.fill(0);
        Ok(tensor)
    }

    /// The variable behind an input that is a resource handle or a reference. The two are made
    /// alike, by [`Tensor::resource`]; an input that is not declared `ref` gets a reference's value
    /// instead.
    #[inline]
    pub fn variable(&self, index: usize) -> Result<&Variable> {
        self.input(index).as_object()
    }

    /// Locks the distinct variables behind several inputs, with their values in host memory.
    pub fn lock_variables<const N: usize>(
        &self,
        indices: [usize; N],
    ) -> Result<[VariableGuard<'_>; N]> {
        let mut guards = self.lock_variables_in_place(indices)?;
        for guard in &mut guards {
            if let Some(value) = guard.value().ok().filter(|value| value.device_buffer().is_some())
            {
                guard.set(self.to_host(value.clone())?);
            }
        }
        Ok(guards)
    }

    /// Like [`lock_variables`](Self::lock_variables), but leaves each value in the memory that it
    /// is in.
    pub fn lock_variables_in_place<const N: usize>(
        &self,
        indices: [usize; N],
    ) -> Result<[VariableGuard<'_>; N]> {
        let mut variables = [None; N];
        for (position, index) in indices.into_iter().enumerate() {
            variables[position] = Some((self.variable(index)?, position));
        }
        let mut variables = variables.map(|variable| variable.expect("filled above"));
        variables.sort_unstable_by_key(|&(variable, _)| std::ptr::from_ref(variable)); // One order, so no deadlock.
        for pair in variables.windows(2) {
            ensure!(
                !std::ptr::eq(pair[0].0, pair[1].0),
                InvalidArgument,
                "the variable '{}' is given twice",
                pair[0].0.name()
            );
        }
        let mut guards = [const { None }; N];
        for (variable, position) in variables {
            guards[position] = Some(variable.lock());
        }
        Ok(guards.map(|guard| guard.expect("filled above")))
    }

    /// A tensor in host memory. Inputs already are, but a variable's value on a GPU may not be;
    /// then this blocks.
    #[inline]
    pub fn to_host(&self, tensor: Tensor) -> Result<Tensor> {
        if tensor.device_buffer().is_none() {
            Ok(tensor)
        } else {
            self.device.read(tensor, self.step().deadline())
        }
    }

    /// The device.
    #[inline]
    pub fn device(&self) -> &'a Arc<Device> {
        self.device
    }

    /// The threads for parallel loops.
    #[inline]
    pub fn pool(&self) -> &'a Pool {
        self.device.pool()
    }

    /// The step.
    pub fn step(&self) -> &Arc<Step> {
        self.site.step()
    }

    /// The iteration of the surrounding loop.
    pub fn frame(&self) -> FrameIter {
        self.site.frame()
    }

    /// Finishes later, through the returned completion. The kernel calls this once, sets no output,
    /// and returns `Ok`.
    pub fn defer(&mut self) -> Completion {
        self.site.defer()
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("inputs", &self.inputs)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
