use rondel_graph_mgr::{Algorithm, Client, Runtime, Session};
use rondel_tests::{assert_all, cases, deployed};

#[test]
fn optimised() {
    assert_all(&cases(), |cpus| Session::builder().cpus(cpus));
}

#[test]
fn as_written_on_the_ring_with_delayed_recvs_and_one_thread() {
    assert_all(&cases(), |cpus| {
        let runtime = Runtime::builder(Client::builder().cpus(cpus).threads(1).build().unwrap())
            .algorithm(Algorithm::Ring);
        Session::builder().runtime(runtime.build().unwrap()).optimize(false).delay_recvs(true)
    });
}

#[test]
fn deployed_models_optimised() {
    assert_all(&deployed(), |_| Session::builder());
}

#[test]
fn deployed_models_as_written() {
    assert_all(&deployed(), |_| Session::builder().optimize(false));
}
