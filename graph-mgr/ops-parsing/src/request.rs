//! The six ops that parse Examples. They differ in whether keys are inputs or attributes, in their
//! names for those, and in which outputs they have.

use std::collections::HashMap;
use std::ops::Range;

use rondel_ops::support::prelude::*;
use rondel_tensor::{ByteString, PartialShape};

use crate::example::{Feature, Part, read};
use crate::outputs::{Batching, splits};

const MAY_BE_MISSING: &str = "feature_list_dense_missing_assumed_empty";

pub fn define(ops: &mut Registry) {
    for signature in [
        "ParseExample(serialized: string, names: string, sparse_keys: Nsparse*string, \
             dense_keys: Ndense*string, dense_defaults: Tdense) \
             -> (sparse_indices: Nsparse*int64, sparse_values: sparse_types, \
             sparse_shapes: Nsparse*int64, dense_values: Tdense) { Nsparse: int, Ndense: int, \
             sparse_types: list(type), Tdense: list(type), dense_shapes: list(shape) }",
        "ParseExampleV2(serialized: string, names: string, sparse_keys: string, \
             dense_keys: string, ragged_keys: string, dense_defaults: Tdense) \
             -> (sparse_indices: num_sparse*int64, sparse_values: sparse_types, \
             sparse_shapes: num_sparse*int64, dense_values: Tdense, \
             ragged_values: ragged_value_types, ragged_row_splits: ragged_split_types) \
             { Tdense: list(type), num_sparse: int, sparse_types: list(type), \
             ragged_value_types: list(type), ragged_split_types: list(type), \
             dense_shapes: list(shape) }",
        "ParseSingleExample(serialized: string, dense_defaults: Tdense) \
             -> (sparse_indices: num_sparse*int64, sparse_values: sparse_types, \
             sparse_shapes: num_sparse*int64, dense_values: Tdense) { num_sparse: int, \
             sparse_keys: list(string), dense_keys: list(string), sparse_types: list(type), \
             Tdense: list(type), dense_shapes: list(shape) }",
        "ParseSequenceExample(serialized: string, debug_name: string, \
             context_dense_defaults: Tcontext_dense) \
             -> (context_sparse_indices: Ncontext_sparse*int64, \
             context_sparse_values: context_sparse_types, \
             context_sparse_shapes: Ncontext_sparse*int64, \
             context_dense_values: Tcontext_dense, \
             feature_list_sparse_indices: Nfeature_list_sparse*int64, \
             feature_list_sparse_values: feature_list_sparse_types, \
             feature_list_sparse_shapes: Nfeature_list_sparse*int64, \
             feature_list_dense_values: feature_list_dense_types, \
             feature_list_dense_lengths: Nfeature_list_dense*int64) \
             { feature_list_dense_missing_assumed_empty: list(string), \
             context_sparse_keys: list(string), context_dense_keys: list(string), \
             feature_list_sparse_keys: list(string), feature_list_dense_keys: list(string), \
             Ncontext_sparse: int = 0, Ncontext_dense: int = 0, Nfeature_list_sparse: int = 0, \
             Nfeature_list_dense: int = 0, context_sparse_types: list(type) = [], \
             Tcontext_dense: list(type) = [], feature_list_dense_types: list(type) = [], \
             context_dense_shapes: list(shape) = [], \
             feature_list_sparse_types: list(type) = [], \
             feature_list_dense_shapes: list(shape) = [] }",
        "ParseSequenceExampleV2(serialized: string, debug_name: string, \
             context_sparse_keys: string, context_dense_keys: string, \
             context_ragged_keys: string, feature_list_sparse_keys: string, \
             feature_list_dense_keys: string, feature_list_ragged_keys: string, \
             feature_list_dense_missing_assumed_empty: bool, \
             context_dense_defaults: Tcontext_dense) \
             -> (context_sparse_indices: Ncontext_sparse*int64, \
             context_sparse_values: context_sparse_types, \
             context_sparse_shapes: Ncontext_sparse*int64, \
             context_dense_values: Tcontext_dense, \
             context_ragged_values: context_ragged_value_types, \
             context_ragged_row_splits: context_ragged_split_types, \
             feature_list_sparse_indices: Nfeature_list_sparse*int64, \
             feature_list_sparse_values: feature_list_sparse_types, \
             feature_list_sparse_shapes: Nfeature_list_sparse*int64, \
             feature_list_dense_values: feature_list_dense_types, \
             feature_list_dense_lengths: Nfeature_list_dense*int64, \
             feature_list_ragged_values: feature_list_ragged_value_types, \
             feature_list_ragged_outer_splits: feature_list_ragged_split_types, \
             feature_list_ragged_inner_splits: feature_list_ragged_split_types) \
             { Ncontext_sparse: int = 0, Tcontext_dense: list(type) = [], \
             context_sparse_types: list(type) = [], \
             context_ragged_value_types: list(type) = [], \
             context_ragged_split_types: list(type) = [], \
             context_dense_shapes: list(shape) = [], Nfeature_list_sparse: int = 0, \
             Nfeature_list_dense: int = 0, feature_list_dense_types: list(type) = [], \
             feature_list_sparse_types: list(type) = [], \
             feature_list_ragged_value_types: list(type) = [], \
             feature_list_ragged_split_types: list(type) = [], \
             feature_list_dense_shapes: list(shape) = [] }",
        "ParseSingleSequenceExample(serialized: string, \
             feature_list_dense_missing_assumed_empty: string, \
             context_sparse_keys: Ncontext_sparse*string, \
             context_dense_keys: Ncontext_dense*string, \
             feature_list_sparse_keys: Nfeature_list_sparse*string, \
             feature_list_dense_keys: Nfeature_list_dense*string, \
             context_dense_defaults: Tcontext_dense, debug_name: string) \
             -> (context_sparse_indices: Ncontext_sparse*int64, \
             context_sparse_values: context_sparse_types, \
             context_sparse_shapes: Ncontext_sparse*int64, \
             context_dense_values: Tcontext_dense, \
             feature_list_sparse_indices: Nfeature_list_sparse*int64, \
             feature_list_sparse_values: feature_list_sparse_types, \
             feature_list_sparse_shapes: Nfeature_list_sparse*int64, \
             feature_list_dense_values: feature_list_dense_types) { Ncontext_sparse: int = 0, \
             Ncontext_dense: int = 0, Nfeature_list_sparse: int = 0, \
             Nfeature_list_dense: int = 0, context_sparse_types: list(type) = [], \
             Tcontext_dense: list(type) = [], feature_list_dense_types: list(type) = [], \
             context_dense_shapes: list(shape) = [], \
             feature_list_sparse_types: list(type) = [], \
             feature_list_dense_shapes: list(shape) = [] }",
    ] {
        ops.define(signature, |spec| {
            let request = Request::new(spec)?;
            several(move |context| request.run(context))
        });
    }
}

