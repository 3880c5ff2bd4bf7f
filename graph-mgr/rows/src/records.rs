//! The rules of ops on tables, Examples, and sparse or ragged tensors.
//!
//! A sparse tensor's entries have no axis for the rows, but its shape has their count. So do a
//! ragged tensor's row splits. The trail goes on from those when the tensor is made dense.

use rondel_graph::Node;
use rondel_tensor::PartialShape;

use crate::arrays;
use crate::facts::{Entry, Facts, Rows};

pub fn rule(node: &Node, inputs: &[&Facts]) -> Option<Vec<Facts>> {
    let input = |index: usize| inputs.get(index).copied();
    let has_rows = |index: usize| input(index).is_some_and(|input| input.rows == Rows::Along(0));
    let lost = || Facts::new(Rows::Unknown, None);
    let matrix = || Facts::new(Rows::Along(0), Some(2));
    Some(match node.op() {
        op if op.contains("HashTable") => vec![table(node, input(0))?],
        "LookupTableFind" | "LookupTableFindV2" => {
            let keys = input(1)?;
            let rank = keys.rank.zip(input(0)?.rank).map(|(keys, value)| keys + value);
            vec![Facts::new(keys.rows, rank)]
        }
        "ParseExample" | "ParseExampleV2" | "ParseSequenceExample" | "ParseSequenceExampleV2"
            if has_rows(0) =>
        {
            parsed(node)?
        }
        "StringSplit" | "StringSplitV2" if has_rows(0) => vec![lost(), lost(), sparse_shape(2)],
        "SparseCross" | "SparseCrossV2" | "SparseCrossHashed"
            if inputs.iter().any(|it| it.rows == Rows::Along(0) || starts_with_row_count(it)) =>
        {
            vec![lost(), lost(), sparse_shape(2)]
        }
        "CTCGreedyDecoder" | "CTCBeamSearchDecoder" if input(0)?.rows == Rows::Along(1) => {
            let paths = node.output_types().len() / 3;
            [vec![lost(); 2 * paths], vec![sparse_shape(2); paths], vec![matrix()]].concat()
        }
        "UnicodeDecode" | "UnicodeDecodeWithOffsets"
            if has_rows(0) && input(0)?.rank == Some(1) =>
        {
            vec![Facts::row_splits()]
        }
        "StringNGrams" if input(1)?.splits_rows => vec![lost(), Facts::row_splits()],
        "RaggedTensorToSparse" if input(0)?.splits_rows && inputs.len() == 2 => {
            vec![lost(), lost(), sparse_shape(1 + input(1)?.rank?)]
        }
        "SparseReshape" if starts_with_row_count(input(1)?) && starts_with_row_count(input(2)?) => {
            vec![lost(), sparse_shape(input(2)?.entries.as_ref()?.len())]
        }

        "SparseToDense" if starts_with_row_count(input(1)?) => vec![arrays::filled(input(1)?)],
        "SparseBincount"
            if starts_with_row_count(input(2)?) && input(2)?.entries.as_ref()?.len() == 2 =>
        {
            vec![matrix()]
        }
        "SparseTensorDenseMatMul"
            if starts_with_row_count(input(2)?) && node.attrs.get("adjoint_a") == Ok(false) =>
        {
            vec![matrix()]
        }
        "Shape" if input(0)?.splits_rows => {
            vec![Facts::new(Rows::Reduced, Some(1)).with_entries(Some(vec![Entry::SplitCount]))]
        }
        "Sub"
            if input(0)?.entries.as_deref() == Some(&[Entry::SplitCount])
                && input(1)?.numbers()? == [1] =>
        {
            vec![input(0)?.clone().with_entries(Some(vec![Entry::RowCount]))]
        }
        op if op.starts_with("UnsortedSegment") && starts_with_row_count(input(2)?) => {
            let rank = input(0)?
                .rank
                .zip(input(1)?.rank)
                .and_then(|(data, ids)| (data + 1).checked_sub(ids));
            vec![Facts::new(Rows::Along(0), rank)]
        }
        // These put entries that were picked by value back in their rows. A signature may vouch for
        // them.
        "SparseFillEmptyRows" | "SparseSegmentSum" | "SparseSegmentMean" | "SparseSegmentSqrtN"
            if inputs.iter().any(|input| input.rows > Rows::Reduced) && !has_rows(0) =>
        {
            vec![lost(); node.output_types().len()]
        }
        "RaggedBincount" if input(0)?.splits_rows => vec![matrix()],
        "RaggedTensorToTensor" if keeps_rows(input(0)?, input(3)?) => {
            let shape = input(0)?;
            let sizes = shape.entries.as_ref().filter(|_| shape.rank == Some(1));
            vec![Facts::new(Rows::Along(0), sizes.map(Vec::len))]
        }
        // The entries of a sparse tensor are fed as if they were the rows.
        op if op.starts_with("Sparse")
            && has_rows(0)
            && node.signature().inputs[0].name.ends_with("indices") =>
        {
            vec![Facts::new(Rows::Mixed, None); node.output_types().len()]
        }
        _ => return None,
    })
}

