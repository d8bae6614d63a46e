//! A send, in no protocol's terms.

use std::borrow::Cow;
use std::net::SocketAddr;

use bytes::Bytes;
use corestage_shards::{Timestamp, Topic};

/// One message or one batch, as a producer gives it.
pub struct Produce<'a> {
    pub producer_group: Cow<'a, [u8]>,
    pub topic: Topic,
    /// Negative leaves the choice to the broker.
    pub queue_id: i32,
    /// The topic to copy if `topic` has to be created, and the most queues that it should get.
    pub template: Cow<'a, [u8]>,
    pub template_queues: i32,
    pub unit_mode: bool,
    pub flag: i32,
    pub sys_flag: i32,
    pub born_time: Timestamp,
    pub born_host: SocketAddr,
    pub properties: Cow<'a, [u8]>,
    pub body: Bytes,
    pub payload: Payload,
    /// These three are for a consumer that sends a failed message to its retry topic itself.
    pub reconsume_times: i32,
    pub retries_max: Option<i32>,
    /// Whether `reconsume_times` is known to include the try that has just failed.
    pub counts_every_try: bool,
    /// What `body` keeps allocated, if that is more than itself.
    pub memory_bytes: usize,
}

/// What a send's body holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Message,
    /// A [`Batch`](crate::model::Batch), whose messages all get the send's properties too.
    Batch,
}

impl Produce<'_> {
    pub fn into_owned(self) -> Produce<'static> {
        Produce {
            producer_group: self.producer_group.into_owned().into(),
            template: self.template.into_owned().into(),
            properties: self.properties.into_owned().into(),
            ..self
        }
    }
}
