//! Going on after a failure, and growing.

use std::collections::BTreeSet;

use bytemuck::cast_slice_mut;
use rondel_collective_call::{Call, Kind, ReduceOp};
use rondel_simd::ElementType;
use rondel_status::{Result, ResultExt, ensure};
use rondel_transport::NodeId;

use crate::algorithms;
use crate::group::{Group, signature};

/// How a [`regroup`](Group::regroup) has changed a group. It is the same on all ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// The members that are no longer in it, by their earlier ranks.
    pub left: Vec<usize>,
    /// The ranks of the newcomers, which are the last.
    pub came: Vec<usize>,
}

impl Group {
    /// Replaces this group by one of the ranks that can go on, and of the newcomers that wait. All ranks
    /// call this: after a failure, or together in place of a collective call.
    ///
    /// All ranks that return `Ok` have the same members. Survivors keep their order and come first, so
    /// rank 0 is never a newcomer. They may have failed at different calls, so start by broadcasting
    /// what they must share.
    ///
    /// ```
    /// use rondel_collectives::{Group, ReduceOp, Result};
    ///
    /// fn count(group: &mut Group, steps: &mut [u32; 1]) -> Result<()> {
    ///     group.broadcast(steps, 0)?;
    ///     while steps[0] < 100 {
    ///         group.all_reduce(&mut [1.0f32], ReduceOp::Mean)?;
    ///         steps[0] += 1;
    ///     }
    ///     Ok(())
    /// }
    ///
    /// let mut group = Group::from_env()?;
    /// let mut steps = [0];
    /// while count(&mut group, &mut steps).is_err() {
    ///     group.regroup()?;
    /// }
    /// # Ok::<(), rondel_collectives::Status>(())
    /// ```
    ///
    /// A rank that dies meanwhile may still be a member, and the next call then fails. Messages in
    /// flight are lost, and [handles](Self::handle) and mailboxes stay with the old group.
    ///
    /// # Errors
    /// If the ranks that are silent, or have not called by the time limit, may outnumber those that
    /// have. Or if the others have gone on without this rank. It can then come back as a newcomer.
    pub fn regroup(&mut self) -> Result<Changes> {
        ensure!(
            !self.is_in_background,
            FailedPrecondition,
            "regroup: a started call cannot replace its group"
        );
        let before = self.members();
        let mesh = &mut self.engine()?.mesh;
        // A rank that is still in an earlier call of a healthy group must not find it failed.
        let meeting = signature(Call::new(Kind::Regroup));
        _ = mesh.begin(meeting).and_then(|()| algorithms::barrier(mesh));
        let next = mesh.regroup().context(|| "regroup")?;
        self.replace_mesh(next);

        let after = self.members();
        let missing_from = |members: &[NodeId], others: &[NodeId]| {
            let others = BTreeSet::from_iter(others);
            (0..members.len()).filter(|&rank| !others.contains(&members[rank])).collect()
        };
        Ok(Changes { left: missing_from(&before, &after), came: missing_from(&after, &before) })
    }

    /// How many processes wait for the next [`regroup`](Self::regroup) to admit them. All ranks call
    /// this, and get the same number. It costs as much as the smallest all-reduce.
    ///
    /// A job takes newcomers from its first call of this or of `regroup`. A subgroup takes none.
    pub fn newcomers(&mut self) -> Result<usize> {
        let mut count = [self.engine()?.mesh.applicants().context(|| "newcomers")? as u64];
        let call = Call::new(Kind::Newcomers);
        self.all_reduce_bytes(call, ElementType::U64, cast_slice_mut(&mut count), ReduceOp::Sum)?;
        Ok(count[0] as usize)
    }

    /// Each rank's process. A process keeps its id in every group, while its rank may change.
    pub fn members(&self) -> Vec<NodeId> {
        self.mailbox().members()
    }
}
