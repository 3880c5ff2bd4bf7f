use proptest::prelude::*;
use rondel_graph::{FunctionDef, FunctionRef, GraphBuilder};
use rondel_kernel::Step;
use rondel_partition::{Request, Source};
use rondel_tensor::DType;

use crate::{CompileOptions, Runtime};

fn function(signature: &str, body: impl FnOnce(&mut GraphBuilder) -> Vec<String>) -> FunctionDef {
    let mut builder = GraphBuilder::new();
    let results = body(&mut builder);
    builder.into_function(signature.parse().unwrap(), results)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    /// `while n { (n, x) = (n - 1, if n - step { x + step } else { x * x }) }`, with integers as
    /// conditions.
    #[test]
    fn a_conditional_in_a_loop_across_devices_equals_plain_rust(n in 0..9i32, step in 0..4i32, devices: [bool; 3], optimize: bool) {
        let device = |index: usize| format!("/cpu:{}", u8::from(devices[index]));
        let mut builder = GraphBuilder::new();
        for (name, op, other, at) in [("add", "AddV2", "step", 0), ("square", "Mul", "x", 1)] {
            let signature = format!("{name}(x: T, step: T) -> (y: T) {{ T: type = int32 }}");
            builder.define(function(&signature, |b| vec![b.on(&device(at)).apply(op, &["x", other]).to_string()]));
        }
        builder.define(function("cond(n: int32, x: int32, step: int32) -> (going: int32)", |_| vec!["n".into()]));
        builder.define(function("body(n: int32, x: int32, step: int32) -> (m: int32, y: int32, same: int32)", |b| {
            let one = b.on(&device(2)).constant(1);
            let differs = b.apply("Sub", &["n", "step"]);
            let chosen = b.op("If").inputs([&differs, "x", "step"]).attr("Tcond", DType::I32);
            let y = chosen.attr("then_branch", FunctionRef::from("add")).attr("else_branch", FunctionRef::from("square")).finish();
            vec![b.apply("Sub", &["n", &one]).to_string(), y.to_string(), "step".into()]
        }));
        let inputs = [builder.placeholder("n", DType::I32, []), builder.constant(3), builder.constant(step)];
        let results = builder.op("While").inputs(inputs).attr("cond", FunctionRef::from("cond")).attr("body", FunctionRef::from("body")).finish();

        let runtime = Runtime::with_cpus(2).unwrap();
        let request = Request::new().feed("n", DType::I32).fetch(&results.output(1)).fetch(&results.output(2));
        let nodes = Source::new(builder.finish()).unwrap().extract(&request, runtime.ops()).unwrap();
        let program = runtime.compile(nodes, &CompileOptions { optimize, ..CompileOptions::default() }).unwrap();
        let fetched = program.executor().run(Step::builder(1).build(), &[n.into()], Default::default()).unwrap();
        let expected = (1..=n).rev().fold(3, |x, n| if n != step { x + step } else { x * x });
        prop_assert_eq!(fetched, [Some(expected.into()), Some(step.into())]);
    }
}
