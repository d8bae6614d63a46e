//! One replica asks another for a part of its log, on a connection of its own.

use std::convert::Infallible;

use serde::{Deserialize, Serialize};

use super::stream::encode;
use super::{Replica, StreamError, Wire};
use crate::env::Io;
use crate::log::frame::Link;
use crate::members::MemberId;
use crate::shard::Patch;
use crate::{LogPosition, Shard};

/// The other members' copies of a shard.
pub trait Copies {
    /// A new connection, whose other end that copy [serves](Replica::serve_fetches).
    fn connect(&self, to: MemberId) -> Io<'_, Box<dyn Wire>>;
}

#[derive(Serialize, Deserialize)]
enum Fetch {
    /// The answer is how far the log is committed, followed by the frames that continue the link, or by none.
    Frames(Link),
    Patch(Link),
}

/// Whole frames that have not been checked, and how far their sender knows its log to be committed.
pub(super) async fn frames(
    wire: &dyn Wire,
    after: Link,
) -> Result<(LogPosition, Vec<u8>), StreamError> {
    wire.send(encode(&Fetch::Frames(after))).await?;
    let answer = wire.receive().await?;
    let (committed, bytes) =
        postcard::take_from_bytes(&answer).map_err(|_| StreamError::Malformed)?;
    Ok((committed, bytes.to_vec()))
}

impl Replica {
    /// Answers another replica until the connection ends.
    pub async fn serve_fetches(&self, wire: &dyn Wire) -> Result<Infallible, StreamError> {
        loop {
            let (fetch, shard) = (self.receive(wire).await?, self.shard());
            match fetch {
                Fetch::Frames(after) => {
                    let frames = match is_continued(&shard, after) {
                        true => {
                            shard
                                .read_frames(after.end, shard.log.synced(), usize::MAX)
                                .await?
                        }
                        false => None,
                    };
                    let frames = frames.unwrap_or_default().bytes;
                    wire.send([encode(&shard.log.safe()), frames].concat())
                        .await?;
                }
                Fetch::Patch(after) if shard.has_frame(after.sequence, after.term) => {
                    self.send_patch(&shard, after.end, wire).await?;
                }
                Fetch::Patch(_) => return Err(StreamError::Overtaken),
            }
        }
    }

    pub(super) async fn fetch_patch(&self, wire: &dyn Wire) -> Result<Patch, StreamError> {
        wire.send(encode(&Fetch::Patch(self.shard().log.link())))
            .await?;
        self.receive_patch(wire).await
    }
}

/// Whether a frame of this log begins there. Reading anywhere else would look like damage.
fn is_continued(shard: &Shard, link: Link) -> bool {
    match link.sequence.0 {
        0 => shard.begins_segment(link.end),
        _ => shard.has_frame(link.sequence, link.term),
    }
}
