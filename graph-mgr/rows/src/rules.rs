//! How each op moves the rows of its inputs. A rule gives `None` if it lacks a fact that it needs.

use rondel_graph::{Node, Role};
use rondel_tensor::{PartialShape, Tensor};

use crate::facts::{Entry, Facts, Rows};
use crate::{arrays, products, records};

/// Ops whose outputs are their first input.
const FORWARDING: &str = "Identity RefIdentity StopGradient PreventGradient Snapshot DeepCopy \
    GuaranteeConst EnsureShape CheckNumerics CheckNumericsV2 Print PlaceholderWithDefault Cast \
    ReadVariableOp TensorListFromTensor TensorListStack";

/// Ops that work element by element, and broadcast their inputs.
const ELEMENTWISE: &str = "Abs AccumulateNV2 Acos Acosh Add AddN AddV2 Angle ApproximateEqual \
    AsString Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e BesselI1 BesselI1e Betainc BiasAdd \
    BiasAddV1 BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil ClipByValue Complex ComplexAbs Conj \
    Cos Cosh DecodeBase64 DecodeCompressed DecodeJSONExample Digamma Div DivNoNan Elu EluGrad \
    EncodeBase64 Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual \
    Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less \
    LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan \
    Ndtri Neg NextAfter NotEqual OnesLike Polygamma PopulationCount Pow Real RealDiv Reciprocal \
    ReciprocalGrad RegexFullMatch RegexReplace Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round \
    Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad \
    Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StaticRegexFullMatch \
    StaticRegexReplace StringJoin StringLength StringLower StringStrip StringToHashBucket \
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub Substr Tan Tanh \
    TanhGrad TruncateDiv TruncateMod UnicodeScript UnicodeTranscode Xdivy Xlog1py Xlogy ZerosLike \
    Zeta";

/// Ops that leave each position of their first input where it is.
const POSITIONAL: &str = "Softmax LogSoftmax Cumsum Cumprod MatrixBandPart MatrixSetDiag \
    MatrixSetDiagV2 MatrixSetDiagV3 CollectiveReduce CollectiveReduceV2 AdjustContrastv2 AdjustHue \
    AdjustSaturation HSVToRGB RGBToHSV DecodeCSV Dequantize FakeQuantWithMinMaxArgs \
    FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel QuantizeAndDequantize \
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4";

/// Ops whose first input and output have an example at each position of their first axis. A dilated
/// convolution regroups the examples, and then undoes that.
const BATCHED: &str = "Conv Conv2D Conv3D DepthwiseConv2dNative AvgPool AvgPool3D MaxPool \
    MaxPool3D MaxPoolV2 LRN ResizeBicubic ResizeBilinear ResizeNearestNeighbor ExtractImagePatches \
    ImageProjectiveTransformV2 ImageProjectiveTransformV3 DepthToSpace SpaceToDepth SpaceToBatch \
    SpaceToBatchND BatchToSpace BatchToSpaceND BatchNormWithGlobalNormalization Multinomial \
    StatelessMultinomial Dilation2D DrawBoundingBoxes DrawBoundingBoxesV2 ExtractGlimpse \
    ExtractGlimpseV2 MaxPoolWithArgmax ResizeArea ScaleAndTranslate";

/// Ops whose first input is the shape of their output.
const FILLING: &str = "Fill Empty RandomUniform RandomUniformInt RandomStandardNormal \
    TruncatedNormal StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform \
    StatelessRandomUniformV2 StatelessRandomUniformInt StatelessRandomUniformIntV2 \
    StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 StatelessTruncatedNormal \
    StatelessTruncatedNormalV2";

/// Ops that pick or reorder by value, so that no signature can vouch for their rows.
const SELECTING: &str = "Where Unique UniqueWithCounts ListDiff DynamicPartition RandomShuffle \
    StatelessShuffle SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd UniqueV2 \
    UniqueWithCountsV2 NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 \
    NonMaxSuppressionV4 NonMaxSuppressionV5 NonMaxSuppressionWithOverlaps";

