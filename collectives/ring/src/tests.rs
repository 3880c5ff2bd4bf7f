use proptest::collection::vec;
use proptest::prelude::*;
use rondel_status::{Code, status};

use crate::testing::start;
use crate::*;

#[test]
fn offsets_rotate_and_reverse_within_each_host() {
    let rings = Rings::new(&[4, 2], &[0, 1, -1]).unwrap();
    assert_eq!(rings.order(0), [0, 1, 2, 3, 4, 5]);
    assert_eq!(rings.order(1), [1, 2, 3, 0, 5, 4]);
    assert_eq!(rings.order(2), [2, 1, 0, 3, 4, 5]);
    assert!(Rings::new(&[], &[0]).is_err() && Rings::new(&[2], &[]).is_err());
    assert!(Rings::new(&[usize::MAX, 2], &[i64::MIN]).is_err());
}

#[test]
fn the_cut_the_offsets_and_the_keys_are_tensorflows() {
    let schedule =
        Schedule::new(Rings::new(&[1, 1], &[0]).unwrap(), 192, Cut::TensorFlow { element_size: 4 });
    assert_eq!([schedule.range(0), schedule.range(1)], [0..112, 112..192]);
    let (network, _runs, _) = start(&schedule, vec![vec![0; 192]; 2]);
    let mut keys = Vec::new();
    while !network.0.lock().sends.is_empty() {
        keys.push(network.0.lock().sends[0].0.tensorflow_key("7:9:0:0"));
        network.deliver(0, None);
    }
    assert_eq!(keys, ["7:9:0:0:0:0:0", "7:9:0:0:0:1:1", "7:9:0:0:1:0:1", "7:9:0:0:1:1:0"]);

    assert_eq!(Rings::tensorflow_offsets(&[8, 8], 1 << 20, 2), [0]);
    assert_eq!(Rings::tensorflow_offsets(&[8, 8], 200 << 20, 2), [0, -2, 4, -6]);
    assert_eq!(Rings::tensorflow_offsets(&[1, 1], 1 << 30, 2), [0, -1]);
}

#[test]
fn a_stuck_run_prints_its_fields_and_can_be_aborted() {
    let (_network, runs, reports) =
        start(&Schedule::new(Rings::new(&[2], &[0]).unwrap(), 4, Cut::Even), vec![vec![0; 4]]);
    let expected = "rank 0 of 2\n  field 0 (0..2): pass 0, Send to rank 1\n  field 1 (2..4): pass 0, Recv from rank 1";
    assert_eq!(runs[0].to_string(), expected);
    runs[0].abort(status!(Cancelled, "enough"));
    assert_eq!(*reports.lock(), [Err(status!(Cancelled, "enough"))]);
}

#[test]
fn a_panicking_merge_fails_every_rank() {
    let schedule = Schedule::new(Rings::new(&[3], &[0]).unwrap(), 1, Cut::Even);
    let (network, _runs, reports) = start(&schedule, vec![vec![i64::MAX]; 3]);
    while network.deliver(0, None) {}
    assert_eq!(
        reports.lock().iter().map(|r| r.as_ref().unwrap_err().code()).collect::<Vec<_>>(),
        [Code::Internal; 3]
    );
}

fn problem() -> impl Strategy<Value = (Schedule, Vec<Vec<i64>>)> {
    let cuts = prop::sample::select(vec![Cut::Even, Cut::TensorFlow { element_size: 8 }]);
    (vec(1..=3usize, 1..=3), vec(-4..5i64, 1..4), 0..120usize, cuts).prop_flat_map(
        |(hosts, offsets, len, cut)| {
            let schedule = Schedule::new(Rings::new(&hosts, &offsets).unwrap(), len, cut);
            (Just(schedule), vec(vec(-99..99i64, len), hosts.iter().sum::<usize>()))
        },
    )
}

fn negated_sum(inputs: &[Vec<i64>]) -> Vec<i64> {
    (0..inputs[0].len()).map(|i| -inputs.iter().map(|input| input[i]).sum::<i64>()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn any_delivery_order_gives_the_serial_sum((schedule, inputs) in problem(), order in vec(any::<usize>(), 1..40)) {
        let expected = vec![Ok(negated_sum(&inputs)); inputs.len()];
        let (network, _runs, reports) = start(&schedule, inputs);
        order.iter().cycle().find(|&&choice| !network.deliver(choice, None));
        prop_assert_eq!(&*reports.lock(), &expected);
    }

    #[test]
    fn a_failure_at_any_transfer_ends_every_rank((schedule, inputs) in problem(), before in vec(any::<usize>(), 0..60)) {
        let size = inputs.len();
        let right = Ok(negated_sum(&inputs));
        let fault = status!(Unavailable, "cut");
        let (network, _runs, reports) = start(&schedule, inputs);
        for choice in before {
            network.deliver(choice, None);
        }
        let struck = network.deliver(0, Some(fault.clone()));
        let reports = reports.lock();
        prop_assert_eq!(reports.len(), size);
        prop_assert_eq!(reports.contains(&Err(fault.clone())), struck);
        prop_assert!(reports.iter().all(|report| *report == right || *report == Err(fault.clone())));
        prop_assert!(network.0.lock().sends.is_empty());
    }
}
