//! Which devices each replica runs on.

use rondel_partition::Target;
use rondel_status::{Result, ensure};

/// Devices by replica and partition. Those of each kind are dealt in blocks, so that with `P` CPUs
/// to a replica, partition `p` of replica `r` is on `CPU:{r × P + p}`.
#[derive(Clone, Debug)]
pub struct Assignment {
    replicas: Vec<Vec<Target>>,
}

impl Assignment {
    /// Deals `targets`, which are in the order of their names.
    pub fn new(targets: &[Target], replicas: usize) -> Result<Self> {
        ensure!(replicas > 0, InvalidArgument, "there must be at least one replica");
        let mut kinds = Vec::from_iter(targets.iter().map(|target| &target.name().kind));
        kinds.sort_unstable();
        kinds.dedup();
        let mut blocks = Vec::new();
        for kind in kinds {
            let all = Vec::from_iter(targets.iter().filter(|target| target.name().kind == *kind));
            ensure!(
                all.len().is_multiple_of(replicas),
                InvalidArgument,
                "the number of {} devices is {}, which {replicas} replicas cannot share equally",
                kind.as_deref().unwrap_or("other"),
                all.len()
            );
            blocks.push(all);
        }
        ensure!(!blocks.is_empty(), InvalidArgument, "there are no devices");
        let devices_of = |replica: usize| {
            let mut own = Vec::new();
            for all in &blocks {
                let each = all.len() / replicas;
                own.extend(all[replica * each..][..each].iter().copied().cloned());
            }
            own
        };
        Ok(Self { replicas: (0..replicas).map(devices_of).collect() })
    }

    /// The number of replicas.
    pub fn replicas(&self) -> usize {
        self.replicas.len()
    }

    /// A replica's devices, by partition.
    pub fn devices(&self, replica: usize) -> &[Target] {
        &self.replicas[replica]
    }

    /// The partition that one of the first replica's devices runs.
    pub(crate) fn partition_of(&self, device: &str) -> usize {
        let position = self.replicas[0].iter().position(|target| **target.full_name() == *device);
        position.expect("the step is placed on the first replica's devices")
    }
}
