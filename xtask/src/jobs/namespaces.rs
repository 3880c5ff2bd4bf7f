//! Jobs on three hosts, each a network namespace. A fourth holds their switch, so none touches the
//! machine's network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::{Process, RIGHT, case};
use crate::shell::target;

const HOSTS: usize = 3;
/// More rounds than any fault leaves time for.
const ENDLESS: &str = "1000000";

/// Host `n` has the address `10.0.0.{n + 1}`.
pub struct Network<'a> {
    program: &'a Path,
    namespaces: Vec<String>,
    /// Holds each host's own `/etc/hosts`.
    folder: PathBuf,
}

fn ip(arguments: &str) -> Result<String> {
    let output = Command::new("ip")
        .args(arguments.split(' '))
        .output()
        .map_err(|error| anyhow!("ip (from iproute2): {error}"))?;
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into())
    } else {
        Err(anyhow!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr)))
    }
}

impl<'a> Network<'a> {
    pub fn new(program: &'a Path, hosts: usize) -> Result<Self> {
        let stem = format!("rondel-{}", std::process::id());
        let mut network = Self { program, namespaces: Vec::new(), folder: target().join(&stem) };
        fs::create_dir_all(&network.folder)?;
        fs::write(network.folder.join("nsswitch.conf"), "hosts: files\n")?;
        for name in (0..=hosts).map(|index| format!("{stem}-{index}")) {
            ip(&format!("netns add {name}"))?;
            network.namespaces.push(name);
        }
        let switch = &network.namespaces[hosts];
        ip(&format!("-n {switch} link add name switch up type bridge"))?;
        for (host, name) in network.namespaces[..hosts].iter().enumerate() {
            ip(&format!(
                "-n {name} link add name eth0 type veth peer name port{host} netns {switch}"
            ))?;
            ip(&format!("-n {switch} link set port{host} master switch up"))?;
            for address in [
                format!("10.0.0.{}/24", host + 1),
                format!("10.0.0.{}/24", host + 101),
                format!("fd77::{}/64 nodad", host + 1),
            ] {
                ip(&format!("-n {name} address add {address} dev eth0"))?;
            }
            ["lo", "eth0"]
                .iter()
                .try_for_each(|link| ip(&format!("-n {name} link set {link} up")).map(drop))?;
            network.name(host, "")?;
        }
        Ok(network)
    }

    /// The program, on one host.
    pub fn on(&self, host: usize) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespaces[host]]).arg(self.program);
        command
    }

    /// Runs the program as a job with a rank on each of `hosts`, of which the first must be host 0.
    /// Returns what the ranks said.
    pub fn run(&self, hosts: &[usize], arguments: &str) -> Result<String> {
        let start = |(rank, &host): (usize, &usize)| {
            let mut command = self.on(host);
            command.args(arguments.split(' ')).env("MASTER_ADDR", "10.0.0.1");
            Process::start(
                command.env("RANK", rank.to_string()).env("WORLD_SIZE", hosts.len().to_string()),
            )
        };
        let ranks = hosts.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
        ranks.into_iter().map(|rank| rank.finish(true, 0, &[])).collect()
    }

    /// The bytes that a host has sent and received so far.
    pub fn traffic(&self, host: usize) -> Result<u64> {
        let said = ip(&format!("-n {} -json -statistics link show eth0", self.namespaces[host]))?;
        let counts = &serde_json::from_str::<serde_json::Value>(&said)?[0]["stats64"];
        let bytes: Option<u64> = ["rx", "tx"].iter().map(|way| counts[way]["bytes"].as_u64()).sum();
        bytes.ok_or_else(|| anyhow!("ip gave no counts: {said}"))
    }

    /// Limits what each host sends.
    pub fn shape(&self, bits_per_second: f64) -> Result<()> {
        let bucket = format!("tbf rate {bits_per_second}bit burst 256kb latency 20ms");
        for name in &self.namespaces[..self.namespaces.len() - 1] {
            ip(&format!("netns exec {name} tc qdisc add dev eth0 root {bucket}"))?;
        }
        Ok(())
    }

    /// Drops all that comes to a host from the others, and perhaps all that it sends them too.
    pub fn cut_off(&self, host: usize, is_two_way: bool) -> Result<()> {
        self.firewall(host, "iifname eth0 drop")?;
        let others = (0..self.namespaces.len() - 1).filter(|&other| is_two_way && other != host);
        for other in others {
            self.firewall(other, &format!("ip saddr 10.0.0.{} drop", host + 1))?;
        }
        Ok(())
    }

    pub fn heal(&self) -> Result<()> {
        (0..self.namespaces.len() - 1).try_for_each(|host| self.firewall(host, "accept"))
    }

    fn name(&self, host: usize, lines: &str) -> Result<()> {
        Ok(fs::write(self.folder.join(host.to_string()), lines)?)
    }

    fn firewall(&self, host: usize, rule: &str) -> Result<()> {
        let table = format!(
            "flush ruleset; table inet test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
        );
        ip(&format!("netns exec {} nft {table}", self.namespaces[host])).map(drop)
    }

    /// Starts a job, last rank first, with the ranks dealt to the hosts in turn. `settings` gives
    /// each its variables.
    fn job(
        &self,
        size: usize,
        rounds: &str,
        settings: impl Fn(usize) -> String,
    ) -> Result<Vec<Process>> {
        // `ip netns exec` gives the command its own mounts.
        let script = r#"mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && exec "$3" "$4""#;
        let start = |rank: usize| {
            let mut command = Command::new("ip");
            let host = rank % HOSTS;
            let settings = settings(rank);
            command.args(["netns", "exec", &self.namespaces[host], "sh", "-c", script, "sh"]);
            command
                .args([
                    &self.folder.join(host.to_string()),
                    &self.folder.join("nsswitch.conf"),
                    self.program,
                ])
                .arg(rounds);
            command
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", size.to_string())
                .env("RONDEL_TOKEN", "secret");
            Process::start(
                command.envs(settings.split(' ').filter_map(|setting| setting.split_once('='))),
            )
        };
        let mut ranks = (0..size).rev().map(start).collect::<Result<Vec<_>>>()?;
        ranks.reverse();
        Ok(ranks)
    }

    /// Starts a job that goes on until it fails, and waits until it runs.
    fn endless_job(&self, size: usize, settings: &str) -> Result<Vec<Process>> {
        let mut ranks = self.job(size, ENDLESS, |_| settings.into())?;
        ranks.iter_mut().try_for_each(Process::await_join).map(|()| ranks)
    }
}

