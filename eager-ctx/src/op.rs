use rondel_graph::{Attr, Attrs};
use rondel_status::{Result, ensure};
use smallvec::SmallVec;

use crate::{Context, Handle};

/// An op or a function call that [`Context::op`] started.
#[must_use = "nothing happens until `run` or `output`"]
pub struct Op<'a> {
    context: &'a Context,
    name: &'a str,
    inputs: SmallVec<[&'a Handle; 4]>,
    attrs: Attrs,
    device: Option<&'a str>,
}

impl<'a> Op<'a> {
    pub(crate) fn new(context: &'a Context, name: &'a str) -> Self {
        Self { context, name, inputs: SmallVec::new(), attrs: Attrs::new(), device: None }
    }

    /// Adds an input.
    pub fn input(self, input: &'a Handle) -> Self {
        self.inputs([input])
    }

    /// Adds inputs.
    pub fn inputs(mut self, inputs: impl IntoIterator<Item = &'a Handle>) -> Self {
        self.inputs.extend(inputs);
        self
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.attrs.set(name, value);
        self
    }

    /// Asks for a device. Otherwise it runs where its first input is. An op on a variable always runs with that.
    pub fn device(mut self, device: &'a str) -> Self {
        self.device = Some(device);
        self
    }

    /// Runs it, and returns all its outputs.
    pub fn run(self) -> Result<Vec<Handle>> {
        self.execute().map(SmallVec::into_vec)
    }

    /// Runs it, and returns its first output.
    pub fn output(self) -> Result<Handle> {
        let outputs = self.execute()?;
        ensure!(!outputs.is_empty(), InvalidArgument, "{} has no outputs", self.name);
        Ok(outputs.into_iter().next().expect("checked above"))
    }

    fn execute(&self) -> Result<SmallVec<[Handle; 1]>> {
        self.context.execute(self.name, &self.attrs, self.device, &self.inputs, self.context.policy())
    }
}
