//! The sockets on which a task serves.

use std::net::{TcpListener, ToSocketAddrs};

use rondel_status::{Result, ensure};
use tonic::transport::server::TcpIncoming;

use crate::peers::{FRAME, KEEPALIVE, WINDOW};
use crate::service::Service;

/// Binds each address of a host, such as both of `localhost`, apart from those that this machine
/// lacks.
pub fn bind(address: &str) -> Result<Vec<TcpListener>> {
    let mut addresses = Vec::from_iter(address.to_socket_addrs()?);
    addresses.sort();
    addresses.dedup();
    let mut listeners = Vec::new();
    for address in addresses {
        match TcpListener::bind(address) {
            Ok(listener) => listeners.push(listener),
            Err(error)
                if matches!(
                    error.kind(),
                    std::io::ErrorKind::AddrInUse | std::io::ErrorKind::PermissionDenied
                ) =>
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
    listeners.iter().for_each(tune_loopback);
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

#[cfg(all(test, target_os = "linux", not(rondel_loom)))]
mod tests {
    #[test]
    fn connections_over_loopback_are_not_paced() {
        let listener = super::bind("127.0.0.1:0").unwrap().remove(0);
        let _caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let name = socket2::SockRef::from(&listener.accept().unwrap().0).tcp_congestion().unwrap();
        assert!(name.starts_with(b"reno"), "{}", name.escape_ascii());
    }
}
