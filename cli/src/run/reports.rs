//! What a run reports of each fetch: as `--join` and `--last` say, and else as the graph shows.

use rondel_graph::did_you_mean;
use rondel_rows::{Batch, Declared, Input, Report, RowMap};
use rondel_status::{Result, Status, ensure, status};
use rondel_tensor::Tensor;

use super::args::Args;
use super::workload::Workload;

/// One for each fetch, and none that is [`Report::Undecided`].
pub fn decide(args: &Args, workload: &Workload) -> Result<Vec<Report>> {
    let fetches = &workload.fetches;
    for name in args.join.iter().chain(&args.last) {
        let hint = || did_you_mean(name, fetches.iter().map(String::as_str));
        ensure!(fetches.contains(name), InvalidArgument, "'{name}' is not a fetch{}", hint());
        let is_both = args.join.contains(name) && args.last.contains(name);
        ensure!(!is_both, InvalidArgument, "'{name}' is given to both --join and --last");
    }
    if workload.data.is_by_row() {
        let report = |name| if args.last.contains(name) { Report::Last } else { Report::Joined };
        return Ok(fetches.iter().map(report).collect());
    }
    let batches = workload.data.batches().filter(|batches| !batches.are_whole_files());
    let Some(batches) = batches.filter(|_| !fetches.is_empty()) else {
        return Ok(vec![Report::Last; fetches.len()]);
    };

    let feeds = workload.data.feeds();
    let input = |(index, value): (usize, &Tensor)| Input {
        is_batched: feeds.get(index).is_some_and(|feed| feed.batched.is_some()),
        rank: Some(value.rank()),
    };
    let inputs = Vec::from_iter(workload.data.values().iter().enumerate().map(input));
    let declared = workload.signature.as_ref().map(|signature| {
        let batched = feeds.iter().filter(|feed| feed.batched.is_some());
        Declared {
            inputs: batched.map(|feed| &signature.inputs[&feed.name].shape).collect(),
            outputs: fetches.iter().map(|name| &signature.outputs[name].shape).collect(),
        }
    });
    let share = batches.size.div_ceil(workload.session.replicas());
    let step = workload.graph()?;
    let rows = RowMap::of(step, &Batch { inputs, size: Some(share) })?;
    let inferred = rows.reports(step, declared.as_ref())?;

    let choose = |(name, inferred): (&String, Report)| match inferred {
        _ if args.join.contains(name) => Ok(Report::Joined),
        _ if args.last.contains(name) => Ok(Report::Last),
        Report::Undecided => Err(undecided(name)),
        report => Ok(report),
    };
    fetches.iter().zip(inferred).map(choose).collect()
}

pub fn undecided(name: &str) -> Status {
    status!(
        InvalidArgument,
        "the graph does not show whether '{name}' has a row for each row of a batch; add \
         `--join {name}` if it has, or `--last {name}` for its value in the last step"
    )
}
