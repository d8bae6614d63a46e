//! What a producer keeps in order to recall a timer message.
//!
//! It is URL-safe base64 of `v1 TOPIC BROKER DUE KEY POSITION`. The Java client reads the broker's name from it, and
//! ignores the last word, which Apache RocketMQ's handles lack.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use corestage_shards::{PhysicalOffset, Timestamp, Topic};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecallHandle {
    pub topic: Topic,
    pub broker_name: String,
    pub due: Timestamp,
    /// It has no space.
    pub unique_key: String,
    pub origin: Option<PhysicalOffset>,
}

impl RecallHandle {
    pub fn parse(text: &str) -> Option<Self> {
        let text = String::from_utf8(URL_SAFE.decode(text).ok()?).ok()?;
        let mut words = text.strip_prefix("v1 ")?.split(' ');
        Some(Self {
            topic: Topic::new(words.next()?),
            broker_name: words.next()?.to_owned(),
            due: Timestamp(words.next()?.parse().ok()?),
            unique_key: words.next()?.to_owned(),
            origin: words
                .next()
                .and_then(|it| it.parse().ok())
                .map(PhysicalOffset),
        })
    }
}

impl fmt::Display for RecallHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            topic,
            broker_name,
            due,
            unique_key,
            origin,
        } = self;
        let origin = origin.map_or(String::new(), |it| format!(" {it}"));
        let text = format!("v1 {topic} {broker_name} {due} {unique_key}{origin}");
        f.write_str(&URL_SAFE.encode(text))
    }
}
