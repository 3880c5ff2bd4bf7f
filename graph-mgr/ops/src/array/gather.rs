//! Picking elements by index.

use crate::support::args::Ints;
use crate::support::cast::cast;
use crate::support::copy::{Mover, blank, row, take_rows, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    let signature = |name, axis, attrs| {
        let types = "Tparams: type, Tindices: type";
        format!(
            "{name}(params: Tparams, indices: Tindices{axis}) -> (output: Tparams) {{ {types}, {attrs} }}"
        )
    };
    ops.define(&signature("Gather", "", "validate_indices: bool = true"), |_| {
        single(|context| gather(context, context.input(0), context.input(1), None, 0))
    });
    ops.define(
        &signature("GatherV2", ", axis: Taxis", "batch_dims: int = 0, Taxis: type"),
        |spec| {
            let batch_dims = spec.attr("batch_dims")?;
            single(move |context| {
                let params = context.input(0);
                let indices = context.input(1);
                let axis = args::axis(args::int(context.input(2), "the axis")?, params.rank())?;
                if (axis, batch_dims, indices.rank()) == (0, 0, 0) {
                    return row(params, Ints::of(indices)?.index(0, params.dims()[0])?);
                }
                gather(context, params, indices, Some(axis), batch_dims)
            })
        },
    );
    ops.define(&signature("GatherNd", "", "bad_indices_policy: string = ''"), |spec| {
        let lenient = Points::lenient(spec)?;
        single(move |context| gather_points(context, context.input(0), context.input(1), lenient))
    });
    ops.define("Where(input: T) -> (index: int64) { T: type = bool }", |_| single(nonzero));
    ops.define(
        "DynamicPartition(data: T, partitions: int32) -> (outputs: num_partitions*T) { num_partitions: int, T: type }",
        |_| kernel(partition),
    );
}

fn partition(context: &mut Context) -> Result<()> {
    let data = context.take_input(0);
    let partitions = context.take_input(1);
    let Some(rest) = data.dims().strip_prefix(partitions.dims()) else {
        bail!(
            InvalidArgument,
            "the shape {} must start with the partitions', {}",
            data.shape(),
            partitions.shape()
        );
    };
    let partitions = Ints::of(&partitions)?;
    let mut members = vec![Vec::new(); context.output_count()];
    let rows = data.clone().reshape(args::joined(&[&[partitions.len()], rest])?)?;
    for at in 0..partitions.len() {
        members[partitions.index(at, context.output_count())?].push(at);
    }
    (0..members.len()).try_for_each(|at| {
        take_rows(context, &rows, &members[at]).map(|it| context.set_output(at, it))
    })
}

/// The axis is by default the first after the batch dimensions.
pub(crate) fn gather(
    context: &Context,
    params: &Tensor,
    indices: &Tensor,
    axis: Option<usize>,
    batch_dims: i64,
) -> Result<Tensor> {
    let batch_rank =
        if batch_dims < 0 { batch_dims + indices.rank() as i64 } else { batch_dims } as usize;
    let axis = axis.unwrap_or(batch_rank);
    let batch = indices.dims().get(..batch_rank).filter(|batch| params.dims().starts_with(batch));
    let Some(batch) = batch.filter(|_| batch_rank <= axis && axis < params.rank()) else {
        let params = params.shape();
        let indices = indices.shape();
        bail!(
            InvalidArgument,
            "cannot gather {indices} from the axis {axis} of {params} with batch_dims {batch_dims}"
        );
    };
    let shape = args::joined(&[
        &params.dims()[..axis],
        &indices.dims()[batch_rank..],
        &params.dims()[axis + 1..],
    ])?;
    let mut output = blank(context, params.dtype(), shape)?;
    if output.is_empty() {
        return Ok(output);
    }
    let [outer, size, width] = args::around(params.dims(), axis);
    let batches = batch.iter().product::<usize>();
    let count = indices.len() / batches;
    let indices = Ints::of(indices)?;
    for at in 0..batches * count {
        indices.index(at, size)?;
    }
    Mover::new(&mut output, params)?.by_slabs(context.pool(), width, &|slabs, mover| {
        for block in slabs.start / count..slabs.end.div_ceil(count) {
            let first = block / (outer / batches) * count;
            for slab in slabs.start.max(block * count)..slabs.end.min((block + 1) * count) {
                let index =
                    indices.index(first + slab - block * count, size).expect("checked above");
                mover.run((slab - slabs.start) * width, (block * size + index) * width, width);
            }
        }
    });
    Ok(output)
}

