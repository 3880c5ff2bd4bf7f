//! What is said at the meeting after the handshake. A frame is a word for its kind, one for the
//! length of its body, and the body.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rondel_membership::Member;
use rondel_status::{Code, Status, status};
use rondel_sync::Deadline;
use serde::{Deserialize, Serialize};

use crate::handshake::{Failure, WaitLimit, encode, words};
use crate::sys::{self, Socket};

/// Enough for the table of the largest job.
const MAX_BODY: u64 = 8 << 20;

/// Any other kind is the code of an error.
const WORDS: u64 = 0;
const INVITATION: u64 = u64::MAX;

pub enum Frame {
    /// One rank's part of a round, or all ranks' parts.
    Words(Vec<u8>),
    /// The job is running already.
    Invitation(Invitation),
    /// Why the sender cannot join.
    Failure(Status),
}

/// What a newcomer needs to know of a running job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    /// Tells this run from any other of the same job.
    pub run: u64,
    pub heartbeat_timeout: Duration,
    /// The member to apply to.
    pub sponsor: Member,
    pub members: Vec<Member>,
    /// The address by which other hosts know the one where the newcomer has got this.
    pub meeting_host: IpAddr,
}

impl Frame {
    pub fn to_bytes(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Words(bytes) => (WORDS, bytes.clone()),
            Self::Invitation(invitation) => (
                INVITATION,
                postcard::to_allocvec(invitation).expect("it has no part that can fail"),
            ),
            Self::Failure(status) => (status.code().number() as u64, status.message().into()),
        };
        [encode(&[kind, body.len() as u64]), body].concat()
    }

    pub fn write(&self, socket: &Arc<Socket>, limit: WaitLimit<'_>) -> Result<(), Failure> {
        limit.write(socket, &self.to_bytes(), None)
    }

    /// Writes it as the last word on a connection, if that can be done without waiting.
    pub fn write_last(&self, socket: &Arc<Socket>) {
        // Closing with anything unread would reset the connection and lose the frame.
        while sys::recv(socket, &mut [0; 1024]).is_ok_and(|count| count > 0) {}
        _ = self.write(
            socket,
            WaitLimit { deadline: Deadline::after(Duration::ZERO), check: &|| Ok(()) },
        );
    }

    pub fn read(socket: &Arc<Socket>, limit: WaitLimit<'_>) -> Result<Self, Failure> {
        let mut header = [0; 16];
        limit.read(socket, &mut header)?;
        let [kind, len @ ..=MAX_BODY] = words(&header) else {
            return Err(Failure::Fatal(status!(DataLoss, "it sent more than {MAX_BODY} bytes")));
        };
        let mut body = vec![0; len as usize];
        limit.read(socket, &mut body)?;
        Ok(match kind {
            WORDS => Self::Words(body),
            INVITATION => Self::Invitation(postcard::from_bytes(&body).map_err(|error| {
                Failure::Fatal(status!(DataLoss, "it sent a damaged invitation: {error}"))
            })?),
            code => {
                let code = Code::from_number(code as i32).unwrap_or(Code::Unknown);
                Self::Failure(Status::new(code, String::from_utf8_lossy(&body)))
            }
        })
    }
}
