//! The binding as its users see it, with a thread for each rank.

mod calls;
mod parallel;
#[path = "../../examples/digits/training.rs"]
mod training;

use std::time::Duration;

use candle_core::{DType, Result, Tensor};
use rondel_candle::Group;

/// Returns what each rank returned.
fn on_ranks<R: Send>(size: usize, rank: impl Fn(&mut Group) -> R + Sync) -> Vec<R> {
    let run = |mut group: Group| {
        group.set_timeout(Duration::from_secs(120));
        rank(&mut group)
    };
    std::thread::scope(|scope| {
        let ranks: Vec<_> = Group::threads(size)
            .unwrap()
            .into_iter()
            .map(|group| scope.spawn(|| run(group)))
            .collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn succeed<R: Send>(size: usize, rank: impl Fn(&mut Group) -> Result<R> + Sync) -> Vec<R> {
    on_ranks(size, |group| rank(group).unwrap())
}

/// Every rank's error has all the parts.
#[track_caller]
fn fail<R>(size: usize, parts: &[&str], rank: impl Fn(&mut Group) -> Result<R> + Sync) {
    for error in on_ranks(size, |group| rank(group).err().expect("an error").to_string()) {
        assert!(parts.iter().all(|part| error.contains(part)), "expected {parts:?}, not {error}");
    }
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).and_then(|tensor| tensor.flatten_all()?.to_vec1()).unwrap()
}
