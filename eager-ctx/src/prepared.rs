//! A kernel or a program that is ready to run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rondel_device::Device;
use rondel_kernel::{Kernel, Memory, Step, call_kernel};
use rondel_runtime::Program;
use rondel_status::{Result, ResultExt, Status, status};
use rondel_sync::oneshot;
use rondel_tensor::{DType, Tensor};
use smallvec::{SmallVec, smallvec};

use crate::handle::Handle;

pub(crate) type Outputs = SmallVec<[Tensor; 1]>;

pub(crate) struct Prepared {
    /// The name of the op or the function.
    pub op: String,
    /// The device that runs it, and that has its outputs.
    pub device: Arc<Device>,
    /// The ordinals of the devices that it touches, its own first.
    pub ordinals: Vec<usize>,
    pub output_types: Vec<DType>,
    pub body: Body,
}

pub(crate) enum Body {
    Kernel {
        kernel: Box<dyn Kernel>,
        is_stateful: bool,
    },
    Function(Program),
    /// A function that all the processes of a job call together.
    Joint {
        program: Program,
        /// Where this process's outputs start among the fetches.
        first_output: usize,
    },
}

impl Prepared {
    pub fn is_stateful(&self) -> bool {
        match &self.body {
            Body::Kernel { is_stateful, .. } => *is_stateful,
            Body::Function(program) | Body::Joint { program, .. } => program.is_stateful(),
        }
    }

    /// Runs it once in `step`.
    #[inline(always)]
    pub fn run(&self, step: &Arc<Step>, inputs: &[&Handle]) -> Result<Outputs> {
        match &self.body {
            Body::Kernel { kernel, .. } => match self.compute_borrowed(&**kernel, inputs) {
                Some(output) => Ok(Outputs::from_buf([output.context(|| self.describe())?])),
                None => self.run_kernel(&**kernel, step, inputs),
            },
            Body::Function(program) => self.run_program(program, 0, step, inputs),
            Body::Joint { program, first_output } => {
                self.run_program(program, *first_output, step, inputs)
            }
        }
    }

    /// Offers the kernel one or two inputs that are at hand, [without their reference
    /// counts](Kernel::compute_borrowed).
    #[inline(always)]
    fn compute_borrowed(&self, kernel: &dyn Kernel, inputs: &[&Handle]) -> Option<Result<Tensor>> {
        let values: &[&Tensor] = match *inputs {
            [x] => &[x.on_host()?],
            [x, y] => &[x.on_host()?, y.on_host()?],
            _ => return None,
        };
        catch_unwind(AssertUnwindSafe(|| kernel.compute_borrowed(&self.device, values)))
            .unwrap_or_else(|payload| Some(Err(Status::from_panic("the kernel", &*payload))))
    }

    fn run_kernel(
        &self,
        kernel: &dyn Kernel,
        step: &Arc<Step>,
        inputs: &[&Handle],
    ) -> Result<Outputs> {
        let mut values = SmallVec::<[_; 3]>::new();
        for (index, input) in inputs.iter().enumerate() {
            values.push(Some(self.bring(input, kernel.input_memory(index), step)?));
        }
        let mut outputs: SmallVec<[_; 3]> = smallvec![None; self.output_types.len()];
        call_kernel(kernel, &self.device, step, &mut values, &mut outputs)
            .context(|| self.describe())?;
        Ok(outputs.into_iter().flatten().collect())
    }

    /// The value of an input, on the kernel's device and in the memory that the kernel wants.
    fn bring(&self, input: &Handle, memory: Memory, step: &Step) -> Result<Tensor> {
        let device = &self.device;
        let mut value = input.wait()?;
        if value.device_buffer().is_some() && !Arc::ptr_eq(input.device(), device) {
            let source = input.device();
            let (promise, mut copy) = oneshot();
            source.transfer(value, device, Box::new(|outcome| promise.set(outcome)));
            let late =
                |_| status!(DeadlineExceeded, "a copy from {source} to {device} did not finish");
            value = copy.wait(input.deadline()).map_err(late)??;
        }
        match (memory, value.device_buffer(), device.streams()) {
            (Memory::Host, Some(_), _) => device.read(value, step.deadline()),
            (Memory::Device, None, Some(streams)) => streams.upload(&value),
            _ => Ok(value),
        }
    }

    fn run_program(
        &self,
        program: &Program,
        first_output: usize,
        step: &Arc<Step>,
        inputs: &[&Handle],
    ) -> Result<Outputs> {
        let feeds = inputs.iter().map(|input| input.wait()).collect::<Result<Vec<_>>>()?;
        let fetched = program.executor().run(step.clone(), &feeds, Default::default())?;
        let dead = || status!(InvalidArgument, "{} returned a dead tensor", self.op);
        let outputs = fetched.into_iter().skip(first_output).take(self.output_types.len());
        outputs.map(|output| output.ok_or_else(dead)).collect()
    }

    fn describe(&self) -> String {
        format!("{} on {}", self.op, self.device)
    }
}
