//! Writes another member's frames over those that the disk has damaged.
//!
//! A frame is taken only if it is intact and continues the frames before it. It must also be committed, or have the
//! very header that is still on this disk. So it is either what was there, or what has overruled that.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;

use super::{Copies, Replica, StreamError, Wire, fetch};
use crate::checksum::Salt;
use crate::directory::{Directory, SEGMENT, bases, name_at};
use crate::env::{Access, Env};
use crate::error::Result;
use crate::log::frame::Frame;
use crate::log::walk::Walk;
use crate::members::MemberId;
use crate::signal::Semaphore;
use crate::{LogPosition, ShardConfig, ShardError};

const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// The pause doubles up to this while no member has the bytes.
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);
const FETCH_PATIENCE: Duration = Duration::from_secs(10);
/// How often a start asks the others, which may be starting too.
const START_TRIES: usize = 10;

struct Healer<'a> {
    env: &'a Env,
    copies: &'a dyn Copies,
    others: &'a [MemberId],
    /// Held for each write, so that none lands in a log that is being replaced.
    turn: &'a Semaphore,
}

impl Replica {
    /// As [`open`](Self::open), and mends from the `others` the damage that would keep a member from starting.
    pub async fn open_healing(
        env: Env,
        config: ShardConfig,
        copies: &dyn Copies,
        others: &[MemberId],
    ) -> Result<Rc<Self>> {
        let (directory, mut failures) = (Directory(env.disk.clone()), 0);
        let (salt, turn) = (Salt::new(config.store_id, config.id), &Semaphore::new(1));
        let healer = Healer {
            env: &env,
            copies,
            others,
            turn,
        };
        loop {
            let opened = Self::open_for_member(env.clone(), config.clone()).await;
            let Err(error @ ShardError::Corrupt { path, at }) = &opened else {
                return opened;
            };
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let Some(base) = bases(&[name.into_owned()], SEGMENT).pop() else {
                return opened;
            };
            let Some(file) = directory
                .open_if_present(&name_at(base, SEGMENT), Access::Write)
                .await?
            else {
                return opened;
            };
            let (mut walk, damage) = (Walk::new(file, salt, base), base + *at);
            match healer.heal(&mut walk, damage + 1).await? {
                1.. if walk.link.end > damage => tracing::warn!(
                    "{} was damaged at byte {at}, and is healed from another member",
                    path.display()
                ),
                _ if others.is_empty() || failures == START_TRIES => return Err(error.clone()),
                _ => {
                    failures += 1;
                    env.clock.sleep(CHECK_PERIOD).await;
                }
            }
        }
    }

    /// A member also needs its oldest frame in order to start.
    async fn open_for_member(env: Env, config: ShardConfig) -> Result<Rc<Self>> {
        let replica = Self::open(env, config).await?;
        match replica.shard().first_link().await {
            Ok(_) => Ok(replica),
            Err(error) => replica.close().await.and(Err(error)),
        }
    }

    /// Heals each segment in which a reader or the scrub has met damage. It never ends.
    pub(super) async fn keep_healing(
        &self,
        copies: &dyn Copies,
        others: impl Fn() -> Vec<MemberId>,
    ) {
        let mut pause = CHECK_PERIOD;
        loop {
            self.env.clock.sleep(pause).await;
            let (shard, others, mut is_done) = (self.shard(), &others(), true);
            let healer = Healer {
                env: &self.env,
                copies,
                others,
                turn: &self.turn,
            };
            for segment in shard.segments_to_heal() {
                let path = shard.directory().join(name_at(segment.base, SEGMENT));
                let heal = async {
                    let mut walk = shard.walk(segment.base, Access::Write).await?;
                    let bytes = healer.heal(&mut walk, segment.end).await?;
                    Result::<_>::Ok((walk.link.end == segment.end).then_some(bytes))
                };
                match shard.supervisor.unless_ended(heal).await {
                    Ok(Ok(Some(bytes))) => {
                        shard.note_healed(&segment);
                        if bytes > 0 {
                            tracing::warn!(
                                "{} is healed, with {bytes} bytes from another member",
                                path.display()
                            );
                        }
                        continue;
                    }
                    Ok(Ok(None)) => tracing::error!(
                        "no other member has given the bytes that are damaged in {}; trying again",
                        path.display()
                    ),
                    Ok(Err(error @ ShardError::SyncFailed { .. })) => shard.supervisor.fail(error),
                    Ok(Err(error)) => tracing::error!("cannot heal a segment: {error}"),
                    Err(_closed) => {}
                }
                is_done = false;
            }
            pause = if is_done {
                CHECK_PERIOD
            } else {
                (pause * 2).min(RETRY_PAUSE_MAX)
            };
        }
    }
}

impl Healer<'_> {
    /// Takes the walk to `end`, as far as it can. Gives the bytes that it has written.
    async fn heal(&self, walk: &mut Walk, end: LogPosition) -> Result<usize> {
        let (mut written, mut written_at) = (0, None);
        while walk.link.end < end && !walk.has_ended {
            self.env.tasks.yield_if_needed().await;
            if walk.step().await? {
                continue;
            }
            // What was written is read back, and a disk that does not keep it gets no second try.
            let is_new = written_at.replace(walk.link.end) != Some(walk.link.end);
            let Some(bytes) = self.fetch(walk).await.filter(|_| is_new) else {
                break;
            };
            let _turn = self.turn.acquire().await;
            walk.overwrite(&bytes).await?;
            written += bytes.len();
        }
        Ok(written)
    }

    async fn fetch(&self, walk: &Walk) -> Option<Vec<u8>> {
        for &member in self.others {
            let ask = async { sound_frames(walk, &*self.copies.connect(member).await?).await };
            let silence = async {
                self.env.clock.sleep(FETCH_PATIENCE).await;
                Err(StreamError::Silent)
            };
            match or(ask, silence).await {
                Ok(bytes) if !bytes.is_empty() => return Some(bytes),
                Ok(_) => {}
                Err(error) => tracing::debug!("member {member} gives no frames: {error}"),
            }
        }
        None
    }
}

async fn sound_frames(walk: &Walk, wire: &dyn Wire) -> Result<Vec<u8>, StreamError> {
    let (committed, mut bytes) = fetch::frames(wire, walk.link).await?;
    let (mut link, mut count) = (walk.link, 0);
    while let Some(frame) = Frame::verify(walk.salt, link, &bytes[count..])
        && (frame.header.link().end <= committed || walk.has(&frame.header).await?)
    {
        (link, count) = (frame.header.link(), count + frame.bytes.len());
    }
    bytes.truncate(count);
    Ok(bytes)
}
