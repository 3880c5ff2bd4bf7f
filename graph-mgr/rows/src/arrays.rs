//! The rules of ops that move elements, which also follow the row count through shapes.

use std::cmp::Ordering;

use rondel_graph::Node;

use crate::facts::{Entry, Facts, Rows};

pub fn rule(node: &Node, inputs: &[&Facts], batch_size: Option<usize>) -> Option<Facts> {
    let input = |index: usize| inputs.get(index).copied();
    let attr = |name: &str| node.attrs.get::<i64>(name).ok();
    let first = input(0)?;
    Some(match node.op() {
        "Shape" => shape(first),
        "Reshape" => reshape(first, input(1)?, batch_size)?,
        "ExpandDims" => expand(first, input(1)?.number()?)?.with_entries(first.entries.clone()),
        "Bitcast" => bitcast(node, first)?,
        "OneHot" => expand(first, attr("axis")?)?,
        "Squeeze" => squeeze(first, &node.attrs.get::<Vec<i64>>("squeeze_dims").ok()?)?,
        "Transpose" => transpose(first, &input(1)?.numbers()?)?,
        "Pack" => expand(&aligned(inputs), attr("axis")?)?.with_entries(chained(inputs, 0)),
        "Concat" => concat(&inputs[1..], first)?,
        "ConcatV2" => concat(&inputs[..inputs.len() - 1], inputs.last()?)?,
        "Split" => input(1)?.rearrange(input(1)?.axis(first.number()?)?),
        "SplitV" => first.rearrange(first.axis(input(2)?.number()?)?),
        "ReverseV2" => rearrange(first, input(1)?)?,
        "Roll" => rearrange(first, input(2)?)?,
        "ReverseSequence" => first.rearrange(first.axis(attr("seq_dim")?)?),
        "Pad" | "PadV2" | "MirrorPad" => {
            let paddings = input(1)?.entries.as_ref()?;
            keep_if(first, |axis| {
                paddings.get(2 * axis..2 * axis + 2) == Some(&[Entry::Number(0); 2])
            })
        }
        "Tile" | "BroadcastTo" if first.rows <= Rows::Reduced => {
            let copies = filled(input(1)?);
            Facts::new(copies.rows.and(first.rows), copies.rank)
        }
        "Tile" => {
            let copies = input(1)?.entries.as_ref()?;
            keep_if(first, |axis| copies.get(axis) == Some(&Entry::Number(1)))
        }
        "BroadcastTo" => {
            first.insert(0, input(1)?.entries.as_ref()?.len().checked_sub(first.rank?)?)
        }
        "Range" => range(first, input(1)?, input(2)?),
        "Slice" => slice(first, input(1)?, input(2)?)?,
        "StridedSlice" => strided_slice(node, first, [input(1)?, input(2)?, input(3)?])?,
        "Gather" | "ResourceGather" => {
            gather(first, input(1)?, 0, attr("batch_dims").unwrap_or(0))?
        }
        "GatherV2" => gather(first, input(1)?, input(2)?.number()?, attr("batch_dims")?)?,
        _ => return None,
    })
}

pub fn shape(of: &Facts) -> Facts {
    let size = |axis| if of.rows == Rows::Along(axis) { Entry::RowCount } else { Entry::Unknown };
    of.summary(Some(1)).with_entries(of.rank.map(|rank| (0..rank).map(size).collect()))
}

/// A tensor whose shape is the value of `shape`.
pub fn filled(shape: &Facts) -> Facts {
    let rows = match row_count_in(shape) {
        Some(axis) => Rows::Along(axis),
        None if shape.rows == Rows::Independent => Rows::Independent,
        None => Rows::Unknown,
    };
    Facts::new(rows, shape.entries.as_ref().map(Vec::len))
}

fn row_count_in(shape: &Facts) -> Option<usize> {
    shape.entries.as_ref()?.iter().position(|&entry| entry == Entry::RowCount)
}

