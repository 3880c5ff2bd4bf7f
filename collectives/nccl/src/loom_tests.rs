use std::sync::Arc;

use rondel_cuda::{Gpu, RawStream};
use rondel_device::GlobalDeviceId;
use rondel_status::{Code, Result, status};
use rondel_sync::atomic::{AtomicUsize, Ordering::SeqCst};
use rondel_sync::{CancelToken, Deadline, model, thread};
use rondel_tensor::DType;

use crate::api::{Api, Communicators};
use crate::*;

/// The models hand in their own communicators, so the library is never called.
struct Unused;

impl Api for Unused {
    fn release(&self) -> Release {
        unreachable!()
    }

    fn unique_id(&self) -> Result<UniqueId> {
        unreachable!()
    }

    fn connect(
        self: Arc<Self>,
        _: &UniqueId,
        _: usize,
        _: &[(usize, Arc<Gpu>)],
    ) -> Result<Box<dyn Communicators>> {
        unreachable!()
    }
}

#[derive(Default)]
struct Counts {
    made: AtomicUsize,
    aborted: AtomicUsize,
}

struct Counted(Arc<Counts>);

impl Communicators for Counted {
    fn poll(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn launch(&mut self, _: Collective, _: DType, _: usize, _: &[RawStream]) -> Result<()> {
        unreachable!()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.aborted.fetch_add(1, SeqCst);
    }
}

fn start() -> (Cliques, Arc<Counts>) {
    (Cliques::new(Nccl(Arc::new(Unused))), Arc::default())
}

fn entry(cliques: &Cliques) -> Clique {
    cliques.entry(CliqueKey::new([GlobalDeviceId(0)]).unwrap(), &[]).unwrap()
}

fn set_up(clique: Clique, counts: &Arc<Counts>) -> Result<Clique> {
    clique.set_up(Deadline::NEVER, &CancelToken::new(), || {
        counts.made.fetch_add(1, SeqCst);
        Ok(Box::new(Counted(counts.clone())))
    })
}

#[test]
fn racing_users_make_one_clique() {
    model(|| {
        let (cliques, counts) = start();
        let acquire = (cliques.clone(), counts.clone());
        let acquire = move || set_up(entry(&acquire.0), &acquire.1).unwrap();
        let other = thread::spawn(acquire.clone());
        let both = (acquire(), other.join().unwrap());
        assert_eq!((counts.made.load(SeqCst), counts.aborted.load(SeqCst)), (1, 0));
        drop(both);
        assert_eq!((counts.aborted.load(SeqCst), cliques.live()), (1, 0));
    });
}

#[test]
fn the_last_drop_against_a_new_user() {
    model(|| {
        let (cliques, counts) = start();
        let old = set_up(entry(&cliques), &counts).unwrap();
        let dropper = thread::spawn(move || drop(old));
        let new = set_up(entry(&cliques), &counts).unwrap();
        dropper.join().unwrap();
        assert!(new.poll().unwrap());
        assert_eq!(counts.made.load(SeqCst), counts.aborted.load(SeqCst) + 1);
    });
}

#[test]
fn an_abort_against_the_set_up() {
    model(|| {
        let (cliques, counts) = start();
        let ours = entry(&cliques);
        let theirs = entry(&cliques);
        let aborter = thread::spawn(move || theirs.abort(status!(Cancelled, "enough")));
        let _either = set_up(ours.clone(), &counts);
        aborter.join().unwrap();
        assert_eq!(ours.poll().unwrap_err().code(), Code::Cancelled);
        assert_eq!(counts.made.load(SeqCst), counts.aborted.load(SeqCst));
    });
}

#[test]
fn a_failed_set_up_reaches_its_waiter() {
    model(|| {
        let (cliques, _) = start();
        let fail = |clique: Clique| {
            clique.set_up(Deadline::NEVER, &CancelToken::new(), || Err(status!(Unavailable, "no")))
        };
        let ours = entry(&cliques);
        let theirs = entry(&cliques);
        let other = thread::spawn(move || fail(theirs));
        assert_eq!(fail(ours).unwrap_err().code(), Code::Unavailable);
        assert_eq!(other.join().unwrap().unwrap_err().code(), Code::Unavailable);
        assert_eq!(cliques.live(), 0);
    });
}
