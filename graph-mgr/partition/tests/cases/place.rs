use rondel_partition::Placement;

use crate::notation::{check, placed};

/// Each case is a graph, and the device of its node `y`, which is fetched.
fn check_all(options: &Placement, cases: &[(&str, &str)]) {
    for (graph, expected) in cases {
        let device = placed(graph, "y", options).map(|graph| {
            let node = graph.nodes().iter().find(|node| node.name == "y").unwrap();
            node.device.rsplit_once("device:").unwrap().1.into()
        });
        check(graph, device, expected);
    }
}

#[test]
fn a_node_goes_where_it_asks_unless_something_holds_it() {
    let cases = [
        ("y Random", "CPU:0"),
        ("y Random @/cpu:2", "CPU:2"),
        ("y Random @/job:w/device:GPU:*", "GPU:0"),
        ("x Random @/cpu:1; y Neg x", "CPU:0"),
        ("x Random @/cpu:1; y Identity x", "CPU:1"),
        ("v VarHandleOp @/cpu:1; y Read v @/cpu:2", "CPU:1"),
        ("v VarHandleOp @/cpu:1; i Identity v @/cpu:0; y Read i", "CPU:1"),
        ("anchor NoOp @/cpu:2; y Random with=anchor", "CPU:2"),
        ("anchor NoOp @/cpu:2; y Random with=anchor @/cpu:1", "CPU:2"),
        ("y Random @/cpu:7", "error: it asks for /cpu:7, but the devices are"),
        ("y Random @/job:ps", "error: allow soft placement"),
        ("y Random @/nonsense", "error: node 'y'"),
    ];
    check_all(&Placement::default(), &cases);
}

#[test]
fn soft_placement_gives_up_as_little_as_it_can() {
    let mut options = Placement::default();
    options.soft = true;
    let cases = [
        ("y Random @/cpu:1", "CPU:1"),
        ("y Random @/job:ps/cpu:2", "CPU:2"),
        ("y Random @/gpu:1", "CPU:1"),
        ("y Random @/gpu:7", "GPU:0"),
        ("y Random @/device:TPU:7", "CPU:0"),
    ];
    check_all(&options, &cases);
}

#[test]
fn a_default_or_another_kind_fills_in_what_is_open() {
    let mut by_default = Placement::default();
    by_default.default = "/cpu:2".parse().unwrap();
    check_all(&by_default, &[("y Random", "CPU:2"), ("y Random @/cpu:1", "CPU:1")]);

    let mut on_gpus = Placement::default();
    on_gpus.instead_of_cpus = Some("GPU".into());
    let cases = [
        ("y Random", "GPU:0"),
        ("y Random @/cpu:0", "GPU:0"),
        ("y Random @/cpu:1", "error: cpu:1"),
    ];
    check_all(&on_gpus, &cases);
}
