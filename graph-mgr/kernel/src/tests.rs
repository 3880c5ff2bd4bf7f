use std::sync::Arc;

use proptest::prelude::*;
use rondel_device::Client;
use rondel_graph::Attrs;
use rondel_status::{Code, Result};
use rondel_tensor::{DType, Tensor};

use crate::*;

fn run(
    signature: &str,
    compute: fn(&mut Context<'_>) -> Result<()>,
    inputs: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    let mut ops = Registry::new();
    ops.define(signature, move |_| kernel(compute));
    ops.evaluate(&Client::builder().build()?.devices()[0], "Op", Attrs::new(), inputs)
}

#[test]
fn a_deferred_kernel_finishes_from_another_thread() {
    let later = |context: &mut Context<'_>| {
        let done = context.defer();
        std::thread::spawn(|| done.finish_with(Ok(7.into())));
        Ok(())
    };
    assert_eq!(run("Op() -> (y: int32)", later, vec![]), Ok(vec![7.into()]));
}

#[test]
fn a_dropped_completion_and_a_panic_are_errors() {
    let forgetful = |context: &mut Context<'_>| {
        drop(context.defer());
        Ok(())
    };
    assert_eq!(run("Op()", forgetful, vec![]).unwrap_err().code(), Code::Internal);
    assert_eq!(
        run("Op()", |_| panic!("boom"), vec![]).unwrap_err().message(),
        "node 'Op' (Op): the kernel panicked: boom"
    );
}

proptest! {
    #[test]
    fn variables_lock_in_the_order_asked_unless_one_repeats(picks: [u8; 3]) {
        let picks = picks.map(|pick| pick % 4);
        let variables = [0, 1, 2, 3u8].map(|value| {
            let variable = Arc::new(Variable::new("v", DType::U8));
            variable.lock().set(value.into());
            Tensor::resource(variable)
        });
        let read_all = |context: &mut Context<'_>| {
            let values = context.lock_variables([0, 1, 2])?.map(|guard| guard.value().unwrap().item::<u8>().unwrap());
            context.set_output(0, values.into());
            Ok(())
        };
        let inputs = picks.map(|pick| variables[usize::from(pick)].clone()).into();
        let outcome = run("Op(v: N*resource) -> (y: uint8) { N: int }", read_all, inputs);
        let distinct = picks[0] != picks[1] && picks[1] != picks[2] && picks[0] != picks[2];
        prop_assert_eq!(outcome.ok(), distinct.then(|| vec![picks.into()]));
    }
}
