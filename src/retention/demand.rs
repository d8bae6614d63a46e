//! Keeps the table of [readers](super::readers) up to date and on disk, and tells the shards what it means.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use corestage_shards::{Demand, Group, Shard, Timestamp, Topic, TopicDemand, TopicKind};

use super::readers::{Readers, Sightings, State};
use super::{Retention, RetentionView};
use crate::config::BrokerConfig;
use crate::durable;
use crate::metadata::{is_reserved_topic, off_executor};
use crate::model::names::{self, BUILTIN_GROUPS};
use crate::model::{ConsumeType, MessageModel};

const FILE: &str = "topicReaders.json";

fn path(directory: &Path) -> PathBuf {
    directory.join(FILE)
}

/// It blocks. Without the file every group with an offset counts as active, so damage loses no message.
pub fn load(directory: &Path) -> Readers {
    let loaded = durable::load(&path(directory), |content| serde_json::from_slice(content));
    let loaded = loaded.inspect_err(|error| {
        let (path, fault) = (error.path.display(), &error.fault);
        tracing::warn!("{path} {fault}; offsets and heartbeats will rebuild it");
    });
    loaded.ok().flatten().unwrap_or_default()
}

impl Retention {
    /// Looks at the offsets and the members, and saves what has changed.
    pub(super) async fn observe_readers(&self) {
        let mut sightings = self.sight_offsets().await;
        let traced = self
            .router
            .ask_all(|it: &Rc<RetentionView>| it.traced.take())
            .await;
        self.sight_members(&mut sightings);
        let config = self.router.config();
        let changed = {
            let (catalog, mut readers) = (self.metadata.catalog(), self.readers.borrow_mut());
            let exists = |topic: &Topic| catalog.topic(topic.as_str()).is_some();
            sightings.retain(|(topic, group), _| exists(topic) && !only_browses(group));
            traced
                .into_iter()
                .flatten()
                .for_each(|topic| readers.needs_no_reader(topic));
            readers.retain_topics(exists);
            readers.observe(sightings, Timestamp::now(), config.file_reserved_time);
            std::mem::take(&mut readers.is_unsaved).then(|| readers.clone())
        };
        let Some(readers) = changed else { return };
        let save = move || {
            let content = serde_json::to_vec(&readers).expect("the keys are strings");
            Ok(durable::save(&path(&config.metadata_dir()), &content)?)
        };
        if let Err(error) = off_executor(save).await {
            self.readers.borrow_mut().is_unsaved = true;
            self.warnings.warn(error.to_string());
        }
    }

    async fn sight_offsets(&self) -> Sightings {
        let add = |sightings: &mut Sightings, key, more: u64| {
            let sum = sightings.entry(key).or_default().progress.get_or_insert(0);
            *sum = sum.wrapping_add(more);
        };
        let sum_up = move |shard: Rc<Shard>| async move {
            let mut sums = Sightings::default();
            let visit = shard.visit_offsets(|group, queue, offset| {
                add(&mut sums, (queue.topic.clone(), group.clone()), offset.0)
            });
            visit.await;
            sums
        };
        let mut sightings = Sightings::default();
        for sums in self.router.call_shards(sum_up).await {
            for (key, sum) in sums {
                add(&mut sightings, key, sum.progress.unwrap_or(0));
            }
            corestage_shards::runtime::yield_if_needed().await;
        }
        sightings
    }

    fn sight_members(&self, sightings: &mut Sightings) {
        let (consumers, catalog) = (self.clients.consumers.borrow(), self.metadata.catalog());
        let state = |model| match model {
            Some(MessageModel::Broadcasting) => State::Broadcasting,
            Some(MessageModel::Clustering) | None => State::Clustering,
        };
        // A pull consumer that picks its own queues names no topic in its heartbeats.
        for ((_, name), seen) in sightings.iter_mut() {
            let group = consumers.group(name.as_str());
            let group = group.filter(|it| it.consume_type == Some(ConsumeType::ConsumeActively));
            let group = group.filter(|it| it.subscriptions().by_topic.is_empty());
            seen.online = group.map(|it| state(it.subscriptions().model));
        }
        // The members of a group that does not exist cannot pull.
        for (name, group) in consumers
            .groups()
            .filter(|it| catalog.group(it.0.as_str()).is_some())
        {
            for topic in group.subscriptions().by_topic.keys() {
                let seen = sightings.entry((topic.clone(), name.clone())).or_default();
                seen.online = Some(state(group.subscriptions().model));
            }
        }
    }

    pub(super) fn demand(&self) -> Demand {
        let (config, now) = (self.router.config(), Timestamp::now());
        let (catalog, readers) = (self.metadata.catalog(), self.readers.borrow());
        let demand = |name: &str| {
            let readers = readers.of(name, now, config.file_reserved_time);
            TopicDemand {
                kind: kind(&config, name, readers.is_some()),
                readers: readers.unwrap_or_default(),
            }
        };
        let names = catalog.topics().map(|topic| topic.topic_name.as_str());
        let listed = names.map(|name| (Topic::new(name), demand(name)));
        Demand(listed.filter(|it| it.1 != TopicDemand::default()).collect())
    }
}

/// mqadmin, dashboards and our own commands look at messages under these groups.
fn only_browses(group: &Group) -> bool {
    let name = group.as_str();
    BUILTIN_GROUPS.contains(&name) || name.starts_with(names::SYSTEM_GROUP_PREFIX)
}

fn kind(config: &BrokerConfig, topic: &str, has_been_read: bool) -> TopicKind {
    if topic.starts_with(names::DLQ_PREFIX) || topic == names::TRANSACTION_CHECK_MAX_TOPIC {
        TopicKind::DeadLetters
    } else if is_reserved_topic(config, topic) || topic == config.msg_trace_topic_name {
        TopicKind::System
    } else if has_been_read || topic.starts_with(names::RETRY_PREFIX) {
        TopicKind::Ordinary
    } else {
        TopicKind::NeverRead
    }
}