/// A table counts as one of its values, whose axes a lookup adds to those of the keys.
fn table(node: &Node, empty_key: Option<&Facts>) -> Option<Facts> {
    let value: Option<PartialShape> = node.attrs.optional("value_shape").ok()?;
    let rank = value.map_or(Some(0), |shape| shape.dims().map(<[_]>::len));
    let has_scalar_keys = empty_key.is_none_or(|key| key.rank == Some(0));
    Some(Facts::new(Rows::Independent, rank.filter(|_| has_scalar_keys)))
}

fn sparse_shape(rank: usize) -> Facts {
    let size = |axis| if axis == 0 { Entry::RowCount } else { Entry::Unknown };
    Facts::new(Rows::Reduced, Some(1)).with_entries(Some((0..rank).map(size).collect()))
}

fn starts_with_row_count(shape: &Facts) -> bool {
    shape.entries.as_ref().is_some_and(|sizes| sizes.first() == Some(&Entry::RowCount))
}

/// Whether a ragged tensor has the batch's rows, and is not cut or padded to another number.
fn keeps_rows(shape: &Facts, partition: &Facts) -> bool {
    let has_rows = partition.splits_rows || starts_with_row_count(partition);
    starts_with_row_count(shape)
        || has_rows && shape.entries.as_ref().and_then(|it| it.first()) == Some(&Entry::Number(-1))
}

/// The outputs for a batch of Examples, whose names say what they are.
fn parsed(node: &Node) -> Option<Vec<Facts>> {
    let mut outputs = Vec::new();
    for output in &node.signature().outputs {
        let name = &*output.name;
        // Those of a feature list have an axis for its steps.
        let outer = 1 + usize::from(name.starts_with("feature_list"));
        if let Some(prefix) = name.strip_suffix("dense_values") {
            let shapes: Vec<PartialShape> =
                node.attrs.get(&format!("{prefix}dense_shapes")).ok()?;
            let rank = |shape: &PartialShape| shape.dims().map(|dims| outer + dims.len());
            outputs.extend(shapes.iter().map(|shape| Facts::new(Rows::Along(0), rank(shape))));
            continue;
        }
        let facts = match name.rsplit('_').next()? {
            "shapes" => sparse_shape(outer + 1),
            "lengths" => Facts::new(Rows::Along(0), Some(1)),
            "splits" if !name.contains("inner") => Facts::row_splits(),
            "indices" => Facts::new(Rows::Unknown, Some(2)),
            _ => Facts::new(Rows::Unknown, Some(1)),
        };
        outputs.extend(vec![facts; output.len(&node.attrs).ok()?]);
    }
    Some(outputs)
}
