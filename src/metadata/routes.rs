//! The topics as registration sees them.

use std::ops::Bound;
use std::rc::Rc;

use corestage_shards::runtime;
use smol_str::SmolStr;

use super::{Catalog, Change, MetadataStore};
use crate::model::TopicConfig;
use crate::protocol::body::KvTable;
use crate::registration::TopicSource;

pub(super) struct Topics(pub Rc<MetadataStore>);

impl TopicSource for Topics {
    fn topic_names(&self, after: Option<&str>, count: usize) -> Vec<SmolStr> {
        let (catalog, start) = (
            self.0.catalog(),
            after.map_or(Bound::Unbounded, Bound::Excluded),
        );
        let table = &catalog.topic_table().topic_config_table;
        let rest = table.range::<str, _>((start, Bound::Unbounded));
        rest.take(count).map(|(name, _)| name.clone()).collect()
    }

    fn topic(&self, name: &str) -> Option<TopicConfig> {
        self.0.catalog().topic(name).cloned()
    }

    fn order_topics_received(&self, table: KvTable) {
        if !self.0.router.role.is_master() {
            return;
        }
        let follow = move |catalog: &Catalog| {
            let listed = table.table.keys().filter_map(|name| catalog.topic(name));
            // The list never clears the flag, which an update of the topic may have set.
            let unmarked = listed.filter(|it| !it.order);
            let mark = |topic: &TopicConfig| TopicConfig {
                order: true,
                ..topic.clone()
            };
            unmarked.map(mark).map(Change::PutTopic).collect()
        };
        let store = self.0.clone();
        runtime::spawn_background(async move {
            if let Err(error) = store.change(follow).await {
                tracing::warn!("cannot take up the name server's order topics: {error}");
            }
        });
    }
}
