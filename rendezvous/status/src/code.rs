use std::{fmt, io};

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// gRPC's canonical error codes, which are also TensorFlow's. Success is `Ok`, so it has no
        /// code.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $name = $number,)*
        }

        impl Code {
            /// The code with this number on the wire; `None` for 0 (success) and for unknown
            /// numbers.
            pub fn from_number(number: i32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    /// The caller gave up.
    Cancelled = 1,
    /// No other code fits.
    Unknown = 2,
    /// The input is wrong whatever the system's state.
    InvalidArgument = 3,
    /// A wait reached its deadline.
    DeadlineExceeded = 4,
    /// Something that was named does not exist.
    NotFound = 5,
    /// Something to be created exists.
    AlreadyExists = 6,
    /// The caller may not do this.
    PermissionDenied = 7,
    /// Memory, disk or a stated limit ran out.
    ResourceExhausted = 8,
    /// The system is not in the state that the call needs.
    FailedPrecondition = 9,
    /// The work was ended from elsewhere; starting over may succeed.
    Aborted = 10,
    /// A position lies past the end.
    OutOfRange = 11,
    /// The request is valid but not supported.
    Unimplemented = 12,
    /// An invariant broke: a bug.
    Internal = 13,
    /// A peer or a device cannot be reached.
    Unavailable = 14,
    /// Stored or received data is damaged.
    DataLoss = 15,
    /// The peer did not prove who it is.
    Unauthenticated = 16,
}

impl Code {
    /// The code's number on the wire.
    pub fn number(self) -> i32 {
        self as i32
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl From<io::ErrorKind> for Code {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind::*;
        match kind {
            NotFound => Self::NotFound,
            PermissionDenied | ReadOnlyFilesystem => Self::PermissionDenied,
            AlreadyExists | AddrInUse => Self::AlreadyExists,
            InvalidInput | InvalidData | InvalidFilename | IsADirectory | NotADirectory => {
                Self::InvalidArgument
            }
            TimedOut => Self::DeadlineExceeded,
            UnexpectedEof => Self::DataLoss,
            OutOfMemory | StorageFull | QuotaExceeded | FileTooLarge => Self::ResourceExhausted,
            Unsupported => Self::Unimplemented,
            ConnectionRefused | ConnectionReset | ConnectionAborted | NotConnected | BrokenPipe
            | HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable => {
                Self::Unavailable
            }
            _ => Self::Unknown,
        }
    }
}
