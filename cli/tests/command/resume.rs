//! `--save` and `--restore`: no work is lost, and none is made twice.

use rondel_graph::GraphBuilder;
use rondel_tensor::{DType, PartialShape};

use crate::folder::{Folder, assert_has, case, root};
use crate::graphs::{batch_folder, numbers, variable};

const BATCHES: &str = "run graph.pb --init init --feed x=x.npy --batch 4 --shuffle 5";

#[test]
fn what_cannot_be_written_is_found_before_the_first_step() {
    let folder = batch_folder();
    std::fs::create_dir(folder.path("folder.npz")).unwrap();
    for (option, path) in [
        ("--save", "x.npy/checkpoint"),
        ("--out", "x.npy/out.npz"),
        ("--out", "absent/out.npz"),
        ("--out", "folder.npz"),
        ("--trace", "absent/trace.json"),
    ] {
        let ended = folder.run(&format!("{BATCHES} --fetch update --watch update {option} {path}"));
        assert_eq!((ended.status, &*ended.stdout), (Some(1), ""), "{option} {path}");
        assert_has(&ended.stderr, path.split('/').next().unwrap());
    }
}

#[test]
fn a_restored_run_goes_on_from_the_same_batch() {
    let folder = batch_folder();
    let train = |options: &str| {
        folder.succeeds(&format!("{BATCHES} --target update --fetch update {options}"), "")
    };
    let unbroken = train("--epochs 3");
    for (first, second) in [
        ("--epochs 3 --steps 4", "--epochs 3"),
        ("--epochs 1", "--epochs 2"),
        ("--steps 5", "--steps 4"),
    ] {
        assert_ne!(train(&format!("{first} --save half")), unbroken);
        assert_eq!(train(&format!("{second} --restore half")), unbroken, "{first}, then {second}");
    }
}

#[test]
fn a_run_that_died_ends_where_an_unbroken_one_does() {
    for plan in ["--steps 8", "--epochs 1", "--epochs 3 --steps 8"] {
        let folder = batch_folder();
        let line = "run graph.pb --init init --feed x=x.npy --feed poison=poison.npy --batch 1";
        let line = format!("{line} {plan} --fetch guarded");
        folder.write_array("poison.npy", 5i64);
        let error = folder.fails(&format!("{line} --save half --save-every 2"), "", 1);
        assert_has(&error, "step 6");

        folder.write_array("poison.npy", -1i64);
        let resumed = folder.run(&format!("{line} --restore half"));
        assert_has(&resumed.stderr, "resuming with step 5");
        assert_eq!(resumed.stdout, folder.succeeds(&line, ""), "{plan}");
    }
}

#[test]
fn a_prediction_after_a_restore_from_mid_epoch_has_every_row() {
    let folder = batch_folder();
    folder.write_array("other.npy", [9i64, 8, 7, 6, 5, 4, 3, 2, 1, 0]);
    let unrestored = |line: &str| folder.succeeds(&format!("{line} --fetch double"), "");
    for fetch in ["update", "double"] {
        folder.succeeds(&format!("{BATCHES} --fetch {fetch} --epochs 1 --steps 1 --save half"), "");
        for line in [BATCHES, &BATCHES.replace("x.npy", "other.npy")] {
            let restored = folder.succeeds(&format!("{line} --fetch double --restore half"), "");
            assert_eq!(restored, unrestored(line), "after fetching {fetch}");
        }
    }
}

#[test]
fn training_that_resumes_too_late_for_a_fetchs_rows_is_refused() {
    let folder = batch_folder();
    let line = format!("{BATCHES} --target update --fetch double --epochs 1");
    folder.succeeds(&format!("{line} --steps 1 --save half"), "");
    let error = folder.fails(&format!("{line} --restore half"), "", 1);
    assert_has(&error, "'double' would lack the rows of steps 1 to 1");
}

#[test]
fn progress_does_not_carry_over_to_other_data() {
    let folder = batch_folder();
    let line = format!("{BATCHES} --target update --watch update --epochs 1");
    folder.succeeds(&format!("{line} --steps 2 --save half"), "");
    let steps = || folder.succeeds(&format!("{line} --restore half"), "").lines().count();
    assert_eq!(steps(), 1);
    folder.write_array("x.npy", [0i64, 1, 2, 3, 4, 50, 6, 7, 8, 9]);
    assert_eq!(steps(), 3);
    folder.write_array("x.npy", numbers(10));
    assert_eq!(steps(), 1);
}

/// `stored/1` was written by the first release, with `--steps 3 --save`. No later one may read it
/// differently.
#[test]
fn a_checkpoint_of_the_first_format_resumes_its_variables_its_draws_and_its_batches() {
    let mut builder = GraphBuilder::new();
    let total = variable(&mut builder, "total", DType::I32);
    variable(&mut builder, "never_set", DType::I32);
    let zero = builder.constant(0);
    let thousand = builder.constant(1000);
    builder.op("Assign").name("init").inputs([&total, &zero]).finish();
    let rows = builder.placeholder("x", DType::I32, PartialShape::UNKNOWN);
    let scalar = builder.constant([0; 0]);
    let draw =
        builder.op("RandomUniformInt").inputs([&scalar, &zero, &thousand]).attr("seed", 1).finish();
    let sum = builder.apply("Sum", &[&rows, &zero]);
    let term = builder.apply("Mul", &[&draw, &sum]);
    builder.op("AssignAdd").name("train").inputs([&total, &term]).finish();
    let folder = Folder::new();
    folder.write("graph.pb", builder);
    folder.write_array("x.npy", [1, 2, 4, 8, 16, 32, 64, 128]);
    std::os::unix::fs::symlink(root().join("cli/tests/stored/1"), folder.path("stored")).unwrap();

    let line =
        "run graph.pb --init init --feed x=x.npy --batch 2 --shuffle 5 --epochs 2 --fetch train";
    assert_eq!(folder.succeeds(line, ""), "train = 233991\n");
    let resumed = folder.run(&format!("{line} --restore stored/checkpoint"));
    assert_has(&resumed.stderr, "resuming with step 4, up to step 8");
    assert_eq!(resumed.stdout, "train = 233991\n");
}

#[test]
fn a_saved_model_that_is_saved_halfway_trains_to_the_same_bits() {
    let folder = Folder::new();
    let model = case("models/saved-module-training");
    let line = "run GRAPH/model --signature train --feed x=GRAPH/x.npy --feed y=GRAPH/y.npy";
    let train = |options: &str| folder.succeeds(&format!("{line} {options}"), &model);
    train("--steps 7 --save saved/half");
    assert_eq!(train("--steps 13 --restore saved/half"), train("--steps 20"));
    let files = std::fs::read_dir(folder.path("saved")).unwrap().count();
    assert_eq!(files, 2, "an index and a shard, and no scratch folder");
}
