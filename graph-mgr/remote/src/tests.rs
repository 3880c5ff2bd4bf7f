use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use rondel_collective_executor::Key as CollectiveKey;
use rondel_collectives::transport::{Sink, Source};
use rondel_collectives::{Fault, Group, Lane};
use rondel_device::{Client, DeviceAssignment, GlobalDeviceId};
use rondel_graph_mgr::{GraphBuilder, Session, StepOptions};
use rondel_rendezvous::{FrameIter, Key, Message};
use rondel_status::{Code, Result, Status, status};
use rondel_sync::{CancelToken, Deadline, Mutex};
use rondel_tensor::{DType, HostAllocator, Tensor};

use crate::Job;
use crate::parts::Part;
use crate::transfer::{FrameSink, FrameSource, Listener};
use crate::wire::Frame;

fn ranks<T: Send>(size: usize, process: impl Fn(Job) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let start = |group| scope.spawn(|| process(Job::new(group)));
        Vec::from_iter(Group::threads(size).unwrap().into_iter().map(start))
            .into_iter()
            .map(|rank| rank.join().unwrap())
            .collect()
    })
}

fn session(job: &Job, cpus: usize, graph: GraphBuilder) -> Session {
    let runtime = job.runtime(job.cpus(cpus).unwrap().build().unwrap()).unwrap().build().unwrap();
    Session::builder().runtime(runtime).build(graph.finish()).unwrap()
}

/// `culprit = 12 / x` on the second device, which nothing else needs.
fn division() -> GraphBuilder {
    let mut graph = GraphBuilder::new();
    let x = graph.on("/cpu:0").placeholder("x", DType::I32, []);
    let twelve = graph.constant(12);
    graph.op("FloorDiv").name("culprit").inputs([twelve, x]).device("/cpu:1").finish();
    graph
}

#[test]
fn a_step_fails_in_every_process_with_its_cause_and_leaves_nothing() {
    ranks(3, |job| {
        let session = session(&job, 3, division());
        for _ in 0..20 {
            let error = session.run(&[("x", 0.into())], &[], &["culprit"]).unwrap_err();
            assert!(
                error.code() == Code::InvalidArgument && error.message().contains("culprit"),
                "{error}"
            );
            let fetched = session.run(&[("x", 4.into())], &["culprit"], &[]).unwrap();
            assert_eq!(fetched, Vec::from_iter((job.rank() == 0).then_some(Tensor::from(3))));
        }
        assert_eq!(job.hub.table.ids(), [0i64; 0]);
        job.finish(Ok(()), |_| {}).unwrap();
    });
}

#[test]
fn a_wrong_feed_in_one_process_fails_only_that_step() {
    ranks(2, |job| {
        let step =
            session(&job, 2, division()).prepare(&[("x", DType::I32)], &["culprit"], &[]).unwrap();
        let error =
            step.call(&[if job.rank() == 1 { [1, 2].into() } else { 1.into() }]).unwrap_err();
        assert!(error.message().contains("the feed 'x' is int32[2]"), "{error}");
        step.call(&[1.into()]).unwrap();
    });
}

#[test]
fn a_process_that_leaves_or_stays_away_is_named() {
    let barrier = std::sync::Barrier::new(2);
    ranks(2, |job| {
        let step =
            session(&job, 2, division()).prepare(&[("x", DType::I32)], &[], &["culprit"]).unwrap();
        if job.rank() == 1 {
            barrier.wait();
            return;
        }
        let error = step
            .call_with(&[1.into()], &StepOptions::new().timeout(Duration::from_millis(1)))
            .unwrap_err();
        barrier.wait();
        assert_eq!(
            error,
            status!(
                DeadlineExceeded,
                "the step passed its deadline waiting for rank 1 to finish it"
            )
        );
        assert_eq!(
            step.call(&[1.into()]).unwrap_err(),
            status!(Unavailable, "rank 1 has left the group")
        );
    });
}

