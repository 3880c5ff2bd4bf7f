//! Shapes and indices, valid or not, must give what the CPU gives. The `tests` crate compares the
//! arithmetic.

use std::sync::{Arc, LazyLock};

use proptest::collection::vec;
use proptest::prelude::*;
use rondel_cuda::Fake;
use rondel_device::Client;
use rondel_graph::Attrs;
use rondel_kernel::{Registry, Variable};
use rondel_status::Result;
use rondel_sync::Deadline;
use rondel_tensor::{DType, Tensor};

static WORLD: LazyLock<(Registry, Client)> = LazyLock::new(|| {
    let mut ops = rondel_ops::registry();
    crate::install(&mut ops);
    (ops, Fake::new(1, 0).platform().add_gpus(Client::builder(), 1).build().unwrap())
});

/// Runs on the CPU, which is device 0, or the GPU.
fn run(device: usize, op: &str, attrs: &Attrs, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    WORLD.0.evaluate(&WORLD.1.devices()[device], op, attrs.clone(), inputs.into())
}

fn read(tensor: Tensor) -> Tensor {
    WORLD.1.devices()[1].read(tensor, Deadline::NEVER).unwrap()
}

fn assert_same(op: &str, attrs: &Attrs, inputs: &[Tensor]) {
    let [cpu, gpu] = [0, 1].map(|device| {
        let outputs = run(device, op, attrs, inputs).map_err(|error| error.to_string());
        outputs.map(|outputs| Vec::from_iter(outputs.into_iter().map(read)))
    });
    assert_eq!(gpu, cpu, "{op} {attrs:?} {inputs:?}");
}

/// Small whole numbers above zero, whose sums and products are exact.
fn counting(dims: &[usize]) -> Tensor {
    Tensor::from_slice(
        dims,
        &Vec::from_iter((1..=dims.iter().product()).map(|value: usize| value as f32)),
    )
    .unwrap()
}

#[test]
fn an_update_is_in_place_unless_a_read_is_held() {
    let none = &Attrs::new();
    let typed = &Attrs::new().with("dtype", DType::F32);
    let variable = Tensor::resource(Arc::new(Variable::new("v", DType::F32)));
    let gpu = &WORLD.1.devices()[1];
    let with = |value: Tensor| [variable.clone(), value];
    let value =
        || run(1, "ReadVariableOp", typed, std::slice::from_ref(&variable)).unwrap().remove(0);
    let address = || Arc::as_ptr(value().device_buffer().unwrap()).cast::<()>();

    run(1, "AssignVariableOp", none, &with(counting(&[2]))).unwrap();
    let first = address();
    run(1, "AssignAddVariableOp", none, &with(counting(&[2]))).unwrap();
    assert_eq!(address(), first);
    let held = value();
    run(1, "AssignSubVariableOp", none, &with(counting(&[2]))).unwrap();
    assert_eq!([read(held), read(value())], [[2.0f32, 4.0].into(), counting(&[2])]);

    assert!(run(1, "AssignAddVariableOp", none, &with(counting(&[3]))).is_err());
    assert_eq!(gpu.read(value(), Deadline::NEVER).unwrap(), counting(&[2]));
}

#[test]
fn more_dimensions_than_a_kernel_walks_go_to_the_cpu() {
    let inputs = [counting(&[2; 8]), Tensor::from([7, 6, 5, 4, 3, 2, 1, 0])];
    assert!(run(1, "Transpose", &Attrs::new(), &inputs).unwrap()[0].device_buffer().is_none());
    assert_same("Transpose", &Attrs::new(), &inputs);
}

proptest! {
    #[test]
    fn strided_slices(
        dims in vec(0..5usize, 0..4),
        entries in vec((-6..6i32, -6..6i32, -3..4i32), 0..5),
        masks in [0..16i64, 0..16i64, 0..5i64, 0..16i64, 0..16i64],
        sparse in [0..16i64, 0..16i64],
    ) {
        let attrs = Attrs::new().with("begin_mask", masks[0]).with("end_mask", masks[1]).with("ellipsis_mask", masks[2]);
        let attrs = attrs.with("new_axis_mask", masks[3] & sparse[0]).with("shrink_axis_mask", masks[4] & sparse[1]);
        let column = |pick: fn(&(i32, i32, i32)) -> i32| Tensor::vector(&Vec::from_iter(entries.iter().map(pick)));
        assert_same("StridedSlice", &attrs, &[counting(&dims), column(|e| e.0), column(|e| e.1), column(|e| e.2)]);
    }

    #[test]
    fn any_shapes_and_indices(a in vec(0..4usize, 0..4), b in vec(0..4usize, 0..4), list in vec(-2..4i32, 0..4), one in -3..4i32) {
        let none = &Attrs::new();
        let x = counting(&a);
        let y = counting(&b);
        let list = Tensor::vector(&list);
        let one = Tensor::scalar(one);
        for op in ["AddV2", "Less", "ReluGrad", "AddN", "BiasAdd", "MatMul", "BatchMatMul", "BatchMatMulV2", "Pack"] {
            assert_same(op, none, &[x.clone(), y.clone()]);
        }
        for op in ["Sum", "Max", "Tile", "Transpose", "BroadcastTo", "Reshape"] {
            assert_same(op, none, &[x.clone(), list.clone()]);
        }
        assert_same("ArgMax", none, &[x.clone(), one.clone()]);
        assert_same("BiasAddGrad", none, std::slice::from_ref(&x));
        assert_same("Fill", none, &[list.clone(), y.clone()]);
        assert_same("ConcatV2", none, &[x.clone(), y.clone(), one.clone()]);
        assert_same("GatherV2", none, &[x.clone(), list.clone(), one.clone()]);
        assert_same("Slice", none, &[x.clone(), list.clone(), list.clone()]);
        assert_same("UnsortedSegmentSum", none, &[x.clone(), list, one.clone()]);
        assert_same("Split", &Attrs::new().with("num_split", 2i64), &[one, x.clone()]);
        assert_same("Einsum", &Attrs::new().with("equation", "ab,cb->ca"), &[x, y]);
    }
}
