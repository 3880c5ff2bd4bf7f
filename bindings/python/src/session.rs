//! Graphs. A tensor crosses as NumPy's name for its type, its shape, and its bytes or its list of
//! strings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList};
use rondel_graph_mgr::{CancelToken, DType, Model, StepOptions, Tensor};
use rondel_status::{Result, ensure};
use rondel_sync::{WaitError, oneshot};
use rondel_tensor::Shape;

use crate::errors::{SIGNAL_INTERVAL, check_signals, detached, raise};
use crate::memory::with_bytes;

type Array<'py> = (String, Vec<usize>, Bound<'py, PyAny>);

/// A signature's input or output: its name in the graph, its type and its shape.
type Spec = (String, String, Option<Vec<Option<usize>>>);

fn tensor((dtype, dims, data): &Array<'_>) -> PyResult<Tensor> {
    let shape =
        Shape::from_signed(&Vec::from_iter(dims.iter().map(|&size| size as i64))).map_err(raise)?;
    match dtype.parse().map_err(raise)? {
        DType::String => Tensor::from_strings(
            shape,
            data.extract::<Vec<Vec<u8>>>()?.into_iter().map(Into::into).collect(),
        ),
        dtype => with_bytes(data, |bytes| Tensor::from_bytes(dtype, shape, bytes))?,
    }
    .map_err(raise)
}

fn array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Array<'py>> {
    let data = match tensor.as_strings() {
        Ok(strings) => {
            PyList::new(py, strings.iter().map(|string| PyBytes::new(py, string)))?.into_any()
        }
        Err(_) => PyByteArray::new(py, tensor.as_bytes().map_err(raise)?).into_any(),
    };
    Ok((tensor.dtype().to_string(), tensor.dims().into(), data))
}

fn named<'a>(feeds: &'a [(String, Array<'_>)]) -> PyResult<Vec<(&'a str, Tensor)>> {
    feeds.iter().map(|(name, array)| Ok((&**name, tensor(array)?))).collect()
}

fn words(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

/// Runs a step. Only Python's main thread sees signals, so if they should end the step, another
/// thread runs it.
fn step<T: Send>(
    py: Python<'_>,
    (timeout, heeds_signals): (Option<Duration>, bool),
    run: impl FnOnce(&StepOptions) -> Result<T> + Send,
) -> PyResult<T> {
    let cancel = CancelToken::new();
    let mut options = StepOptions::new().cancelled_by(cancel.clone());
    if let Some(timeout) = timeout {
        options = options.timeout(timeout);
    }
    if !heeds_signals {
        return detached(py, || run(&options));
    }
    detached(py, || {
        std::thread::scope(|scope| {
            let (promise, mut outcome) = oneshot();
            std::thread::Builder::new()
                .name("rondel-step".into())
                .spawn_scoped(scope, || promise.set(run(&options)))?;
            loop {
                match outcome.wait(SIGNAL_INTERVAL.into()) {
                    Ok(outcome) => return outcome,
                    Err(error) => ensure!(
                        error == WaitError::TimedOut,
                        Internal,
                        "the step's thread panicked"
                    ),
                }
                check_signals().inspect_err(|cause| _ = cancel.cancel(cause.clone()))?;
            }
        })
    })
}

#[pyclass(frozen, module = "rondel._native")]
pub struct Session(rondel_graph_mgr::Session);

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        counts: (Option<usize>, usize),
        rows: BTreeMap<String, bool>,
        tags: Vec<String>,
        soft_placement: bool,
        files: Vec<PathBuf>,
    ) -> PyResult<Self> {
        let (devices, replicas) = counts;
        detached(py, || {
            let model = Model::load_with_tags(path, &tags)?;
            let mut builder = rondel_graph_mgr::Session::builder()
                .soft_placement(soft_placement)
                .replicas(replicas);
            if let Some(count) = devices {
                builder = builder.cpus(count);
            }
            for folder in files {
                builder = builder.allow_files(folder);
            }
            let mut session = builder.open(model)?;
            for (name, has_rows) in rows {
                session.declare_rows(&name, has_rows)?;
            }
            Ok(Self(session))
        })
    }

    /// The inputs and the outputs of each signature.
    fn signatures(&self) -> BTreeMap<&str, [BTreeMap<&str, Spec>; 2]> {
        let mut signatures = BTreeMap::new();
        for (name, signature) in self.0.signatures() {
            let sides = [&signature.inputs, &signature.outputs].map(|side| {
                let specs = side.iter().map(|(key, info)| {
                    (
                        &**key,
                        (
                            info.name.clone(),
                            info.dtype.to_string(),
                            info.shape.dims().map(Vec::from),
                        ),
                    )
                });
                specs.collect()
            });
            signatures.insert(&**name, sides);
        }
        signatures
    }

    /// The type of each placeholder.
    fn placeholders(&self) -> BTreeMap<&str, String> {
        let nodes = self.0.graph().nodes.iter().filter(|node| node.op.starts_with("Placeholder"));
        nodes
            .filter_map(|node| {
                Some((&*node.name, node.attrs.get::<DType>("dtype").ok()?.to_string()))
            })
            .collect()
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        feeds: Vec<(String, Array<'py>)>,
        fetches: Vec<String>,
        targets: Vec<String>,
        limits: (Option<Duration>, bool),
    ) -> PyResult<Vec<Array<'py>>> {
        let feeds = named(&feeds)?;
        let fetched = step(py, limits, |options| {
            self.0.run_with(&feeds, &words(&fetches), &words(&targets), options)
        })?;
        fetched.iter().map(|tensor| array(py, tensor)).collect()
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        signature: &str,
        inputs: Vec<(String, Array<'py>)>,
        limits: (Option<Duration>, bool),
    ) -> PyResult<BTreeMap<String, Array<'py>>> {
        let inputs = named(&inputs)?;
        let outputs = step(py, limits, |options| self.0.call_with(signature, &inputs, options))?;
        outputs.into_iter().map(|(key, tensor)| Ok((key, array(py, &tensor)?))).collect()
    }

    fn save(&self, py: Python<'_>, prefix: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(prefix))
    }

    fn restore(&self, py: Python<'_>, prefix: PathBuf) -> PyResult<()> {
        detached(py, || self.0.restore(prefix).map(drop))
    }
}