#[test]
fn a_gather_obeys_its_deadline_and_its_token_and_the_job_goes_on() {
    let gave_up = std::sync::Barrier::new(3);
    let token = CancelToken::new();
    ranks(3, |job| {
        let gather = |deadline, token: &CancelToken| job.gather_with(&[], deadline, token);
        let never = CancelToken::new();
        let late = match job.rank() {
            0 => gather(Deadline::NEVER, &never),
            1 => gather(Duration::from_millis(200).into(), &never),
            _ => Ok(Vec::new()),
        };
        gave_up.wait();
        let late = late.and_then(|_| gather(Deadline::NEVER, &never)).unwrap_err();
        assert_eq!(late.code(), Code::DeadlineExceeded);
        assert!(matches!(Fault::of(&late), Some(Fault::PeerLate(0 | 2))), "{late}");

        let stop = status!(Cancelled, "stop");
        if job.rank() == 2 {
            token.cancel(stop.clone());
            gave_up.wait();
            assert_eq!(gather(Deadline::NEVER, &never), Err(stop));
        } else {
            let token = if job.rank() == 1 { &token } else { &never };
            assert_eq!(gather(Deadline::NEVER, token), Err(stop));
            gave_up.wait();
        }
        job.agree(&[]).unwrap();
    });
}

#[test]
fn a_token_ends_the_wait_at_the_end_of_a_step() {
    let gave_up = std::sync::Barrier::new(2);
    let token = CancelToken::new();
    ranks(2, |job| {
        let mut graph = GraphBuilder::new();
        let nothing = graph.op("NoOp").device("/cpu:0").finish();
        let step = session(&job, 2, graph).prepare(&[], &[], &[&nothing]).unwrap();
        let stop = status!(Cancelled, "stop");
        if job.rank() == 0 {
            let options = StepOptions::new().cancelled_by(token.clone());
            assert_eq!(step.call_with(&[], &options), Err(stop));
        } else {
            std::thread::sleep(Duration::from_millis(50));
            token.cancel(stop);
        }
        gave_up.wait();
    });
}

#[test]
fn an_assignment_puts_partitions_on_any_process() {
    let assignment = DeviceAssignment::new(1, 2, [7, 3].map(GlobalDeviceId)).unwrap();
    let fetched = ranks(3, |job| {
        let own = [None, Some(3), Some(7)][job.rank()].map(GlobalDeviceId);
        let runtime =
            job.runtime(Client::builder().assigned(&assignment, own).build()?)?.build()?;
        let session = Session::builder().runtime(runtime).build(division().finish())?;
        let fetched = session.run(&[("x", 6.into())], &["culprit"], &[])?;
        job.finish(Ok(()), |_| {}).map(|()| fetched)
    });
    assert_eq!(fetched, [Ok(vec![]), Ok(vec![]), Ok(vec![2.into()])]);
}

#[test]
fn processes_that_differ_are_refused() {
    for error in ranks(3, |job| {
        job.agree(&[("steps", if job.rank() == 2 { "4" } else { "3" })]).unwrap_err()
    }) {
        assert_eq!(
            error.message(),
            "the processes differ in steps: rank 0 has 3, but rank 2 has 4"
        );
    }
    for error in ranks(2, |job| job.runtime(Client::builder().build().unwrap()).err().unwrap()) {
        assert!(error.message().starts_with("ranks 0 and 1 both have the device"), "{error}");
    }
}

#[test]
fn a_process_that_leaves_at_once_does_not_fail_what_all_have_done() {
    for _ in 0..20 {
        assert_eq!(ranks(4, |job| job.agree(&[])), [Ok(()), Ok(()), Ok(()), Ok(())]);
        for outcome in
            ranks(3, |job| session(&job, 3, division()).run(&[("x", 4.into())], &[], &["culprit"]))
        {
            assert_eq!(outcome, Ok(Vec::new()));
        }
    }
}

#[test]
fn nobody_ends_before_rank_0_has_reported_the_failure() {
    let events = Mutex::new(Vec::new());
    let outcomes = ranks(3, |job| {
        let own: Result<()> =
            if job.rank() == 2 { Err(status!(NotFound, "no file")) } else { job.agree(&[]) };
        let outcome = job.finish(own, |outcome| {
            std::thread::sleep(Duration::from_millis(20));
            events.lock().push(outcome.clone().unwrap_err().to_string());
        });
        events.lock().push("end".into());
        outcome.unwrap_err().code()
    });
    assert_eq!(outcomes, [Code::NotFound; 3]);
    assert_eq!(*events.lock(), ["NotFound: rank 2: no file", "end", "end", "end"]);
}

