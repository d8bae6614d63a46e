//! Which filter a pull gets if it brings no [expression](super::expressions): that of its member's heartbeat.

use corestage_shards::filter::Filter;
use corestage_shards::record::Record;
use corestage_shards::{
    Group, PullStatus, Pulled, QueueOffset, Selection, SelectionId, Topic, properties, runtime,
};
use foldhash::HashMap;

use super::Broker;
use crate::auth::Principal;
use crate::clients::{Clients, Subscriptions};
use crate::config::BrokerConfig;
use crate::model::{ErrorKind, Result, SubscriptionData, SubscriptionGroupConfig, property};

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
    (began_with? != now?).then(|| Pulled::nothing(PullStatus::NoMatch, start, pulled.range))
}

/// What a member takes from `topic` by its heartbeats, whatever expression its pull carries.
pub fn selection_of(own: Option<&Subscriptions>, topic: &Topic) -> Option<SelectionId> {
    Some(own?.by_topic.get(topic)?.selection_id)
}

/// Drops the retried messages that every member's SQL92 filter for the topic that they came from fails.
/// A retry that one member does not want has no other way to the member that does.
pub async fn filter_retries(clients: &Clients, group: &Group, pulled: &mut Pulled) {
    let mut selections = HashMap::default();
    let mut is_wanted = |record: &Record<'_>| {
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
    for record in Record::parse_all(&pulled.records).flatten() {
        if is_wanted(&record) {
            record.encode(&mut kept);
            pulled.message_count += 1;
        }
        runtime::yield_if_needed().await;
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
            check_sql_enabled(&self.config())?;
            Filter::sql(&subscription.sub_string)
                .map_err(|why| ErrorKind::InvalidFilter.because(why))?;
        }
        Ok(())
    }
}

pub(super) fn check_sql_enabled(config: &BrokerConfig) -> Result<()> {
    if !config.enable_property_filter {
        bail!(
            Unsupported,
            "this broker does not filter by SQL92; set enablePropertyFilter=true"
        );
    }
    Ok(())
}
