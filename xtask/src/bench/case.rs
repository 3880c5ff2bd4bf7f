//! Conformance cases as workloads.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{number, records};

/// The arguments with which `rondel run` and `rondel bench step` take a case.
pub fn arguments(folder: &Path) -> Result<Vec<String>> {
    let case: Value = serde_json::from_slice(&fs::read(folder.join("case.json"))?)?;
    let file = |name: &Value| folder.join(name.as_str().unwrap_or_default()).display().to_string();
    let mut words = vec![file(&case["graph"]), format!("--cpus={}", case["cpus"])];
    words.extend(case["signature"].as_str().map(|name| format!("--signature={name}")));
    for (key, option) in [("init", "init"), ("targets", "target"), ("fetches", "fetch")] {
        let names = case[key].as_array().into_iter().flatten().filter_map(Value::as_str);
        words.extend(names.map(|name| format!("--{option}={name}")));
    }
    for (name, feed) in case["feeds"].as_object().into_iter().flatten() {
        words.push(format!("--feed={name}={}", file(feed)));
    }
    Ok(words)
}

/// The median step in a program's output, in microseconds.
pub fn step_micros(output: &str) -> Result<f64> {
    number(records(output).first().context("nothing was measured")?, "median_us")
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

/// A cell of a table, and the bar after it.
pub fn cell(value: Option<f64>, digits: usize) -> String {
    value.map_or(" - |".into(), |value| format!(" {value:.digits$} |"))
}
