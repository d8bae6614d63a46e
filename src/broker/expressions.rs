//! The filter expressions that come with pulls. Those of one core that have the same text share one compiled form.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicUsize, Ordering};

use corestage_shards::filter::Filter;
use corestage_shards::{SelectionId, Topic};
use foldhash::fast::RandomState;

use crate::config::BrokerConfig;
use crate::model::{ErrorKind, Result, SubscriptionData, property};

/// An expression that takes no more is about as large as its pull. The limits on pulls bound those.
const SHORT_BYTES_MAX: usize = 1024;
/// The latest expressions are kept after their pulls, for the next ones.
const RECENT_BYTES_MAX: usize = 2 << 20;

/// The texts and the compiled forms of long expressions, on all cores together.
static LONG_BYTES: AtomicUsize = AtomicUsize::new(0);

/// By the hash of the kind and the text.
type Table = RefCell<BTreeMap<u64, Weak<Compiled>>>;

/// What came of compiling an expression.
#[derive(Clone)]
pub struct Expression {
    is_sql: bool,
    compiled: Result<Rc<Compiled>, (ErrorKind, String)>,
}

/// It leaves the table, and gives its bytes back, when its last holder drops it.
struct Compiled {
    text: Box<str>,
    filter: Filter,
    id: SelectionId,
    hash: u64,
    table: Rc<Table>,
    long_bytes: &'static AtomicUsize,
}

impl Compiled {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.len() + self.filter.memory_bytes()
    }

    fn counted_bytes(&self) -> Option<usize> {
        Some(self.bytes()).filter(|&bytes| bytes > SHORT_BYTES_MAX)
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        if let Some(bytes) = self.counted_bytes() {
            self.long_bytes.fetch_sub(bytes, Ordering::Relaxed);
        }
        let mut table = self.table.borrow_mut();
        if table
            .get(&self.hash)
            .is_some_and(|it| it.strong_count() == 0)
        {
            table.remove(&self.hash);
        }
    }
}

impl Expression {
    /// Equal for equal expressions.
    pub fn id(&self) -> SelectionId {
        self.compiled
            .as_ref()
            .map_or_else(|_| SelectionId::of(""), |it| it.id)
    }

    pub fn filter(&self, config: &BrokerConfig) -> Result<Filter> {
        if self.is_sql {
            super::filters::check_sql_enabled(config)?;
        }
        match &self.compiled {
            Ok(compiled) => Ok(compiled.filter.clone()),
            Err((kind, why)) => Err(kind.because(why)),
        }
    }
}

/// Those of one core.
pub struct Expressions {
    table: Rc<Table>,
    hasher: RandomState,
    recent: RefCell<VecDeque<Rc<Compiled>>>,
    recent_bytes: Cell<usize>,
    long_bytes: &'static AtomicUsize,
    long_bytes_max: usize,
}

impl Expressions {
    pub fn new(long_bytes_max: usize) -> Self {
        Self {
            table: Rc::default(),
            hasher: RandomState::default(),
            recent: RefCell::default(),
            recent_bytes: Cell::new(0),
            long_bytes: &LONG_BYTES,
            long_bytes_max,
        }
    }

    /// As upstream, any kind but `TAG` is read as SQL92.
    pub fn compile(&self, kind: &str, text: &str) -> Expression {
        let is_sql = kind != SubscriptionData::TAG;
        let hash = self.hasher.hash_one((is_sql, text));
        let known = self.table.borrow().get(&hash).and_then(Weak::upgrade);
        let known =
            known.filter(|it| matches!(it.filter, Filter::Sql(_)) == is_sql && *it.text == *text);
        let compiled = known.map_or_else(|| self.add(is_sql, text, hash), Ok);
        Expression { is_sql, compiled }
    }

    /// Takes the retries of that topic's messages. It is the broker's own, so it needs no `enablePropertyFilter`.
    pub fn retries_of(&self, topic: &Topic) -> Expression {
        let text = format!("{} = '{topic}'", property::RETRY_TOPIC);
        Expression {
            is_sql: false,
            ..self.compile(SubscriptionData::SQL92, &text)
        }
    }

    fn add(
        &self,
        is_sql: bool,
        text: &str,
        hash: u64,
    ) -> Result<Rc<Compiled>, (ErrorKind, String)> {
        let parse = if is_sql { Filter::sql } else { Filter::tags };
        let compiled = Rc::new(Compiled {
            filter: parse(text).map_err(|why| (ErrorKind::InvalidFilter, why.to_string()))?,
            text: text.into(),
            id: SelectionId::of(&format!("{is_sql} {text}")),
            hash,
            table: self.table.clone(),
            long_bytes: self.long_bytes,
        });
        if let Some(bytes) = compiled.counted_bytes()
            && self.long_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > self.long_bytes_max
        {
            // What is kept only for later pulls must not stand in the way of the next try.
            self.keep_recent(0);
            let why = format!(
                "the long filter expressions of the pulls in progress already take {} MiB; \
                 use fewer different ones, or shorter ones",
                self.long_bytes_max >> 20
            );
            return Err((ErrorKind::LimitExceeded, why));
        }
        (self.table.borrow_mut()).insert(hash, Rc::downgrade(&compiled));
        self.recent_bytes.update(|bytes| bytes + compiled.bytes());
        self.recent.borrow_mut().push_back(compiled.clone());
        self.keep_recent(RECENT_BYTES_MAX);
        Ok(compiled)
    }

    fn keep_recent(&self, bytes_max: usize) {
        while self.recent_bytes.get() > bytes_max
            && let Some(oldest) = self.recent.borrow_mut().pop_front()
        {
            self.recent_bytes.update(|bytes| bytes - oldest.bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG_BYTES_MAX: usize = 8 << 20;

    fn expressions() -> Expressions {
        Expressions {
            long_bytes: Box::leak(Box::default()),
            ..Expressions::new(LONG_BYTES_MAX)
        }
    }

    fn long(number: usize) -> String {
        format!("{number:060000}")
    }

    #[test]
    fn an_expression_is_shared_while_a_pull_has_it_and_not_mistaken_for_one_of_the_other_kind() {
        let expressions = expressions();
        let compile = |kind| expressions.compile(kind, "a = 1").compiled.unwrap();
        let (first, tags) = (compile("SQL92"), compile("TAG"));
        (0..100).for_each(|number| drop(expressions.compile("TAG", &long(number))));
        assert!(Rc::ptr_eq(&first, &compile("SQL92")));
        assert!(matches!(
            (&first.filter, &tags.filter),
            (Filter::Sql(_), Filter::Tags(_))
        ));
        assert!(expressions.long_bytes.load(Ordering::Relaxed) <= RECENT_BYTES_MAX);
    }

    #[test]
    fn past_the_bound_only_new_long_expressions_are_refused_and_only_until_there_is_room() {
        let expressions = expressions();
        let compile = |text: &str| expressions.compile("TAG", text).compiled;
        let held = Vec::from_iter((0..2000).map_while(|number| compile(&long(number)).ok()));
        assert_eq!(held.len(), LONG_BYTES_MAX / held[0].bytes());
        assert!(matches!(
            compile(&long(5000)),
            Err((ErrorKind::LimitExceeded, _))
        ));
        assert!(compile(&long(0)).is_ok() && compile("TagA || TagB").is_ok());
        drop(held);
        assert!(compile(&long(5000)).is_ok());
        expressions.keep_recent(0);
        assert_eq!(expressions.long_bytes.load(Ordering::Relaxed), 0);
        assert!(expressions.table.borrow().is_empty());
    }
}