/// Elements keep their order, so rows that come first still do.
fn reshape(input: &Facts, shape: &Facts, batch_size: Option<usize>) -> Option<Facts> {
    let sizes = shape.entries.as_deref();
    let rows = match (input.rows, row_count_in(shape)) {
        (Rows::Along(before), Some(after)) if before == after => input.rows,
        (Rows::Along(0), None) => match sizes.unwrap_or_default() {
            [Entry::Number(size @ 0..), ..] if size % batch_size? as i64 != 0 => {
                return None;
            }
            _ => input.rows,
        },
        (Rows::Along(_), _) => return None,
        (Rows::Independent | Rows::Reduced, Some(axis)) => Rows::Along(axis),
        (rows, _) => rows,
    };
    Some(Facts::new(rows, sizes.map(<[_]>::len)).with_entries(input.entries.clone()))
}

/// A change of the elements' size adds or takes a last axis.
fn bitcast(node: &Node, input: &Facts) -> Option<Facts> {
    let before = node.input_types()[0].size()?;
    Some(match node.output_types()[0].size()?.cmp(&before) {
        Ordering::Less => input.insert(input.rank?, 1),
        Ordering::Equal => input.alike(),
        Ordering::Greater => input.remove(input.axis(-1)?),
    })
}

/// `axis` is an axis of the result.
fn expand(input: &Facts, axis: i64) -> Option<Facts> {
    Some(input.insert(input.insert(0, 1).axis(axis)?, 1))
}

fn squeeze(input: &Facts, axes: &[i64]) -> Option<Facts> {
    if axes.is_empty() {
        return (input.rows <= Rows::Along(0)).then(|| Facts::new(input.rows, None));
    }
    let mut axes = axes.iter().map(|&axis| input.axis(axis)).collect::<Option<Vec<_>>>()?;
    axes.sort_unstable();
    let mut result = input.clone();
    for &axis in axes.iter().rev() {
        // A graph that takes one row at a time may drop the axis, and put it back later.
        if result.rows == Rows::Along(axis) {
            return None;
        }
        result = result.remove(axis);
    }
    Some(result.with_entries(input.entries.clone()))
}

fn transpose(input: &Facts, order: &[i64]) -> Option<Facts> {
    let mut rows = input.rows;
    if let Rows::Along(axis) = rows {
        rows = Rows::Along(order.iter().position(|&source| input.axis(source) == Some(axis))?);
    }
    Some(Facts::new(rows, Some(order.len())))
}

/// What holds of tensors of one rank together.
fn aligned(parts: &[&Facts]) -> Facts {
    let rows = parts.iter().map(|part| part.rows).fold(Rows::Independent, Rows::and);
    Facts::new(rows, parts.iter().find_map(|part| part.rank))
}

/// The entries of tensors of the given rank, end to end.
fn chained(parts: &[&Facts], rank: usize) -> Option<Vec<Entry>> {
    let entries = |part: &&Facts| part.entries.clone().filter(|_| part.rank == Some(rank));
    Some(parts.iter().map(entries).collect::<Option<Vec<_>>>()?.concat())
}

fn concat(parts: &[&Facts], axis: &Facts) -> Option<Facts> {
    let whole = aligned(parts);
    Some(whole.rearrange(whole.axis(axis.number()?)?).with_entries(chained(parts, 1)))
}

fn rearrange(input: &Facts, axes: &Facts) -> Option<Facts> {
    let mut result = input.alike();
    for axis in axes.numbers()? {
        result = result.rearrange(input.axis(axis)?);
    }
    Some(result)
}

/// The rows stay if the op leaves their axis alone.
fn keep_if(input: &Facts, is_untouched: impl Fn(usize) -> bool) -> Facts {
    match input.rows {
        Rows::Along(axis) if !is_untouched(axis) => input.rearrange(axis),
        rows => Facts::new(rows, input.rank),
    }
}

fn range(start: &Facts, limit: &Facts, step: &Facts) -> Facts {
    let is_plain = start.number() == Some(0) && step.number() == Some(1);
    let rows = match aligned(&[start, limit, step]).rows {
        _ if is_plain && row_count_in(limit).is_some() => Rows::Along(0),
        Rows::Independent => Rows::Independent,
        _ => Rows::Unknown,
    };
    let mut entries = None;
    if let (Some(start), Some(limit), Some(1)) = (start.number(), limit.number(), step.number()) {
        let count = u8::try_from(limit.saturating_sub(start)).ok();
        entries = count.map(|_| (start..limit).map(Entry::Number).collect());
    }
    Facts::new(rows, Some(1)).with_entries(entries)
}

