//! Stopping a group that reads too far behind (`disableConsumeIfConsumerReadSlowly`).

use corestage_shards::Group;

use super::Broker;
use crate::metadata::{Catalog, Change};
use crate::model::SubscriptionGroupConfig;

/// Reports how far behind the log's end a pull of `group` read. If the config says so, a group that
/// is too far behind may no longer consume, until an operator enables it again.
pub fn note_lag(broker: &Broker, group: &Group, behind_bytes: u64) {
    let config = broker.config();
    if !config.disable_consume_if_consumer_read_slowly
        || behind_bytes <= config.consumer_fallbehind_threshold
        || !broker.router.role.is_master()
    {
        return;
    }
    let group = group.clone();
    drop(broker.metadata.store(move |store| async move {
        let disable = move |catalog: &Catalog| {
            let enabled = catalog.group(group.as_str()).filter(|it| it.consume_enable);
            Vec::from_iter(enabled.map(|config| {
                Change::PutGroup(SubscriptionGroupConfig {
                    consume_enable: false,
                    ..config.clone()
                })
            }))
        };
        match store.commit(disable).await.as_deref() {
            Ok([Change::PutGroup(config)]) => tracing::warn!(
                "the group {} is {behind_bytes} bytes of log behind, over consumerFallbehindThreshold, and may no longer consume; move its offsets forward and enable it again",
                config.group_name
            ),
            Ok(_) => {}
            Err(error) => tracing::warn!("cannot stop a group that is too far behind: {error}"),
        }
    }));
}
