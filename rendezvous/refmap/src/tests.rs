use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::time::Duration;

use proptest::prelude::*;
use rondel_status::{Code, status};

use super::*;

#[test]
fn the_last_handle_destroys_the_value_even_after_the_map() {
    let map = RefMap::new();
    let witness = Arc::new(());
    let first = map.get_or_create(1, |_| witness.clone()).unwrap();
    let second = first.clone();
    drop((map, first));
    assert_eq!(Arc::strong_count(&witness), 2);
    drop(second);
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn a_factory_that_fails_or_panics_leaves_the_key_free() {
    let map = RefMap::new();
    assert!(map.try_get_or_create(1, Deadline::NEVER, |_| Err(status!(Internal, "no"))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| map.get_or_create(1, |_| panic!("no")))).is_err());
    assert_eq!(*map.get_or_create(1, |key| key + 1).unwrap(), 2);
}

#[test]
fn keys_may_be_borrowed_and_errors_of_any_type() {
    let map = RefMap::<String, usize>::new();
    let ring = map.get_or_create_borrowed("ring", String::len).unwrap();
    assert!(Handle::ptr_eq(&ring, &map.get("ring").unwrap()));
    let parsed = map.try_get_or_create("x".into(), Deadline::NEVER, |key| key.parse());
    assert_eq!(parsed.unwrap_err(), CreateError::Factory("x".parse::<usize>().unwrap_err()));
}

#[test]
fn a_factory_may_ask_for_other_keys_but_not_its_own() {
    let map = RefMap::new();
    let outer = map.get_or_create(1, |_| {
        assert_eq!(map.get_or_create(1, |_| 0).unwrap_err(), CreateError::Cycle);
        *map.get_or_create(2, |_| 7).unwrap()
    });
    assert_eq!(*outer.unwrap(), 7);
}

#[test]
fn factories_that_ask_for_each_other_do_not_deadlock() {
    let map = RefMap::new();
    let both_creating = Barrier::new(2);
    let refused = |key: u8| {
        *map.get_or_create(key, |_| {
            both_creating.wait();
            map.get_or_create(1 - key, |_| false).is_err()
        })
        .unwrap()
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| refused(0));
        assert_ne!(refused(1), other.join().unwrap());
    });
}

#[test]
fn the_wait_for_a_factory_ends_at_the_deadline() {
    let map = RefMap::new();
    let impatient = || {
        let waited =
            map.try_get_or_create(1, Duration::ZERO.into(), |_| Result::<_>::Ok(Code::Unknown));
        Status::from(waited.unwrap_err()).code()
    };
    let seen = map
        .get_or_create(1, |_| std::thread::scope(|scope| scope.spawn(impatient).join().unwrap()));
    assert_eq!(*seen.unwrap(), Code::DeadlineExceeded);
}

proptest! {
    #[test]
    fn it_equals_a_map_with_counts(actions in prop::collection::vec((0..3u8, 0..5usize), 0..60)) {
        let map = RefMap::new();
        let mut handles = Vec::new();
        let mut model: BTreeMap<usize, (usize, usize)> = BTreeMap::new();
        for (time, (action, pick)) in actions.into_iter().enumerate() {
            if action == 0 || handles.is_empty() {
                handles.push(map.get_or_create(pick, |_| time).unwrap());
                model.entry(pick).or_insert((time, 0)).1 += 1;
            } else {
                let handle = handles.swap_remove(pick % handles.len());
                let count = &mut model.get_mut(Handle::key(&handle)).unwrap().1;
                if action == 1 {
                    *count += 1;
                    handles.extend([handle.clone(), handle]);
                } else {
                    *count -= 1;
                }
            }
            model.retain(|_, (_, count)| *count > 0);
            let mut seen = BTreeMap::new();
            map.for_each(|key, value| {
                _ = seen.insert(*key, **value);
            });
            prop_assert_eq!(seen, model.iter().map(|(key, (value, _))| (*key, *value)).collect());
        }
    }
}