fn slice(input: &Facts, begin: &Facts, size: &Facts) -> Option<Facts> {
    let sizes = size.entries.as_ref()?;
    if input.rows <= Rows::Reduced
        && let Some(axis) = row_count_in(size)
    {
        return Some(Facts::new(Rows::Along(axis), input.rank));
    }
    let is_whole = |axis: usize| {
        let start = begin.entries.as_ref().and_then(|starts| starts.get(axis));
        start == Some(&Entry::Number(0))
            && matches!(sizes.get(axis), Some(Entry::Number(-1) | Entry::RowCount))
    };
    let entries = || {
        let all = input.entries.as_ref().filter(|_| input.rank == Some(1))?;
        let rest = all.get(usize::try_from(begin.number()?).ok()?..)?;
        Some(rest.get(..usize::try_from(size.number()?).unwrap_or(rest.len()))?.to_vec())
    };
    Some(keep_if(input, is_whole).with_entries(entries()))
}

fn strided_slice(node: &Node, input: &Facts, [begin, end, strides]: [&Facts; 3]) -> Option<Facts> {
    let has = |mask: &str, index: usize| {
        node.attrs.get::<i64>(mask).is_ok_and(|bits| bits >> index & 1 == 1)
    };
    let strides = strides.numbers()?;
    let bound = |bounds: &Facts, index: usize| {
        bounds.entries.as_ref().and_then(|all| all.get(index).copied()).unwrap_or(Entry::Unknown)
    };

    let mut result = Facts::new(input.rows, input.rank);
    let mut axis = 0;
    for (index, &stride) in strides.iter().enumerate() {
        if has("ellipsis_mask", index) {
            let later = (index + 1..strides.len()).filter(|&later| !has("new_axis_mask", later));
            axis = result.rank?.checked_sub(later.count())?;
            continue;
        }
        if has("new_axis_mask", index) {
            result = result.insert(axis, 1);
        } else if has("shrink_axis_mask", index) {
            result = result.rearrange(axis).remove(axis);
            continue;
        } else {
            let from_start = has("begin_mask", index) || bound(begin, index) == Entry::Number(0);
            let to_row_count = !has("end_mask", index) && bound(end, index) == Entry::RowCount;
            if to_row_count && result.rows <= Rows::Reduced {
                result.rows = Rows::Along(axis);
            }
            if !(from_start && (has("end_mask", index) || to_row_count) && stride == 1) {
                result = result.rearrange(axis);
            }
        }
        axis += 1;
    }

    let entries = || {
        let all = input.entries.as_ref().filter(|_| input.rank == Some(1) && strides == [1])?;
        let position = |bounds: &Facts| {
            let position = bounds.number()?;
            let len = all.len() as i64;
            Some((if position < 0 { position + len } else { position }).clamp(0, len) as usize)
        };
        let range = if has("ellipsis_mask", 0) || has("new_axis_mask", 0) {
            0..all.len()
        } else if has("shrink_axis_mask", 0) {
            position(begin)?..position(begin)? + 1
        } else {
            let start = if has("begin_mask", 0) { 0 } else { position(begin)? };
            start..if has("end_mask", 0) { all.len() } else { position(end)? }
        };
        Some(all.get(range)?.to_vec())
    };
    Some(result.with_entries(entries()))
}

/// The axes of `indices`, but for the first `shared`, take the place of `axis`.
fn gather(table: &Facts, indices: &Facts, axis: i64, shared: i64) -> Option<Facts> {
    let shared = indices.axis(shared)?;
    let axis = table.axis(axis)?.max(shared);
    let from_table = table.rearrange(axis).remove(axis);
    let from_table = from_table.insert(axis, indices.rank?.checked_sub(shared)?);
    let from_indices = indices.insert(shared, axis - shared);
    let entries = || {
        let all = table.entries.as_ref().filter(|_| table.rank == Some(1))?;
        let pick = |index: i64| all.get(usize::try_from(index).ok()?).copied();
        indices.numbers()?.into_iter().map(pick).collect()
    };
    // Indices with rows that pick among the rows, as a sort's do, reorder them.
    let rows = match from_table.rows {
        Rows::Mixed => Rows::Mixed,
        rows => rows.and(from_indices.rows),
    };
    Some(Facts::new(rows, from_table.rank).with_entries(entries()))
}
