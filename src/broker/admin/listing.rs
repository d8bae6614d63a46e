//! Pages of the catalog's names. The catalog is held only for a short run of names at a time.

use std::collections::BTreeMap;
use std::ops::Bound;

use corestage_shards::runtime;
use smol_str::SmolStr;

use crate::broker::Admin;
use crate::metadata::Catalog;

pub const PAGE_ROWS: usize = 50;
const NAMES_PER_TURN: usize = 1024;

pub struct Listing<V> {
    pub rows: Vec<(SmolStr, V)>,
    /// What to pass as `after` for the next page, if there is one.
    pub next: Option<SmolStr>,
}

impl Admin {
    /// The entries of the table of topics or of groups that follow `after` and are `wanted`.
    pub async fn list<V: Clone + Send + 'static>(
        &self,
        table: fn(&Catalog) -> &BTreeMap<SmolStr, V>,
        mut after: SmolStr,
        wanted: impl Fn(&str) -> bool + Send + 'static,
    ) -> Listing<V> {
        let page = self.metadata.store(async move |store| {
            let mut rows = Vec::new();
            loop {
                let start = after.clone();
                let rest = (Bound::Excluded(start.as_str()), Bound::Unbounded);
                for (name, value) in table(&store.catalog())
                    .range::<str, _>(rest)
                    .take(NAMES_PER_TURN)
                {
                    if wanted(name) {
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
                runtime::yield_now().await;
            }
        });
        page.await
    }
}
