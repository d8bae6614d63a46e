//! The staging ring: a file mapping that keeps acknowledged frames across kill -9 until they are written.
//!
//! The byte at log position `p` lies at `p` modulo the ring's size. The ring needs no header: frames
//! prove by themselves whether they continue the log.

use super::frame::{Frame, HEADER_BYTES, Header, Link};
use crate::LogPosition;
use crate::checksum::Salt;
use crate::directory::{Directory, RING};
use crate::env::{Access, Mapping};
use crate::error::Result;

pub(crate) struct Ring(pub Box<dyn Mapping>);

impl Ring {
    /// The shard's ring at the size that it has, which need not be the one that is configured now.
    pub async fn open(directory: &Directory) -> Result<Option<Self>> {
        let Some(file) = directory.open_if_present(RING, Access::Read).await? else {
            return Ok(None);
        };
        match file.size().await? {
            0 => Ok(None),
            size => Ok(Some(Self(directory.map(RING, size as usize).await?))),
        }
    }

    /// Shows `visit` the frame that continues `link`, if the ring holds one.
    pub fn visit_next<T>(
        &self,
        salt: Salt,
        link: Link,
        visit: impl FnOnce(&Frame<'_>) -> T,
    ) -> Option<T> {
        let bytes = self.frame_at(salt, link.end)?;
        Frame::verify(salt, link, &bytes).map(|frame| visit(&frame))
    }

    pub fn size(&self) -> usize {
        self.0.bytes().len()
    }

    /// `bytes` must be no larger than the ring.
    pub fn write(&mut self, position: LogPosition, bytes: &[u8]) {
        let offset = self.offset(position);
        let (first, wrapped) = bytes.split_at(bytes.len().min(self.size() - offset));
        self.0.write(offset, first);
        if !wrapped.is_empty() {
            self.0.write(0, wrapped);
        }
    }

    /// The bytes that the header at `position` claims for its frame, if there is an intact header.
    pub fn frame_at(&self, salt: Salt, position: LogPosition) -> Option<Vec<u8>> {
        let header = Header::verify(salt, position, &self.read(position, HEADER_BYTES)?)?;
        self.read(position, header.bytes as usize)
    }

    /// `None` if the ring cannot hold that much.
    fn read(&self, position: LogPosition, bytes: usize) -> Option<Vec<u8>> {
        if bytes > self.size() {
            return None;
        }
        let (wrapped, first) = self.0.bytes().split_at(self.offset(position));
        let first = &first[..bytes.min(first.len())];
        Some([first, &wrapped[..bytes - first.len()]].concat())
    }

    fn offset(&self, position: LogPosition) -> usize {
        (position.0 % self.size() as u64) as usize
    }
}
