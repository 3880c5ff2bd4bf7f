//! The fields of TensorFlow's messages that we use: name, number and kind. All others are skipped.

use Kind::{Bool, Bytes, DataType, Double, Float, Int, Message, Uint};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Bytes,
    Int,
    Uint,
    Bool,
    Float,
    Double,
    DataType,
    Message(&'static Schema),
}

pub(crate) struct Schema(pub &'static [(&'static str, u32, Kind)]);

macro_rules! messages {
    ($($name:ident { $($field:literal = $number:literal: $kind:expr),* $(,)? })*) => {
        $(pub(crate) static $name: Schema = Schema(&[$(($field, $number, $kind)),*]);)*
    };
}

messages! {
    UNKNOWN {}

    GRAPH { "node" = 1: Message(&NODE), "library" = 2: Message(&LIBRARY), "versions" = 4: Message(&VERSIONS) }
    VERSIONS { "producer" = 1: Int }
    NODE { "name" = 1: Bytes, "op" = 2: Bytes, "input" = 3: Bytes, "device" = 4: Bytes, "attr" = 5: Message(&ATTRS) }
    ATTRS { "key" = 1: Bytes, "value" = 2: Message(&ATTR) }
    ATTR {
        "list" = 1: Message(&LIST), "s" = 2: Bytes, "i" = 3: Int, "f" = 4: Float, "b" = 5: Bool, "type" = 6: DataType,
        "shape" = 7: Message(&SHAPE), "tensor" = 8: Message(&TENSOR), "placeholder" = 9: Bytes,
        "func" = 10: Message(&FUNCTION_REF),
    }
    LIST {
        "s" = 2: Bytes, "i" = 3: Int, "f" = 4: Float, "b" = 5: Bool, "type" = 6: DataType,
        "shape" = 7: Message(&SHAPE), "tensor" = 8: Message(&TENSOR), "func" = 9: Message(&FUNCTION_REF),
    }
    FUNCTION_REF { "name" = 1: Bytes, "attr" = 2: Message(&ATTRS) }
    SHAPE { "dim" = 2: Message(&DIM), "unknown_rank" = 3: Bool }
    DIM { "size" = 1: Int }
    TENSOR {
        "dtype" = 1: DataType, "tensor_shape" = 2: Message(&SHAPE), "tensor_content" = 4: Bytes,
        "float_val" = 5: Float, "double_val" = 6: Double, "int_val" = 7: Int, "string_val" = 8: Bytes,
        "int64_val" = 10: Int, "bool_val" = 11: Bool, "half_val" = 13: Int, "uint32_val" = 16: Uint,
        "uint64_val" = 17: Uint,
    }

    LIBRARY { "function" = 1: Message(&FUNCTION) }
    FUNCTION {
        "signature" = 1: Message(&OP), "node_def" = 3: Message(&NODE), "ret" = 4: Message(&TEXTS),
        "control_ret" = 6: Message(&TEXTS),
    }
    TEXTS { "key" = 1: Bytes, "value" = 2: Bytes }
    OP {
        "name" = 1: Bytes, "input_arg" = 2: Message(&ARG), "output_arg" = 3: Message(&ARG),
        "attr" = 4: Message(&ATTR_SPEC), "is_stateful" = 17: Bool, "control_output" = 20: Bytes,
    }
    ARG {
        "name" = 1: Bytes, "type" = 3: DataType, "type_attr" = 4: Bytes, "number_attr" = 5: Bytes,
        "type_list_attr" = 6: Bytes, "is_ref" = 16: Bool,
    }
    ATTR_SPEC { "name" = 1: Bytes, "type" = 2: Bytes, "default_value" = 3: Message(&ATTR) }

    SAVED_MODEL { "meta_graphs" = 2: Message(&META_GRAPH) }
    META_GRAPH {
        "meta_info_def" = 1: Message(&META_INFO), "graph_def" = 2: Message(&GRAPH), "saver_def" = 3: Message(&SAVER),
        "collection_def" = 4: Message(&COLLECTIONS), "signature_def" = 5: Message(&SIGNATURES),
        "asset_file_def" = 6: Message(&ASSET),
    }
    META_INFO { "tags" = 4: Bytes }
    SAVER { "filename_tensor_name" = 1: Bytes, "save_tensor_name" = 2: Bytes, "restore_op_name" = 3: Bytes }
    COLLECTIONS { "key" = 1: Bytes, "value" = 2: Message(&COLLECTION) }
    COLLECTION { "node_list" = 1: Message(&NODE_LIST), "any_list" = 5: Message(&ANY_LIST) }
    NODE_LIST { "value" = 1: Bytes }
    ANY_LIST { "value" = 1: Message(&ANY) }
    ANY { "value" = 2: Bytes, "[type.googleapis.com/tensorflow.AssetFileDef]" = 2: Message(&ASSET) }
    SIGNATURES { "key" = 1: Bytes, "value" = 2: Message(&SIGNATURE) }
    SIGNATURE { "inputs" = 1: Message(&INFOS), "outputs" = 2: Message(&INFOS), "defaults" = 4: Message(&TENSORS) }
    INFOS { "key" = 1: Bytes, "value" = 2: Message(&INFO) }
    INFO { "name" = 1: Bytes, "dtype" = 2: DataType, "tensor_shape" = 3: Message(&SHAPE) }
    TENSORS { "key" = 1: Bytes, "value" = 2: Message(&TENSOR) }
    ASSET { "tensor_info" = 1: Message(&INFO), "filename" = 2: Bytes }
}

/// The names of `DataType` after `DT_`, by number. A reference type adds `_REF` and 100.
pub(crate) const DATA_TYPES: &str = "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 \
    QUINT8 QINT32 BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 \
    FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN";