fn tensors() -> impl Strategy<Value = Tensor> {
    let strings = |strings: Vec<Vec<u8>>| {
        Tensor::from_strings([strings.len()], strings.into_iter().map(Into::into).collect())
            .unwrap()
    };
    prop_oneof![
        any::<Vec<f64>>()
            .prop_map(|values| Tensor::from_slice([1, values.len()], &values).unwrap()),
        any::<bool>().prop_map(Tensor::from),
        proptest::collection::vec(any::<Vec<u8>>(), 0..4).prop_map(strings),
    ]
}

fn frames() -> impl Strategy<Value = Frame> {
    let key = any::<(i64, i64, i64, u64)>()
        .prop_map(|(a, b, step, frame)| CollectiveKey::new(a, b).in_scope(step, frame, 2));
    let cause = ".{0,9}".prop_map(|text| status!(NotFound, "{text}"));
    let list = || proptest::collection::vec(tensors(), 0..3);
    prop_oneof![
        (any::<(i64, u64, bool)>(), tensors()).prop_map(|((step, iteration, is_dead), value)| {
            let key = Key::new("a", 5, "b", "edge;1").at(FrameIter { frame: 9, iteration });
            Frame::Tensor(step, key, Message { value, is_dead })
        }),
        (key.clone(), list()).prop_map(|(key, tensors)| Frame::Part(
            key,
            "1:2".into(),
            Part { signature: tensors.first().map(signature_of), tensors }
        )),
        (any::<i64>(), list()).prop_map(|(step, tensors)| Frame::Signal(
            step,
            "done".into(),
            tensors
        )),
        (any::<i64>(), cause.clone()).prop_map(|(step, cause)| Frame::AbortStep(step, cause)),
        key.clone().prop_map(Frame::Turn),
        (key, cause.clone()).prop_map(|(key, cause)| Frame::AbortCollective(key, cause)),
        any::<(i64, u64)>().prop_map(|(group, size)| Frame::Join(group, size, "/cpu:0".into())),
        cause.prop_map(Frame::Fail),
    ]
}

fn signature_of(input: &Tensor) -> rondel_collective_executor::Signature {
    use rondel_collective_executor::{Collective, Key, ReduceOp, Request, Subdivisions};
    let collective = Collective::ReduceScatter(ReduceOp::Max);
    let request = Request::new(Key::default(), 3, collective, input.clone()).divides(true);
    request.subdivisions(Subdivisions::Offsets([0, -1].into())).signature().clone()
}

/// Overwrites a byte, or a whole word with a small or a huge number.
fn damage(mut bytes: Vec<u8>, at: Index, byte: u8) -> Vec<u8> {
    let at = at.index(bytes.len());
    match byte % 4 {
        0 => bytes
            .iter_mut()
            .skip(at / 8 * 8)
            .zip(u64::from(byte / 8).to_le_bytes())
            .for_each(|(old, new)| *old = new),
        1 => bytes.iter_mut().skip(at / 8 * 8).take(8).for_each(|old| *old = byte | 0xfe),
        _ => bytes[at] = byte,
    }
    bytes
}

fn decode(bytes: &[u8]) -> Result<Frame> {
    Frame::decode(bytes, 0, HostAllocator::default().for_this_thread())
}

/// The cause that these bytes carry, if they are a frame that has one.
fn cause_in(bytes: &[u8]) -> Option<Status> {
    match decode(bytes) {
        Ok(Frame::Fail(cause) | Frame::AbortStep(_, cause) | Frame::AbortCollective(_, cause)) => {
            Some(cause)
        }
        _ => None,
    }
}

