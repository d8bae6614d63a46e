//! Which filter a pull gets: its own, compiled once for each core, or that of its member's heartbeat.

use std::cell::{Cell, RefCell};

use corestage_shards::filter::{Filter, FilterError};
use corestage_shards::record::Record;
use corestage_shards::{
    Group, PullStatus, Pulled, QueueOffset, Selection, SelectionId, Topic, properties,
};
use foldhash::HashMap;

use super::Broker;
use crate::auth::Principal;
use crate::clients::{Clients, Subscriptions};
use crate::config::BrokerConfig;
use crate::model::{ErrorKind, Result, SubscriptionData, SubscriptionGroupConfig, property};

/// Past either bound the cache starts anew.
const CACHED_EXPRESSIONS_MAX: usize = 4096;
const CACHED_TEXT_BYTES_MAX: usize = 1 << 20;

/// What came of compiling an expression.
#[derive(Clone)]
pub struct Expression {
    is_sql: bool,
    filter: Result<Filter, FilterError>,
}

impl Expression {
    fn compile(is_sql: bool, text: &str) -> Self {
        let filter = if is_sql {
            Filter::sql(text)
        } else {
            Filter::tags(text)
        };
        Self { is_sql, filter }
    }

    pub fn filter(&self, config: &BrokerConfig) -> Result<Filter> {
        if self.is_sql {
            check_sql_enabled(config)?;
        }
        self.filter
            .clone()
            .map_err(|error| ErrorKind::InvalidFilter.because(error))
    }
}

/// The expressions that came with one core's pulls.
#[derive(Default)]
pub struct FilterCache {
    /// Tag expressions, then SQL92 ones.
    tables: RefCell<[HashMap<Box<str>, Expression>; 2]>,
    text_bytes: Cell<usize>,
}

impl FilterCache {
    /// As upstream, any kind but `TAG` is read as SQL92.
    pub fn compile(&self, kind: &str, text: &str) -> Expression {
        let is_sql = kind != SubscriptionData::TAG;
        let mut tables = self.tables.borrow_mut();
        if let Some(expression) = tables[usize::from(is_sql)].get(text) {
            return expression.clone();
        }
        let expression = Expression::compile(is_sql, text);
        if expression.filter.is_ok() {
            let count: usize = tables.iter().map(HashMap::len).sum();
            if count == CACHED_EXPRESSIONS_MAX
                || self.text_bytes.get() + text.len() > CACHED_TEXT_BYTES_MAX
            {
                tables.iter_mut().for_each(HashMap::clear);
                self.text_bytes.set(0);
            }
            self.text_bytes.update(|bytes| bytes + text.len());
            tables[usize::from(is_sql)].insert(text.into(), expression.clone());
        }
        expression
    }
}

/// The filter that heartbeats give a pull of `topic`, with its version and its selection. `asked` is
/// the pull's version.
///
/// `own` is the table of the member that pulls. Another connection, such as one that was just opened
/// again, gets the group's filter only where that cannot pass over a message that it wants.
pub fn of_heartbeat(
    broker: &Broker,
    group: &SubscriptionGroupConfig,
    own: Option<&Subscriptions>,
    is_disputed: bool,
    topic: &Topic,
    asked: i64,
) -> Result<(Filter, i64, SelectionId)> {
    let name = &group.group_name;
    let of_group = own
        .is_none()
        .then(|| broker.clients.subscriptions(name))
        .flatten();
    let Some(subscriptions) = own.or(of_group.as_deref()) else {
        bail!(
            NoSubscription,
            "no member of the group {name} has sent a heartbeat"
        );
    };
    if subscriptions.is_broadcasting() && !group.consume_broadcast_enable {
        bail!(
            Forbidden,
            "the group {name} may not broadcast (consumeBroadcastEnable)"
        );
    }
    let Some(subscription) = subscriptions.by_topic.get(topic) else {
        bail!(
            NoSubscription,
            "this consumer of the group {name} does not subscribe to {topic}"
        );
    };
    let (version, selection) = (subscription.data.sub_version, subscription.selection_id);
    let is_sql = !subscription.data.filters_by_tag();
    let is_known = || match asked {
        // The Go client's pulls carry no version.
        0 => matches!(subscription.filter, Ok(Filter::Everything)),
        _ => broker.clients.selection_of(&Group::new(name), topic, asked) == Some(selection),
    };
    let stands_in = own.is_none() && !is_disputed && is_known();
    if version < asked && !stands_in {
        bail!(
            StaleSubscription,
            "no heartbeat has brought this subscription of the group {name} yet"
        );
    }
    if own.is_none() && !stands_in {
        bail!(
            NoSubscription,
            "this connection has sent no heartbeat for the group {name}"
        );
    }
    match &subscription.filter {
        Ok(filter) => {
            if is_sql {
                check_sql_enabled(&broker.config())?;
            }
            Ok((filter.clone(), version, selection))
        }
        Err(why) if is_sql => Err(ErrorKind::InvalidStoredFilter.because(why)),
        Err(why) => Err(ErrorKind::InvalidFilter.because(why)),
    }
}

