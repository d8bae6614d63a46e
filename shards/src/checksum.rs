//! The checksum of everything that a shard writes.

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::ShardId;
use crate::store::StoreId;

/// Seeds checksums with the store, the shard and the place. Bytes that are valid anywhere else are
/// invalid here, and a client, who never sees the store id, cannot write a body that passes for an entry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Salt(u64);

impl Salt {
    pub fn new(store: StoreId, shard: ShardId) -> Self {
        Self(store.0).with(&[shard.0])
    }

    /// The salt for what lies at `place`: a log position or a page number.
    pub fn at(self, place: u64) -> Self {
        Self(xxh3_64_with_seed(&place.to_be_bytes(), self.0))
    }

    /// Folds `bytes` in, for a checksum over several pieces.
    pub fn with(self, bytes: &[u8]) -> Self {
        Self(xxh3_64_with_seed(bytes, self.0))
    }

    pub fn checksum(self, bytes: &[u8]) -> u32 {
        self.with(bytes).0 as u32
    }

    /// `payload` behind its length and checksum, so that padding may follow it.
    pub fn wrap(self, payload: &[u8]) -> Vec<u8> {
        [
            &(payload.len() as u32).to_be_bytes(),
            &self.checksum(payload).to_be_bytes(),
            payload,
        ]
        .concat()
    }

    /// Does what [`wrap`](Self::wrap) does, for a payload of `bytes` that comes in pieces.
    pub fn wrapper(self, bytes: usize) -> Wrapper {
        let mut content = Vec::with_capacity(8 + bytes);
        content.extend((bytes as u32).to_be_bytes());
        content.extend([0; 4]);
        let hash = Box::new(Xxh3::with_seed(self.0));
        Wrapper { content, hash }
    }

    /// The payload that [`wrap`](Self::wrap) put at the start of `bytes`, if it is intact.
    pub fn unwrap(self, bytes: &[u8]) -> Option<&[u8]> {
        let mut input = crate::cursor::Cursor(bytes);
        let (size, checksum) = (input.u32()?, input.u32()?);
        input
            .bytes(size as usize)
            .filter(|payload| self.checksum(payload) == checksum)
    }
}

pub(crate) struct Wrapper {
    content: Vec<u8>,
    hash: Box<Xxh3>,
}

impl Wrapper {
    pub fn add(&mut self, piece: &[u8]) {
        self.hash.update(piece);
        self.content.extend_from_slice(piece);
    }

    pub fn finish(mut self) -> Vec<u8> {
        let checksum = self.hash.digest() as u32;
        self.content[4..8].copy_from_slice(&checksum.to_be_bytes());
        self.content
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_wrapped_alike_whole_and_in_pieces() {
        for bytes in [0, 5, 240, 241, 70_000] {
            let (salt, payload) = (Salt(7), Vec::from_iter((0..bytes).map(|it| it as u8)));
            let mut wrapper = salt.wrapper(bytes);
            payload.chunks(100).for_each(|piece| wrapper.add(piece));
            assert_eq!(wrapper.finish(), salt.wrap(&payload));
        }
    }
}
