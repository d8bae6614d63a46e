//! Shares out a topic's queues for 5.x consumers that leave this to the broker.
//!
//! A consumer asks one broker about the queues of all, so the route comes from a name server. The
//! rules are the clients' own, so members that rebalance by themselves can be in the same group.

use corestage_shards::{ClientId, Group};
use serde::Deserialize;
use smol_str::SmolStr;

use super::survey::check_rows;
use crate::auth::Principal;
use crate::broker::Broker;
use crate::clients::Peer;
use crate::model::{ErrorKind, MessageModel, MessageQueue, Result, excerpt, names};
use crate::steps;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssignmentQuery {
    topic: SmolStr,
    consumer_group: Group,
    client_id: ClientId,
    #[serde(default)]
    strategy_name: SmolStr,
    message_model: Option<MessageModel>,
}

#[derive(Clone, Copy)]
enum Strategy {
    Runs,
    InTurn,
}

impl Strategy {
    fn named(name: &str) -> Result<Self> {
        match name {
            "AVG" => Ok(Self::Runs),
            "AVG_BY_CIRCLE" => Ok(Self::InTurn),
            _ => Err(ErrorKind::InvalidArgument.because(format_args!(
                "the broker has no strategy {:?}; use AVG or AVG_BY_CIRCLE, or let the client rebalance",
                excerpt(name)
            ))),
        }
    }

    /// The indexes of the queues that go to one of `members`.
    fn share(self, queues: usize, member: usize, members: usize) -> impl Iterator<Item = usize> {
        let start = |member: usize| member * (queues / members) + member.min(queues % members);
        match self {
            Self::Runs => (start(member)..start(member + 1)).step_by(1),
            Self::InTurn => (member..queues).step_by(members),
        }
    }
}

impl Broker {
    /// The client's queues. With `None`, as opposed to an empty list, it keeps what it has.
    pub async fn assign_queues(
        &self,
        who: &Principal,
        asker: Peer,
        query: &AssignmentQuery,
    ) -> Result<Option<Vec<MessageQueue>>> {
        self.require_consumer(who, query.consumer_group.as_str(), [&query.topic])?;
        names::check_topic(&query.topic)?;
        let name_servers = async {
            let known = self.name_servers().await.into_iter();
            Vec::from_iter(known.filter_map(|(address, has_routes)| has_routes.then_some(address)))
        };
        let (routes, tls) = (&self.admin.routes, &self.router.security.tls);
        let route = routes
            .readable_queues(tls, name_servers, &query.topic)
            .await;
        let route = route.map_err(|why| ErrorKind::NotFound.because(why))?;
        let (Some(brokers), Some((strategy, member, members))) =
            (route, place(self, asker, query).await?)
        else {
            return Ok(None);
        };
        check_rows(brokers.iter().map(|(_, count)| *count as usize).sum())?;
        let queues = brokers
            .iter()
            .flat_map(|(name, count)| (0..*count).map(move |id| (name, id)));
        let queues = Vec::from_iter(queues);
        let queue = |index: usize| MessageQueue {
            broker_name: queues[index].0.clone(),
            queue_id: queues[index].1 as i32,
            topic: query.topic.clone(),
        };
        let share = strategy.share(queues.len(), member, members);
        Ok(Some(steps::collect(share.map(queue)).await))
    }
}

/// The rule, the client's place among the members, and their number.
async fn place(
    broker: &Broker,
    asker: Peer,
    query: &AssignmentQuery,
) -> Result<Option<(Strategy, usize, usize)>> {
    if query.message_model == Some(MessageModel::Broadcasting) {
        return Ok(Some((Strategy::Runs, 0, 1)));
    }
    let strategy = Strategy::named(&query.strategy_name)?;
    let group = query.consumer_group.clone();
    broker.members_known(&group).await?;
    let members = broker.clients.member_ids(asker, group).await;
    let members = members.unwrap_or_default();
    let before = members.partition_point(|id| *id < query.client_id);
    let is_member = members.get(before) == Some(&query.client_id);
    Ok(is_member.then_some((strategy, before, members.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(strategy: Strategy, queues: usize, members: usize) -> Vec<Vec<usize>> {
        let share = |member| strategy.share(queues, member, members).collect();
        (0..members).map(share).collect()
    }

    #[test]
    fn the_first_members_get_the_queues_that_are_left_over() {
        assert_eq!(
            shares(Strategy::Runs, 7, 3),
            [vec![0, 1, 2], vec![3, 4], vec![5, 6]]
        );
        assert_eq!(
            shares(Strategy::InTurn, 7, 3),
            [vec![0, 3, 6], vec![1, 4], vec![2, 5]]
        );
        for strategy in [Strategy::Runs, Strategy::InTurn] {
            assert_eq!(shares(strategy, 2, 3), [vec![0], vec![1], vec![]]);
        }
    }
}
