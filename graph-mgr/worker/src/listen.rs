//! The sockets on which a task serves.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use rondel_status::{Result, ensure};
use rondel_sync::Deadline;
use tonic::transport::server::TcpIncoming;

use crate::peers::{FRAME, KEEPALIVE, WINDOW};
use crate::service::Service;

/// How long a task waits for its own name to appear in the DNS, and how often it asks.
const NAME_TIMEOUT: Duration = Duration::from_secs(300);
const NAME_RETRY: Duration = Duration::from_millis(500);

/// Where Debian and its heirs map the machine's own name, although other hosts know it by another
/// address.
const OWN_NAME: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1));

pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    Ok(look_up(address)?)
}

/// Where to listen so that the other tasks reach this one at its `address` in the cluster.
pub fn own_addresses(address: &str) -> Result<Vec<SocketAddr>> {
    let found = retry(|| look_up(address), NAME_TIMEOUT.into(), NAME_RETRY)?;
    Ok(reachable(address, found))
}

fn look_up(address: &str) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::from_iter(address.to_socket_addrs()?);
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

fn retry<T>(
    mut look_up: impl FnMut() -> io::Result<T>,
    deadline: Deadline,
    pause: Duration,
) -> io::Result<T> {
    let mut outcome = look_up();
    let may_pass = |error: &io::Error| error.kind() != ErrorKind::InvalidInput;
    if let Err(error) = &outcome
        && may_pass(error)
    {
        tracing::warn!(%error, "waiting for this task's own name to resolve");
    }
    while outcome.as_ref().is_err_and(may_pass) && !deadline.has_passed() {
        std::thread::sleep(pause);
        outcome = look_up();
    }
    outcome
}

/// If a name maps to [`OWN_NAME`], nothing says on which interface its callers come, so the task
/// listens on all. It still admits only the hosts that it knows.
fn reachable(address: &str, found: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let is_name = address.parse::<SocketAddr>().is_err();
    match found.iter().find(|found| is_name && found.ip() == OWN_NAME) {
        Some(own) => vec![(Ipv4Addr::UNSPECIFIED, own.port()).into()],
        None => found,
    }
}

/// Binds each address of a host, such as both of `localhost`, apart from those that this machine
/// lacks.
pub fn bind(addresses: Vec<SocketAddr>) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for address in addresses {
        match TcpListener::bind(address) {
            Ok(listener) => listeners.push(listener),
            Err(error)
                if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) =>
            {
                return Err(error.into());
            }
            Err(error) => tracing::debug!(%address, %error, "cannot listen"),
        }
    }
    ensure!(
        !listeners.is_empty(),
        InvalidArgument,
        "it is not an address of this machine; give one with --listen"
    );
    #[cfg(target_os = "linux")]
    for listener in &listeners {
        // Its connections inherit both.
        socket2::SockRef::from(listener).set_tcp_user_timeout(Some(crate::peers::SILENCE))?;
        tune_loopback(listener);
    }
    Ok(listeners)
}

/// Nothing is congested on loopback, where a default of BBR still paces the sender. Reno does not,
/// and every user may choose it. A small buffer keeps bytes in the cache until they are read. Tuned
/// on `cargo xtask worker --bench`.
#[cfg(target_os = "linux")]
fn tune_loopback(listener: &TcpListener) {
    const SEND_BUFFER: usize = 256 << 10;
    let socket = socket2::SockRef::from(listener);
    if listener.local_addr().is_ok_and(|address| address.ip().is_loopback())
        && let Err(error) =
            socket.set_send_buffer_size(SEND_BUFFER).and(socket.set_tcp_congestion(b"reno"))
    {
        tracing::debug!(%error, "keeping the system's settings for loopback");
    }
}

pub async fn serve(listener: tokio::net::TcpListener, service: Service) {
    let connections = TcpIncoming::from(listener)
        .with_nodelay(Some(true))
        .with_keepalive(Some(KEEPALIVE))
        .with_keepalive_interval(Some(KEEPALIVE))
        .with_keepalive_retries(Some(3));
    let server = tonic::transport::Server::builder()
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_frame_size(FRAME)
        // A master cancels all of a step's calls at once, which HTTP/2's default takes for an
        // attack.
        .http2_max_pending_accept_reset_streams(Some(1 << 16));
    if let Err(error) = server.serve_with_incoming(service, connections).await {
        tracing::error!(%error, "stopped listening");
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn connections_are_not_paced_over_loopback_and_end_after_a_minute_of_silence() {
        let listener = bind(resolve("127.0.0.1:0").unwrap()).unwrap().remove(0);
        let _caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (connection, _) = listener.accept().unwrap();
        let socket = socket2::SockRef::from(&connection);
        let name = socket.tcp_congestion().unwrap();
        assert!(name.starts_with(b"reno"), "{}", name.escape_ascii());
        assert_eq!(socket.tcp_user_timeout().unwrap(), Some(Duration::from_secs(60)));
    }

    #[test]
    fn a_name_is_tried_until_it_resolves_but_a_malformed_one_only_once() {
        let attempts = |kind: ErrorKind, deadline: Deadline| {
            let mut count = 0;
            let look_up = || {
                count += 1;
                if count < 3 { Err(kind.into()) } else { Ok(()) }
            };
            let resolved = retry(look_up, deadline, Duration::ZERO).is_ok();
            (count, resolved)
        };
        assert_eq!(attempts(ErrorKind::Other, Deadline::NEVER), (3, true));
        assert_eq!(attempts(ErrorKind::Other, Duration::ZERO.into()), (1, false));
        assert_eq!(attempts(ErrorKind::InvalidInput, Deadline::NEVER), (1, false));
    }

    #[test]
    fn a_name_that_maps_to_the_machine_itself_is_served_on_every_interface() {
        let found = || vec![SocketAddr::new(OWN_NAME, 2222)];
        assert_eq!(reachable("node-1:2222", found()), ["0.0.0.0:2222".parse().unwrap()]);
        assert_eq!(reachable("127.0.1.1:2222", found()), found());
    }
}
