//! Valid requests with damage. Each must be answered or wait, and then leave a task that works.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, TestRunner};
use rondel_status::Code;
use tonic::body::Body;

use super::*;
use crate::grpc::End;

/// A damaged request may rightly wait, for a tensor or for a group's members. It is cancelled after
/// this long.
const WAIT: Duration = Duration::from_millis(10);

const STEP: i64 = 3;

#[derive(Clone, Debug)]
enum Damage {
    Set(Index, u8),
    Flip(Index, u8),
    Remove(Index),
    Cut(Index),
    /// The largest varint, which is also -1.
    Enlarge(Index),
}

impl Damage {
    fn any() -> impl Strategy<Value = Self> {
        prop_oneof![
            3 => any::<(Index, u8)>().prop_map(|(at, byte)| Self::Set(at, byte)),
            6 => (any::<Index>(), 0..7u8).prop_map(|(at, bit)| Self::Flip(at, bit)),
            1 => any::<Index>().prop_map(Self::Remove),
            1 => any::<Index>().prop_map(Self::Cut),
            2 => any::<Index>().prop_map(Self::Enlarge),
        ]
    }

    fn apply(&self, bytes: &mut Vec<u8>) {
        let len = bytes.len();
        match self {
            _ if len == 0 => {}
            Self::Set(at, byte) => bytes[at.index(len)] = *byte,
            Self::Flip(at, bit) => bytes[at.index(len)] ^= 1 << bit,
            Self::Remove(at) => _ = bytes.remove(at.index(len)),
            Self::Cut(at) => bytes.truncate(at.index(len)),
            Self::Enlarge(at) => {
                _ = bytes.splice(at.index(len)..=at.index(len), [255; 9].into_iter().chain([1]));
            }
        }
    }
}

fn valid_requests(master: &Master, graph: &str) -> Vec<(&'static str, Vec<u8>)> {
    let device = master.call::<GetStatusResponse>("GetStatus", &Empty {}).unwrap().devices.pop();
    let group = CompleteGroupRequest { group: 1, size: 1, device_type: "CPU".into(), device };
    master.call::<Empty>("CompleteGroup", &group).unwrap();
    let shape = crate::tensors::shape(&[2, 3]);
    let device = DEVICE.to_owned();
    let instance = CompleteInstanceRequest {
        dtype: 1,
        shape,
        group: 1,
        size: 1,
        device,
        ..Default::default()
    };
    let options = Some(ExecutorOptions { record_timeline: true, record_partition_graphs: true });
    let step = RunGraphRequest {
        options,
        ..master.step(graph, STEP, &[("x", 12), ("y", 4)], &["quotient"])
    };
    let source = DEVICE.to_owned();
    let incarnation = master.incarnation;
    let buffer = RecvBufRequest {
        step: STEP,
        key: "1:0".into(),
        bytes: 4,
        source,
        incarnation,
        ..Default::default()
    };
    vec![
        ("RegisterGraph", master.division().encode_to_vec()),
        ("RunGraph", step.encode_to_vec()),
        (
            "RunGraph",
            RunGraphRequest { is_partial: true, is_last_partial: true, ..step }.encode_to_vec(),
        ),
        (
            "RecvTensor",
            RecvTensorRequest { step: STEP, key: master.key("x"), request_id: 0 }.encode_to_vec(),
        ),
        ("RecvBuf", buffer.encode_to_vec()),
        // No graph runs in this session, so nothing calls its damaged address.
        ("CreateWorkerSession", propagation(0, &["127.0.0.1:0".into()]).encode_to_vec()),
        ("CompleteGroup", group.encode_to_vec()),
        ("CompleteInstance", instance.encode_to_vec()),
        ("GetStepSequence", GetStepSequenceRequest { graph_keys: vec![1, -1] }.encode_to_vec()),
        ("CleanupAll", CleanupAllRequest { containers: vec!["ps".into()] }.encode_to_vec()),
    ]
}

/// The answer, if it comes soon. A panic would show as a broken stream, or as an internal error.
fn attempt(master: &Master, method: &str, request: Vec<u8>) -> Option<Bytes> {
    let path = path(method);
    let call = peers::call(master.channel.clone(), &path, Encoded::raw(request.into()));
    let wait = if method == "RegisterGraph" { PATIENCE } else { WAIT };
    let answer = master.tokio.block_on(async { tokio::time::timeout(wait, call).await }).ok()?;
    answer
        .inspect_err(|error| {
            assert!(![Code::Unavailable, Code::Internal].contains(&error.code()), "{error}");
        })
        .ok()
}

