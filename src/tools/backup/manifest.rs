//! What a backup consists of.

use std::collections::BTreeMap;
use std::fmt;

use corestage_shards::backup::{FrameId, SMALL_FILES};
use corestage_shards::store::{self, FORMAT_VERSION};
use corestage_shards::{LogPosition, SHARDS_MAX, Timestamp};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::objects::OBJECTS;
use super::{Error, Result, Target};

const MANIFESTS: &str = "corestage-backups";
const VERSION: u32 = 1;
/// A manifest takes about 400 bytes for each segment.
const BYTES_MAX: u64 = 256 << 20;
/// Positions have 56 bits.
const POSITION_END: u64 = 1 << 56;

/// XXH3-128.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Hash(pub u128);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub name: String,
    pub bytes: u64,
    pub hash: Hash,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    version: u32,
    pub broker_name: String,
    pub store: store::Manifest,
    /// It has all that was acknowledged before `began`, and nothing from after `ended`.
    pub began: Timestamp,
    pub ended: Timestamp,
    /// By their names in `config/`.
    pub metadata: BTreeMap<String, Object>,
    pub shards: Vec<Shard>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Shard {
    pub files: BTreeMap<String, Object>,
    /// At least one, in order and without a hole.
    pub segments: Vec<Segment>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Segment {
    pub base: LogPosition,
    pub first: Option<FrameId>,
    pub last: Option<FrameId>,
    /// One for a sealed segment. The others have grown by some in each backup.
    pub parts: Vec<Object>,
    pub index: Option<Object>,
}

/// A manifest in a target.
pub struct Backup {
    /// The time of its beginning, so ids sort by age.
    pub id: String,
    name: String,
    bytes: u64,
    hash: Hash,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub id: String,
    pub broker_name: String,
    pub began: Timestamp,
    pub shards: usize,
    pub bytes: u64,
}

impl Manifest {
    pub(super) fn new(
        broker_name: String,
        store: store::Manifest,
        began: Timestamp,
        metadata: BTreeMap<String, Object>,
        shards: Vec<Shard>,
    ) -> Self {
        Self {
            version: VERSION,
            broker_name,
            store,
            began,
            ended: Timestamp::now(),
            metadata,
            shards,
        }
    }

    /// `place` is for the error.
    pub fn parse(json: &[u8], place: String) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match (
            serde_json::from_slice::<Self>(json),
            serde_json::from_slice(json),
        ) {
            (_, Ok(Versioned { version })) if version > VERSION => Err(Error::Newer(place)),
            (Ok(it), _) if it.store.format_version > FORMAT_VERSION => Err(Error::Newer(place)),
            (Ok(it), _) if it.is_sound() => Ok(it),
            _ => Err(Error::Damaged(place)),
        }
    }

    /// No name may lead out of the target or of the store.
    fn is_sound(&self) -> bool {
        let is_object = |it: &Object| {
            let rest = it
                .name
                .strip_prefix(OBJECTS)
                .and_then(|it| it.strip_prefix('/'));
            rest.is_some_and(|it| it.split('/').all(is_plain_name)) && it.bytes < POSITION_END
        };
        let is_shard = |it: &Shard| {
            it.files
                .keys()
                .all(|name| SMALL_FILES.contains(&name.as_str()))
                && it
                    .segments
                    .windows(2)
                    .all(|pair| pair[0].end() == pair[1].base && pair[0].base < pair[1].base)
                && it
                    .segments
                    .last()
                    .is_some_and(|last| last.end().0 < POSITION_END)
        };
        self.shards.len() == self.store.shard_count
            && (1..=SHARDS_MAX).contains(&self.shards.len())
            && self.metadata.keys().all(|it| is_plain_name(it))
            && self.objects().all(is_object)
            && self.shards.iter().all(is_shard)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.metadata
            .values()
            .chain(self.shards.iter().flat_map(Shard::objects))
    }

    pub fn summary(&self, id: &str) -> Summary {
        Summary {
            id: id.to_owned(),
            broker_name: self.broker_name.clone(),
            began: self.began,
            shards: self.shards.len(),
            bytes: self
                .objects()
                .map(|it| it.bytes)
                .fold(0, u64::saturating_add),
        }
    }

    /// Gives its id.
    pub(super) fn publish(&self, target: &Target) -> Result<String> {
        let json = serde_json::to_vec(self).expect("a manifest is plain data");
        let began = jiff::Timestamp::from_millisecond(self.began.0).unwrap_or_default();
        let id = began.strftime("%Y%m%dT%H%M%S%.3fZ").to_string();
        let name = format!("{MANIFESTS}/{id}-{}.json", Hash::of(&json));
        target.put(&name, &json).map(|()| id)
    }
}

pub(super) fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    name.bytes().all(is_plain) && name.bytes().next().is_some_and(|it| it != b'.')
}

impl Shard {
    pub(super) fn objects(&self) -> impl Iterator<Item = &Object> {
        let logs = self
            .segments
            .iter()
            .flat_map(|it| it.parts.iter().chain(&it.index));
        self.files.values().chain(logs)
    }

    pub(super) fn end(&self) -> LogPosition {
        self.segments.last().map(Segment::end).unwrap_or_default()
    }
}

impl Segment {
    pub(super) fn end(&self) -> LogPosition {
        self.parts.iter().fold(self.base, |end, it| end + it.bytes)
    }
}

impl Backup {
    /// The oldest first.
    pub fn all(target: &Target) -> Result<Vec<Self>> {
        let mut backups = Vec::from_iter(target.list(MANIFESTS)?.into_iter().filter_map(|it| {
            let stem = it
                .name
                .strip_prefix(MANIFESTS)?
                .strip_prefix('/')?
                .strip_suffix(".json")?;
            let (id, hash) = stem.rsplit_once('-')?;
            Some(Self {
                id: id.to_owned(),
                hash: hash.to_owned().try_into().ok()?,
                bytes: it.bytes,
                name: it.name,
            })
        }));
        backups.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(backups)
    }

    /// The same, but a target without any is an error.
    pub fn some(target: &Target) -> Result<Vec<Self>> {
        let backups = Some(Self::all(target)?).filter(|it| !it.is_empty());
        backups.ok_or_else(|| Error::Empty(target.to_string()))
    }

    pub fn find(target: &Target, id: &str) -> Result<Self> {
        let found = Self::some(target)?.into_iter().rfind(|it| it.id == id);
        found.ok_or_else(|| Error::NoSuchBackup {
            target: target.to_string(),
            id: id.to_owned(),
        })
    }

    pub fn load(&self, target: &Target) -> Result<Manifest> {
        let (place, mut json) = (target.place_of(&self.name), Vec::new());
        if self.bytes <= BYTES_MAX {
            target.read(&self.name, self.bytes, |part| {
                json.extend_from_slice(part);
                Ok(())
            })?;
        }
        match Hash::of(&json) == self.hash {
            true => Manifest::parse(&json, place),
            false => Err(Error::Damaged(place)),
        }
    }

    pub(super) fn delete(&self, target: &Target) -> Result<()> {
        target.delete(&self.name)
    }
}

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(xxh3_128(bytes))
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        hash.to_string()
    }
}

impl TryFrom<String> for Hash {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}
