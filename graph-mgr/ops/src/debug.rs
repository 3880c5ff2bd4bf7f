//! Checks and prints.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::UNIX_EPOCH;

use crate::support::number::floats;
use crate::support::prelude::*;

/// The service that receives the text of `Print` and `PrintV2` nodes. Without one, they print
/// nothing.
pub struct Printer(Box<dyn Fn(&str) + Send + Sync>);

impl Printer {
    /// A printer that calls `line` with each message, on any thread.
    pub fn new(line: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Box::new(line))
    }
}

/// A tensor's values, with a scalar string unquoted.
pub(crate) fn show(tensor: &Tensor) -> String {
    match tensor.as_strings() {
        Ok([text]) if tensor.rank() == 0 => String::from_utf8_lossy(text).into(),
        _ => format!("{tensor:#}"),
    }
}

/// The inputs after the first.
fn show_data(context: &Context) -> String {
    context.inputs().skip(1).map(|data| format!(" [{}]", show(data))).collect()
}

pub(crate) fn define(ops: &mut Registry) {
    ops.define(
        "stateful Assert(condition: bool, data: T) { T: list(type), summarize: int = 3 }",
        |_| {
            kernel(|context| {
                ensure!(
                    context.input(0).item()?,
                    InvalidArgument,
                    "assertion failed:{}",
                    show_data(context)
                );
                Ok(())
            })
        },
    );
    ops.define("stateful Timestamp() -> (ts: float64)", |_| {
        single(|_| Ok(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64().into()))
    });
    for name in ["CheckNumerics", "CheckNumericsV2"] {
        ops.define(&format!("stateful {name}(tensor: T) -> (output: T) {{ T: type, message: string }}"), |spec| {
            let message: String = spec.attr("message")?;
            floats!(spec, T => single(move |context| {
                if let Some(value) = context.input(0).as_slice::<T>()?.iter().find(|value| !value.is_finite()) {
                    bail!(InvalidArgument, "{message}: Tensor had {} values", if value.is_nan() { "NaN" } else { "Inf" });
                }
                Ok(context.take_input(0))
            }))
        });
    }
    let attrs =
        "{ T: type, U: list(type), message: string = '', first_n: int = -1, summarize: int = 3 }";
    ops.define(&format!("stateful Print(input: T, data: U) -> (output: T) {attrs}"), |spec| {
        let printer: Option<Arc<Printer>> = spec.service();
        let count = AtomicI64::new(0);
        let message: String = spec.attr("message")?;
        let limit: i64 = spec.attr("first_n")?;
        single(move |context| {
            if let Some(printer) = printer
                .as_ref()
                .filter(|_| limit < 0 || count.fetch_add(1, Ordering::Relaxed) < limit)
            {
                printer.0(&format!("{message}{}", show_data(context)));
            }
            Ok(context.take_input(0))
        })
    });
    ops.define(
        "stateful PrintV2(input: string) { output_stream: string = 'stderr', end: string = '\n' }",
        |spec| {
            let printer = spec.service::<Printer>();
            kernel(move |context| {
                if let Some(printer) = &printer {
                    printer.0(&show(context.input(0)));
                }
                Ok(())
            })
        },
    );
}

impl fmt::Debug for Printer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Printer").finish_non_exhaustive()
    }
}
