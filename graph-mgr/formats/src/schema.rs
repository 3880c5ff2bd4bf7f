//! The fields of TensorFlow's messages that we use. All others are skipped.
//!
//! Each message is a module with a constant for the number of each field. One that files also hold
//! as text has a `SCHEMA`, in which a field's name is that of its constant, in lower case.

/// What a field holds.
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

pub(crate) struct Field {
    /// The name of its constant.
    constant: &'static str,
    pub number: u32,
    pub kind: Kind,
}

impl Field {
    /// Its name in the text format.
    pub fn name(&self) -> String {
        self.constant.to_ascii_lowercase()
    }
}

/// The fields of one message.
pub(crate) struct Schema(&'static [Field]);

impl Schema {
    pub fn by_name(&self, name: &[u8]) -> Option<&Field> {
        self.0.iter().find(|field| name.eq_ignore_ascii_case(field.constant.as_bytes()))
    }

    pub fn by_number(&self, number: u32) -> Option<&Field> {
        self.0.iter().find(|field| field.number == number)
    }
}

macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $message:ident { $($field:ident = $number:literal: $kind:ident $(($nested:ident))?),* $(,)? }
    )*) => {$(
        $(#[$doc])*
        pub(crate) mod $message {
            $(pub const $field: u32 = $number;)*

            pub static SCHEMA: super::Schema = super::Schema(&[$(super::Field {
                constant: stringify!($field),
                number: $field,
                kind: super::Kind::$kind $((&super::$nested::SCHEMA))?,
            }),*]);
        }
    )*};
}

messages! {
    /// A message whose contents are skipped.
    unknown {}

    /// `GraphDef`.
    graph_def {
        NODE = 1: Message(node_def),
        LIBRARY = 2: Message(library),
        VERSIONS = 4: Message(versions),
    }

    /// `VersionDef`.
    versions { PRODUCER = 1: Int }

    /// `NodeDef`.
    node_def {
        NAME = 1: Bytes,
        OP = 2: Bytes,
        INPUT = 3: Bytes,
        DEVICE = 4: Bytes,
        ATTR = 5: Message(attr_entry),
    }

    /// `AttrValue`.
    attr_value {
        LIST = 1: Message(list_value),
        S = 2: Bytes,
        I = 3: Int,
        F = 4: Float,
        B = 5: Bool,
        TYPE = 6: DataType,
        SHAPE = 7: Message(shape),
        TENSOR = 8: Message(tensor_proto),
        PLACEHOLDER = 9: Bytes,
        FUNC = 10: Message(name_attr_list),
    }

    /// `AttrValue.ListValue`.
    list_value {
        S = 2: Bytes,
        I = 3: Int,
        F = 4: Float,
        B = 5: Bool,
        TYPE = 6: DataType,
        SHAPE = 7: Message(shape),
        TENSOR = 8: Message(tensor_proto),
        FUNC = 9: Message(name_attr_list),
    }

    /// `NameAttrList`.
    name_attr_list { NAME = 1: Bytes, ATTR = 2: Message(attr_entry) }

    /// `TensorShapeProto`.
    shape { DIM = 2: Message(dim), UNKNOWN_RANK = 3: Bool }

    /// `TensorShapeProto.Dim`.
    dim { SIZE = 1: Int }

    /// `TensorProto`.
    tensor_proto {
        DTYPE = 1: DataType,
        TENSOR_SHAPE = 2: Message(shape),
        TENSOR_CONTENT = 4: Bytes,
        FLOAT_VAL = 5: Float,
        DOUBLE_VAL = 6: Double,
        INT_VAL = 7: Int,
        STRING_VAL = 8: Bytes,
        SCOMPLEX_VAL = 9: Float,
        INT64_VAL = 10: Int,
        BOOL_VAL = 11: Bool,
        DCOMPLEX_VAL = 12: Double,
        HALF_VAL = 13: Int,
        UINT32_VAL = 16: Uint,
        UINT64_VAL = 17: Uint,
    }

    /// `FunctionDefLibrary`.
    library { FUNCTION = 1: Message(function_def) }

    /// `FunctionDef`.
    function_def {
        SIGNATURE = 1: Message(op_def),
        NODE_DEF = 3: Message(node_def),
        RET = 4: Message(entry),
        CONTROL_RET = 6: Message(entry),
    }

    /// `OpDef`.
    op_def {
        NAME = 1: Bytes,
        INPUT_ARG = 2: Message(arg_def),
        OUTPUT_ARG = 3: Message(arg_def),
        ATTR = 4: Message(attr_def),
        IS_STATEFUL = 17: Bool,
        CONTROL_OUTPUT = 20: Bytes,
    }

    /// `OpDef.ArgDef`.
    arg_def {
        NAME = 1: Bytes,
        TYPE = 3: DataType,
        TYPE_ATTR = 4: Bytes,
        NUMBER_ATTR = 5: Bytes,
        TYPE_LIST_ATTR = 6: Bytes,
        IS_REF = 16: Bool,
    }

    /// `OpDef.AttrDef`.
    attr_def { NAME = 1: Bytes, TYPE = 2: Bytes, DEFAULT_VALUE = 3: Message(attr_value) }

    /// `SavedModel`.
    saved_model { SAVED_MODEL_SCHEMA_VERSION = 1: Int, META_GRAPHS = 2: Message(meta_graph) }

    /// `MetaGraphDef`.
    meta_graph {
        META_INFO_DEF = 1: Message(meta_info),
        GRAPH_DEF = 2: Message(graph_def),
        SAVER_DEF = 3: Message(saver_def),
        COLLECTION_DEF = 4: Message(collection_entry),
        SIGNATURE_DEF = 5: Message(signature_entry),
        ASSET_FILE_DEF = 6: Message(asset_file),
        OBJECT_GRAPH_DEF = 7: Message(unknown),
    }

    /// `MetaGraphDef.MetaInfoDef`.
    meta_info { TAGS = 4: Bytes }

    /// `SaverDef`.
    saver_def {
        FILENAME_TENSOR_NAME = 1: Bytes,
        SAVE_TENSOR_NAME = 2: Bytes,
        RESTORE_OP_NAME = 3: Bytes,
    }

    /// `CollectionDef`.
    collection_def { NODE_LIST = 1: Message(node_list), ANY_LIST = 5: Message(any_list) }

    /// `CollectionDef.NodeList`.
    node_list { VALUE = 1: Bytes }

    /// `CollectionDef.AnyList`.
    any_list { VALUE = 1: Message(any) }

    /// `SignatureDef`.
    signature_def {
        INPUTS = 1: Message(tensor_info_entry),
        OUTPUTS = 2: Message(tensor_info_entry),
        DEFAULTS = 4: Message(tensor_entry),
    }

    /// `TensorInfo`.
    tensor_info {
        NAME = 1: Bytes,
        DTYPE = 2: DataType,
        TENSOR_SHAPE = 3: Message(shape),
        COO_SPARSE = 4: Message(coo_sparse),
        COMPOSITE_TENSOR = 5: Message(composite_tensor),
    }

    /// `TensorInfo.CooSparse`.
    coo_sparse {
        VALUES_TENSOR_NAME = 1: Bytes,
        INDICES_TENSOR_NAME = 2: Bytes,
        DENSE_SHAPE_TENSOR_NAME = 3: Bytes,
    }

    /// `TensorInfo.CompositeTensor`.
    composite_tensor { TYPE_SPEC = 1: Message(type_spec), COMPONENTS = 2: Message(tensor_info) }

    /// `TypeSpecProto`.
    type_spec { TYPE_SPEC_CLASS_NAME = 3: Bytes }

    /// `AssetFileDef`.
    asset_file { TENSOR_INFO = 1: Message(tensor_info), FILENAME = 2: Bytes }

    /// `CheckpointState`.
    checkpoint_state {
        MODEL_CHECKPOINT_PATH = 1: Bytes,
        ALL_MODEL_CHECKPOINT_PATHS = 2: Bytes,
        ALL_MODEL_CHECKPOINT_TIMESTAMPS = 3: Double,
        LAST_PRESERVED_TIMESTAMP = 4: Double,
    }

    /// An entry of a map of strings. Those of every other map have the same numbers.
    entry { KEY = 1: Bytes, VALUE = 2: Bytes }
    attr_entry { KEY = 1: Bytes, VALUE = 2: Message(attr_value) }
    collection_entry { KEY = 1: Bytes, VALUE = 2: Message(collection_def) }
    signature_entry { KEY = 1: Bytes, VALUE = 2: Message(signature_def) }
    tensor_info_entry { KEY = 1: Bytes, VALUE = 2: Message(tensor_info) }
    tensor_entry { KEY = 1: Bytes, VALUE = 2: Message(tensor_proto) }
}

