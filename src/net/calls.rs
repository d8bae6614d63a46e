//! The requests that one connection has made: their numbers, their frames and signatures, and who
//! waits for each response. No I/O happens here, so every transport uses it, with its own clock.

use foldhash::HashMap;

use crate::protocol::signature::Credentials;
use crate::protocol::{Encoding, Envelope};

/// `T` is what waits for a response.
#[derive(Debug)]
pub struct Calls<T> {
    pub encoding: Encoding,
    /// Boxed, because every accepted connection has this field and leaves it empty.
    pub credentials: Option<Box<Credentials>>,
    last_opaque: i32,
    pub waiting: HashMap<i32, T>,
}

impl<T> Calls<T> {
    pub fn new(credentials: Option<Credentials>) -> Self {
        Self {
            encoding: Encoding::Json,
            credentials: credentials.map(Box::new),
            last_opaque: 0,
            waiting: HashMap::default(),
        }
    }

    /// Appends a request to `out`, and returns the opaque that its response will carry.
    pub fn frame(
        &mut self,
        one_way: bool,
        write: impl FnOnce(Envelope, &mut Vec<u8>),
        out: &mut Vec<u8>,
    ) -> i32 {
        self.last_opaque = self.last_opaque.wrapping_add(1);
        let envelope = Envelope {
            opaque: self.last_opaque,
            encoding: self.encoding,
            one_way,
        };
        let start = out.len();
        write(envelope, out);
        if let Some(credentials) = &self.credentials {
            credentials.sign_encoded(out, start);
        }
        self.last_opaque
    }
}
