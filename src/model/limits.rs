//! The bounds of the tables of topics, groups and members. Only growth is refused: what a store already holds is loaded.

/// The largest frame that Java peers accept, length field included.
pub const FRAME_BYTES_MAX: usize = 16 << 20;
/// What a frame has left after the header of a bare success.
pub const ANSWER_BYTES_MAX: usize = FRAME_BYTES_MAX - 1024;
/// The most bytes of records in one answer: 16 MiB, which clients accept, less room for a header.
pub const RECORDS_BYTES_MAX: usize = (16 << 20) - (64 << 10);

/// Retry and dead-letter topics count too.
pub const TOPICS_MAX: usize = 250_000;
/// Of one topic. Clients keep an object for each queue in a route.
pub const TOPIC_QUEUES_MAX: u32 = 65_536;
/// Of all topics. It leaves every topic that [`TOPICS_MAX`] allows its usual 16 queues.
pub const QUEUES_MAX: u64 = 4_000_000;
/// Consumer groups with a config.
pub const GROUPS_MAX: usize = 100_000;
/// One group's settings as JSON. Its retry policy and its list of subscriptions can have any length.
pub const GROUP_SETTINGS_BYTES_MAX: usize = 4096;
/// Requests that wait for the metadata journal.
pub const WAITING_CHANGES_MAX: usize = 100_000;

/// Pairs of a connection and a group, counted apart for consumers and for producers.
pub const MEMBERS_MAX: usize = 500_000;
/// Of one consumer group. Each is told whenever another joins or leaves.
pub const GROUP_MEMBERS_MAX: usize = 10_000;
/// Groups that one connection is in, counted apart for consumers and for producers.
pub const CONNECTION_GROUPS_MAX: usize = 10_000;
/// Topics that one consumer group subscribes to.
pub const GROUP_SUBSCRIPTIONS_MAX: usize = 10_000;
/// The memory that the subscriptions of all members take, roughly.
pub const SUBSCRIPTION_BYTES_MAX: usize = 256 << 20;
/// Real ones are an address, an instance name and perhaps a unit: under 100 bytes.
pub const CLIENT_ID_BYTES_MAX: usize = 1024;
/// Queues in one request to lock or unlock.
pub const LOCK_QUEUES_MAX: usize = TOPIC_QUEUES_MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("a broker holds at most {TOPICS_MAX} topics; delete unused ones or add a broker")]
    Topics,
    #[error("a topic has at most {TOPIC_QUEUES_MAX} queues on one broker")]
    TopicQueues,
    #[error("a broker holds at most {QUEUES_MAX} queues; delete unused topics or add a broker")]
    Queues,
    #[error("a broker holds at most {GROUPS_MAX} consumer groups; delete unused ones")]
    Groups,
    #[error("a consumer group's settings take at most {GROUP_SETTINGS_BYTES_MAX} bytes as JSON")]
    GroupSettings,
    #[error("{WAITING_CHANGES_MAX} changes to topics and groups already wait for the disk")]
    WaitingChanges,
    #[error("a broker has at most {MEMBERS_MAX} consumers, and as many producers")]
    Members,
    #[error("a consumer group has at most {GROUP_MEMBERS_MAX} members")]
    GroupMembers,
    #[error("one connection is in at most {CONNECTION_GROUPS_MAX} groups")]
    ConnectionGroups,
    #[error("a consumer group subscribes to at most {GROUP_SUBSCRIPTIONS_MAX} topics")]
    GroupSubscriptions,
    #[error("all subscriptions together take at most {SUBSCRIPTION_BYTES_MAX} bytes")]
    SubscriptionBytes,
    #[error("a client id has 1 to {CLIENT_ID_BYTES_MAX} bytes")]
    ClientId,
    #[error("one request locks or unlocks at most {LOCK_QUEUES_MAX} queues")]
    LockQueues,
}

impl Limit {
    /// Fails with this limit unless `holds`.
    pub fn check(self, holds: bool) -> Result<(), Self> {
        holds.then_some(()).ok_or(self)
    }
}

pub fn check_client_id(id: &str) -> Result<(), Limit> {
    Limit::ClientId.check((1..=CLIENT_ID_BYTES_MAX).contains(&id.len()))
}
