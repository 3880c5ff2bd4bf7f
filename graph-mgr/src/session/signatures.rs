//! Calling a SavedModel by its signatures' keys.

use std::collections::BTreeMap;

use rondel_formats::SignatureDef;
use rondel_graph::{NodeDef, TensorName, did_you_mean};
use rondel_status::{Result, bail, status};
use rondel_tensor::{DType, Tensor};

use super::{Callable, Session, types_and_values};
use crate::StepOptions;

/// A call of a signature in the graph's own names, as [`Session::prepare`] takes them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Translation<'a> {
    /// The inputs that were named, and then those that have a default.
    pub feeds: Vec<(&'a str, DType)>,
    /// The values of those last feeds.
    pub defaults: Vec<Tensor>,
    /// The outputs.
    pub fetches: Vec<&'a str>,
}

impl Session {
    /// A SavedModel's signatures, by name.
    pub fn signatures(&self) -> &BTreeMap<String, SignatureDef> {
        &self.signatures
    }

    /// The signature of this name. The error lists those that exist.
    pub fn signature(&self, name: &str) -> Result<&SignatureDef> {
        self.signatures.get(name).ok_or_else(|| {
            status!(
                NotFound,
                "the model has no signature '{name}'{}",
                choices(name, &self.signatures)
            )
        })
    }

    /// Calls a SavedModel's signature with inputs by key, and returns all its outputs by key.
    pub fn call(
        &self,
        signature: &str,
        inputs: &[(&str, Tensor)],
    ) -> Result<BTreeMap<String, Tensor>> {
        self.call_with(signature, inputs, &StepOptions::default())
    }

    /// Like [`call`](Self::call), with a time-out, a cancellation token or a collector.
    pub fn call_with(
        &self,
        signature: &str,
        inputs: &[(&str, Tensor)],
        options: &StepOptions,
    ) -> Result<BTreeMap<String, Tensor>> {
        let (step, values) = self.prepare_call(signature, inputs)?;
        self.name_outputs(signature, step.call_with(&values, options)?)
    }

    /// Like [`call`](Self::call), but to be awaited, as [`run_async`](Self::run_async) is.
    pub async fn call_async(
        &self,
        signature: &str,
        inputs: &[(&str, Tensor)],
    ) -> Result<BTreeMap<String, Tensor>> {
        let (step, values) = self.prepare_call(signature, inputs)?;
        self.name_outputs(signature, step.call_async(&values, &StepOptions::default()).await?)
    }

    /// The step that gives all of a signature's outputs, and the values of its feeds.
    fn prepare_call(
        &self,
        signature: &str,
        inputs: &[(&str, Tensor)],
    ) -> Result<(Callable, Vec<Tensor>)> {
        let (keys, mut values) = types_and_values(inputs);
        let outputs = Vec::from_iter(self.signature(signature)?.outputs.keys().map(String::as_str));
        let Translation { feeds, defaults, fetches } =
            self.translate(signature, &keys, &outputs)?;
        values.extend(defaults);
        Ok((self.prepare_for(&feeds, &values, &fetches, &[])?, values))
    }

    fn name_outputs(
        &self,
        signature: &str,
        fetched: Vec<Tensor>,
    ) -> Result<BTreeMap<String, Tensor>> {
        Ok(self.signature(signature)?.outputs.keys().cloned().zip(fetched).collect())
    }

    /// Turns a signature's keys into the graph's names.
    pub fn translate(
        &self,
        signature: &str,
        inputs: &[(&str, DType)],
        outputs: &[&str],
    ) -> Result<Translation<'_>> {
        let definition = self.signature(signature)?;
        let tensor = |what: &str, key: &str| {
            let infos = if what == "input" { &definition.inputs } else { &definition.outputs };
            let missing = || {
                status!(
                    InvalidArgument,
                    "the signature '{signature}' has no {what} '{key}'{}",
                    choices(key, infos)
                )
            };
            infos.get(key).map(|info| &*info.name).ok_or_else(missing)
        };
        let mut feeds = inputs
            .iter()
            .map(|&(key, dtype)| Ok((tensor("input", key)?, dtype)))
            .collect::<Result<Vec<_>>>()?;
        let mut defaults = Vec::new();
        for (key, value) in
            definition.defaults.iter().filter(|(key, _)| inputs.iter().all(|input| input.0 != *key))
        {
            feeds.push((tensor("input", key)?, value.dtype()));
            defaults.push(value.clone());
        }
        let fetches = outputs.iter().map(|key| tensor("output", key)).collect::<Result<_>>()?;
        Ok(Translation { feeds, defaults, fetches })
    }

    /// A signature that has `tensor` as an input, and its key there.
    pub(super) fn input_key(&self, tensor: &str) -> Option<(&str, &str)> {
        let tensor = TensorName::parse(tensor);
        self.signatures.iter().find_map(|(signature, definition)| {
            let mut inputs = definition.inputs.iter();
            let (key, _) = inputs.find(|(_, info)| TensorName::parse(&info.name) == tensor)?;
            Some((&**signature, &**key))
        })
    }

    /// Fails if the nodes of a step still hold the placeholder of a signature's input.
    pub(super) fn check_inputs_are_fed(&self, nodes: &[NodeDef]) -> Result<()> {
        for node in nodes.iter().filter(|node| node.op == "Placeholder") {
            if let Some((signature, key)) = self.input_key(&node.name) {
                let info = &self.signatures[signature].inputs[key];
                bail!(
                    InvalidArgument,
                    "the signature '{signature}' needs its input '{key}', {}{}, to be fed",
                    info.dtype,
                    info.shape
                );
            }
        }
        Ok(())
    }
}

/// The nearest of the keys, or else all of them.
fn choices<V>(wrong: &str, known: &BTreeMap<String, V>) -> String {
    let names: Vec<&str> = known.keys().map(String::as_str).collect();
    match did_you_mean(wrong, names.iter().copied()) {
        _ if names.is_empty() => "; it has none".into(),
        hint if hint.is_empty() => format!("; it has '{}'", names.join("', '")),
        hint => hint,
    }
}
