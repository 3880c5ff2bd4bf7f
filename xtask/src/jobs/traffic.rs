//! What each call puts on the link between two hosts.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{Network, case};

const BYTES: usize = 6 << 20;
const CALLS: usize = 2;

/// Each call, with the least that must cross in both directions together, as a multiple of its buffer.
const LEAST: [(&str, f64); 5] = [
    ("all-reduce", 2.0),
    ("broadcast", 1.0),
    ("reduce", 1.0),
    ("all-gather", 1.0),
    ("reduce-scatter", 1.0),
];

/// Each rank's host.
const LAYOUTS: [&[usize]; 2] = [&[0, 1, 1, 0, 1, 0, 0, 1], &[0, 1, 0, 0, 1, 0]];

pub fn check(rondel: &Path) -> Result<()> {
    let network = Network::new(rondel, 2)?;
    for hosts in LAYOUTS {
        case(
            &format!("calls cross between the hosts {hosts:?} within a tenth of the least"),
            || {
                for (call, least) in LEAST {
                    let before = network.traffic(0)?;
                    network.run(hosts, &format!("bench {call} --bytes {BYTES} --calls {CALLS}"))?;
                    let crossed = (network.traffic(0)? - before) as f64 / (CALLS * BYTES) as f64;
                    ensure!(
                        (least..=1.1 * least).contains(&crossed),
                        "{call} crosses {crossed:.2} times"
                    );
                }
                Ok(())
            },
        )?;
    }
    Ok(())
}
