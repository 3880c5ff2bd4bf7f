//! What TensorFlow's answers cannot check. Those are the conformance cases, in the workspace's
//! `tests`.

mod corners;
mod twins;

use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use rondel_device::{Client, Pool};
use rondel_graph::{Attrs, Node, Signatures};
use rondel_kernel::{FileAccess, Services, Step, call_kernel};

use crate::support::prelude::*;

static OPS: LazyLock<Registry> = LazyLock::new(crate::registry);

fn client(threads: usize) -> Client {
    Client::builder().pool(Pool::new(threads)).memory_limit(16 << 20).build().unwrap()
}

fn run_with(
    services: &Services,
    op: &str,
    attrs: Attrs,
    inputs: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    let types = Vec::from_iter(inputs.iter().map(Tensor::dtype));
    let client = client(1);
    let node = Node::new(op.into(), OPS.signature(op).unwrap().clone(), attrs, &types)?;
    let device = &client.devices()[0];
    let kernel = OPS.create(&KernelSpec::new(&node, device, services))?;
    let mut inputs = Vec::from_iter(inputs.into_iter().map(Some));
    let mut outputs = vec![None; node.output_types().len()];
    call_kernel(&*kernel, device, &Step::builder(0).build(), &mut inputs, &mut outputs)?;
    Ok(outputs.into_iter().flatten().collect())
}

fn run(op: &str, attrs: Attrs, inputs: Vec<Tensor>) -> Tensor {
    run_with(&Services::default(), op, attrs, inputs).unwrap().remove(0)
}