impl Drop for Network<'_> {
    fn drop(&mut self) {
        for name in &self.namespaces {
            drop(ip(&format!("netns delete {name}")));
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn all(ranks: Vec<Process>, success: bool, parts: &[&str]) -> Result<()> {
    ranks.into_iter().try_for_each(|rank| rank.expect(success, 1, parts))
}

pub fn check(program: &Path) -> Result<()> {
    const IPV4: &str = "MASTER_ADDR=10.0.0.1";
    let network = Network::new(program, HOSTS)?;
    let succeed = |ranks| all(ranks, true, &["on 3 host", RIGHT]);

    case("several ranks on each of several hosts", || {
        succeed(network.job(7, "2", |_| IPV4.into())?)
    })?;
    case("IPv6", || succeed(network.job(10, "2", |_| "MASTER_ADDR=fd77::1".into())?))?;
    case("a name that appears late, and means loopback on its own host", || {
        network.name(0, "127.0.1.1 head\n")?;
        let ranks = network.job(6, "1", |_| "MASTER_ADDR=head".into())?;
        std::thread::sleep(Duration::from_millis(500));
        (1..HOSTS).try_for_each(|host| network.name(host, "10.0.0.1 head\n"))?;
        succeed(ranks)
    })?;
    case("srun's variables", || {
        (0..HOSTS).try_for_each(|host| network.name(host, "10.0.0.1 node08\n"))?;
        let step = "RANK= WORLD_SIZE= SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=node[08-10]";
        succeed(network.job(3, "1", |rank| format!("{step} SLURM_PROCID={rank}"))?)
    })?;
    case("a Kubernetes indexed job's variables", || {
        (0..HOSTS).try_for_each(|host| network.name(host, "10.0.0.1 train-0.ranks\n"))?;
        succeed(network.job(3, "1", |rank| {
            format!("RANK= JOB_COMPLETION_INDEX={rank} MASTER_ADDR=train-0.ranks")
        })?)
    })?;
    case("shared memory cannot be forced across hosts", || {
        all(
            network.job(3, "1", |_| format!("{IPV4} RONDEL_TRANSPORT=shm"))?,
            false,
            &["shares no memory"],
        )
    })?;
    case("a rank listens only where it said, and its death is named within a second", || {
        let mut ranks = network.endless_job(6, IPV4)?;
        let listeners = ip(&format!(
            "netns exec {} ss --no-header --listening --tcp --numeric",
            network.namespaces[1]
        ))?;
        if listeners.lines().count() != 2 || listeners.matches(" 10.0.0.2:").count() != 2 {
            return Err(anyhow!("host 1 listens on:\n{listeners}"));
        }
        let start = Instant::now();
        drop(ranks.remove(2));
        all(ranks, false, &["rank 2 is gone"])?;
        if start.elapsed() < Duration::from_secs(1) {
            Ok(())
        } else {
            Err(anyhow!("it took {:?}", start.elapsed()))
        }
    })?;
    case("an address override", || {
        (1..HOSTS).try_for_each(|host| {
            network.firewall(host, &format!("ip daddr 10.0.0.{} tcp flags == syn drop", host + 1))
        })?;
        succeed(
            network
                .job(6, "1", |rank| format!("{IPV4} RONDEL_ADDR=10.0.0.{}", rank % HOSTS + 101))?,
        )?;
        (1..HOSTS).try_for_each(|host| network.firewall(host, "accept"))
    })?;
    case("a cut link", || {
        let mut ranks = network.endless_job(3, &format!("{IPV4} RONDEL_TIMEOUT=3"))?;
        network.cut_off(2, true)?;
        ranks.remove(2).expect(false, 1, &["DeadlineExceeded", "does not answer"])?;
        all(
            ranks,
            false,
            &["DeadlineExceeded: all_reduce(f32[", "waiting for rank 2, which does not answer"],
        )
    })
}
