use rondel_status::status;
use rondel_sync::model;

use super::*;

#[test]
fn last_drop_against_lookup() {
    model(|| {
        let map = RefMap::new();
        let old = map.get_or_create(0, |_| "old").unwrap();
        let dropper = thread::spawn(move || drop(old));
        let found = map.get_or_create(0, |_| "new").unwrap();
        dropper.join().unwrap();
        assert!(Handle::ptr_eq(&found, &map.get(&0).expect("a held entry stays")));
        drop(found);
        assert!(map.is_empty());
    });
}

#[test]
fn two_creators() {
    model(|| {
        let map = Arc::new(RefMap::new());
        let runs = Arc::new(AtomicUsize::new(0));
        let create = move || map.get_or_create(0, |_| runs.fetch_add(1, Relaxed)).unwrap();
        let other = thread::spawn(create.clone());
        let ours = create();
        let theirs = other.join().unwrap();
        assert_eq!((*ours, *theirs), (0, 0));
    });
}

#[test]
fn a_failing_creator_hands_over() {
    model(|| {
        let map = Arc::new(RefMap::new());
        let failing = thread::spawn({
            let map = map.clone();
            move || {
                map.try_get_or_create(0, Deadline::NEVER, |_| Err(status!(Internal, "no")))
                    .ok()
                    .map(|h| *h)
            }
        });
        assert_eq!(*map.get_or_create(0, |_| 7).unwrap(), 7);
        assert!(matches!(failing.join().unwrap(), None | Some(7)));
    });
}

#[test]
fn a_destructor_that_re_enters() {
    struct Reenters(Option<Arc<RefMap<u8, Reenters>>>);
    impl Drop for Reenters {
        fn drop(&mut self) {
            if let Some(map) = &self.0 {
                map.get_or_create(0, |_| Reenters(None)).unwrap();
            }
        }
    }
    model(|| {
        let map = Arc::new(RefMap::new());
        let first = map.get_or_create(0, |_| Reenters(Some(map.clone()))).unwrap();
        let dropper = thread::spawn(move || drop(first));
        map.get_or_create(0, |_| Reenters(None)).unwrap();
        dropper.join().unwrap();
        assert!(map.is_empty());
    });
}
