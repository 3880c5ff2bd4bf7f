use std::fmt;

use rondel_graph::{Attr, Attrs};
use rondel_status::Result;
use smallvec::SmallVec;

use crate::execute::{Engine, Operation};
use crate::handle::Handle;

/// An op or a function call that [`Context::op`](crate::Context::op) started.
#[must_use = "nothing happens until `run` or `output`"]
pub struct Op<'a> {
    engine: &'a Engine,
    name: &'a str,
    inputs: SmallVec<[&'a Handle; 4]>,
    attrs: Attrs,
    device: Option<&'a str>,
}

impl<'a> Op<'a> {
    pub(crate) fn new(engine: &'a Engine, name: &'a str) -> Self {
        Self { engine, name, inputs: SmallVec::new(), attrs: Attrs::new(), device: None }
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

    /// Asks for a device. Otherwise it runs where its first input is. An op on a variable always
    /// runs with that.
    pub fn device(mut self, device: &'a str) -> Self {
        self.device = Some(device);
        self
    }

    /// Runs it, and returns all its outputs.
    pub fn run(self) -> Result<Vec<Handle>> {
        let mut outputs = Vec::new();
        self.engine.execute(self.operation(), |output| outputs.push(output))?;
        Ok(outputs)
    }

    /// Runs it, and returns its first output.
    pub fn output(self) -> Result<Handle> {
        self.engine.first_output(self.operation())
    }

    fn operation(&self) -> Operation<'_> {
        Operation {
            name: self.name,
            attrs: &self.attrs,
            device: self.device,
            inputs: &self.inputs,
            policy: self.engine.policy,
        }
    }
}

impl fmt::Debug for Op<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Op")
            .field("name", &self.name)
            .field("inputs", &self.inputs)
            .field("attrs", &self.attrs)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