/// Values between -1 and 1 that follow no pattern.
fn noise(shape: impl Into<Shape>) -> Tensor {
    let shape = shape.into();
    let values: Vec<f32> =
        (0..shape.elements()).map(|at| (at * at % 2003) as f32 / 1001.0 - 1.0).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

fn sliding(stride: i64, padding: &str) -> Attrs {
    Attrs::new().with("strides", vec![1, stride, stride, 1]).with("padding", padding)
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let x = noise([3, 24, 24, 48]);
    let filter = noise([3, 3, 48, 48]);
    let sizes =
        |x: &Tensor| Tensor::vector(&Vec::from_iter(x.dims().iter().map(|&size| size as i32)));
    for (op, attrs, inputs) in [
        ("MatMul", Attrs::new(), vec![noise([300, 200]), noise([200, 200])]),
        ("Sum", Attrs::new(), vec![x.clone(), 1.into()]),
        ("Conv2D", sliding(1, "SAME"), vec![x.clone(), filter.clone()]),
        ("Conv2DBackpropInput", sliding(1, "SAME"), vec![sizes(&x), filter.clone(), x.clone()]),
        ("Conv2DBackpropFilter", sliding(1, "SAME"), vec![x.clone(), sizes(&filter), x.clone()]),
    ] {
        let on = |threads| {
            OPS.evaluate(&client(threads).devices()[0], op, attrs.clone(), inputs.clone()).unwrap()
        };
        assert_eq!(on(1), on(3), "{op}");
    }
}

#[test]
fn an_input_that_nobody_shares_is_overwritten() {
    for (op, others) in [
        ("Relu", vec![]),
        ("Mul", vec![2.0f32.into()]),
        ("BiasAdd", vec![noise([8])]),
        ("Softmax", vec![]),
    ] {
        let x = noise([4, 8]);
        let address = x.as_bytes().unwrap().as_ptr();
        assert_eq!(
            run(op, Attrs::new(), [x].into_iter().chain(others).collect())
                .as_bytes()
                .unwrap()
                .as_ptr(),
            address,
            "{op}"
        );
    }
}

#[test]
fn channels_first_is_channels_last_transposed() {
    let first = |x: &Tensor| run("Transpose", Attrs::new(), vec![x.clone(), [0, 3, 1, 2].into()]);
    let x = noise([2, 7, 6, 3]);
    let filter = noise([3, 2, 3, 4]);
    let attrs = Attrs::new()
        .with("strides", vec![1, 1, 2, 2])
        .with("padding", "SAME")
        .with("data_format", "NCHW");
    let expected = first(&run("Conv2D", sliding(2, "SAME"), vec![x.clone(), filter.clone()]));
    assert_eq!(run("Conv2D", attrs, vec![first(&x), filter]), expected);
}

#[test]
fn a_complex_tensor_cannot_be_cast_without_the_family_of_signals() {
    let complex = Tensor::zeros(DType::C64, [2]).unwrap();
    let attrs = Attrs::new().with("DstT", DType::F32);
    let error = run_with(&Services::default(), "Cast", attrs, vec![complex]).unwrap_err();
    assert_eq!(error.code(), Code::Unimplemented);
}

#[test]
fn checkpoints_stay_inside_the_permitted_folders() {
    let root = tempfile::tempdir().unwrap();
    let access = Arc::<FileAccess>::default();
    let mut services = Services::default();
    services.insert(access.clone());
    let inside = root.path().join("inside");
    let named = |name: &str| {
        vec![
            Tensor::string(inside.join(name).to_str().unwrap()),
            Tensor::string("w"),
            Tensor::string(""),
        ]
    };
    let save =
        |name| run_with(&services, "SaveV2", Attrs::new(), [named(name), vec![7.into()]].concat());
    assert_eq!(save("model").unwrap_err().code(), Code::PermissionDenied);

    let _permit = access.permit_writing(&inside).unwrap();
    for name in ["../model", "../inside"] {
        assert_eq!(save(name).unwrap_err().code(), Code::PermissionDenied);
    }
    save("temp/part").unwrap();
    run_with(
        &services,
        "MergeV2Checkpoints",
        Attrs::new(),
        vec![named("temp/part").remove(0), named("model").remove(0)],
    )
    .unwrap();
    let restored = run_with(
        &services,
        "RestoreV2",
        Attrs::new().with("dtypes", vec![DType::I32]),
        named("model"),
    );
    assert_eq!(restored.unwrap(), [Tensor::scalar(7)]);
    assert_eq!(
        [root.path(), &inside].map(|folder| std::fs::read_dir(folder).unwrap().count()),
        [1, 2]
    );
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn broadcasting_equals_indexing(axes in prop::collection::vec((1..20usize, any::<[bool; 2]>()), 0..4)) {
        let [x, y] = [0, 1].map(|side| noise(Shape::from_iter(axes.iter().map(|(size, has)| if has[side] { *size } else { 1 }))));
        let z = run("Sub", Attrs::new(), vec![x.clone(), y.clone()]);
        let pick = |from: &Tensor, at: usize| {
            let step = |(rest, index, stride), (&size, &own)| (rest / size, index + rest % size % own * stride, stride * own);
            from.as_slice::<f32>().unwrap()[z.dims().iter().zip(from.dims()).rev().fold((at, 0, 1), step).1]
        };
        prop_assert_eq!(z.as_slice::<f32>()?, Vec::from_iter((0..z.len()).map(|at| pick(&x, at) - pick(&y, at))));
    }

    #[test]
    fn products_equal_their_definition(m in 1..30usize, k in 0..150usize, n in 1..140usize, transposes: [bool; 2]) {
        let shape = |rows, columns, transposed| if transposed { [columns, rows] } else { [rows, columns] };
        let a = noise(shape(m, k, transposes[0]));
        let b = noise(shape(k, n, transposes[1]));
        let attrs = Attrs::new().with("transpose_a", transposes[0]).with("transpose_b", transposes[1]);
        let product = run("MatMul", attrs, vec![a.clone(), b.clone()]);
        let a = a.as_slice::<f32>()?;
        let b = b.as_slice::<f32>()?;
        for (at, found) in product.as_slice::<f32>()?.iter().enumerate() {
            let i = at / n;
            let j = at % n;
            let term = |p| a[if transposes[0] { p * m + i } else { i * k + p }] * b[if transposes[1] { j * k + p } else { p * n + j }];
            prop_assert!((found - (0..k).map(term).sum::<f32>()).abs() < 1e-3);
        }
    }
}
