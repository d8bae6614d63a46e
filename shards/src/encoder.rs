//! Builds the content of a [wrapped](Salt::wrap) file that is too large to be encoded, copied or hashed in one step.

use std::collections::VecDeque;

use serde::Serialize;

use crate::checksum::Salt;
use crate::env::Tasks;

const PIECE_BYTES: usize = 16 << 10;

pub(crate) struct Encoder<'a> {
    tasks: &'a dyn Tasks,
    pieces: VecDeque<Vec<u8>>,
    last: Vec<u8>,
}

pub(crate) fn encode(value: &impl Serialize, before: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, before).expect("a shard's state is plain data")
}

impl<'a> Encoder<'a> {
    pub fn new(tasks: &'a dyn Tasks) -> Self {
        Self {
            tasks,
            pieces: VecDeque::new(),
            last: Vec::new(),
        }
    }

    pub fn put(&mut self, value: &impl Serialize) {
        self.last = encode(value, std::mem::take(&mut self.last));
    }

    pub fn put_encoded(&mut self, bytes: &[u8]) {
        self.last.extend_from_slice(bytes);
    }

    /// Puts `value` before all else, such as the length of a list that is known only at its end.
    pub fn put_first(&mut self, value: &impl Serialize) {
        self.pieces.push_front(encode(value, Vec::new()));
    }

    /// Call this between values. Other tasks may run before it returns.
    pub async fn pause(&mut self) {
        if self.last.len() >= PIECE_BYTES {
            let next = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 8);
            self.pieces
                .push_back(std::mem::replace(&mut self.last, next));
            self.tasks.yield_if_needed().await;
        }
    }

    pub async fn wrap(mut self, salt: Salt) -> Vec<u8> {
        self.pieces.push_back(self.last);
        let mut wrapper = salt.wrapper(self.pieces.iter().map(Vec::len).sum());
        for piece in self.pieces {
            wrapper.add(&piece);
            if piece.len() >= PIECE_BYTES {
                self.tasks.yield_if_needed().await;
            }
        }
        wrapper.finish()
    }
}
