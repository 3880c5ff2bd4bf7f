//! A timeline in the Chrome trace format, which Perfetto opens.
//!
//! Each device is a process. Its kernels lie on as many tracks as ever ran at once, its waits
//! (Recvs and collectives) on tracks of their own, and its memory in a counter.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use rondel_graph_mgr::{Collector, NodeEvent};
use rondel_npy::Destination;
use rondel_status::Result;
use serde_json::{Value, json};

use crate::failure::note;

/// The tracks of waits are numbered from here, so that they sort below the kernels.
const FIRST_WAIT_TRACK: usize = 1_000_000;

pub fn write(destination: &Destination, collector: &Collector) -> Result<()> {
    let mut events = collector.take();
    events.sort_by_key(|event| event.start);
    if collector.dropped() > 0 {
        note(format_args!(
            "note: the trace holds the first {} kernels, and lacks {} more",
            events.len(),
            collector.dropped()
        ));
    }
    destination.write(|file| {
        let mut timeline = Timeline::default();
        let mut separator = "";
        file.write_all(b"{\"traceEvents\": [")?;
        for event in &events {
            for record in timeline.records(event, events[0].start) {
                write!(file, "{separator}\n{record}")?;
                separator = ",";
            }
        }
        Ok(file.write_all(b"\n]}\n")?)
    })
}

/// By device and by kind of track: when each track is free again.
#[derive(Default)]
struct Timeline(BTreeMap<(u32, bool), Vec<Instant>>);

impl Timeline {
    fn records(&mut self, event: &NodeEvent, zero: Instant) -> Vec<Value> {
        let micros = |instant: Instant| (instant - zero).as_nanos() as f64 / 1e3;
        let id = event.device.global_id().0;
        let mut records = Vec::new();
        let pid = u64::from(id) + 1;
        let tracks = self.0.entry((id, event.deferred)).or_default();
        let track = tracks.iter().position(|&free| free <= event.start).unwrap_or(tracks.len());
        let tid = track + if event.deferred { FIRST_WAIT_TRACK } else { 1 };
        if track == tracks.len() {
            tracks.push(event.end);
            let name = if event.deferred { "waits" } else { "kernels" };
            records.push(
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": event.device.full_name()}}),
            );
            records.push(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}));
        }
        tracks[track] = event.end;

        let category = match &*event.op {
            op if op.starts_with("Collective") => "collective",
            "_Send" | "_Recv" | "_HostSend" | "_HostRecv" | "Outfeed" => "transfer",
            _ => "compute",
        };
        let start = micros(event.start);
        let end = micros(event.end);
        let args =
            json!({"op": &*event.op, "step": event.step, "output_bytes": event.output_bytes});
        let duration = (event.end - event.start).as_nanos() as f64 / 1e3;
        records.push(json!({"ph": "X", "name": &*event.node, "cat": category, "pid": pid, "tid": tid, "ts": start, "dur": duration, "args": args}));
        records
            .push(json!({"ph": "C", "name": "memory", "pid": pid, "ts": end, "args": {"bytes": event.bytes_in_use}}));
        records
    }
}
