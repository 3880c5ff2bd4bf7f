//! The blocking collectives. Each checks its arguments, and hands bytes to an algorithm.

use bytemuck::{cast_slice, cast_slice_mut};
use rondel_collective_call::{Arithmetic, Call, Kind, ReduceOp};
use rondel_simd::{Element, ElementType};
use rondel_status::{Result, status};

use crate::algorithms::{self, Reduction};
use crate::group::{Engine, Group};

impl Group {
    /// Replaces `values` on every rank by the elementwise reduction of all ranks' values.
    pub fn all_reduce<T: Element>(&mut self, values: &mut [T], op: ReduceOp) -> Result<()> {
        let call = Call::of::<T>(Kind::AllReduce, values.len());
        self.all_reduce_bytes(call, T::TYPE, cast_slice_mut(values), op)
    }

    pub(crate) fn all_reduce_bytes(
        &mut self,
        call: Call,
        element: ElementType,
        values: &mut [u8],
        op: ReduceOp,
    ) -> Result<()> {
        let reduction = self.reduction(element, op);
        self.run(call.op(op, reduction.algorithm), |Engine { mesh, scratch }| {
            algorithms::all_reduce(mesh, scratch, reduction, values)
        })
    }

    /// As [`all_reduce`](Self::all_reduce), but only the `values` of `root` change.
    pub fn reduce<T: Element>(
        &mut self,
        values: &mut [T],
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        let reduction = self.reduction(T::TYPE, op);
        let call = Call::of::<T>(Kind::Reduce, values.len()).op(op, reduction.algorithm).root(root);
        self.check_root(call, root)?;
        self.run(call, |Engine { mesh, scratch }| {
            algorithms::reduce(mesh, scratch, reduction, cast_slice_mut(values), root)
        })
    }

    /// Copies the `values` of `root` to every other rank's.
    pub fn broadcast<T: Element>(&mut self, values: &mut [T], root: usize) -> Result<()> {
        let call = Call::of::<T>(Kind::Broadcast, values.len()).root(root);
        self.check_root(call, root)?;
        self.run(call, |engine| {
            algorithms::broadcast(&mut engine.mesh, cast_slice_mut(values), root)
        })
    }

    /// Fills `all` with every rank's `mine`, in rank order. All are equally long.
    pub fn all_gather<T: Element>(&mut self, mine: &[T], all: &mut [T]) -> Result<()> {
        let call = Call::of::<T>(Kind::AllGather, mine.len());
        let part = size_of_val(mine);
        self.check_parts(call, all.len(), mine.len())?;
        self.run(call, |engine| {
            algorithms::all_gather(
                &mut engine.mesh,
                cast_slice(mine),
                cast_slice_mut(all),
                |rank| rank * part,
            )
        })
    }

    /// Returns every rank's `mine`, of any lengths, joined in rank order; and those lengths.
    pub fn all_gather_uneven<T: Element>(&mut self, mine: &[T]) -> Result<(Vec<T>, Vec<usize>)> {
        let mut all = Vec::new();
        let mut counts = vec![0u64; self.size()];
        self.run(Call::of::<T>(Kind::AllGatherUneven, 0), |engine| {
            let mesh = &mut engine.mesh;
            algorithms::all_gather(
                mesh,
                &(mine.len() as u64).to_ne_bytes(),
                cast_slice_mut(&mut counts),
                |rank| 8 * rank,
            )?;
            let mut starts = vec![0usize];
            for &count in &counts {
                starts.push(
                    starts[starts.len() - 1].saturating_add(count.try_into().unwrap_or(usize::MAX)),
                );
            }
            let total = starts[counts.len()];
            all.try_reserve_exact(total).map_err(|_| {
                mesh.fail(status!(ResourceExhausted, "no memory for {total} elements"))
            })?;
            all.resize(total, T::zeroed());
            algorithms::all_gather(mesh, cast_slice(mine), cast_slice_mut(&mut all), |rank| {
                starts[rank] * size_of::<T>()
            })
        })?;
        Ok((all, counts.into_iter().map(|count| count as usize).collect()))
    }

