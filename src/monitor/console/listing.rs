//! Pages of the catalog's names. The catalog is held only for a short run of names at a time.

use std::collections::BTreeMap;
use std::ops::Bound;

use corestage_shards::runtime;
use smol_str::SmolStr;

use super::Query;
use crate::broker::Broker;
use crate::metadata::{Catalog, MetadataStore};

pub(super) const PAGE_ROWS: usize = 50;
const NAMES_PER_TURN: usize = 1024;

pub(super) struct Listing<V> {
    pub rows: Vec<(SmolStr, V)>,
    /// What to pass as `after` for the next page, if there is one.
    pub next: Option<SmolStr>,
}

/// The entries that follow the query's `after`, hold its `filter` in any case, and are `wanted`.
pub(super) async fn page<V: Clone>(
    broker: &Broker,
    query: Query<'_>,
    table: fn(&Catalog) -> &BTreeMap<SmolStr, V>,
    wanted: impl Fn(&str) -> bool,
) -> Listing<V> {
    let filter = query
        .text("filter")
        .unwrap_or_default()
        .to_ascii_lowercase();
    let mut after = SmolStr::new(query.text("after").unwrap_or_default());
    let mut rows = Vec::new();
    loop {
        {
            let metadata = broker.router.service::<MetadataStore>();
            let catalog = metadata.catalog();
            let start = after.clone();
            let rest = (Bound::Excluded(start.as_str()), Bound::Unbounded);
            for (name, value) in table(&catalog).range::<str, _>(rest).take(NAMES_PER_TURN) {
                if wanted(name) && name.to_ascii_lowercase().contains(&filter) {
                    if rows.len() == PAGE_ROWS {
                        let next = Some(after);
                        return Listing { rows, next };
                    }
                    rows.push((name.clone(), value.clone()));
                }
                after = name.clone();
            }
            if after == start {
                return Listing { rows, next: None };
            }
        }
        runtime::yield_now().await;
    }
}