/// `google.protobuf.Any`. The text format may spell out the message inside, under its type's URL.
pub(crate) mod any {
    use super::{Field, Kind, Schema, asset_file};

    pub const VALUE: u32 = 2;

    pub static SCHEMA: Schema = Schema(&[
        Field { constant: "VALUE", number: VALUE, kind: Kind::Bytes },
        Field {
            constant: "[type.googleapis.com/tensorflow.AssetFileDef]",
            number: VALUE,
            kind: Kind::Message(&asset_file::SCHEMA),
        },
    ]);
}

/// `BundleHeaderProto`.
pub(crate) mod bundle_header {
    pub const NUM_SHARDS: u32 = 1;
    pub const ENDIANNESS: u32 = 2;
    pub const VERSION: u32 = 3;
}

/// `BundleEntryProto`.
pub(crate) mod bundle_entry {
    pub const DTYPE: u32 = 1;
    pub const SHAPE: u32 = 2;
    pub const SHARD_ID: u32 = 3;
    pub const OFFSET: u32 = 4;
    pub const SIZE: u32 = 5;
    pub const CRC32C: u32 = 6;
    pub const SLICES: u32 = 7;
}

/// `TensorSliceProto`.
pub(crate) mod tensor_slice {
    pub const EXTENT: u32 = 1;
}

/// `TensorSliceProto.Extent`.
pub(crate) mod extent {
    pub const START: u32 = 1;
    pub const LENGTH: u32 = 2;
}

/// ONNX's `ModelProto`, which is only told apart from a SavedModel.
pub(crate) mod onnx_model {
    pub const IR_VERSION: u32 = 1;
    pub const GRAPH: u32 = 7;
    pub const OPSET_IMPORT: u32 = 8;
}

/// The names of `DataType` after `DT_`, by number. A reference type adds `_REF` and 100.
pub(crate) const DATA_TYPES: &str = "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 \
    QUINT8 QINT32 BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 \
    FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN";
