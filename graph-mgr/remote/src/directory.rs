//! Every device of a job, and the process that holds it.

use foldhash::HashMap;
use rondel_collective_executor::Peer;
use rondel_device::{Client, GlobalDeviceId};
use rondel_partition::Target;
use rondel_status::{Result, bail, status};

pub struct Directory {
    peers: HashMap<String, Peer>,
    /// The devices of the other processes.
    pub remote: Vec<Target>,
    /// The ranks that take part in steps, in order: rank 0, and those with a device.
    pub active: Vec<usize>,
}

impl Directory {
    /// A line for each of a process's devices.
    pub fn describe(client: &Client) -> Vec<String> {
        let devices = client.devices().iter();
        devices
            .map(|device| {
                format!("{} {} {}", device.global_id(), device.incarnation(), device.full_name())
            })
            .collect()
    }

    /// From every rank's [description](Self::describe).
    pub fn new(rank: usize, descriptions: &[Vec<String>]) -> Result<Self> {
        let mut directory = Self { peers: HashMap::default(), remote: Vec::new(), active: vec![0] };
        let mut holders = HashMap::default();
        for (process, line) in descriptions
            .iter()
            .enumerate()
            .flat_map(|(rank, lines)| lines.iter().map(move |line| (rank, line)))
        {
            let mut words = line.splitn(3, ' ');
            let mut parse = || {
                Some((
                    words.next()?.parse().ok()?,
                    words.next()?.parse().ok()?,
                    words.next()?.parse().ok()?,
                ))
            };
            let (id, incarnation, name) =
                parse().ok_or_else(|| status!(DataLoss, "rank {process} has a device {line:?}"))?;
            let target = Target::new(name, incarnation);
            let peer = Peer::new(target.name().clone(), GlobalDeviceId(id), process);
            if let Some(other) = directory.peers.insert(target.full_name().to_string(), peer) {
                bail!(
                    InvalidArgument,
                    "ranks {} and {process} both have the device {}",
                    other.process,
                    other.name
                );
            }
            if let Some(other) = holders.insert(id, process) {
                bail!(
                    InvalidArgument,
                    "ranks {other} and {process} both have a device with the global id {id}"
                );
            }
            directory.active.push(process);
            directory.remote.extend((process != rank).then_some(target));
        }
        directory.active.dedup();
        Ok(directory)
    }

    pub fn peer(&self, device: &str) -> Result<&Peer> {
        self.peers.get(device).ok_or_else(|| {
            status!(InvalidArgument, "no process of the job has the device {device}")
        })
    }
}