#[test]
fn a_damaged_request_fails_alone() {
    let master = Master::new();
    let graph = master.register(&master.division());
    let requests = valid_requests(&master, &graph);
    let bystander = master.pull(i64::MAX, "quotient");
    master.await_load(1, 1);

    let cases = (prop::sample::select(requests), prop::collection::vec(Damage::any(), 1..3));
    let outcome =
        TestRunner::new(Config { cases: 2 * Config::default().cases, ..Config::default() }).run(
            &cases,
            |((method, mut request), damages)| {
                for damage in &damages {
                    damage.apply(&mut request);
                }
                let step = RunGraphRequest::decode(&*request).map_or(STEP, |request| request.step);
                let session = CreateSessionRequest::decode(&*request).unwrap_or_default().session;
                if let Some(answer) =
                    attempt(&master, method, request).filter(|_| method == "RegisterGraph")
                {
                    let damaged = RegisterGraphResponse::decode(answer).unwrap().graph;
                    attempt(
                        &master,
                        "RunGraph",
                        master.step(&damaged, STEP, &[("x", 1), ("y", 1)], &[]).encode_to_vec(),
                    );
                }
                // A cancellation is behind its request on the connection, so after one more call
                // the count can only fall.
                master
                    .call::<Empty>("DeleteWorkerSession", &DeleteSessionRequest { session })
                    .unwrap();
                master.await_until(|load| load.calls == 1);
                for step in [step, STEP] {
                    master.clean_up(step);
                }
                master.await_load(1, 1);
                Ok(())
            },
        );
    outcome.unwrap();
    master.run(&master.step(&graph, i64::MAX, &[("x", 12), ("y", 4)], &[])).unwrap();
    assert_eq!(bystander.tensor(), Ok(3.into()));
}

/// A body that arrives in these pieces.
fn body(pieces: &[&[u8]]) -> Body {
    Body::new(grpc::Pieces {
        pieces: pieces.iter().map(|piece| Bytes::copy_from_slice(piece)).collect(),
        end: End::Close,
    })
}

#[test]
fn a_call_holds_exactly_one_plain_message_within_the_limit() {
    let tokio = tokio();
    for (pieces, code) in [
        (&[][..], Code::InvalidArgument),
        (&[&[0u8, 0, 0, 0, 2, 7][..]], Code::InvalidArgument),
        (&[&[0, 0, 0, 0, 0], &[0, 0, 0, 0, 0]], Code::InvalidArgument),
        (&[&[0, 127, 255, 255, 255], &[1]], Code::InvalidArgument),
        (&[&[0, 128, 0, 0, 0], &[1]], Code::ResourceExhausted),
        (&[&[1, 0, 0, 0, 0]], Code::Unimplemented),
    ] {
        assert_eq!(
            tokio.block_on(grpc::read(body(pieces))).unwrap_err().code(),
            code,
            "{pieces:?}"
        );
    }
}

proptest! {
    #[test]
    fn a_list_of_optionals_survives_the_wire_and_damage_does_not_panic(places: Vec<Option<bool>>, damage in Damage::any()) {
        let variant = |head: &[i64], filled: &[bool], values: Vec<Tensor>| {
            rondel_ops::variant_from_parts(&[vec![Tensor::vector(head), Tensor::vector(filled)], values].concat()).unwrap()
        };
        let optional = |&is_some: &bool| if is_some { variant(&[1], &[true, true], vec![[1.5f32, 2.5].into(), Tensor::string("text")]) } else { variant(&[0], &[], Vec::new()) };
        let head = [2, DType::Variant.number().into(), -1, 1, -1, 3];
        let filled = places.iter().map(Option::is_some);
        let list = variant(&head, &Vec::from_iter(filled), places.iter().flatten().map(optional).collect());
        let encode = |tensor| crate::tensors::encode(tensor).unwrap().into_bytes().unwrap();
        let bytes = encode(list.clone());
        let decoded = crate::tensors::decode(bytes.clone()).unwrap();
        prop_assert_eq!(&rondel_ops::variant_parts(&decoded).unwrap()[..2], &rondel_ops::variant_parts(&list).unwrap()[..2]);
        prop_assert_eq!(&encode(decoded), &bytes);

        let mut bytes = bytes.to_vec();
        damage.apply(&mut bytes);
        prop_assert!(crate::tensors::decode(bytes.into()).err().is_none_or(|error| error.code() != Code::Internal));
    }

    #[test]
    fn a_message_may_arrive_in_any_pieces(message: Vec<u8>, piece in 1..40usize) {
        let whole = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
        let read = grpc::read(body(&Vec::from_iter(whole.chunks(piece))));
        prop_assert_eq!(tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(read).unwrap(), message);
    }
}