/// Strings that a node has in some of its inputs, or in an attribute.
enum Words {
    Inputs(Range<usize>),
    Fixed(Vec<Vec<u8>>),
}

impl Words {
    fn of(spec: &KernelSpec, name: &str) -> Result<Self> {
        if let Some(inputs) = inputs_called(spec, name) {
            return Ok(Self::Inputs(inputs));
        }
        let words: Vec<&[u8]> = spec.node().attrs.optional(name)?.unwrap_or_default();
        Ok(Self::Fixed(words.into_iter().map(Vec::from).collect()))
    }

    fn get<'a>(&'a self, context: &'a Context) -> Result<Vec<&'a [u8]>> {
        let mut words = Vec::new();
        match self {
            Self::Fixed(fixed) => words.extend(fixed.iter().map(Vec::as_slice)),
            Self::Inputs(inputs) => {
                for input in inputs.clone() {
                    words.extend(context.input(input).as_strings()?.iter().map(|word| &**word));
                }
            }
        }
        Ok(words)
    }
}

fn inputs_called(spec: &KernelSpec, name: &str) -> Option<Range<usize>> {
    let node = spec.node();
    let mut start = 0;
    for argument in &node.signature().inputs {
        let count = argument.len(&node.attrs).ok()?;
        if argument.name == name {
            return Some(start..start + count);
        }
        start += count;
    }
    None
}

