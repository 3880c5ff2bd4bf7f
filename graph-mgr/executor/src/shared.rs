//! What the steps of one executor have in common.

use std::sync::Arc;

use rondel_device::{Client, Pool};
use rondel_rendezvous::Slots;
use rondel_status::{Result, ensure};

use crate::plan::Plan;

#[derive(Clone)]
pub(crate) struct Shared {
    pub plans: Arc<[Plan]>,
    pub pool: Pool,
    /// The number of fetches.
    pub fetches: usize,
    pub slots: Arc<Slots>,
    /// By slot: the node that gives its message.
    pub slot_owners: Arc<[SlotOwner]>,
}

#[derive(Clone, Copy)]
pub(crate) struct SlotOwner {
    pub partition: u32,
    pub node: u32,
}

impl Shared {
    pub fn new(plans: Vec<Plan>, slots: Arc<Slots>, pool: Pool) -> Result<Self> {
        let count = plans.len();
        let limit = Client::MAX_DEVICES;
        ensure!(count <= limit, InvalidArgument, "{count} partitions exceed the limit of {limit}");

        let mut owners = Vec::new();
        for (partition, plan) in (0..).zip(&plans) {
            for slot_node in &plan.slot_nodes {
                owners.push((slot_node.slot, SlotOwner { partition, node: slot_node.node }));
            }
        }
        owners.sort_by_key(|&(slot, _)| slot);
        ensure!(
            owners.iter().map(|&(slot, _)| slot).eq(0..slots.keys().len()),
            InvalidArgument,
            "each slot must belong to one node, which has one output and no inputs"
        );
        Ok(Self {
            fetches: plans.iter().map(|plan| plan.fetches).max().unwrap_or(0),
            plans: plans.into(),
            pool,
            slots,
            slot_owners: owners.into_iter().map(|(_, owner)| owner).collect(),
        })
    }
}
