//! Callers' addresses are made up and handed to the service, so nothing here opens a connection.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use proptest::prelude::*;
use rondel_status::Code;
use tonic::transport::server::TcpConnectInfo;
use tower_service::Service as _;

use super::*;
use crate::access::Gate;
use crate::service::Service;
use crate::{Hosts, TfConfig};

fn call_from(server: &Server, caller: &str, method: &str, request: &impl Message) -> Result<()> {
    let remote_addr = Some(SocketAddr::new(caller.parse().unwrap(), 1));
    let head = http::Request::post(path(method))
        .extension(TcpConnectInfo { local_addr: None, remote_addr });
    let request = head.body(Encoded::new(request).into_request()?).unwrap();
    grpc::check_status(
        tokio().block_on(Service(server.worker.clone()).call(request)).unwrap().headers(),
    )
}

#[test]
fn only_loopback_the_cluster_and_allowed_hosts_may_call() {
    let cluster = ClusterSpec::new()
        .job("ps", ["127.0.0.1:0"])
        .job("worker", ["192.0.2.1:2222", "[2001:db8::1]:2222"]);
    let server = Server::builder(cluster, "ps", 0)
        .allow("198.51.100.0/25".parse().unwrap())
        .start()
        .unwrap();
    assert!(server.addresses().iter().all(|address| address.ip() == Ipv4Addr::LOCALHOST));
    let status = |caller| call_from(&server, caller, "GetStatus", &Empty {});
    for caller in
        ["127.0.0.1", "::1", "192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", "198.51.100.127"]
    {
        assert_eq!(status(caller), Ok(()), "{caller}");
    }
    for caller in ["192.0.2.2", "2001:db8::2", "198.51.100.128"] {
        let error = status(caller).unwrap_err();
        assert!(
            error.code() == Code::PermissionDenied
                && error.message().ends_with(&format!("--allow {caller}"))
        );
    }
}

#[test]
fn the_hosts_of_a_sessions_cluster_may_call_while_it_lives() {
    let server = alone().start().unwrap();
    let guest = "192.0.2.9";
    let session = propagation(0, &["127.0.0.1:0".into(), format!("{guest}:2222")]);
    assert_eq!(
        call_from(&server, guest, "CreateWorkerSession", &session).unwrap_err().code(),
        Code::PermissionDenied
    );
    call_from(&server, "127.0.0.1", "CreateWorkerSession", &session).unwrap();
    call_from(
        &server,
        guest,
        "DeleteWorkerSession",
        &DeleteSessionRequest { session: session.session },
    )
    .unwrap();
    assert_eq!(
        call_from(&server, guest, "GetStatus", &Empty {}).unwrap_err().code(),
        Code::PermissionDenied
    );
}

#[test]
fn a_name_stands_for_its_addresses() {
    let gate = Gate::default();
    let tokio = tokio();
    let allowed = [Hosts::of("localhost:2222").unwrap()];
    assert!(tokio.block_on(gate.admits(Ipv4Addr::LOCALHOST.into(), &allowed)));
    assert!(!tokio.block_on(gate.admits([192, 0, 2, 1].into(), &allowed)));
    assert!(!tokio.block_on(gate.admits(Ipv4Addr::LOCALHOST.into(), &[])));
}

#[test]
fn a_wrong_configuration_names_its_fault() {
    for (text, words) in [
        ("{", "not JSON"),
        (r#"{"cluster": {"ps": "a:1"}}"#, "not a list of addresses"),
        (r#"{"task": {"type": "ps", "index": -1}}"#, "-1 is not the index"),
    ] {
        let error = text.parse::<TfConfig>().unwrap_err();
        assert!(
            error.message().starts_with("TF_CONFIG") && error.message().contains(words),
            "{error}"
        );
    }
    let taken = alone().start().unwrap();
    let ps = |address: &str| ClusterSpec::new().job("ps", [address]);
    for (server, words) in [
        (Server::builder(ps("127.0.0.1:0"), "ps", 1), "no task /job:ps/replica:0/task:1"),
        (Server::builder(ps("127.0.0.1"), "ps", 0), "not host:port"),
        (alone().listen(taken.addresses()[0].to_string()), "cannot listen on 127.0.0.1"),
    ] {
        let error = server.start().unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
}

proptest! {
    #[test]
    fn a_network_holds_the_addresses_that_share_its_prefix(network: u32, flipped in 0..32u32, prefix in 0..=32u32) {
        let hosts: Hosts = format!("{}/{prefix}", Ipv4Addr::from_bits(network)).parse().unwrap();
        let caller = IpAddr::V4(Ipv4Addr::from_bits(network ^ (1 << 31 >> flipped)));
        prop_assert_eq!(hosts.contains(caller), flipped >= prefix);
    }

    #[test]
    fn tf_config_gives_tasks_as_a_list_or_by_index(ports in prop::collection::vec(any::<u16>(), 0..5), index: u32) {
        let addresses = Vec::from_iter(ports.iter().map(|port| format!("host:{port}")));
        let by_index = serde_json::Map::from_iter((0..).zip(&addresses).map(|(i, a): (u32, _)| (i.to_string(), a.clone().into())));
        let text = serde_json::json!({"cluster": {"a": addresses, "b": by_index}, "task": {"type": "a", "index": index}});
        let cluster = ClusterSpec::new().job("a", &addresses).job("b", &addresses);
        prop_assert_eq!(text.to_string().parse(), Ok(TfConfig { cluster, job: Some("a".into()), index: Some(index) }));
    }
}