/// The features that are wanted of one part of the Examples.
struct Wanted {
    part: Part,
    /// Those of the sparse, the dense and the ragged features.
    keys: [Words; 3],
    types: [Vec<DType>; 3],
    dense_shapes: Vec<PartialShape>,
    split_types: Vec<DType>,
}

impl Wanted {
    fn new(spec: &KernelSpec, part: Part, prefix: &str) -> Result<Self> {
        let attrs = &spec.node().attrs;
        let types = |name: &str| attrs.optional::<Vec<DType>>(name).map(Option::unwrap_or_default);
        let keys = |kind: &str| Words::of(spec, &format!("{prefix}{kind}_keys"));
        let dense_types = match part {
            Part::Features => types(&format!("T{prefix}dense"))?,
            Part::FeatureLists => types(&format!("{prefix}dense_types"))?,
        };
        let ragged_types = types(&format!("{prefix}ragged_value_types"))?;
        let dense_shapes: Vec<_> = spec.attr(&format!("{prefix}dense_shapes"))?;
        let split_types = types(&format!("{prefix}ragged_split_types"))?;
        let fits =
            dense_shapes.len() == dense_types.len() && split_types.len() == ragged_types.len();
        ensure!(fits, InvalidArgument, "the lists of types and shapes differ in length");
        Ok(Self {
            part,
            keys: [keys("sparse")?, keys("dense")?, keys("ragged")?],
            types: [types(&format!("{prefix}sparse_types"))?, dense_types, ragged_types],
            dense_shapes,
            split_types,
        })
    }

    /// The sparse, the dense and the ragged features.
    fn read<'a>(
        &'a self,
        context: &'a Context,
        examples: &[ByteString],
    ) -> Result<[Vec<Feature<'a>>; 3]> {
        let mut wanted = Vec::new();
        for (keys, types) in self.keys.iter().zip(&self.types) {
            let keys = keys.get(context)?;
            ensure!(
                keys.len() == types.len(),
                InvalidArgument,
                "there must be a key for each type"
            );
            wanted.extend(keys.into_iter().zip(types.iter().copied()));
        }
        let mut features = read(context, examples, self.part, &wanted)?.into_iter();
        Ok(self.types.each_ref().map(|types| features.by_ref().take(types.len()).collect()))
    }
}

/// The tensors of each of an op's lists of outputs, by its name.
#[derive(Default)]
struct Outputs(HashMap<String, Vec<Tensor>>);

impl Outputs {
    fn add<const N: usize>(&mut self, prefix: &str, names: [&str; N], tensors: [Tensor; N]) {
        for (name, tensor) in names.into_iter().zip(tensors) {
            self.0.entry(format!("{prefix}{name}")).or_default().push(tensor);
        }
    }
}

const SPARSE: [&str; 3] = ["sparse_indices", "sparse_values", "sparse_shapes"];
const LISTS: &str = "feature_list_";

struct Request {
    prefix: &'static str,
    features: Wanted,
    defaults: Range<usize>,
    lists: Option<(Wanted, Words)>,
    /// The ranks that the input may have.
    ranks: Range<usize>,
    output_names: Vec<String>,
}