/// The facts of each output of `node`.
pub fn outputs(node: &Node, inputs: &[&Facts], batch_size: Option<usize>) -> Vec<Facts> {
    let count = node.output_types().len();
    let mut outputs = several(node, inputs)
        .or_else(|| records::rule(node, inputs))
        .or_else(|| Some(vec![single(node, inputs, batch_size)?; count]))
        .unwrap_or_default();
    outputs.resize(count, without_rule(node, inputs));
    outputs
}

fn without_rule(node: &Node, inputs: &[&Facts]) -> Facts {
    let op = node.op();
    let has_hidden_inputs =
        node.role() == Role::Recv || op.starts_with("Collective") || op.starts_with("StackPop");
    let rows = if !has_hidden_inputs && inputs.iter().all(|input| input.rows == Rows::Independent) {
        Rows::Independent
    } else if is_among(SELECTING, op) || inputs.iter().any(|input| input.rows == Rows::Mixed) {
        Rows::Mixed
    } else {
        Rows::Unknown
    };
    Facts::new(rows, None)
}

/// Whether an op's output is its first input, perhaps in another type.
pub fn is_forwarding(op: &str) -> bool {
    is_among(FORWARDING, op)
}

/// Whether an op works element by element, and broadcasts its inputs.
pub fn is_elementwise(op: &str) -> bool {
    is_among(ELEMENTWISE, op)
}

/// Whether a node is an identity called `replica_mean`, at which replicas average their values.
/// TensorFlow puts scopes before that name, and numbers its repeats.
pub fn is_mark(node: &Node) -> bool {
    let name = node.name.rsplit('/').next().unwrap_or_default();
    let is_number = |digits: &str| digits.parse::<u32>().is_ok();
    let is_named = match name.strip_prefix("replica_mean") {
        Some(rest) => rest.is_empty() || rest.strip_prefix('_').is_some_and(is_number),
        None => false,
    };
    is_named && matches!(node.op(), "Identity" | "IdentityN")
}

/// A loss or a gradient has no rows, even if their trail was lost on the way.
fn marked(input: &Facts) -> Facts {
    match input.rows {
        Rows::Unknown | Rows::Mixed => input.summary(input.rank),
        _ => input.clone(),
    }
}

fn is_among(ops: &str, op: &str) -> bool {
    ops.split(' ').any(|other| other == op)
}

/// The rules of ops whose outputs differ from each other.
fn several(node: &Node, inputs: &[&Facts]) -> Option<Vec<Facts>> {
    let first = *inputs.first()?;
    Some(match node.op() {
        _ if is_mark(node) => inputs.iter().map(|input| marked(input)).collect(),
        "IdentityN" => inputs.iter().map(|&input| input.clone()).collect(),
        "ShapeN" => inputs.iter().map(|input| arrays::shape(input)).collect(),
        "Merge" | "RefMerge" => {
            let value = inputs.iter().fold(first.clone(), |value, input| value.or(input));
            vec![value, first.summary(Some(0))]
        }
        "Unpack" => {
            let element = first.remove(first.axis(node.attrs.get("axis").ok()?)?);
            match &first.entries {
                Some(entries) if first.rank == Some(1) => {
                    let scalar = |&entry| element.clone().with_entries(Some(vec![entry]));
                    entries.iter().map(scalar).collect()
                }
                _ => vec![element; node.output_types().len()],
            }
        }
        "FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3" => {
            vec![first.alike(), first.summary(Some(1)), first.summary(Some(1))]
        }
        "SoftmaxCrossEntropyWithLogits" | "SparseSoftmaxCrossEntropyWithLogits" => {
            vec![first.remove(1), first.alike()]
        }
        "CombinedNonMaxSuppression" if inputs.get(1)?.rows == Rows::Along(0) => {
            [3, 2, 2, 1].map(|rank| Facts::new(Rows::Along(0), Some(rank))).into()
        }
        _ => return None,
    })
}

