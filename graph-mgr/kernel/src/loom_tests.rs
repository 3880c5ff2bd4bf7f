use std::sync::Arc;

use rondel_device::Client;
use rondel_graph::{Attrs, Node, Signatures};
use rondel_sync::{model, thread};

use crate::*;

#[test]
fn a_hold_against_the_release_of_the_last_one() {
    model(|| {
        let cache = Arc::new(KernelCache::default());
        let mut ops = Registry::new();
        ops.define("stateful Op()", |_| kernel(|_| Ok(())));
        let node =
            Node::new("n".into(), ops.signature("Op").unwrap().clone(), Attrs::new(), &[]).unwrap();
        let device = Client::builder().threads(1).build().unwrap().devices()[0].clone();
        let shared = cache.clone();
        let hold = move || {
            shared.hold("s", &ops, &KernelSpec::new(&node, &device, &Services::default())).unwrap()
        };

        let first = hold();
        let hold_again = hold.clone();
        let other = thread::spawn(move || {
            drop(first);
            hold_again()
        });
        let ours = hold();
        let theirs = other.join().unwrap();
        assert!(Arc::ptr_eq(ours.kernel(), theirs.kernel()));
        drop((ours, theirs));
        assert!(cache.is_empty());
    });
}
