//! What the log says of each group in each queue, such as its offset.
//!
//! A clone shares its rows with the original until one of them changes. So a snapshot takes one at the seal,
//! and encodes it later in steps.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::env::Tasks;
use crate::log::entry::GroupValue;
use crate::{Group, LogPosition, QueueId, QueueKey, Topic};

/// A walk gives way to other tasks after about this many rows.
const ROWS_AT_ONCE: usize = 1024;

type Pairs<T> = BTreeMap<(Topic, Group), Rc<Vec<Row<T>>>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row<T> {
    id: QueueId,
    value: T,
    last_entry: LogPosition,
}

#[derive(Clone, Deserialize)]
#[serde(from = "Pairs<T>")]
pub(crate) struct GroupTable<T> {
    /// The rows of a pair are in the order of their queues, and there is at least one.
    pairs: Pairs<T>,
    len: usize,
}

/// One row, with its names.
pub(crate) struct Listed<'a, T> {
    pub group: &'a Group,
    pub queue: QueueKey,
    pub value: &'a T,
    /// The last entry from which a replay would learn the value.
    pub last_entry: LogPosition,
}

impl<T> Default for GroupTable<T> {
    fn default() -> Self {
        Pairs::new().into()
    }
}

impl<T> From<Pairs<T>> for GroupTable<T> {
    fn from(pairs: Pairs<T>) -> Self {
        let len = pairs.values().map(|rows| rows.len()).sum();
        Self { pairs, len }
    }
}

impl<T: Clone + Serialize> GroupTable<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, group: &Group, queue: &QueueKey) -> Option<&T> {
        let rows = self.pairs.get(&(queue.topic.clone(), group.clone()))?;
        let found = rows.binary_search_by_key(&queue.id, |row| row.id);
        Some(&rows[found.ok()?].value)
    }

    /// Takes the word of the entry at `last_entry`.
    pub fn set(&mut self, entry: &GroupValue<T>, last_entry: LogPosition) {
        let (pair, id) = (
            (entry.queue.topic.clone(), entry.group.clone()),
            entry.queue.id,
        );
        let rows = Rc::make_mut(self.pairs.entry(pair.clone()).or_default());
        let row = entry.value.clone().map(|value| Row {
            id,
            value,
            last_entry,
        });
        self.len -= rows.len();
        match (rows.binary_search_by_key(&id, |row| row.id), row) {
            (Ok(at), Some(row)) => rows[at] = row,
            (Err(at), Some(row)) => rows.insert(at, row),
            (Ok(at), None) => drop(rows.remove(at)),
            (Err(_), None) => {}
        }
        self.len += rows.len();
        if rows.is_empty() {
            self.pairs.remove(&pair);
        }
    }

    pub fn has_topic(&self, topic: &Topic) -> bool {
        self.pairs_of(topic).next().is_some()
    }

    pub fn forget_topic(&mut self, topic: &Topic) {
        for pair in Vec::from_iter(self.pairs_of(topic).cloned()) {
            self.len -= self.pairs.remove(&pair).map_or(0, |rows| rows.len());
        }
    }

    fn pairs_of<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a (Topic, Group)> {
        let from_topic = self.pairs.range((topic.clone(), Group::new(""))..);
        let pairs = from_topic.map(|(pair, _)| pair);
        pairs.take_while(move |pair| pair.0 == *topic)
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_, T>> {
        self.pairs.iter().flat_map(|(pair, rows)| list(pair, rows))
    }

    /// Visits the next few rows, and gives where to go on. `None` is both the start and the end.
    pub fn visit_after(
        &self,
        after: Option<(Topic, Group)>,
        mut visit: impl FnMut(Listed<'_, T>),
    ) -> Option<(Topic, Group)> {
        let (start, mut count) = (after.map_or(Bound::Unbounded, Bound::Excluded), 0);
        for (pair, rows) in self.pairs.range((start, Bound::Unbounded)) {
            list(pair, rows).for_each(&mut visit);
            count += rows.len();
            if count >= ROWS_AT_ONCE {
                return Some(pair.clone());
            }
        }
        None
    }

    /// Appends what postcard would, a little at a time.
    pub async fn encode(&self, mut out: Vec<u8>, tasks: &dyn Tasks) -> Vec<u8> {
        const PLAIN: &str = "the table is plain data";
        out = postcard::to_extend(&self.pairs.len(), out).expect(PLAIN);
        let mut count = 0;
        for pair in &self.pairs {
            out = postcard::to_extend(&pair, out).expect(PLAIN);
            count += pair.1.len();
            if count >= ROWS_AT_ONCE {
                count = 0;
                tasks.yield_if_needed().await;
            }
        }
        out
    }
}

fn list<'a, T>(
    (topic, group): &'a (Topic, Group),
    rows: &'a [Row<T>],
) -> impl Iterator<Item = Listed<'a, T>> {
    rows.iter().map(move |row| Listed {
        group,
        queue: QueueKey {
            topic: topic.clone(),
            id: row.id,
        },
        value: &row.value,
        last_entry: row.last_entry,
    })
}

impl<T: Clone> Listed<'_, T> {
    /// The body of an entry that would say this row again.
    pub fn restated(&self) -> Box<GroupValue<T>> {
        GroupValue::new(self.group, &self.queue, Some(self.value.clone()))
    }
}
