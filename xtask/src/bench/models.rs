//! Full-size models beside TensorFlow, OpenVINO and ONNX Runtime. They are exported with random
//! weights into the build folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::case::{arguments, cell, geometric_mean, step_micros};
use super::{Args, median, number, records};
use crate::shell::{Run, command, release_binary, target};
use crate::tools::{TENSORFLOW, Venv};

const MODELS: [&str; 7] = [
    "ResNet50",
    "MobileNetV2",
    "EfficientNetB0",
    "ConvNeXtTiny",
    "text-encoder",
    "recurrent",
    "ranking",
];
/// tf2onnx cannot convert their exact GELU.
const NOT_IN_ONNX: [&str; 2] = ["ConvNeXtTiny", "text-encoder"];
const PEERS: [&str; 3] = ["TensorFlow", "OpenVINO", "ONNX Runtime"];

#[derive(Clone, Copy)]
struct Cost {
    step_ms: f64,
    /// The peak resident memory of the process.
    megabytes: f64,
    /// The life of a process that gives one answer.
    first_answer_s: f64,
}

/// The costs of one program, by round.
#[derive(Default)]
struct Rounds(Vec<Cost>);

impl Rounds {
    fn median(&self, of: fn(&Cost) -> f64) -> Option<f64> {
        median(self.0.iter().map(of))
    }

    /// How many times as long as `ours` a step takes.
    fn ratio(&self, ours: &Self) -> Option<f64> {
        median(self.0.iter().zip(&ours.0).map(|(theirs, ours)| theirs.step_ms / ours.step_ms))
    }
}

struct Programs {
    rondel: PathBuf,
    tensorflow: Venv,
    engines: Venv,
}

pub fn main(args: &Args) -> Result<()> {
    ensure!(!args.no_peers, "the models are exported by TensorFlow, so this suite needs its peers");
    let programs = Programs {
        rondel: release_binary()?,
        tensorflow: Venv::new("tensorflow", TENSORFLOW)?,
        engines: Venv::new("engines", &["openvino", "onnxruntime", "tf2onnx", TENSORFLOW[0]])?,
    };
    let cases = MODELS.map(|name| programs.export(name)).into_iter().collect::<Result<Vec<_>>>()?;

    println!("| Model | rondel, ms | {} | Fastest peer |", PEERS.join(" | "));
    println!("|---|--:|--:|--:|--:|--:|");
    let mut ratios = Vec::new();
    let mut footprints = String::new();
    for (name, case) in MODELS.into_iter().zip(&cases) {
        let (ours, peers) = programs.compare(case, args.rounds)?;
        let measured = PEERS.iter().zip(&peers).filter_map(|it| Some((it.1.ratio(&ours)?, it)));
        let (ratio, (peer, fastest)) =
            measured.min_by(|a, b| a.0.total_cmp(&b.0)).context("no peer ran")?;
        let step = cell(ours.median(|cost| cost.step_ms), 2);
        let cells = peers.each_ref().map(|peer| cell(peer.ratio(&ours), 2)).concat();
        println!("| {name} |{step}{cells} {ratio:.2} |");
        ratios.push(ratio);

        let both = |of, digits| [&ours, fastest].map(|it| cell(it.median(of), digits)).concat();
        let memory = both(|cost| cost.megabytes, 0);
        let start = both(|cost| cost.first_answer_s, 2);
        footprints += &format!("| {name} | {peer} |{memory}{start}\n");
    }
    println!("| Geometric mean | | | | | {:.2} |\n", geometric_mean(&ratios));
    println!("| Model | Fastest peer | rondel, MB | Peer, MB | rondel, s | Peer, s |");
    print!("|---|---|--:|--:|--:|--:|\n{footprints}");
    Ok(())
}

impl Programs {
    /// A model's case, after a check that rondel gives TensorFlow's answer to it.
    fn export(&self, name: &str) -> Result<PathBuf> {
        let folder = target().join("bench/full-size");
        let case = folder.join(name);
        if !case.join("case.json").exists() {
            self.tensorflow
                .python()
                .arg("tests/peers/export_models.py")
                .arg(&folder)
                .arg(name)
                .read()?;
        }
        let onnx = case.join("model.onnx");
        if !onnx.exists() && !NOT_IN_ONNX.contains(&name) {
            let mut convert = self.engines.python();
            convert.args(["-m", "tf2onnx.convert", "--saved-model"]).arg(case.join("model"));
            convert.arg("--output").arg(onnx).read()?;
        }
        let mut check = self.tensorflow.python();
        check.args(["tests/conformance/check.py", "--bin"]).arg(&self.rondel);
        check.arg("--cases").arg(&case).run()?;
        Ok(case)
    }

    /// Lets rondel and the [`PEERS`] take turns.
    fn compare(&self, case: &Path, rounds: u8) -> Result<(Rounds, [Rounds; 3])> {
        let arguments = arguments(case)?;
        let engines = [
            Some((&self.tensorflow, "tensorflow")),
            Some((&self.engines, "openvino")),
            case.join("model.onnx").exists().then_some((&self.engines, "onnxruntime")),
        ];
        let mut ours = Rounds::default();
        let mut peers = <[Rounds; 3]>::default();
        for _ in 0..rounds {
            ours.0.push(
                self.measure(
                    command(&self.rondel)
                        .args(["bench", "step", "--json", "--steps=60"])
                        .args(&arguments),
                    command(&self.rondel).arg("run").args(&arguments),
                )?,
            );
            for (peer, engine) in peers.iter_mut().zip(engines) {
                let Some((venv, engine)) = engine else { continue };
                let [mut steps, mut once] = [venv.python(), venv.python()];
                peer.0.push(self.measure(
                    steps.args(["tests/peers/engine_case.py", engine]).arg(case),
                    once.args(["tests/peers/engine_case.py", engine]).arg(case).arg("--once"),
                )?);
            }
        }
        Ok((ours, peers))
    }

    fn measure(&self, steps: &mut Command, once: &mut Command) -> Result<Cost> {
        let mut watcher = self.tensorflow.python();
        watcher.arg("tests/peers/peak_memory.py").arg(steps.get_program()).args(steps.get_args());
        let output = watcher.read()?;
        let peak = number(records(&output).last().context("nothing was measured")?, "peak_bytes")?;
        let start = Instant::now();
        once.read()?;
        Ok(Cost {
            first_answer_s: start.elapsed().as_secs_f64(),
            step_ms: step_micros(&output)? / 1e3,
            megabytes: peak / 1e6,
        })
    }
}

/// `rondel-gemm` beside other libraries, and beside the core's peak.
pub fn products() -> Result<()> {
    let manifest = "--manifest-path=tests/peers/products/Cargo.toml";
    command("cargo")
        .args(["run", "--release", "--locked", manifest, "--target-dir"])
        .arg(target())
        .run()
}
