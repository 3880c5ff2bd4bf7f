//! Going on after a failure, and growing.

use rondel_status::{Result, bail};

use super::Mesh;
use crate::node::inherited;

impl Mesh {
    /// How many newcomers have applied to this rank. From the first call of this or of
    /// [`regroup`](Self::regroup), the job's mesh receives them.
    pub fn applicants(&mut self) -> Result<usize> {
        let group = &self.mailbox.group;
        let Some(registrar) = &mut self.registrar else { return Ok(0) };
        if group.is_inherited() {
            return Err(inherited());
        }
        registrar.open(group)?;
        Ok(self.mailbox.node.applicants(group))
    }

    /// Fails this group, agrees with the other members on the next, and returns that one's mesh. They
    /// may have failed it again by then. After an error, this rank is in no group.
    pub fn regroup(&mut self) -> Result<Self> {
        let next = self.successor();
        if next.is_err() && !self.is_inherited() {
            self.registrar = None;
        }
        next
    }

    fn successor(&mut self) -> Result<Self> {
        if self.is_inherited() {
            return Err(inherited());
        }
        self.applicants()?;
        if let Some(registrar) = &self.registrar {
            registrar.await_applications();
        }
        let node = &self.mailbox.node;
        let group = &self.mailbox.group;
        node.start_regroup(group, self.timeout);
        let check = || self.interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt());
        let successor = node.await_successor(group, &check)?;

        let mut next =
            Self::new(self.node.clone(), successor, self.timeout, self.interrupt.clone());
        next.is_newcomer = self.is_newcomer();
        if next.is_newcomer && next.rank() == 0 {
            bail!(
                Unavailable,
                "all earlier members have gone, before this newcomer completed a call with them"
            );
        }
        next.registrar = self.registrar.take();
        Ok(next)
    }
}
