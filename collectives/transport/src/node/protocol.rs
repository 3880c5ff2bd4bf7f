//! The messages of control links.

/// The channel of control links.
pub const CONTROL: u64 = 0;

/// The first word of a head. Each comment gives the other two words, and the body.
pub mod kind {
    /// Group, the code in the low byte and the calls spared above it; the fault or 0, then the
    /// message.
    pub const ABORT: u64 = 1;
    /// Group.
    pub const LEAVE: u64 = 2;
    /// Nothing.
    pub const GOODBYE: u64 = 3;
    /// Group, query.
    pub const WHERE: u64 = 4;
    /// Query, calls entered; the member waited on.
    pub const HERE: u64 = 5;
    /// Transfer, length; the key. The data waits for `ACCEPT`.
    pub const OFFER: u64 = 6;
    /// As `OFFER`, but the data follows at once.
    pub const PUSH: u64 = 7;
    /// Transfer.
    pub const ACCEPT: u64 = 8;
    /// Transfer; the next piece.
    pub const DATA: u64 = 9;
    /// Bytes that may be pushed again.
    pub const CREDIT: u64 = 10;
    /// A prefix of keys whose transfers the sender takes back.
    pub const WITHDRAW: u64 = 11;
    /// Group, the bytes of the message that follow this piece; the piece.
    pub const BULK: u64 = 12;
    /// As `BULK`, on the other lane.
    pub const URGENT: u64 = 13;
    /// Nothing.
    pub const HEARTBEAT: u64 = 14;
}

/// Keys start with their group's id.
pub fn prefix(group: u64) -> [u8; 8] {
    group.to_le_bytes()
}
