use std::sync::Arc;

use rondel_kernel::kernel;
use rondel_sync::{Deadline, model, oneshot, thread};

use crate::*;

#[test]
fn deregister_against_execute() {
    model(|| {
        let client = Client::builder().threads(1).build().unwrap();
        let cell = Arc::new(std::sync::OnceLock::new());
        let own = Arc::downgrade(&cell);
        let runtime = Runtime::builder(client).ops(|ops| {
            ops.define("stateful CheckHeld()", move |_| {
                let own = own.clone();
                kernel(move |_| {
                    let manager: Arc<std::sync::OnceLock<GraphMgr>> = own.upgrade().unwrap();
                    assert_eq!(
                        manager.get().unwrap().runtime().kernel_cache().len(),
                        1,
                        "a running step holds its kernels"
                    );
                    Ok(())
                })
            });
        });
        let manager = cell.get_or_init(|| GraphMgr::new(runtime.build().unwrap()));
        let mut builder = GraphBuilder::new();
        let mut options = CompileOptions::default();
        builder.on("/job:localhost/replica:0/task:0/device:CPU:0").apply("CheckHeld", &[]);
        options.optimize = false;
        let handle = manager.register("s", builder.finish(), &options).unwrap();

        let other = cell.clone();
        let same_handle = handle.clone();
        let deregister =
            thread::spawn(move || other.get().unwrap().deregister(&same_handle).unwrap());
        let (promise, mut outcome) = oneshot();
        manager.execute_async(
            &handle,
            1,
            vec![],
            vec![],
            &StepOptions::new(),
            Box::new(|outcome| promise.set(outcome)),
        );
        let outcome = outcome.wait(Deadline::NEVER).unwrap();
        deregister.join().unwrap();
        assert!(matches!(outcome.map_err(|error| error.code()), Ok(_) | Err(Code::Aborted)));
        assert!(manager.runtime().kernel_cache().is_empty());
    });
}
