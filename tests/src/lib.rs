//! Runs conformance cases through the library. `conformance/README.md` describes them.
#![forbid(unsafe_code)]

pub mod gpu;

use std::path::{Path, PathBuf};
use std::time::Duration;

use rondel_graph_mgr::{Model, SessionBuilder, StepOptions};
use rondel_status::Result;
use rondel_tensor::{DType, Tensor, f16};
use serde_json::Value;

/// A step that takes this long has hung.
const HANG: Duration = Duration::from_secs(120);

/// A graph, a way to run it, and TensorFlow's answer.
#[derive(Debug)]
pub struct Case {
    /// Its folder.
    pub folder: PathBuf,
    spec: Value,
}

/// The cases of this repository, or those below `RONDEL_CASES`.
pub fn cases() -> Vec<Case> {
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance/cases");
    cases_below(&std::env::var_os("RONDEL_CASES").map_or_else(own, PathBuf::from))
}

/// The SavedModels of the kinds that people deploy.
pub fn deployed() -> Vec<Case> {
    cases_below(&Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance/deployed"))
}

/// The cases anywhere below `folder`, in the order of their paths.
pub fn cases_below(folder: &Path) -> Vec<Case> {
    if let Ok(text) = std::fs::read(folder.join("case.json")) {
        return vec![Case {
            folder: folder.into(),
            spec: serde_json::from_slice(&text).expect("a valid case.json"),
        }];
    }
    let mut children: Vec<PathBuf> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    children.sort();
    children.iter().flat_map(|child| cases_below(child)).collect()
}

/// Checks every case in a session that `builder` starts for the case's number of CPUs. Panics with
/// all the faults.
pub fn assert_all(cases: &[Case], builder: impl Fn(usize) -> SessionBuilder) {
    assert!(!cases.is_empty(), "there are no cases");
    let fault = |case: &Case| {
        case.check(builder(case.cpus())).err().map(|fault| format!("{}: {fault}", case.name()))
    };
    let faults: Vec<String> = cases.iter().filter_map(fault).collect();
    assert!(
        faults.is_empty(),
        "{} of {} cases failed:\n{}",
        faults.len(),
        cases.len(),
        faults.join("\n")
    );
}

impl Case {
    /// `group/case`.
    pub fn name(&self) -> String {
        let group = self.folder.parent().and_then(Path::file_name).unwrap_or_default();
        format!("{}/{}", group.display(), self.folder.file_name().unwrap_or_default().display())
    }

    /// The number of CPU devices.
    pub fn cpus(&self) -> usize {
        self.spec["cpus"].as_u64().unwrap_or(1) as usize
    }

    /// The arguments of `rondel run` for this case, but for `--out`.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = vec![self.path(&self.spec["graph"]).display().to_string()];
        let mut option = |name: &str, value: String| words.extend([format!("--{name}"), value]);
        option("cpus", self.cpus().to_string());
        option("steps", self.steps().to_string());
        if let Some(name) = self.spec["signature"].as_str() {
            option("signature", name.into());
        }
        for (name, file) in self.feeds() {
            option("feed", format!("{name}={}", file.display()));
        }
        for (name, key) in [("init", "init"), ("target", "targets"), ("fetch", "fetches")] {
            for value in self.list(key) {
                option(name, value.into());
            }
        }
        words
    }

    /// Runs it, and says how the outcome differs from TensorFlow's.
    pub fn check(&self, builder: SessionBuilder) -> Result<(), String> {
        self.judge(self.run(builder).map_err(|error| error.to_string()))
    }

    /// Says how the fetches, or the text of an error, differ from TensorFlow's answer.
    pub fn judge(&self, outcome: Result<Vec<Tensor>, String>) -> Result<(), String> {
        match (outcome, self.spec.get("error")) {
            (Ok(fetched), None) => {
                let expected = rondel_npy::read_npz(self.folder.join("expected.npz"))
                    .map_err(|error| error.to_string())?;
                let fetches = self.list("fetches");
                assert_eq!(fetched.len(), fetches.len(), "a value for each fetch");
                fetches.into_iter().zip(&fetched).try_for_each(|(name, got)| {
                    let (_, want) = expected
                        .iter()
                        .find(|(key, _)| key == name)
                        .expect("an answer for each fetch");
                    self.compare(got, want).map_err(|fault| format!("{name}: {fault}"))
                })
            }
            (Err(error), Some(refusal)) => {
                let mut words = [&refusal["code"]]
                    .into_iter()
                    .chain(refusal["mentions"].as_array().into_iter().flatten())
                    .filter_map(Value::as_str);
                words
                    .find(|word| !error.contains(word))
                    .map_or(Ok(()), |word| Err(format!("the error lacks {word:?}: {error}")))
            }
            (Ok(_), Some(refusal)) => Err(format!("it ran, but should fail with {refusal}")),
            (Err(error), None) => Err(error),
        }
    }

    /// Runs it, and returns the fetches of its last step.
    pub fn run(&self, builder: SessionBuilder) -> Result<Vec<Tensor>> {
        self.run_for(builder, u64::MAX, HANG)
    }

    /// Runs at most so many of its steps, and fails one that passes `timeout`.
    pub fn run_for(
        &self,
        builder: SessionBuilder,
        steps: u64,
        timeout: Duration,
    ) -> Result<Vec<Tensor>> {
        let session = builder.open(Model::load(self.path(&self.spec["graph"]))?)?;
        let options = StepOptions::new().timeout(timeout);
        let mut values =
            self.feeds().map(|(_, file)| rondel_npy::read(file)).collect::<Result<Vec<_>>>()?;
        let types: Vec<(&str, DType)> =
            self.feeds().zip(&values).map(|((name, _), value)| (name, value.dtype())).collect();
        let (feeds, defaults, fetches) = match self.spec["signature"].as_str() {
            Some(signature) => {
                let call = session.translate(signature, &types, &self.list("fetches"))?;
                (call.feeds, call.defaults, call.fetches)
            }
            None => (types, Vec::new(), self.list("fetches")),
        };
        values.extend(defaults);
        session.run_with(&[], &[], &self.list("init"), &options)?;
        let step = session.prepare(&feeds, &fetches, &self.list("targets"))?;
        (0..self.steps().min(steps)).try_fold(Vec::new(), |_, _| step.call_with(&values, &options))
    }

    fn compare(&self, got: &Tensor, want: &Tensor) -> Result<(), String> {
        let [rtol, atol] = ["rtol", "atol"].map(|key| self.spec[key].as_f64().unwrap_or(0.0));
        let is_close = |(got, want): (f64, f64)| {
            got == want
                || got.is_nan() && want.is_nan()
                || want.is_finite() && (got - want).abs() <= atol + rtol * want.abs()
        };
        let is_same = match (floats(got), floats(want)) {
            (Some(ours), Some(theirs)) => {
                (got.dtype(), got.shape()) == (want.dtype(), want.shape())
                    && ours.into_iter().zip(theirs).all(is_close)
            }
            _ => got == want,
        };
        if is_same { Ok(()) } else { Err(format!("got {got}, expected {want}")) }
    }

    fn steps(&self) -> u64 {
        self.spec["steps"].as_u64().unwrap_or(1)
    }

    fn path(&self, file: &Value) -> PathBuf {
        self.folder.join(file.as_str().expect("a file's name"))
    }

    /// The name and the file of each feed.
    pub fn feeds(&self) -> impl Iterator<Item = (&str, PathBuf)> {
        self.spec["feeds"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, file)| (&**name, self.path(file)))
    }

    /// One of the case's lists of names: `init`, `targets` or `fetches`.
    pub fn list(&self, key: &str) -> Vec<&str> {
        self.spec[key].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }
}

fn floats(tensor: &Tensor) -> Option<Vec<f64>> {
    let halves = || {
        tensor.as_slice::<f16>().map(|values| values.iter().map(|&value| value.into()).collect())
    };
    let singles = || {
        tensor.as_slice::<f32>().map(|values| values.iter().map(|&value| value.into()).collect())
    };
    tensor.as_slice::<f64>().map(<[f64]>::to_vec).or_else(|_| singles()).or_else(|_| halves()).ok()
}
