//! Data-parallel training.
//!
//! Variables are ordered by type and then by name: tensor ids, and the order of a hash map, differ
//! between processes. A *bucket* is a run of variables of one type that travel in one call. Their
//! elements are followed by one more for each, which says whether the rank had that tensor.

use std::fmt;
use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{Device, Error, Result, Tensor, Var, WithDType, bail};
use rondel_collectives::{Element, Group, ReduceOp, SharedBuffer};

use crate::elements::{or_abort, typed, with_elements};

/// Large enough that a call's latency does not count, and small enough to stay in the last cache.
const DEFAULT_BUCKET_BYTES: usize = 4 << 20;

/// Keeps a model's variables equal on all ranks, while each rank trains on its own part of every
/// batch.
pub struct DataParallel {
    variables: Vec<(String, Var)>,
    buckets: Vec<Range<usize>>,
    /// Holds any one bucket. Ranks on one host read it in place.
    buffer: SharedBuffer<u64>,
}

impl DataParallel {
    /// Checks that all ranks have the same names, types and shapes, and gives them rank 0's values.
    /// All ranks call this, with the variables in any order; for a `VarMap`, pass
    /// `map.data().lock().unwrap().clone()`.
    pub fn new(
        group: &mut Group,
        variables: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Result<Self> {
        Self::with_bucket_bytes(group, variables, DEFAULT_BUCKET_BYTES)
    }

    /// As [`new`](Self::new), with another limit than 4 MiB on a bucket. A larger variable has a
    /// bucket to itself.
    pub fn with_bucket_bytes(
        group: &mut Group,
        variables: impl IntoIterator<Item = (impl Into<String>, Var)>,
        limit: usize,
    ) -> Result<Self> {
        let mut variables: Vec<(String, _)> =
            variables.into_iter().map(|(name, var)| (name.into(), var)).collect();
        let mut parallel = or_abort(group, "DataParallel::new", |group| {
            variables.sort_by(|(a, _), (b, _)| a.cmp(b));
            if let Some([(name, _), _]) = variables.array_windows().find(|[(a, _), (b, _)]| a == b)
            {
                bail!("two variables are named {name:?}");
            }
            let describe = |(name, var): &(String, Var)| {
                format!("{name:?} as {}{:?}", var.dtype().as_str(), var.dims())
            };
            let lines = [format!("buckets of {limit} bytes")]
                .into_iter()
                .chain(variables.iter().map(describe));
            compare_with_rank_0(group, &lines.collect::<Vec<_>>())?;

            variables.sort_by_key(|(_, var)| var.dtype().as_str());
            let (buckets, largest) = plan(&variables, limit);
            Ok(Self {
                variables,
                buckets,
                buffer: group.alloc(largest.div_ceil(8)).map_err(Error::wrap)?,
            })
        })?;
        parallel.broadcast_weights(group, 0).map(|()| parallel)
    }

    /// Gives every rank's variables the values of `root`, for instance after it has loaded a
    /// checkpoint.
    pub fn broadcast_weights(&mut self, group: &mut Group, root: usize) -> Result<()> {
        or_abort(group, "broadcast_weights", |group| {
            self.each_bucket(
                group,
                Exchange::Broadcast(root),
                |var| Some(var.as_tensor().clone()),
                |var, new| var.set(&new),
            )
        })
    }

    /// Replaces each variable's gradient by its mean over the ranks, with the same bits on all of
    /// them.
    ///
    /// A rank that has no gradient for a variable counts as zeros. A variable that has one on no
    /// rank gets none.
    pub fn average_gradients(
        &mut self,
        group: &mut Group,
        gradients: &mut GradStore,
    ) -> Result<()> {
        let gradients = std::cell::RefCell::new(gradients);
        let get = |var: &Var| gradients.borrow().get(var).cloned();
        let set = |var: &Var, mean| {
            gradients.borrow_mut().insert(var, mean);
            Ok(())
        };
        or_abort(group, "average_gradients", |group| {
            self.each_bucket(group, Exchange::Mean, get, set)
        })
    }

    fn each_bucket(
        &mut self,
        group: &mut Group,
        exchange: Exchange,
        get: impl Fn(&Var) -> Option<Tensor>,
        set: impl Fn(&Var, Tensor) -> Result<()>,
    ) -> Result<()> {
        self.buckets.iter().try_for_each(|bucket| {
            let variables = &self.variables[bucket.clone()];
            typed!(variables[0].1.dtype(), T => exchange.run::<T>(group, variables, &mut self.buffer, &get, &set))
        })
    }
}

#[derive(Clone, Copy)]
enum Exchange {
    Broadcast(usize),
    Mean,
}

impl Exchange {
    /// Packs the tensors that `get` gives, makes the call, and passes the results to `set`.
    fn run<T: WithDType + Element>(
        self,
        group: &mut Group,
        variables: &[(String, Var)],
        buffer: &mut [u64],
        get: &dyn Fn(&Var) -> Option<Tensor>,
        set: &dyn Fn(&Var, Tensor) -> Result<()>,
    ) -> Result<()> {
        let len: usize = variables.iter().map(|(_, var)| var.elem_count()).sum();
        let bucket = &mut bytemuck::cast_slice_mut::<_, T>(buffer)[..len + variables.len()];

        let (mut rest, marks) = bucket.split_at_mut(len);
        for ((name, var), mark) in variables.iter().zip(marks) {
            let part = rest.split_off_mut(..var.elem_count()).expect("it was counted");
            let tensor = get(var);
            *mark = if tensor.is_some() { T::one() } else { T::zero() };
            match tensor {
                Some(tensor) if (tensor.dtype(), tensor.dims()) != (var.dtype(), var.dims()) => {
                    bail!(
                        "the gradient of {name:?} is {}{:?}, unlike the variable",
                        tensor.dtype().as_str(),
                        tensor.dims()
                    )
                }
                Some(tensor) => with_elements(&tensor, |elements| part.copy_from_slice(elements))?,
                None => part.fill(T::zero()),
            }
        }
        match self {
            Self::Broadcast(root) => group.broadcast(bucket, root),
            Self::Mean => group.all_reduce(bucket, ReduceOp::Mean),
        }
        .map_err(Error::wrap)?;

        let (mut rest, marks) = bucket.split_at(len);
        for ((_, var), mark) in variables.iter().zip(marks) {
            let part = rest.split_off(..var.elem_count()).expect("it was counted");
            if !mark.is_zero() {
                set(var, Tensor::from_slice(part, var.shape(), &Device::Cpu)?)?;
            }
        }
        Ok(())
    }
}

/// Returns the buckets, and the bytes of the largest.
fn plan(variables: &[(String, Var)], limit: usize) -> (Vec<Range<usize>>, usize) {
    let mut buckets = Vec::<Range<usize>>::new();
    let mut filled = 0;
    let mut largest = 0;
    for (index, (_, var)) in variables.iter().enumerate() {
        let bytes = (var.elem_count() + 1) * var.dtype().size_in_bytes();
        match buckets.last_mut() {
            Some(last)
                if variables[last.start].1.dtype() == var.dtype() && filled + bytes <= limit =>
            {
                last.end += 1
            }
            _ => {
                buckets.push(index..index + 1);
                filled = 0;
            }
        }
        filled += bytes;
        largest = largest.max(filled);
    }
    (buckets, largest)
}

/// No rank succeeds unless all have the same lines.
fn compare_with_rank_0(group: &mut Group, lines: &[String]) -> Result<()> {
    let text = if group.rank() == 0 { lines.join("\n") } else { String::new() };
    let first = group.all_gather_uneven(text.as_bytes()).map_err(Error::wrap)?.0;
    let first = String::from_utf8_lossy(&first);
    let mut theirs = first.lines();
    let mut mine = lines.iter().map(String::as_str);
    loop {
        match (theirs.next(), mine.next()) {
            (None, None) => return group.barrier().map_err(Error::wrap),
            (theirs, mine) if theirs == mine => {}
            (theirs, mine) => {
                let [theirs, mine] = [theirs, mine].map(|line| line.unwrap_or("no more variables"));
                bail!(
                    "the ranks' models differ: rank 0 has {theirs}, but rank {} has {mine}",
                    group.rank()
                )
            }
        }
    }
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parallel = f.debug_struct("DataParallel");
        parallel
            .field("variables", &self.variables.len())
            .field("buckets", &self.buckets.len())
            .finish()
    }
}