/// The rules of ops with one output, or with several that are alike.
fn single(node: &Node, inputs: &[&Facts], batch_size: Option<usize>) -> Option<Facts> {
    let op = node.op();
    let input = |index: usize| inputs.get(index).copied();
    Some(match op {
        "Const" => Facts::of_constant(&node.attrs.get::<Tensor>("value").ok()?),
        "Variable" | "VariableV2" | "VarHandleOp" => {
            let shape: PartialShape = node.attrs.get("shape").ok()?;
            Facts::new(Rows::Independent, shape.dims().map(<[_]>::len))
        }
        _ if node.role() != Role::Compute || is_forwarding(op) => input(0)?.clone(),
        // The variable that an assignment or an optimiser has updated.
        _ if node.is_ref_input(0) => Facts::new(Rows::Reduced, input(0)?.rank),
        _ if is_elementwise(op) => broadcast(inputs)?,
        _ if is_among(POSITIONAL, op) => input(0)?.alike(),
        _ if is_among(BATCHED, op) => batched(input(0)?, &inputs[1..])?,
        _ if is_among(FILLING, op) => arrays::filled(input(0)?),
        "Conv2DBackpropInput" | "Conv2DBackpropInputV2" | "Conv3DBackpropInputV2" => {
            batched(input(2)?, &inputs[1..2])?
        }
        "Conv2DBackpropFilter" | "DepthwiseConv2dNativeBackpropFilter" => {
            input(2)?.summary(Some(4))
        }
        "BiasAddGrad" => input(0)?.summary(Some(1)),
        "L2Loss" | "Size" | "ToBool" => input(0)?.summary(Some(0)),
        "Rank" => {
            let rank = input(0)?.rank.map(|rank| vec![Entry::Number(rank as i64)]);
            Facts::new(Rows::Independent, Some(0)).with_entries(rank)
        }
        "UnsortedSegmentSum"
        | "UnsortedSegmentMax"
        | "UnsortedSegmentMin"
        | "UnsortedSegmentProd"
            if input(2)?.rows == Rows::Independent =>
        {
            Facts::new(Rows::Reduced, None)
        }
        "Bincount" if input(1)?.rows == Rows::Independent => input(0)?.summary(Some(1)),
        "Select" => {
            // The condition is aligned with the first axes, not with the last.
            let values = broadcast(&inputs[1..])?;
            Facts::new(values.rows.and(input(0)?.rows), values.rank)
        }
        "Sum" | "Mean" | "Max" | "Min" | "Prod" | "All" | "Any" | "ArgMax" | "ArgMin"
        | "ReduceJoin" | "EuclideanNorm" => {
            reduce(input(0)?, &input(1)?.numbers()?, node.attrs.get("keep_dims").unwrap_or(false))?
        }
        "InTopK" | "InTopKV2" => input(0)?.remove(1),
        "TopK" | "TopKV2" => input(0)?.rearrange(input(0)?.axis(-1)?),
        "NthElement" | "MatrixDeterminant" | "LogMatrixDeterminant" => {
            let count = if op == "NthElement" { 1 } else { 2 };
            reduce(input(0)?, &[-1, -2][..count], false)?
        }
        "LowerBound" | "UpperBound" => input(1)?.alike(),
        "DenseBincount" if input(0)?.rank == Some(2) => input(0)?.rearrange(1),
        "DecodeRaw" | "DecodePaddedRaw" => input(0)?.insert(input(0)?.rank?, 1),
        "FFT" | "IFFT" | "RFFT" | "IRFFT" => transformed(input(0)?, 1)?,
        "FFT2D" | "IFFT2D" | "RFFT2D" | "IRFFT2D" | "Cholesky" | "MatrixInverse" | "Qr"
        | "MatrixSquareRoot" => transformed(input(0)?, 2)?,
        "FFT3D" | "IFFT3D" | "RFFT3D" | "IRFFT3D" => transformed(input(0)?, 3)?,
        "MatrixSolve" | "MatrixTriangularSolve" => {
            // Each column of the right side is solved by itself.
            let right = input(1)?;
            broadcast(&[&transformed(input(0)?, 2)?, &right.rearrange(right.axis(-2)?)])?
        }
        "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3" => {
            products::matmul(node, inputs)?
        }
        "Einsum" => products::einsum(node.attrs.get("equation").ok()?, inputs)?,
        // A TensorArray's flow stands for its contents.
        "TensorListReserve" | "EmptyTensorList" | "TensorArrayV3" => {
            Facts::new(Rows::Independent, None)
        }
        // Nothing follows the rows through a loop that takes them one at a time, as `tf.map_fn`'s.
        "TensorListGetItem" if input(0)?.rows != Rows::Along(0) => input(0)?.remove(0),
        "TensorListPushBack" => input(0)?.or(&input(1)?.insert(0, 1)),
        "TensorListSetItem" => stored(input(0)?, input(1)?, input(2)?)?,
        "TensorArrayWriteV3" => stored(input(3)?, input(1)?, input(2)?)?,
        "TensorArrayScatterV3" | "TensorArrayGatherV3" if input(2)?.rows != Rows::Along(0) => {
            input(2)?.alike()
        }
        "TensorArrayReadV3" => input(2)?.remove(0),
        _ => return arrays::rule(node, inputs, batch_size),
    })
}

