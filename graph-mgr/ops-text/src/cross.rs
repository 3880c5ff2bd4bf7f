//! Feature crosses: for each row, every combination of one value from each column.

use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Strings};
use siphasher::sip::SipHasher24;

use crate::farmhash::fingerprint64;
use crate::hash::{concatenate, keyed};

const SEPARATOR: &[u8] = b"_X_";

pub fn define(ops: &mut Registry) {
    ops.define(
        "SparseCross(indices: N*int64, values: sparse_types, shapes: N*int64, \
         dense_inputs: dense_types) -> (output_indices: int64, output_values: out_type, \
         output_shape: int64) { N: int, hashed_output: bool, num_buckets: int, hash_key: int, \
         sparse_types: list(type), dense_types: list(type), out_type: type, \
         internal_type: type }",
        |spec| {
            let hashing = Hashing::of(spec)?;
            let counts = counts(spec)?;
            several(move |context| {
                cross_sparse(context, counts, hashing.map_or(Method::Join(SEPARATOR), Method::Hash))
            })
        },
    );
    ops.define(
        "SparseCrossV2(indices: N*int64, values: sparse_types, shapes: N*int64, \
         dense_inputs: dense_types, sep: string) -> (output_indices: int64, \
         output_values: string, output_shape: int64) { N: int, sparse_types: list(type), \
         dense_types: list(type) }",
        |spec| {
            let counts = counts(spec)?;
            several(move |context| {
                let separator = strings::scalar(context.input(context.input_count() - 1))?;
                cross_sparse(context, counts, Method::Join(separator))
            })
        },
    );
    ops.define(
        "SparseCrossHashed(indices: N*int64, values: sparse_types, shapes: N*int64, \
         dense_inputs: dense_types, num_buckets: int64, strong_hash: bool, salt: int64) \
         -> (output_indices: int64, output_values: int64, output_shape: int64) { N: int, \
         sparse_types: list(type), dense_types: list(type) }",
        |spec| {
            let counts = counts(spec)?;
            several(move |context| {
                let first = context.input_count() - 3;
                let hasher = keyed(context.input(first + 2).as_slice()?)?;
                let scheme =
                    Scheme::Salted(context.input(first + 1).item::<bool>()?.then_some(hasher));
                let buckets = args::size(context.input(first), "num_buckets")? as u64;
                cross_sparse(context, counts, Method::Hash(Hashing { scheme, buckets }))
            })
        },
    );
    ops.define(
        "RaggedCross(ragged_values: ragged_values_types, \
         ragged_row_splits: ragged_splits_types, sparse_indices: Nsparse*int64, \
         sparse_values: sparse_values_types, sparse_shape: Nsparse*int64, \
         dense_inputs: dense_types) -> (output_values: out_values_type, \
         output_row_splits: out_row_splits_type) { Nsparse: int, input_order: string, \
         hashed_output: bool, num_buckets: int, hash_key: int, \
         ragged_values_types: list(type), ragged_splits_types: list(type), \
         sparse_values_types: list(type), dense_types: list(type), out_values_type: type, \
         out_row_splits_type: type }",
        |spec| {
            let hashing = Hashing::of(spec)?;
            let order: String = spec.attr("input_order")?;
            let len = |name| spec.attr::<Vec<DType>>(name).map(|types| types.len());
            let [ragged, sparse, dense] = ['R', 'S', 'D'].map(|kind| order.matches(kind).count());
            let declared =
                [len("ragged_values_types")?, len("ragged_splits_types")?, spec.attr("Nsparse")?];
            let fits = declared == [ragged, ragged, sparse]
                && [len("sparse_values_types")?, len("dense_types")?] == [sparse, dense]
                && order.len() == ragged + sparse + dense;
            ensure!(fits, InvalidArgument, "input_order {order:?} does not list the inputs");
            check_output(spec.attr("out_values_type")?, hashing)?;
            let splits_type = spec.attr("out_row_splits_type")?;
            several(move |context| {
                let mut next = [0, 2 * ragged, 2 * ragged + 3 * sparse];
                let mut columns = Vec::new();
                for kind in order.chars().filter_map(|kind| "RSD".find(kind)) {
                    let input = |offset| context.input(next[kind] + offset);
                    columns.push(match kind {
                        0 => Column::ragged(input(0), input(ragged))?,
                        1 => Column::sparse(context, [0, sparse, 2 * sparse].map(input))?,
                        _ => Column::dense(context, input(0))?,
                    });
                    next[kind] += 1;
                }
                let (values, splits) = cross(
                    context,
                    &columns,
                    hashing.map_or(Method::Join(SEPARATOR), Method::Hash),
                )?;
                Ok([values, args::size_vector(context, splits_type, &splits)?])
            })
        },
    );
}

