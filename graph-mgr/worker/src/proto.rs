//! The messages of TensorFlow's `WorkerService` and of gRPC's health check, with the fields that a
//! task uses.
//!
//! The numbers are the protocol's; the names are ours. Graphs and tensors stay bytes, for
//! `rondel_formats` to read.

use bytes::Bytes;

/// Declares messages, each field as `"number" name: type = how prost encodes it`.
macro_rules! messages {
    ($($name:ident { $($tag:tt $field:ident: $type:ty = [$($encoding:tt)*]),* $(,)? })*) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {
            $(#[prost($($encoding)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

messages! {
    Empty {}
    GetStatusResponse { "1" devices: Vec<DeviceAttributes> = [message, repeated] }
    DeviceAttributes {
        "1" name: String = [string],
        "2" device_type: String = [string],
        "4" memory_limit: i64 = [int64],
        "6" incarnation: u64 = [fixed64],
        "7" description: String = [string],
    }
    CreateSessionRequest {
        "1" session: String = [string],
        "2" server: Option<ServerDef> = [message, optional],
        "3" isolate: bool = [bool],
        "5" master_task: String = [string],
        "6" master_incarnation: i64 = [int64],
    }
    ServerDef {
        "1" cluster: Option<ClusterDef> = [message, optional],
        "2" job: String = [string],
        "3" task: i32 = [int32],
    }
    ClusterDef { "1" jobs: Vec<JobDef> = [message, repeated] }
    JobDef { "1" name: String = [string], "2" tasks: Vec<TaskEntry> = [message, repeated] }
    TaskEntry { "1" index: i32 = [int32], "2" address: String = [string] }
    DeleteSessionRequest { "1" session: String = [string] }
    RegisterGraphRequest {
        "1" session: String = [string],
        "2" graph: Bytes = [bytes = "bytes"],
        "6" session_was_created: bool = [bool],
    }
    RegisterGraphResponse { "1" graph: String = [string] }
    DeregisterGraphRequest {
        "1" graph: String = [string],
        "2" session: String = [string],
        "3" session_was_created: bool = [bool],
    }
    RunGraphRequest {
        "1" graph: String = [string],
        "2" step: i64 = [int64],
        "3" feeds: Vec<NamedTensor> = [message, repeated],
        "4" fetches: Vec<String> = [string, repeated],
        "5" options: Option<ExecutorOptions> = [message, optional],
        "6" is_partial: bool = [bool],
        "7" is_last_partial: bool = [bool],
        "8" session: String = [string],
        "9" errors_in_body: bool = [bool],
        "10" session_was_created: bool = [bool],
        "11" request_id: i64 = [int64],
    }
    ExecutorOptions { "3" record_timeline: bool = [bool], "4" record_partition_graphs: bool = [bool] }
    NamedTensor { "1" name: String = [string], "2" tensor: Bytes = [bytes = "bytes"] }
    RunGraphResponse {
        "1" fetched: Vec<NamedTensor> = [message, repeated],
        "2" stats: Option<StepStats> = [message, optional],
        "4" partition_graphs: Vec<Bytes> = [bytes = "bytes", repeated],
        "5" code: i32 = [int32],
        "6" message: String = [string],
    }
    StepStats { "1" devices: Vec<DeviceStats> = [message, repeated] }
    DeviceStats { "1" device: String = [string], "2" nodes: Vec<NodeStats> = [message, repeated] }
    NodeStats {
        "1" node: String = [string],
        "2" start_micros: i64 = [int64],
        "4" op_end_micros: i64 = [int64],
        "5" end_micros: i64 = [int64],
        "8" label: String = [string],
        "9" scheduled_micros: i64 = [int64],
        "13" start_nanos: i64 = [int64],
        "15" op_end_nanos: i64 = [int64],
        "16" end_nanos: i64 = [int64],
    }
    RecvTensorRequest { "1" step: i64 = [int64], "2" key: String = [string], "7" request_id: i64 = [int64] }
    RecvTensorResponse {
        "1" tensor: Bytes = [bytes = "bytes"],
        "2" is_dead: bool = [bool],
        "3" send_start_micros: i64 = [int64],
        "5" require_ack: bool = [bool],
    }
    MarkRecvFinishedRequest { "1" request_id: i64 = [int64] }
    TensorHead { "1" dtype: i32 = [int32], "2" shape: Option<TensorShape> = [message, optional] }
    VariantTensor {
        "1" dtype: i32 = [int32],
        "2" shape: Option<TensorShape> = [message, optional],
        "4" content: Bytes = [bytes = "bytes"],
        "15" values: Vec<VariantData> = [message, repeated],
    }
    VariantData {
        "1" name: String = [string],
        "2" metadata: Bytes = [bytes = "bytes"],
        "3" tensors: Vec<Bytes> = [bytes = "bytes", repeated],
    }
    TensorShape { "2" dims: Vec<Dim> = [message, repeated], "3" unknown_rank: bool = [bool] }
    Dim { "1" size: i64 = [int64] }
    CleanupGraphRequest { "1" step: i64 = [int64] }
    CleanupAllRequest { "1" containers: Vec<String> = [string, repeated] }
    GetStepSequenceRequest { "1" graph_keys: Vec<i64> = [int64, repeated] }
    GetStepSequenceResponse { "1" sequences: Vec<StepSequence> = [message, repeated] }
    StepSequence { "1" graph_key: i64 = [int64], "2" next_step: i64 = [int64] }
    CompleteGroupRequest {
        "1" group: i32 = [int32],
        "2" size: i32 = [int32],
        "3" device_type: String = [string],
        "6" device: Option<DeviceAttributes> = [message, optional],
    }
    CompleteGroupResponse {
        "1" group: i32 = [int32],
        "2" size: i32 = [int32],
        "3" device_type: String = [string],
        "4" tasks: i32 = [int32],
        "8" members: Vec<DeviceAttributes> = [message, repeated],
    }
    CompleteInstanceRequest {
        "1" name: String = [string],
        "2" kind: i32 = [int32],
        "3" dtype: i32 = [int32],
        "4" shape: Option<TensorShape> = [message, optional],
        "5" group: i32 = [int32],
        "6" size: i32 = [int32],
        "7" instance: i32 = [int32],
        "8" device_type: String = [string],
        "10" device: String = [string],
        "11" is_source: bool = [bool],
    }
    CompleteInstanceResponse { "1" instance: i32 = [int32], "2" source_rank: i32 = [int32] }
    RecvBufRequest {
        "1" step: i64 = [int64],
        "2" key: String = [string],
        "3" bytes: i64 = [int64],
        "8" source: String = [string],
        "9" destination: String = [string],
        "10" request_id: i64 = [int64],
        "11" incarnation: u64 = [uint64],
    }
    RecvBufResponse {
        "4" extra: Option<Any> = [message, optional],
        "5" send_start_micros: i64 = [int64],
        "6" require_ack: bool = [bool],
    }
    Any { "1" type_url: String = [string], "2" value: Bytes = [bytes = "bytes"] }
    RecvBufExtra { "1" pieces: Vec<Bytes> = [bytes = "bytes", repeated] }
    HealthCheckRequest { "1" service: String = [string] }
    HealthCheckResponse { "1" status: i32 = [int32] }
}
