//! The topics as registration sees them.

use std::rc::Rc;

use corestage_shards::runtime;
use smol_str::SmolStr;

use super::{Catalog, Change, MetadataStore};
use crate::model::TopicConfig;
use crate::protocol::body::KvTable;
use crate::registration::TopicSource;

pub(super) struct Topics(pub Rc<MetadataStore>);

impl TopicSource for Topics {
    fn topic_names(&self) -> Vec<SmolStr> {
        let catalog = self.0.catalog();
        let names = catalog.topics().map(|topic| topic.topic_name.clone());
        names.collect()
    }

    fn topic(&self, name: &str) -> Option<TopicConfig> {
        self.0.catalog().topic(name).cloned()
    }

    fn order_topics_received(&self, table: KvTable) {
        if !self.0.router.role.is_master() {
            return;
        }
        let follow = move |catalog: &Catalog| {
            let is_listed = |topic: &TopicConfig| table.table.contains_key(&*topic.topic_name);
            // The list never clears the flag, which an update of the topic may have set.
            let unmarked = catalog.topics().filter(|it| !it.order && is_listed(it));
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
