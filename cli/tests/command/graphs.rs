//! Graphs that several tests run.

use rondel_graph::{GraphBuilder, Output};
use rondel_tensor::{DType, PartialShape, Tensor};

use crate::folder::Folder;

pub fn variable(builder: &mut GraphBuilder, name: &str, dtype: DType) -> Output {
    let node = builder.op("VariableV2").name(name);
    node.attr("dtype", dtype).attr("shape", PartialShape::UNKNOWN).finish()
}

/// A folder with the numbers 0 to 9 in `x.npy`, and these nodes in `graph.pb`:
///
/// - `update` sets `state = 3 * state + sum(x)`, which depends on every batch and on their order.
///   `init` sets it to 0.
/// - `double` is `2 * x`, on a second device.
/// - `guarded` is `update`, but fails first if the sum is the value of `poison`.
pub fn batch_folder() -> Folder {
    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::I64, PartialShape::new([None]));
    let state = variable(&mut builder, "state", DType::I64);
    let zero = builder.constant(0i64);
    let three = builder.constant(3i64);
    builder.op("Assign").name("init").inputs([&state, &zero]).finish();
    builder.op("AddV2").name("double").inputs([&x, &x]).device("/cpu:1").finish();

    let scaled = builder.apply("Mul", &[&state, &three]);
    let sum = builder.op("Sum").inputs([&x, &zero]).device("/cpu:1").finish();
    let next = builder.apply("AddV2", &[&scaled, &sum]);
    builder.op("Assign").name("update").inputs([&state, &next]).finish();

    let poison = builder.placeholder("poison", DType::I64, PartialShape::UNKNOWN);
    let is_sound = builder.apply("NotEqual", &[&sum, &poison]);
    builder.op("Assert").name("check").inputs([&is_sound, &sum]).finish();
    builder.op("Assign").name("guarded").inputs([&state, &next]).input("^check").finish();

    let folder = Folder::new();
    folder.write("graph.pb", builder);
    folder.write_array("x.npy", numbers(10));
    folder
}

/// The vector `0..count`.
pub fn numbers(count: i64) -> Tensor {
    Tensor::vector(&Vec::from_iter(0..count))
}