#[test]
fn a_damaged_frame_fails_its_job_and_names_the_sender() {
    let outcomes = ranks(2, |job| {
        if job.rank() == 1 {
            job.hub.mailbox.post(0, Lane::Bulk, vec![9; 12]).unwrap();
        }
        let outcome = job.agree(&[]).and_then(|()| job.agree(&[]));
        job.finish(outcome, |_| {}).unwrap_err()
    });
    for error in outcomes {
        assert!(
            error.code() == Code::DataLoss && error.message().contains("receiving from rank 1"),
            "{error}"
        );
    }
}

struct Recorder(HostAllocator, std::sync::mpsc::Sender<Result<Frame>>);

impl Listener for Recorder {
    fn allocator(&self) -> &std::sync::Arc<dyn rondel_tensor::Allocator> {
        self.0.for_this_thread()
    }

    fn receive(&mut self, frame: Result<Frame>) {
        self.1.send(frame).unwrap();
    }

    fn end(self, cause: Status) {
        self.1.send(Err(cause)).unwrap();
    }
}

proptest! {
    #[test]
    fn frames_survive_the_wire_and_damage_is_an_error_or_another_frame(frame in frames(), at: Index, byte: u8) {
        let bytes = frame.encode().unwrap();
        prop_assert_eq!(decode(&bytes), Ok(frame));
        prop_assert!(decode(&bytes[..at.index(bytes.len())]).is_err());
        let bytes = damage(bytes, at, byte);
        prop_assert!(decode(&bytes).ok().is_none_or(|frame| frame.encode().unwrap().len() == bytes.len()));
    }

    #[test]
    fn large_tensors_follow_their_header_in_pieces_of_any_length(
        lens in proptest::collection::vec(prop_oneof![0..10usize, 500..530usize, 0..5000usize], 0..5),
        piece_len in 1..3000usize,
    ) {
        let numbers = lens.iter().map(|&len| Tensor::from(Vec::from_iter(0..len as i32)));
        let booleans = Tensor::from(vec![true; 3000]);
        let frame = Frame::Signal(1, "all".into(), numbers.chain([booleans]).rev().collect());
        let source = FrameSource::new(&frame).unwrap();
        let (received, frames) = std::sync::mpsc::channel();
        let mut sink = FrameSink::new(Recorder(HostAllocator::default(), received));
        sink.begin(source.envelope()).unwrap();
        let mut sent = 0;
        while let Some(piece) = source.bytes_from(sent).chunks(piece_len).next() {
            sink.write(piece).unwrap();
            sent += piece.len();
        }
        prop_assert_eq!(sent, source.envelope().len);
        prop_assert!(sink.finish(Ok(())).is_some());
        prop_assert_eq!(frames.try_recv(), Ok(Ok(frame)));
    }

    #[test]
    fn whatever_frames_arrive_a_job_ends_with_a_result_or_their_error(frames in proptest::collection::vec((frames(), any::<(Index, u8)>()), 1..4)) {
        let damaged = Vec::from_iter(frames.iter().map(|(frame, (at, byte))| damage(frame.encode().unwrap(), *at, *byte)));
        let outcomes = ranks(2, |job| {
            for bytes in damaged.iter().filter(|_| job.rank() == 1) {
                _ = job.hub.mailbox.post(0, Lane::Bulk, bytes.clone());
            }
            // It comes behind those frames, on their lane.
            let outcome = job.gather(&[job.rank().to_string()]).map(|all| assert_eq!(all, [["0"], ["1"]]));
            job.finish(outcome, |_| {})
        });
        prop_assert_eq!(outcomes[0].is_ok(), outcomes[1].is_ok());
        if let Err(error) = &outcomes[0] && error.code() == Code::Internal {
            // Damage can give a frame's own cause that code.
            prop_assert!(damaged.iter().any(|bytes| cause_in(bytes).as_ref() == Some(error)), "{:?}", outcomes);
        }
    }

    #[test]
    fn blocks_tile_the_ids_with_the_longest_first(count in 0..50usize, size in 1..9usize) {
        let blocks = Vec::from_iter((0..size).map(|rank| rondel_device::Share::new(rank, size).block(count)));
        prop_assert!(blocks.is_sorted_by(|a, b| a.len() >= b.len()) && blocks[0].len() == count.div_ceil(size));
        prop_assert!(blocks.into_iter().flatten().eq(0..count));
    }
}
