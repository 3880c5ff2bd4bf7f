//! Sends and Recvs that are paired when the executor is built.
//!
//! If both ends of a transfer are in one executor, in host memory and outside loops, the Send mails
//! its tensor straight to the Recv's item. Neither kernel runs, and the step needs no rendezvous
//! for them. A step uses no links if it is traced or was given a rendezvous, since a collector must
//! see the transfers and an abort must reach them.

use std::collections::HashMap;

use rondel_graph::{Node, Role};
use rondel_kernel::transfer_key;
use rondel_rendezvous::Key;
use rondel_tensor::DType;

use crate::plan::Plan;

/// An item of one of the executor's partitions.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub part: u32,
    pub item: u32,
}

/// The links of one partition.
#[derive(Default)]
pub(crate) struct Links {
    /// Every Send and Recv, until they are paired, with its type if it may be linked.
    offers: Vec<(Key, u32, Option<DType>)>,
    /// The linked Recvs.
    pub recvs: Vec<u32>,
    /// [`Plan::roots`] without those.
    pub roots: Vec<u32>,
}

impl Links {
    /// Notes `node` if it is a transfer.
    pub fn offer(&mut self, node: &Node, item: u32, is_linkable: bool) {
        let dtype = match node.role() {
            Role::Send => Some(node.input_types()[0]),
            // A linked Recv takes its tensor as soon as it comes, so it cannot wait for a control
            // edge.
            Role::Recv => Some(node.output_types()[0]).filter(|_| node.controls.is_empty()),
            _ => return,
        };
        self.offers
            .extend(transfer_key(node).ok().map(|key| (key, item, dtype.filter(|_| is_linkable))));
    }
}

/// Links each key that just one Send and one Recv use. Returns whether there is any.
pub(crate) fn pair(plans: &mut [Plan]) -> bool {
    let mut by_key = HashMap::<Key, Vec<_>>::new();
    for (part, plan) in (0..).zip(plans.iter_mut()) {
        for (key, item, dtype) in std::mem::take(&mut plan.links.offers) {
            by_key.entry(key).or_default().push((
                End { part, item },
                plan.items[item as usize].role,
                dtype,
            ));
        }
    }
    for ends in by_key.into_values() {
        if let [(a, a_role, Some(a_type)), (b, b_role, Some(b_type))] = ends[..]
            && a_role != b_role
            && a_type == b_type
        {
            for (this, other) in [(a, b), (b, a)] {
                plans[this.part as usize].labels[this.item as usize].link = Some(other);
            }
        }
    }
    for Plan { links, roots, labels, .. } in plans.iter_mut() {
        (links.recvs, links.roots) =
            roots.iter().partition(|&&item| labels[item as usize].link.is_some());
    }
    plans.iter().any(|plan| !plan.links.recvs.is_empty())
}