/// The numbers of sparse and of dense columns.
fn counts(spec: &KernelSpec) -> Result<[usize; 2]> {
    let len = |name| spec.attr::<Vec<DType>>(name).map(|types| types.len());
    let sparse = len("sparse_types")?;
    ensure!(spec.attr::<usize>("N")? == sparse, InvalidArgument, "N must count the sparse types");
    if let Ok(dtype) = spec.attr("out_type") {
        check_output(dtype, Hashing::of(spec)?)?;
    }
    Ok([sparse, len("dense_types")?])
}

fn check_output(dtype: DType, hashing: Option<Hashing>) -> Result<()> {
    let wanted = if hashing.is_some() { DType::I64 } else { DType::String };
    ensure!(dtype == wanted, InvalidArgument, "these crosses are {wanted}, not {dtype}");
    Ok(())
}

#[derive(Clone, Copy)]
struct Hashing {
    scheme: Scheme,
    /// With 0, any non-negative `int64`.
    buckets: u64,
}

#[derive(Clone, Copy)]
enum Scheme {
    /// The hash starts from this key, and integers count as they are.
    Keyed(u64),
    /// It starts from the first value's, which is strong if there is a hasher.
    Salted(Option<SipHasher24>),
}

impl Hashing {
    fn of(spec: &KernelSpec) -> Result<Option<Self>> {
        let scheme = Scheme::Keyed(spec.attr::<i64>("hash_key")? as u64);
        let buckets = spec.attr::<usize>("num_buckets")? as u64;
        Ok(spec.attr::<bool>("hashed_output")?.then_some(Self { scheme, buckets }))
    }

    fn of_each(self, context: &Context, column: &Column) -> Result<Vec<u64>> {
        let hash = |bytes: &[u8]| match self.scheme {
            Scheme::Salted(Some(hasher)) => hasher.hash(bytes),
            _ => fingerprint64(bytes),
        };
        if let Ok(strings) = column.values.as_strings() {
            return Ok(strings.iter().map(|string| hash(string)).collect());
        }
        let of_integer = |value: u64| match self.scheme {
            Scheme::Keyed(_) => value,
            Scheme::Salted(None) if column.is_dense => value,
            // TensorFlow hashes only the low half.
            Scheme::Salted(_) => hash(&(value as u32).to_le_bytes()),
        };
        Ok(values::read(context, column.values)?.into_iter().map(of_integer).collect())
    }

    fn combine(self, hashes: impl Iterator<Item = u64>) -> i64 {
        let key = if let Scheme::Keyed(key) = self.scheme { Some(key) } else { None };
        let hash = key.into_iter().chain(hashes).reduce(concatenate).unwrap_or(0);
        (hash % if self.buckets > 0 { self.buckets } else { i64::MAX as u64 }) as i64
    }
}

struct Column<'a> {
    values: &'a Tensor,
    splits: Vec<usize>,
    is_dense: bool,
}

impl<'a> Column<'a> {
    fn ragged(values: &'a Tensor, splits: &Tensor) -> Result<Self> {
        let [count] = args::dims(values, "the ragged values")?;
        Ok(Self { values, splits: args::splits(splits, count)?, is_dense: false })
    }

    fn dense(context: &Context, values: &'a Tensor) -> Result<Self> {
        let [rows, width] = args::dims(values, "a dense input")?;
        values::check_room(context, rows, size_of::<usize>())?;
        Ok(Self { values, splits: (0..=rows).map(|row| row * width).collect(), is_dense: true })
    }