impl Request {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let op = spec.node().op();
        let is_sequence = op.contains("Sequence");
        let prefix = if is_sequence { "context_" } else { "" };
        let lists = || {
            Ok::<_, Status>((
                Wanted::new(spec, Part::FeatureLists, LISTS)?,
                Words::of(spec, MAY_BE_MISSING)?,
            ))
        };
        let outputs = &spec.node().signature().outputs;
        let request = Self {
            prefix,
            features: Wanted::new(spec, Part::Features, prefix)?,
            defaults: inputs_called(spec, &format!("{prefix}dense_defaults")).unwrap_or_default(),
            lists: is_sequence.then(lists).transpose()?,
            ranks: usize::from(!op.contains("Single") && !op.ends_with("V2"))
                ..if op.contains("Single") { 1 } else { 2 },
            output_names: outputs.iter().map(|output| output.name.clone()).collect(),
        };
        for output in outputs {
            let lists = request.lists.as_ref().filter(|_| output.name.starts_with(LISTS));
            let wanted = lists.map_or(&request.features, |(lists, _)| lists);
            let kind = ["sparse", "dense"].iter().position(|kind| output.name.contains(kind));
            let fits = output.len(&spec.node().attrs)? == wanted.types[kind.unwrap_or(2)].len();
            ensure!(
                fits,
                InvalidArgument,
                "the attributes disagree on the number of {}",
                output.name
            );
        }
        Ok(request)
    }

    fn run(&self, context: &Context) -> Result<Vec<Tensor>> {
        let input = context.input(0);
        let shape = input.shape();
        ensure!(
            self.ranks.contains(&shape.rank()),
            InvalidArgument,
            "Examples cannot come in the shape {shape}"
        );
        let batching = shape.first().map_or(Batching::Single, |&count| Batching::Batch(count));
        let mut outputs = Outputs::default();
        self.add_features(context, batching, &mut outputs)?;
        self.add_lists(context, batching, &mut outputs)?;
        Ok(self.output_names.iter().filter_map(|name| outputs.0.remove(name)).flatten().collect())
    }

    fn add_features(
        &self,
        context: &Context,
        batching: Batching,
        outputs: &mut Outputs,
    ) -> Result<()> {
        let wanted = &self.features;
        let [sparse, dense, ragged] = wanted.read(context, context.input(0).as_strings()?)?;
        for feature in sparse {
            outputs.add(self.prefix, SPARSE, feature.sparse(context, batching, false)?);
        }
        for ((feature, shape), default) in
            dense.iter().zip(&wanted.dense_shapes).zip(self.defaults.clone())
        {
            let dense = feature.dense(context, batching, shape, context.input(default))?;
            outputs.add(self.prefix, ["dense_values"], [dense]);
        }
        for (feature, &dtype) in ragged.into_iter().zip(&wanted.split_types) {
            let splits = splits(context, dtype, &feature.lengths)?;
            outputs.add(
                self.prefix,
                ["ragged_values", "ragged_row_splits"],
                [feature.values, splits],
            );
        }
        Ok(())
    }

    fn add_lists(
        &self,
        context: &Context,
        batching: Batching,
        outputs: &mut Outputs,
    ) -> Result<()> {
        let Some((wanted, may_be_missing)) = &self.lists else { return Ok(()) };
        let [sparse, dense, ragged] = wanted.read(context, context.input(0).as_strings()?)?;
        for feature in sparse {
            outputs.add(LISTS, SPARSE, feature.sparse(context, batching, true)?);
        }
        for (index, (feature, shape)) in dense.iter().zip(&wanted.dense_shapes).enumerate() {
            // The newest op has a flag for each list, and the others name those that may be
            // missing.
            let may_be_missing = match may_be_missing {
                Words::Inputs(inputs) if context.input(inputs.start).dtype() == DType::Bool => {
                    context.input(inputs.start).as_slice()?.get(index) == Some(&true)
                }
                keys => keys.get(context)?.contains(&feature.key),
            };
            let tensors = feature.dense_list(context, batching, shape, may_be_missing)?;
            outputs.add(LISTS, ["dense_values", "dense_lengths"], tensors);
        }
        for (feature, &dtype) in ragged.into_iter().zip(&wanted.split_types) {
            let outer = splits(context, dtype, &feature.steps)?;
            let inner = splits(context, dtype, &feature.lengths)?;
            let names = ["ragged_values", "ragged_outer_splits", "ragged_inner_splits"];
            outputs.add(LISTS, names, [feature.values, outer, inner]);
        }
        Ok(())
    }
}
