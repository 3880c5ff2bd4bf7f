//! The command beside libraries that stand in for NVIDIA's driver.

use std::process::Command;

use crate::folder::{Ended, Folder, assert_has, root};
use crate::graphs::batch_folder;

/// Builds a library in which each of the driver's functions fails with `status`.
fn build_driver(folder: &Folder, file: &str, status: i32) {
    let api = std::fs::read_to_string(root().join("device/cuda/src/real/api.rs")).unwrap();
    let mut source = String::from("#![allow(non_snake_case)]");
    for declaration in api.split("fn cu").skip(1) {
        let (name, _) = declaration.split_once('(').unwrap();
        source += &format!("#[no_mangle] extern \"C\" fn cu{name}() -> i32 {{ {status} }}\n");
    }
    std::fs::write(folder.path("driver.rs"), source).unwrap();
    let mut rustc = Command::new("rustc");
    rustc
        .args(["--crate-type", "cdylib", "-o"])
        .args([file, "driver.rs"].map(|it| folder.path(it)));
    assert!(rustc.status().unwrap().success());
}

#[test]
fn the_toolkits_stub_does_not_hide_the_driver() {
    const STUB_LIBRARY: i32 = 34;
    const NO_DEVICE: i32 = 100;
    let folder = batch_folder();
    build_driver(&folder, "libcuda.so", STUB_LIBRARY);
    build_driver(&folder, "libcuda.so.1", NO_DEVICE);
    let mut command = folder.command("run graph.pb --on-gpus --target init", "");
    let ended = Ended::from(command.env("LD_LIBRARY_PATH", folder.path("")).output().unwrap());
    assert_has(&ended.stderr, "cuInit failed with status 100");
}