    fn sparse(context: &Context, [indices, values, shape]: [&'a Tensor; 3]) -> Result<Self> {
        let [count] = args::dims(values, "the sparse values")?;
        args::expect_shape(indices, "the indices", &[count, 2])?;
        args::expect_shape(shape, "the sparse shape", &[2])?;
        let rows = args::shape(shape)?[0];
        values::check_room(context, rows, size_of::<usize>())?;
        let row_of =
            Vec::from_iter(indices.as_slice::<i64>()?.iter().step_by(2).map(|&it| it as usize));
        ensure!(
            row_of.is_sorted() && row_of.iter().all(|&row| row < rows),
            InvalidArgument,
            "the indices must be in order, and within the {rows} rows"
        );
        let splits = (0..=rows).map(|row| row_of.partition_point(|&other| other < row)).collect();
        Ok(Self { values, splits, is_dense: false })
    }

    fn texts(&self, context: &Context) -> Result<Vec<Vec<u8>>> {
        Ok(match self.values.as_strings() {
            Ok(strings) => strings.iter().map(|string| string.to_vec()).collect(),
            Err(_) => {
                let integers = values::read::<i64>(context, self.values)?;
                integers.iter().map(|value| value.to_string().into()).collect()
            }
        })
    }
}

/// How the values of a combination become one.
#[derive(Clone, Copy)]
enum Method<'a> {
    Hash(Hashing),
    /// By this separator.
    Join(&'a [u8]),
}

fn cross_sparse(
    context: &Context,
    [sparse, dense]: [usize; 2],
    method: Method,
) -> Result<[Tensor; 3]> {
    let mut columns = Vec::new();
    for index in 0..sparse {
        let parts = [0, 1, 2].map(|part| context.input(part * sparse + index));
        columns.push(Column::sparse(context, parts)?);
    }
    for index in 0..dense {
        columns.push(Column::dense(context, context.input(3 * sparse + index))?);
    }
    let (crosses, splits) = cross(context, &columns, method)?;
    let lengths = splits.windows(2).map(|bounds| (bounds[1] - bounds[0]) as i64);
    let places =
        lengths.clone().zip(0..).flat_map(|(len, row)| (0..len).flat_map(move |at| [row, at]));
    let indices = values::tensor(context, [crosses.len(), 2], &Vec::from_iter(places))?;
    Ok([indices, crosses, [lengths.len() as i64, lengths.max().unwrap_or(0)].into()])
}

/// The crosses, and their row splits.
fn cross(context: &Context, columns: &[Column], method: Method) -> Result<(Tensor, Vec<usize>)> {
    let rows = columns.first().map_or(0, |column| column.splits.len() - 1);
    let is_aligned = columns.iter().all(|column| column.splits.len() == rows + 1);
    ensure!(is_aligned, InvalidArgument, "all inputs must have the same number of rows");
    let mut splits = vec![0usize];
    for row in 0..rows {
        let lengths = columns.iter().map(|column| column.splits[row + 1] - column.splits[row]);
        splits.push(lengths.fold(1, usize::saturating_mul).saturating_add(splits[row]));
    }
    values::check_room(context, splits[rows], 3 * size_of::<i64>())?;

    // The last column runs fastest.
    let combinations =
        (0..rows).flat_map(|row| (0..splits[row + 1] - splits[row]).map(move |at| (row, at)));
    let combinations = combinations.map(|(row, mut rest)| {
        let mut picks = vec![0; columns.len()];
        for (pick, Column { splits, .. }) in picks.iter_mut().zip(columns).rev() {
            let len = splits[row + 1] - splits[row];
            *pick = splits[row] + rest % len;
            rest /= len;
        }
        picks
    });
    let crosses = match method {
        Method::Hash(hashing) => {
            let hashes = columns.iter().map(|column| hashing.of_each(context, column));
            let hashes = hashes.collect::<Result<Vec<_>>>()?;
            let hash = |picks: Vec<usize>| {
                hashing.combine(hashes.iter().zip(picks).map(|(all, at)| all[at]))
            };
            values::vector(context, &Vec::from_iter(combinations.map(hash)))?
        }
        Method::Join(separator) => {
            let texts = columns.iter().map(|column| column.texts(context));
            let texts = texts.collect::<Result<Vec<_>>>()?;
            let mut crosses = Strings::default();
            for picks in combinations {
                let parts = Vec::from_iter(texts.iter().zip(picks).map(|(all, at)| &all[at]));
                crosses.push_joined(&parts, separator)?;
            }
            crosses.into_vector()?
        }
    };
    Ok((crosses, splits))
}
