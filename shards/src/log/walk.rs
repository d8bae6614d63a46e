//! Checks a segment's frames one read at a time, so that the caller sets the pace and learns where the first bad one begins.

use super::frame::{Frame, HEADER_BYTES, Header, Link};
use crate::LogPosition;
use crate::checksum::Salt;
use crate::directory::{NamedFile, TRANSFER_BYTES, block_start};
use crate::env::BLOCK_BYTES;
use crate::error::Result;

pub(crate) struct Walk {
    pub file: NamedFile,
    pub salt: Salt,
    pub base: LogPosition,
    /// The end of the frames that have been found intact.
    pub link: Link,
    /// The last of them has ended the segment.
    pub has_ended: bool,
}

impl Walk {
    pub fn new(file: NamedFile, salt: Salt, base: LogPosition) -> Self {
        Self {
            file,
            salt,
            base,
            link: Link::unknown(base),
            has_ended: false,
        }
    }

    /// Goes on by about one read. False if the next frame is damaged or cannot be read, twice.
    pub async fn step(&mut self) -> Result<bool> {
        let start = self.link.end;
        // A bad sector fails the whole read, so the second try reads no further than the next frame.
        for count in [TRANSFER_BYTES, HEADER_BYTES] {
            let mut bytes = self.read(start, count).await?;
            if let Some(large) = Header::verify(self.salt, start, &bytes)
                && large.bytes as usize > bytes.len()
            {
                bytes = self.read(start, large.bytes as usize).await?;
            }
            while let Some(rest) = bytes.get((self.link.end - start) as usize..)
                && let Some(frame) = Frame::verify(self.salt, self.link, rest)
            {
                (self.link, self.has_ended) = (frame.header.link(), frame.ends_segment());
            }
            if self.link.end > start {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the file has this very header.
    pub async fn has(&self, header: &Header) -> Result<bool> {
        Ok(self.read(header.position, HEADER_BYTES).await? == header.encode())
    }

    /// Short where the file ends, and empty if a sector in the range is bad.
    pub async fn read(&self, from: LogPosition, count: usize) -> Result<Vec<u8>> {
        let start = block_start(from - self.base);
        let skipped = (from - self.base - start) as usize;
        let blocks = (skipped + count).next_multiple_of(BLOCK_BYTES);
        let read = match self.file.read_at(start, blocks).await {
            Err(error) if error.is_unreadable() => return Ok(Vec::new()),
            read => read?,
        };
        let wanted = read.get(skipped..read.len().min(skipped + count));
        Ok(wanted.unwrap_or_default().to_vec())
    }

    /// Writes `bytes` behind the intact frames and syncs them. The rest of their first and last blocks stays as it is.
    pub async fn overwrite(&self, bytes: &[u8]) -> Result<()> {
        let (start, end) = (
            self.link.end - self.base,
            self.link.end + bytes.len() as u64,
        );
        let mut before = Vec::new();
        if start > block_start(start) {
            before.extend_from_slice(
                &self
                    .file
                    .read_confirmed(block_start(start), BLOCK_BYTES)
                    .await?,
            );
            before.resize((start - block_start(start)) as usize, 0);
        }
        let rest = (end - self.base).next_multiple_of(BLOCK_BYTES as u64) - (end - self.base);
        let blocks = [&before, bytes, &self.read(end, rest as usize).await?].concat();
        self.file.write_all(block_start(start), &blocks).await?;
        self.file.sync().await
    }
}
