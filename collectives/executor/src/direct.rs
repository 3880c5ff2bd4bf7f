//! Collectives whose inputs are all in this process's host memory. The members share one result.

use rondel_device::Device;
use rondel_simd::Reducer;
use rondel_status::{Result, status};
use rondel_tensor::Tensor;
use smallvec::SmallVec;

use crate::{Collective, Member};

/// Reductions are shared among the pool's threads in pieces of this size, each worth over ten
/// microseconds.
const PIECE_BYTES: usize = 256 << 10;

type Tensors = SmallVec<[Tensor; 4]>;

pub fn run(mut members: Vec<Member>) {
    let inputs = members.iter_mut().filter_map(Member::take_input).collect();
    run_on(members, inputs);
}

/// Finishes `members`, which may be only some of the group, from the inputs of all.
pub fn run_on(members: Vec<Member>, mut inputs: Tensors) {
    let device = &members[0].device;
    let signature = &members[0].request.signature;
    let op = signature.collective;
    let size = signature.size;
    let here = members.len();
    let whole = match op {
        _ if signature.reduces() => signature
            .arithmetic(signature.dtype)
            .and_then(|it| reduce(device, it.complete(), std::mem::take(&mut inputs))),
        Collective::AllGather => join(device, &inputs),
        _ => Ok(inputs[0].clone()),
    };
    // The last member gets the original, so that whoever drops its result last may have reused it.
    for (member, whole) in members.into_iter().zip(std::iter::repeat_n(whole, here)) {
        let result = whole.and_then(|whole| match op {
            Collective::ReduceScatter(_) => part(&whole, member.rank, size),
            Collective::AllToAll => join(
                &member.device,
                &inputs
                    .iter()
                    .map(|input| part(input, member.rank, size))
                    .collect::<Result<Tensors>>()?,
            ),
            _ => Ok(whole),
        });
        member.finish(result);
    }
}

/// Folds `inputs` in order, into one that nobody else holds if there is any.
pub fn reduce(device: &Device, reducer: Reducer, mut inputs: Tensors) -> Result<Tensor> {
    let reused = inputs.iter().position(Tensor::is_unique);
    let mut output = match reused {
        Some(position) => inputs.remove(position),
        None => device.allocate(inputs[0].dtype(), inputs[0].shape().clone())?,
    };
    let others = inputs.iter().map(Tensor::as_bytes).collect::<Result<SmallVec<[_; 8]>>>()?;
    let fold = |output: &mut [u8], others: &[&[u8]]| match reused {
        Some(position) => reducer.fold_in_place(output, position, others),
        None => reducer.fold(output, others),
    };
    match output.as_bytes_mut()? {
        bytes if bytes.len() <= PIECE_BYTES => fold(bytes, &others),
        bytes => device.pool().for_each_chunk(bytes, PIECE_BYTES, |start, piece| {
            fold(
                piece,
                &others
                    .iter()
                    .map(|other| &other[start..][..piece.len()])
                    .collect::<SmallVec<[_; 8]>>(),
            );
        }),
    }
    Ok(output)
}

/// Part `index` of `count` along the first dimension.
pub fn part(whole: &Tensor, index: usize, count: usize) -> Result<Tensor> {
    let mut shape = whole.dims().to_vec();
    shape[0] /= count;
    whole.view(index * (whole.len() / count), &shape[..])
}

/// Joins tensors of one shape along the first dimension.
pub fn join(device: &Device, parts: &[Tensor]) -> Result<Tensor> {
    let mut shape = parts[0].dims().to_vec();
    shape[0] = shape[0]
        .checked_mul(parts.len())
        .ok_or_else(|| status!(InvalidArgument, "the joined tensor is too long"))?;
    let mut output = device.allocate(parts[0].dtype(), shape[..].into())?;
    for (target, part) in output.as_bytes_mut()?.chunks_mut(parts[0].byte_len().max(1)).zip(parts) {
        target.copy_from_slice(part.as_bytes()?);
    }
    Ok(output)
}
