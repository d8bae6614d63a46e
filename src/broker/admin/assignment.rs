//! Shares out a topic's queues for 5.x consumers that leave this to the broker.
//!
//! A consumer asks one broker about the queues of all, so the route comes from a name server. The
//! rules are the clients' own, so members that rebalance by themselves can be in the same group.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::signal::Permits;
use corestage_shards::{ClientId, Group};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::survey::{check_rows, listing};
use crate::broker::{Answer, Call, Core};
use crate::net::Client;
use crate::protocol::body::{MessageModel, MessageQueue, Perm, TopicRouteData};
use crate::protocol::{Refusal, Request, RequestCode, ResponseCode, excerpt, names};
use crate::{control, registration};

/// The consumer waits for 3 s, which leaves time to try a second name server.
const NAME_SERVER_WAIT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Query {
    topic: SmolStr,
    consumer_group: Group,
    client_id: ClientId,
    #[serde(default)]
    strategy_name: SmolStr,
    message_model: Option<MessageModel>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Assignments {
    /// With none, as opposed to an empty list, the consumer keeps what it has.
    message_queue_assignments: Option<Vec<Assignment>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Assignment {
    message_queue: MessageQueue,
    mode: &'static str,
}

#[derive(Clone, Copy)]
enum Strategy {
    Runs,
    InTurn,
}

impl Strategy {
    fn named(name: &str) -> Result<Self, Refusal> {
        match name {
            "AVG" => Ok(Self::Runs),
            "AVG_BY_CIRCLE" => Ok(Self::InTurn),
            _ => Err(Refusal::system_error(format_args!(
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

pub async fn assignment(call: Call) -> Answer {
    let (core, query): (_, Query) = (&call.core, call.frame.json_body()?);
    names::check_topic(&query.topic)?;
    let route = core.admin.name_server.route(core, &query.topic).await?;
    let (Some(mut route), Some((strategy, member, members))) = (route, seat(&call, &query).await?)
    else {
        return listing(0, Assignments::default()).await;
    };
    route.queue_datas.retain(|it| it.perm.contains(Perm::READ));
    route
        .queue_datas
        .sort_by(|a, b| a.broker_name.cmp(&b.broker_name));
    let brokers = route.queue_datas.iter();
    check_rows(brokers.clone().map(|it| it.read_queue_nums as usize).sum())?;
    let queues = brokers.flat_map(|it| (0..it.read_queue_nums).map(move |id| (it, id)));
    let queues = Vec::from_iter(queues);
    let assign = |index: usize| Assignment {
        message_queue: MessageQueue {
            broker_name: queues[index].0.broker_name.clone(),
            queue_id: queues[index].1 as i32,
            topic: query.topic.clone(),
        },
        mode: "PULL",
    };
    let share = Vec::from_iter(strategy.share(queues.len(), member, members).map(assign));
    listing(
        share.len(),
        Assignments {
            message_queue_assignments: Some(share),
        },
    )
    .await
}

/// The rule, the client's place among the members, and their number.
async fn seat(call: &Call, query: &Query) -> Result<Option<(Strategy, usize, usize)>, Refusal> {
    if query.message_model == Some(MessageModel::Broadcasting) {
        return Ok(Some((Strategy::Runs, 0, 1)));
    }
    let strategy = Strategy::named(&query.strategy_name)?;
    let (group, asker) = (query.consumer_group.clone(), call.session.peer());
    let members = control::ask(&call.core, move |control| {
        let consumers = control.consumers.borrow();
        let online = consumers.group(group.as_str());
        online.map_or_else(Vec::new, |it| it.client_ids_for(asker))
    });
    let members = members.await;
    let ids = || members.iter();
    let before = ids().filter(|id| **id < query.client_id).count();
    let is_member = ids().any(|id| *id == query.client_id);
    Ok(is_member.then_some((strategy, before, members.len())))
}

/// One core's connection to whichever name server answers.
pub struct NameServer {
    client: RefCell<Option<Rc<Client>>>,
    dialling: Permits,
}

impl Default for NameServer {
    fn default() -> Self {
        Self {
            client: RefCell::default(),
            dialling: Permits::new(1),
        }
    }
}

impl NameServer {
    async fn route(&self, core: &Core, topic: &str) -> Result<Option<TopicRouteData>, Refusal> {
        let request = Request::new(RequestCode::GET_ROUTEINFO_BY_TOPIC).field("topic", topic);
        let client = self.connect(core).await?;
        let answer = client
            .call(&request, NAME_SERVER_WAIT)
            .await
            .map_err(|error| {
                client.close();
                Refusal::system_error(format_args!("the name server {}: {error}", client.peer()))
            })?;
        match answer.response_code() {
            ResponseCode::TOPIC_NOT_EXIST => Ok(None),
            _ => Ok(Some(answer.success()?.json_body()?)),
        }
    }

    async fn connect(&self, core: &Core) -> Result<Rc<Client>, Refusal> {
        let _turn = self.dialling.acquire().await;
        let open = self.client.borrow().clone().filter(|it| !it.is_closed());
        if let Some(client) = open {
            return Ok(client);
        }
        let known = control::ask(core, |control| control.registration.name_servers()).await;
        for (address, _) in known.iter().filter(|(_, has_routes)| *has_routes) {
            if let Ok(client) =
                registration::connect(address, NAME_SERVER_WAIT, core.config().tls()).await
            {
                return Ok(self.client.borrow_mut().insert(Rc::new(client)).clone());
            }
        }
        Err(Refusal::system_error(
            "the broker reaches no name server, so it cannot know the topic's queues",
        ))
    }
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
