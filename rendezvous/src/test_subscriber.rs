//! A subscriber that keeps what it is told.

use std::sync::Arc;

use rondel_sync::Mutex;

use crate::{Exchange, Message, Rendezvous, Result, Slots, Status, Subscriber};

#[derive(Default)]
pub struct Log(Mutex<Vec<Result<(usize, u8)>>>);

impl Log {
    pub fn subscribe(self: &Arc<Self>, rendezvous: &Rendezvous<u8>, slots: &Arc<Slots>) -> bool {
        rendezvous.subscribe(slots, Arc::<Self>::downgrade(self))
    }

    pub fn take(&self) -> Vec<Result<(usize, u8)>> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Subscriber<u8> for Log {
    fn receive(self: Arc<Self>, slot: usize, message: Message<u8>) {
        self.0.lock().push(Ok((slot, message.value)));
    }

    fn abort(self: Arc<Self>, cause: Status) {
        self.0.lock().push(Err(cause));
    }
}
