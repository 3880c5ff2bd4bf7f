//! `rondel run --replicas`.

use rondel_graph::GraphBuilder;
use rondel_tensor::{DType, PartialShape, Tensor};
use rustix::process::{Pid, Signal, kill_process};

use crate::folder::{Folder, RONDEL, Running, assert_has};
use crate::graphs::variable;

const TRAIN: &str = "run graph.pb --init init --target train --feed x=x.npy --batch 4";

/// `train` moves `centre` towards the mean of `x`, and `offsets` has a row for each of its 9.
fn centre_folder() -> Folder {
    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::F64, PartialShape::new([None]));
    let centre = variable(&mut builder, "centre", DType::F64);
    let [zero, rate] = [0.0, 0.5].map(|value: f64| builder.constant(value));
    let axis = builder.constant(0);
    builder.op("Assign").name("init").inputs([&centre, &zero]).finish();
    builder.op("Neg").name("negated").input(&x).finish();
    let offsets = builder.apply("Sub", &[&centre, &x]);
    let gradient = builder.op("Mean").name("gradient").inputs([&offsets, &axis]).finish();
    builder.op("ApplyGradientDescent").name("train").inputs([&centre, &rate, &gradient]).finish();

    let folder = Folder::new();
    folder.write("graph.pb", builder);
    folder.write_array("x.npy", Tensor::from([1.0, 8.0, 2.0, 7.0, 3.0, 6.0, 4.0, 5.0, 9.0]));
    folder
}

fn centre(folder: &Folder, checkpoint: &str) -> f64 {
    let line = format!("run graph.pb --restore {checkpoint} --fetch centre --out centre.npy");
    folder.succeeds(&line, "");
    rondel_npy::read(folder.path("centre.npy")).unwrap().item().unwrap()
}

#[test]
fn a_run_resumes_on_another_number_of_replicas_and_processes() {
    let folder = centre_folder();
    let train = format!("{TRAIN} --epochs 3 --shuffle 1");
    folder.succeeds(&format!("{train} --save alone"), "");
    folder.succeeds(&format!("{train} --save shared --replicas 3 --steps 4"), "");
    let rest = format!("{train} --save shared --restore shared --replicas 4 --watch gradient");
    let first = folder.run_job(&[&*rest; 2], "").remove(0);
    assert_eq!(first.stderr, "note: resuming with step 5, up to step 9\n");
    assert_eq!(first.stdout.lines().count(), 5);
    assert!((centre(&folder, "shared") - centre(&folder, "alone")).abs() < 1e-12);
}

#[test]
fn predictions_come_in_the_order_of_the_file() {
    let folder = centre_folder();
    let line = "run graph.pb --feed x=x.npy --fetch negated --out -";
    let expected = folder.succeeds(line, "");
    for options in ["--replicas 3", "--replicas 5 --batch 7 --shuffle 2"] {
        let ranks = folder.run_job(&[&*format!("{line} {options}"); 3], "");
        assert_eq!((&*ranks[0].stdout, &*ranks[0].stderr), (&*expected, ""), "{options}");
    }
}

#[test]
fn a_killed_process_costs_only_the_steps_since_the_last_save() {
    let folder = centre_folder();
    let train = format!("{TRAIN} --epochs 500 --replicas 2");
    folder.succeeds(&format!("{train} --save unbroken"), "");
    for victim in ["0", "1"] {
        // Output that nobody reads holds the job back until the kill.
        let script = format!(
            "echo $$ > pid$RANK; exec {RONDEL} {train} --save model{victim} --save-every 20 \
             --watch gradient --watch negated"
        );
        let mut launch = folder.command("launch -n 2 --restarts 1 -- sh -c GRAPH", &script);
        let mut job = Running::start(&mut launch);
        job.await_line("step 22:");
        let pid = std::fs::read_to_string(folder.path(format!("pid{victim}"))).unwrap();
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        let ended = job.finish();
        assert_eq!(ended.status, Some(0), "{}", ended.stderr);
        assert_has(&ended.stderr, "resuming with step");
        assert_eq!(centre(&folder, &format!("model{victim}")), centre(&folder, "unbroken"));
    }
}
