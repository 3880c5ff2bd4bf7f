//! Short calls for common ops.

use rondel_graph::Attrs;
use rondel_status::Result;
use rondel_tensor::DType;

use crate::context::Context;
use crate::execute::Operation;
use crate::handle::Handle;
use crate::options::PlacementPolicy;

macro_rules! plain_ops {
    ($($(#[$doc:meta])* $method:ident($($input:ident),*) = $op:literal;)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, $($input: &Handle),*) -> Result<Handle> {
            self.0.apply($op, [$($input),*])
        }
    )*};
}

/// Shorthands for [`op`](Self::op). Binary ops broadcast.
impl Context {
    plain_ops! {
        /// `x + y`.
        add(x, y) = "AddV2";
        /// `x - y`.
        sub(x, y) = "Sub";
        /// `x * y`, element by element.
        mul(x, y) = "Mul";
        /// `x / y`; integers round towards zero.
        div(x, y) = "Div";
        /// The larger of each pair.
        maximum(x, y) = "Maximum";
        /// `-x`.
        neg(x) = "Neg";
        /// `x * x`.
        square(x) = "Square";
        /// The exponential.
        exp(x) = "Exp";
        /// The natural logarithm.
        log(x) = "Log";
        /// The hyperbolic tangent.
        tanh(x) = "Tanh";
        /// `max(x, 0)`.
        relu(x) = "Relu";
        /// The softmax along the last axis.
        softmax(x) = "Softmax";
        /// The product of two matrices.
        matmul(a, b) = "MatMul";
    }

    /// The elements as another type.
    pub fn cast(&self, x: &Handle, dtype: DType) -> Result<Handle> {
        self.op("Cast").input(x).attr("DstT", dtype).output()
    }

    /// The same elements in another shape, in which one size may be -1.
    pub fn reshape(&self, x: &Handle, shape: &[i64]) -> Result<Handle> {
        self.with_constant("Reshape", x, self.constant(shape))
    }

    /// The sum of all the elements.
    pub fn sum(&self, x: &Handle) -> Result<Handle> {
        self.with_constant("Sum", &self.reshape(x, &[-1])?, self.constant(0))
    }

    /// The mean of all the elements.
    pub fn mean(&self, x: &Handle) -> Result<Handle> {
        self.with_constant("Mean", &self.reshape(x, &[-1])?, self.constant(0))
    }

    /// The current value of a [`variable`](Self::variable).
    pub fn read(&self, variable: &Handle, dtype: DType) -> Result<Handle> {
        self.op("ReadVariableOp").input(variable).attr("dtype", dtype).output()
    }

    /// Sets a variable.
    pub fn assign(&self, variable: &Handle, value: &Handle) -> Result<()> {
        self.call("AssignVariableOp", &[variable, value]).map(drop)
    }

    /// Adds to a variable.
    pub fn assign_add(&self, variable: &Handle, value: &Handle) -> Result<()> {
        self.call("AssignAddVariableOp", &[variable, value]).map(drop)
    }

    /// Subtracts from a variable.
    pub fn assign_sub(&self, variable: &Handle, value: &Handle) -> Result<()> {
        self.call("AssignSubVariableOp", &[variable, value]).map(drop)
    }

    /// The sum of `x` over the `size` devices of `group`, each of which makes this call with its
    /// own `x`.
    ///
    /// A group's calls match in order. In sync mode each member needs its own thread, since the
    /// call waits for all.
    pub fn all_reduce_sum(&self, x: &Handle, group: i32, size: i32) -> Result<Handle> {
        self.all_reduce(x, group, size, "Id")
    }

    /// Like [`all_reduce_sum`](Self::all_reduce_sum), divided by the size of the group.
    pub fn all_reduce_mean(&self, x: &Handle, group: i32, size: i32) -> Result<Handle> {
        self.all_reduce(x, group, size, "Div")
    }

    fn all_reduce(&self, x: &Handle, group: i32, size: i32, final_op: &str) -> Result<Handle> {
        let [size, group, instance] = [size, group, 0].map(|key| self.constant(key));
        let attrs = Attrs::new().with("merge_op", "Add").with("final_op", final_op);
        self.with_constants("CollectiveReduceV2", &attrs, &[x, &size, &group, &instance])
    }

    fn with_constant(&self, op: &str, x: &Handle, constant: Handle) -> Result<Handle> {
        self.with_constants(op, &Attrs::new(), &[x, &constant])
    }

    /// The constants among the inputs are ours, so the placement policy does not apply.
    fn with_constants(&self, op: &str, attrs: &Attrs, inputs: &[&Handle]) -> Result<Handle> {
        self.0.first_output(Operation {
            name: op,
            attrs,
            device: None,
            inputs,
            policy: PlacementPolicy::Silent,
        })
    }
}
