//! The inputs that a model declares, and which of them each `--feed` is for.

use rondel_graph::{NodeDef, TensorName, did_you_mean};
use rondel_graph_mgr::Model;
use rondel_records::{Feed, Input, Source};
use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::PartialShape;

use super::args::FeedArg;

pub struct Inputs<'a> {
    model: &'a Model,
    signature: Option<&'a str>,
    /// The signature's inputs, or else the graph's placeholders.
    declared: Vec<Input>,
    /// Those that are scalars, but may take a file's rows one in each step.
    by_row: Vec<String>,
}

impl<'a> Inputs<'a> {
    pub fn of(model: &'a Model, signature: Option<&'a str>) -> Self {
        let declared = match signature {
            Some(name) => {
                let inputs = model.signatures.get(name).into_iter().flat_map(|it| &it.inputs);
                inputs.map(|(key, info)| Input::new(key, info.dtype, info.shape.clone())).collect()
            }
            None => {
                let nodes = model.graph.nodes.iter();
                nodes.filter(|node| node.op.starts_with("Placeholder")).filter_map(input).collect()
            }
        };
        Self { model, signature, declared, by_row: Vec::new() }
    }

    /// Lets the scalar inputs have rows, as they can when a batch is one row.
    pub fn allow_rows_for_scalars(&mut self) {
        for input in self.declared.iter_mut().filter(|input| input.shape.dims() == Some(&[])) {
            input.shape = PartialShape::UNKNOWN;
            self.by_row.push(input.name.clone());
        }
    }

    /// Whether this is a scalar input that [may have rows](Self::allow_rows_for_scalars).
    pub fn is_by_row(&self, name: &str) -> bool {
        self.by_row.iter().any(|scalar| scalar == self.key(name))
    }

    /// Each tensor that is fed, with its values. A file alone feeds only what no other option does.
    pub fn open(&self, args: &[FeedArg]) -> Result<Vec<(String, Feed)>> {
        let mut feeds = Vec::new();
        for FeedArg { tensor, source } in args {
            if let Some(name) = tensor {
                let feed = self.open_one(name, source).context(|| format!("the feed '{name}'"))?;
                feeds.push((name.clone(), feed));
            }
        }
        for FeedArg { source, .. } in args.iter().filter(|arg| arg.tensor.is_none()) {
            self.check_signature()?;
            let mut unfed = self.declared.clone();
            unfed.retain(|input| feeds.iter().all(|(name, _)| self.key(name) != input.name));
            ensure!(
                !unfed.is_empty(),
                InvalidArgument,
                "{source}: no input is left for it to feed"
            );
            for (index, feed) in source.open_all(&unfed)? {
                feeds.push((unfed[index].name.clone(), feed));
            }
        }
        Ok(feeds)
    }

    fn open_one(&self, name: &str, source: &Source) -> Result<Feed> {
        let key = self.key(name);
        if let Some(input) = self.declared.iter().find(|input| input.name == key) {
            return source.open(&Input { name: name.into(), ..input.clone() });
        }
        let mut nodes = self.model.graph.nodes.iter().filter(|_| self.signature.is_none());
        let node = nodes.find(|node| node.name == TensorName::parse(name).node);
        if let Some(constant) = node.filter(|node| node.op == "Const").and_then(input) {
            return source.open(&Input { name: name.into(), ..constant });
        }
        // With an array, a wrong name gets its error when the step is planned.
        if let Some(feed) = source.open_as_stored(name)? {
            return Ok(feed);
        }
        self.check_signature()?;
        ensure!(
            node.is_none(),
            InvalidArgument,
            "only a .npy or .npz file can feed it, since it is no placeholder and declares no type"
        );
        let names = Vec::from_iter(self.declared.iter().map(|input| &*input.name));
        let hint = did_you_mean(name, names.iter().copied());
        bail!(InvalidArgument, "there is no such input among {}{hint}", names.join(", "))
    }

    /// The name under which a tensor would be declared.
    fn key<'n>(&self, name: &'n str) -> &'n str {
        name.strip_suffix(":0").filter(|_| self.signature.is_none()).unwrap_or(name)
    }

    fn check_signature(&self) -> Result<()> {
        let signatures = &self.model.signatures;
        if let Some(name) = self.signature.filter(|&name| !signatures.contains_key(name)) {
            let hint = did_you_mean(name, signatures.keys().map(String::as_str));
            bail!(NotFound, "the model has no signature '{name}'{hint}");
        }
        Ok(())
    }
}

fn input(node: &NodeDef) -> Option<Input> {
    let shape = node.attrs.get("shape").unwrap_or(PartialShape::UNKNOWN);
    Some(Input::new(&node.name, node.attrs.get("dtype").ok()?, shape))
}