    /// Reduces the ranks' `all`, and leaves each rank its own part of the result in `mine`.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        all: &[T],
        mine: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let reduction = self.reduction(T::TYPE, op);
        let call = Call::of::<T>(Kind::ReduceScatter, mine.len()).op(op, reduction.algorithm);
        self.check_parts(call, all.len(), mine.len())?;
        self.run(call, |Engine { mesh, scratch }| {
            algorithms::reduce_scatter(
                mesh,
                scratch,
                reduction,
                cast_slice(all),
                cast_slice_mut(mine),
            )
        })
    }

    /// Sends the `r`th part of `input` to rank `r`, and fills the `r`th part of `output` from it.
    pub fn all_to_all<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        let call = Call::of::<T>(Kind::AllToAll, input.len());
        let count = input.len() / self.size();
        self.check_parts(call, input.len(), count)?;
        self.check_parts(call, output.len(), count)?;
        self.run(call, |engine| {
            algorithms::all_to_all(&mut engine.mesh, cast_slice(input), cast_slice_mut(output))
        })
    }

    /// As [`all_to_all`](Self::all_to_all), with parts of any lengths: `sent[r]` elements go to
    /// rank `r`, and `received[r]` come from it. If the two ends of a part differ on its length,
    /// the group fails.
    pub fn all_to_all_uneven<T: Element>(
        &mut self,
        input: &[T],
        sent: &[usize],
        output: &mut [T],
        received: &[usize],
    ) -> Result<()> {
        let call = Call::of::<T>(Kind::AllToAllUneven, 0);
        let rank = self.rank();
        let size = self.size();
        for (counts, len) in [(sent, input.len()), (received, output.len())] {
            if counts.len() != size
                || counts.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count))
                    != Some(len)
            {
                return self.reject(
                    call,
                    format_args!("a slice of {len} elements is not {size} parts of {counts:?}"),
                );
            }
        }
        let parts = |counts: &[usize]| {
            let lens = counts.iter().map(|count| count * size_of::<T>());
            Vec::from_iter(lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end)))
        };
        let outgoing = parts(sent);
        let incoming = parts(received);
        let word = |rank: usize| 8 * rank..8 * (rank + 1);
        let ours = Vec::from_iter(sent.iter().map(|&count| count as u64));
        let mut theirs = vec![0u64; size];
        self.run(call, |engine| {
            let mesh = &mut engine.mesh;
            algorithms::deal(mesh, cast_slice(&ours), word, cast_slice_mut(&mut theirs), word)?;
            if let Some(from) = (0..size).find(|&from| theirs[from] != received[from] as u64) {
                let sent = theirs[from];
                let expected = received[from];
                return Err(mesh.fail(status!(
                    InvalidArgument,
                    "rank {from} sends {sent} elements to rank {rank}, which expects {expected}"
                )));
            }
            let input = cast_slice(input);
            let output = cast_slice_mut(output);
            algorithms::deal(
                mesh,
                input,
                |to| outgoing[to].clone(),
                output,
                |from| incoming[from].clone(),
            )
        })
    }

    /// Fills the `all` of `root` with every rank's `mine`, in rank order. The other ranks' `all` is
    /// ignored.
    pub fn gather<T: Element>(&mut self, mine: &[T], all: &mut [T], root: usize) -> Result<()> {
        let call = Call::of::<T>(Kind::Gather, mine.len()).root(root);
        self.check_root(call, root)?;
        if self.rank() == root {
            self.check_parts(call, all.len(), mine.len())?;
        }
        self.run(call, |Engine { mesh, scratch }| {
            algorithms::gather(mesh, scratch, cast_slice(mine), cast_slice_mut(all), root)
        })
    }

    /// Fills each rank's `mine` with its part of the `all` of `root`. The other ranks' `all` is
    /// ignored.
    pub fn scatter<T: Element>(&mut self, all: &[T], mine: &mut [T], root: usize) -> Result<()> {
        let call = Call::of::<T>(Kind::Scatter, mine.len()).root(root);
        self.check_root(call, root)?;
        if self.rank() == root {
            self.check_parts(call, all.len(), mine.len())?;
        }
        self.run(call, |Engine { mesh, scratch }| {
            algorithms::scatter(mesh, scratch, cast_slice(all), cast_slice_mut(mine), root)
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.run(Call::new(Kind::Barrier), |engine| algorithms::barrier(&mut engine.mesh))
    }

    #[inline]
    fn reduction(&self, element: ElementType, op: ReduceOp) -> Reduction {
        let arithmetic = Arithmetic::new(element, op, self.size());
        Reduction { arithmetic, algorithm: self.settings.algorithm }
    }

    fn check_root(&mut self, call: Call, root: usize) -> Result<()> {
        let size = self.size();
        if root < size {
            Ok(())
        } else {
            self.reject(call, format_args!("the root {root} is not in a group of {size}"))
        }
    }

    fn check_parts(&mut self, call: Call, whole: usize, part: usize) -> Result<()> {
        let size = self.size();
        if part.checked_mul(size) == Some(whole) {
            return Ok(());
        }
        self.reject(call, format_args!("a slice of {whole} elements is not {size} parts of {part}"))
    }
}