/// A list after `element` has been stored at `index`.
fn stored(list: &Facts, index: &Facts, element: &Facts) -> Option<Facts> {
    let list = list.or(&element.insert(0, 1));
    // A list of values without rows may still be as long as the batch.
    let is_independent = list.rows == Rows::Independent && index.rows == Rows::Independent;
    (is_independent || matches!(list.rows, Rows::Along(_))).then_some(list)
}

/// The operands are aligned at their last axes.
fn broadcast(operands: &[&Facts]) -> Option<Facts> {
    let mut result = operands.first()?.alike();
    for operand in &operands[1..] {
        if operand.rank == Some(0) {
            result.rows = result.rows.and(operand.rows);
        } else if result.rank == Some(0) {
            result = Facts { rows: operand.rows.and(result.rows), ..operand.alike() };
        } else if result.rows.max(operand.rows) <= Rows::Reduced {
            let rank = result.rank.zip(operand.rank).map(|(ours, theirs)| ours.max(theirs));
            result = Facts::new(result.rows.and(operand.rows), rank);
        } else {
            let rank = result.rank?.max(operand.rank?);
            let rows = |facts: &Facts| Some(facts.insert(0, rank - facts.rank?).rows);
            result = Facts::new(rows(&result)?.and(rows(operand)?), Some(rank));
        }
    }
    Some(result)
}

/// The result of an op that mixes the elements along the last `count` axes.
fn transformed(input: &Facts, count: usize) -> Option<Facts> {
    let rank = input.rank?;
    Some(
        (rank.checked_sub(count)?..rank).fold(input.alike(), |result, axis| result.rearrange(axis)),
    )
}

fn batched(examples: &Facts, parameters: &[&Facts]) -> Option<Facts> {
    let has_no_rows = |facts: &Facts| facts.rows <= Rows::Reduced;
    let is_plain = has_no_rows(examples) && parameters.iter().all(|facts| has_no_rows(facts));
    (examples.rows == Rows::Along(0) || is_plain).then(|| Facts::new(examples.rows, examples.rank))
}

fn reduce(input: &Facts, axes: &[i64], keeps_axes: bool) -> Option<Facts> {
    let mut axes = axes.iter().map(|&axis| input.axis(axis)).collect::<Option<Vec<_>>>()?;
    axes.sort_unstable();
    axes.dedup();
    let mut result = Facts::new(input.rows, input.rank);
    for &axis in axes.iter().rev() {
        result = result.remove(axis);
        if keeps_axes {
            result = result.insert(axis, 1);
        }
    }
    Some(if result.rank == Some(0) { result.summary(Some(0)) } else { result })
}
