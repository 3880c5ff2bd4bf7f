use rondel_status::status;

use crate::{CancelToken, Deadline, model, oneshot, thread};

#[test]
fn set_against_wait() {
    model(|| {
        let (promise, mut pending) = oneshot();
        thread::spawn(move || promise.set(1));
        assert_eq!(pending.wait(Deadline::NEVER), Ok(1));
    });
}

#[test]
fn two_cancels_against_a_registration() {
    model(|| {
        let token = CancelToken::new();
        let cancellers = ["a", "b"].map(|cause| {
            let token = token.clone();
            thread::spawn(move || token.cancel(status!(Cancelled, "{cause}")))
        });
        let (promise, mut pending) = oneshot();
        let _registration = token.on_cancel(move |cause| promise.set(cause));
        let seen = pending.wait(Deadline::NEVER).unwrap();
        let [a, b] = cancellers.map(|canceller| canceller.join().unwrap());
        assert_ne!(a, b);
        assert_eq!(seen.message(), if a { "a" } else { "b" });
    });
}