/// Indices whose last axis holds coordinates along the leading axes of another tensor, so that each
/// names a run of it.
pub(crate) struct Points<'a> {
    coordinates: Ints<'a>,
    leading: &'a [usize],
    pub count: usize,
    /// The elements in a run.
    pub width: usize,
    /// The shape of all the runs together.
    pub shape: Shape,
    lenient: bool,
}

impl<'a> Points<'a> {
    /// Whether the node wants points outside the tensor to be ignored.
    pub fn lenient(spec: &KernelSpec) -> Result<bool> {
        Ok(spec.attr::<&str>("bad_indices_policy")? == "IGNORE")
    }

    pub fn new(indices: &'a Tensor, dims: &'a [usize], lenient: bool) -> Result<Self> {
        let Some((&depth, outer)) =
            indices.dims().split_last().filter(|(depth, _)| **depth <= dims.len())
        else {
            bail!(
                InvalidArgument,
                "indices of the shape {} do not fit {}",
                indices.shape(),
                Shape::from(dims)
            );
        };
        let (leading, run) = dims.split_at(depth);
        let shape = args::joined(&[outer, run])?;
        let width = run.iter().product();
        let count = if width == 0 { 0 } else { outer.iter().product() };
        Ok(Self { coordinates: Ints::of(indices)?, leading, count, width, shape, lenient })
    }

    /// Where the run of a point starts, unless the point is to be ignored.
    pub fn start(&self, point: usize) -> Result<Option<usize>> {
        let mut axes = self.leading.iter().zip(point * self.leading.len()..);
        match axes
            .try_fold(0, |start, (&size, at)| Ok(start * size + self.coordinates.index(at, size)?))
        {
            Err(_) if self.lenient => Ok(None),
            start => start.map(|start: usize| Some(start * self.width)),
        }
    }
}

pub(crate) fn gather_points(
    context: &Context,
    params: &Tensor,
    indices: &Tensor,
    lenient: bool,
) -> Result<Tensor> {
    args::expect_rank(params, "the tensor", 1)?;
    let points = Points::new(indices, params.dims(), lenient)?;
    let wants_some = !indices.dims()[..indices.rank() - 1].contains(&0);
    ensure!(
        !(params.is_empty() && wants_some),
        InvalidArgument,
        "cannot gather from the empty shape {}",
        params.shape()
    );
    let mut output = zeros(context, params.dtype(), points.shape.clone())?;
    let mut mover = Mover::new(&mut output, params)?;
    for point in 0..points.count {
        if let Some(start) = points.start(point)? {
            mover.run(point * points.width, start, points.width);
        }
    }
    Ok(output)
}

fn nonzero(context: &mut Context) -> Result<Tensor> {
    let x = cast(context, context.input(0).clone(), DType::Bool)?;
    let found =
        x.as_slice::<bool>()?.iter().enumerate().filter(|(_, holds)| **holds).map(|(at, _)| at);
    let mut output = context.allocate(DType::I64, [found.clone().count(), x.rank()])?;
    for (coordinates, mut at) in
        output.as_mut_slice::<i64>()?.chunks_exact_mut(x.rank().max(1)).zip(found)
    {
        for (coordinate, size) in coordinates.iter_mut().zip(x.dims()).rev() {
            *coordinate = (at % size) as i64;
            at /= size;
        }
    }
    Ok(output)
}
