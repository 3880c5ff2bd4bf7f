use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use rondel_records::Source;

use crate::devices::GraphArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub graph: GraphArgs,

    /// A SavedModel's signature. Feeds and fetches then use its keys, and all its outputs are
    /// fetched by default.
    #[arg(long, value_name = "NAME", help_heading = "Steps")]
    pub signature: Option<String>,
    /// A node to run once, before the first step.
    #[arg(long, value_name = "NODE", help_heading = "Steps")]
    pub init: Vec<String>,
    /// The number of steps [default: 1, or all the batches].
    #[arg(long, value_name = "N", help_heading = "Steps")]
    pub steps: Option<u64>,
    /// A tensor's value: a file, a folder, or JSON such as `x=[[1,2]]`. A file alone feeds all the
    /// inputs that it has columns, keys or arrays for.
    ///
    /// A file is `.npy`, `.npz`, `.csv`, `.tsv`, `.json`, `.jsonl`, `.txt` (a row on each line) or
    /// TFRecord. Any other file, and each file of a folder, is one string of bytes.
    ///
    /// `FILE#NAME` takes that column, key or array, and `FILE#A,B` several columns.
    ///
    /// `FORMAT:FILE` says how to read a file, or `-` for standard input: `npy`, `csv`, `json`,
    /// `jsonl`, `lines`, `tfrecord`, `bytes`, `rows` (each row of a CSV file below its header, as one
    /// string) or `files` (a list of paths).
    #[arg(long, value_name = "[TENSOR=]DATA", value_parser = OsStringValueParser::new().try_map(parse_feed), help_heading = "Steps")]
    pub feed: Vec<FeedArg>,
    /// A node to run in each step.
    #[arg(long, value_name = "NODE", help_heading = "Steps")]
    pub target: Vec<String>,
    /// A tensor to compute in each step. The last step's value is printed.
    #[arg(long, value_name = "TENSOR", help_heading = "Steps")]
    pub fetch: Vec<String>,
    /// Fail a step that takes longer, and say what it was waiting for.
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "Steps")]
    pub timeout: Option<Duration>,

    /// Slice the feeds along their first axis, this many rows to a step. Scalars are fed whole.
    #[arg(long, value_name = "N", requires = "feed", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Data")]
    pub batch: Option<u32>,
    /// The number of passes over the rows.
    #[arg(long, value_name = "N", requires = "feed", help_heading = "Data")]
    pub epochs: Option<u64>,
    /// Visit the rows in a new random order in each epoch.
    #[arg(long, value_name = "SEED", requires = "batch", help_heading = "Data")]
    pub shuffle: Option<u64>,
    /// Skip the last batch of an epoch if it is short.
    #[arg(long, requires = "batch", help_heading = "Data")]
    pub drop_remainder: bool,
    /// A fetch that has a row for each row of a batch, if the graph does not show that.
    #[arg(long, value_name = "TENSOR", requires = "feed", help_heading = "Data")]
    pub join: Vec<String>,
    /// A fetch of which only the last step's value is wanted.
    #[arg(long, value_name = "TENSOR", requires = "feed", help_heading = "Data")]
    pub last: Vec<String>,

    /// Write the fetches to this `.npz`, `.npy`, `.json`, `.jsonl` or `.csv` file. Standard output is
    /// `-` for JSON, `jsonl:-` or `csv:-`.
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub out: Option<PathBuf>,
    /// A tensor to show from every step, while the run goes on.
    #[arg(long, value_name = "TENSOR", help_heading = "Output")]
    pub watch: Vec<String>,
    /// Write a timeline that Perfetto opens.
    #[arg(long, value_name = "FILE.json", help_heading = "Output")]
    pub trace: Option<PathBuf>,

    /// Write the variables to a checkpoint after the last step, or at Ctrl-C or SIGTERM. The same
    /// command then resumes.
    #[arg(long, value_name = "PREFIX", help_heading = "Checkpoints")]
    pub save: Option<PathBuf>,
    /// Also write it after every N steps.
    #[arg(long, value_name = "N", requires = "save", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Checkpoints")]
    pub save_every: Option<u64>,
    /// Read the variables from a checkpoint after `--init`, and go on from the batch at which it
    /// was written.
    #[arg(long, value_name = "PREFIX", help_heading = "Checkpoints")]
    pub restore: Option<PathBuf>,
}

#[derive(Clone)]
pub struct FeedArg {
    /// Without one, the source names the inputs that it feeds.
    pub tensor: Option<String>,
    pub source: Source,
}

fn parse_feed(word: OsString) -> Result<FeedArg, &'static str> {
    // Paths and literals may hold an `=` too.
    let source = Source::parse(&word);
    if source.exists() {
        return Ok(FeedArg { tensor: None, source });
    }
    let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').filter(|part| !part.is_empty());
    match (parts.next().map(str::from_utf8), parts.next()) {
        (Some(Ok(tensor)), Some(data)) => {
            let source = Source::parse(OsStr::from_bytes(data));
            Ok(FeedArg { tensor: Some(tensor.into()), source })
        }
        _ => Err("expected TENSOR=FILE, TENSOR=VALUE, or a file that exists"),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number of seconds")
}
