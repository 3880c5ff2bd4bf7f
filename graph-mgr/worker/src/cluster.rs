//! A cluster's tasks and their addresses.

use std::collections::BTreeMap;
use std::str::FromStr;

use rondel_device::DeviceName;
use rondel_status::{Result, ResultExt, Status, bail, ensure, status};
use serde_json::Value;

/// The `host:port` of each task of each job, as in `tf.train.ClusterSpec`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct ClusterSpec(BTreeMap<DeviceName, String>);

impl ClusterSpec {
    /// A cluster with no tasks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a job whose tasks count from 0.
    pub fn job(self, name: &str, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        (0..)
            .zip(addresses)
            .fold(self, |cluster, (index, address)| cluster.task(name, index, address))
    }

    /// Adds one task.
    pub fn task(mut self, job: &str, index: u32, address: impl Into<String>) -> Self {
        self.0.insert(DeviceName::task(job, index), address.into());
        self
    }

    /// The address of the task that has `device`.
    pub(crate) fn address(&self, device: &DeviceName) -> Result<&str> {
        let task = task_of(device);
        self.0.get(&task).map(String::as_str).ok_or_else(|| {
            let known = Vec::from_iter(self.0.keys().take(8).map(DeviceName::to_string)).join(", ");
            status!(
                InvalidArgument,
                "the cluster has no task {task}; it has {}",
                if known.is_empty() { "none" } else { &known }
            )
        })
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(String::as_str)
    }

    /// The task that leads collectives, by TensorFlow's convention.
    pub(crate) fn leader(&self) -> Option<DeviceName> {
        let usual = ["chief", "worker"].map(|job| DeviceName::task(job, 0));
        usual
            .into_iter()
            .find(|task| self.0.contains_key(task))
            .or_else(|| self.0.keys().next().cloned())
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (task, address) in &self.0 {
            task.to_string().parse::<DeviceName>()?;
            let has_port = address
                .rsplit_once(':')
                .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
            ensure!(
                has_port && !address.contains('/'),
                InvalidArgument,
                "the address of {task} is {address:?}, not host:port"
            );
        }
        Ok(())
    }
}

pub(crate) fn task_of(device: &DeviceName) -> DeviceName {
    let mut task = device.clone();
    task.kind = None;
    task.index = None;
    task
}

/// What the JSON in `TF_CONFIG` says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TfConfig {
    /// The cluster.
    pub cluster: ClusterSpec,
    /// This task's job.
    pub job: Option<String>,
    /// This task's index in its job.
    pub index: Option<u32>,
}

impl FromStr for TfConfig {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).context(|| "TF_CONFIG")
    }
}

fn parse(text: &str) -> Result<TfConfig> {
    let json: Value = serde_json::from_str(text)
        .map_err(|error| status!(InvalidArgument, "it is not JSON: {error}"))?;
    let index = |value: &Value| {
        let number = value
            .as_u64()
            .and_then(|number| number.try_into().ok())
            .or_else(|| value.as_str()?.parse().ok());
        number.ok_or_else(|| status!(InvalidArgument, "{value} is not the index of a task"))
    };
    let mut cluster = ClusterSpec::new();
    for (job, tasks) in json["cluster"].as_object().into_iter().flatten() {
        let tasks: Vec<(Value, &Value)> = match tasks {
            Value::Array(tasks) => {
                tasks.iter().enumerate().map(|(index, task)| (index.into(), task)).collect()
            }
            Value::Object(tasks) => {
                tasks.iter().map(|(index, task)| (index.as_str().into(), task)).collect()
            }
            _ => bail!(InvalidArgument, "the job '{job}' is {tasks}, not a list of addresses"),
        };
        for (number, address) in tasks {
            let Some(address) = address.as_str() else {
                bail!(InvalidArgument, "{address} is not an address")
            };
            cluster = cluster.task(job, index(&number)?, address);
        }
    }
    let job = json["task"]["type"].as_str().map(String::from);
    let number = json["task"].get("index");
    Ok(TfConfig { cluster, job, index: number.map(index).transpose()? })
}