/// The answer to a pull from `start` whose member has come to select other messages since it began.
///
/// The client sifts an answer by the subscription that it pulled with, so it would drop what only the
/// new one takes. It is given nothing, and pulls the same offset again.
pub fn if_resubscribed(
    began_with: Option<SelectionId>,
    now: Option<SelectionId>,
    start: QueueOffset,
    pulled: &Pulled,
) -> Option<Pulled> {
    // One that was sent back is told so only once.
    let next = match pulled.status {
        PullStatus::NoMatch => start.min(pulled.next_offset),
        _ => start,
    };
    (began_with? != now?).then(|| Pulled::nothing(PullStatus::NoMatch, next, pulled.range))
}

/// What a member takes from `topic` by its heartbeats, whatever expression its pull carries.
pub fn selection_of(own: Option<&Subscriptions>, topic: &Topic) -> Option<SelectionId> {
    Some(own?.by_topic.get(topic)?.selection_id)
}

/// Drops the retried messages that every member's SQL92 filter for the topic that they came from fails.
/// A retry that one member does not want has no other way to the member that does.
pub fn filter_retries(clients: &Clients, group: &Group, pulled: &mut Pulled) {
    let mut selections = HashMap::default();
    let is_wanted = |record: &Record<'_>| {
        let origin = properties::get_str(record.properties, property::RETRY_TOPIC);
        origin.map(Topic::new).is_none_or(|topic| {
            let of_topic = selections.entry(topic);
            let of_topic = of_topic.or_insert_with_key(|topic| clients.selections(group, topic));
            let admits = |it: &Selection| it.filter.admits_properties(record.properties);
            of_topic.is_empty() || of_topic.iter().any(admits)
        })
    };
    let mut kept = Vec::new();
    pulled.message_count = 0;
    for record in Record::parse_all(&pulled.records)
        .flatten()
        .filter(is_wanted)
    {
        record.encode(&mut kept);
        pulled.message_count += 1;
    }
    if pulled.status == PullStatus::Found && kept.is_empty() {
        pulled.status = PullStatus::NoMatch;
    }
    pulled.records = kept;
}

impl Broker {
    /// Lets a consumer fail at its start, rather than on every pull.
    pub fn check_subscription(
        &self,
        who: &Principal,
        group: &str,
        subscription: Option<&SubscriptionData>,
    ) -> Result<()> {
        self.require_consumer(who, group, subscription.map(|it| &it.topic))?;
        if let Some(subscription) = subscription.filter(|data| !data.filters_by_tag()) {
            Expression::compile(true, &subscription.sub_string).filter(&self.config())?;
        }
        Ok(())
    }
}

fn check_sql_enabled(config: &BrokerConfig) -> Result<()> {
    if !config.enable_property_filter {
        bail!(
            Unsupported,
            "this broker does not filter by SQL92; set enablePropertyFilter=true"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn an_expression_is_compiled_once_and_not_mistaken_for_one_of_the_other_kind() {
        let cache = FilterCache::default();
        let compile = |kind| cache.compile(kind, "a = 1").filter.unwrap();
        match [compile("SQL92"), compile("TAG"), compile("SQL92")] {
            [Filter::Sql(first), Filter::Tags(_), Filter::Sql(second)] => {
                assert!(Arc::ptr_eq(&first, &second))
            }
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_cache_stays_within_its_bounds() {
        let cache = FilterCache::default();
        for (width, count) in [(1, 2 * CACHED_EXPRESSIONS_MAX), (50_000, 50)] {
            for number in 0..count {
                cache.compile("TAG", &format!("{number:0width$}"));
            }
            let tags = &cache.tables.borrow()[0];
            assert!(tags.len() <= CACHED_EXPRESSIONS_MAX);
            assert!(tags.keys().map(|text| text.len()).sum::<usize>() <= CACHED_TEXT_BYTES_MAX);
        }
    }
}
