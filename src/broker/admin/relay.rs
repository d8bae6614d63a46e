//! Questions that an admin tool puts to consumers through the broker.
//!
//! A client that does not answer costs a wait with an end, and holds up nothing but other relays.

use std::collections::BTreeMap;

use corestage_shards::{ClientId, Group, Topic, runtime};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::members::{not_online, require_version};
use super::survey::{check_bytes, check_rows};
use crate::auth::{Access, Principal};
use crate::broker::{Admin, Broker};
use crate::clients::members::Member;
use crate::clients::{ClientReport, ConsumerOffsets, Peer, Question};
use crate::model::{ErrorKind, Language, MessageId, Result, Version, excerpt};

impl Admin {
    pub async fn running_info(
        &self,
        group: Group,
        id: ClientId,
        with_stacks: bool,
    ) -> Result<ClientReport> {
        let peer = find_consumer(self, &group, &id).await?;
        let _turn = self.admin.relays.acquire().await;
        let question = Question::RunningInfo { with_stacks };
        ask(self, peer, group, id, question).await
    }
}

impl Broker {
    /// Has one member consume a stored message now, whatever the group's offset.
    pub async fn consume_directly(
        &self,
        who: &Principal,
        group: Group,
        client: ClientId,
        id: MessageId,
    ) -> Result<ClientReport> {
        self.authorizer.require(who, Access::Join(group.as_str()))?;
        let peer = find_consumer(self, &group, &client).await?;
        let _turn = self.admin.relays.acquire().await;
        let message = self.message_at(who, id.physical_offset).await?;
        let question = Question::Consume {
            broker_name: self.config().broker_name.clone(),
            id,
            topic: Topic::new(message.record().topic),
            record: message.into_bytes().into(),
        };
        ask(self, peer, group, client, question).await
    }

    /// The offsets that the members hold in memory, or `only` one of them. One that gives none is left out.
    pub async fn consumer_status(
        &self,
        who: &Principal,
        group: Group,
        topic: Topic,
        only: Option<ClientId>,
    ) -> Result<BTreeMap<ClientId, ConsumerOffsets>> {
        self.require_manager(who, group.as_str(), [topic.as_str()])?;
        let online = self.clients.online_group(&group).await;
        let online = online.ok_or_else(|| ErrorKind::NotFound.because(not_online(&group)))?;
        let _turn = self.admin.relays.acquire().await;
        let mut answers = FuturesUnordered::new();
        for (peer, Member { client, .. }) in online.members {
            let is_meant = only.as_ref().is_none_or(|only| *only == client.id);
            // C++ clients never answer this.
            if is_meant && client.language != Language::CPP {
                require_version(&client, Version::V3_0_7_SNAPSHOT)?;
                let (group, topic) = (group.clone(), topic.clone());
                let answer = self
                    .clients
                    .call(peer, async |it| Ok(it.offsets(group, topic).await));
                answers.push(async move { (client, answer.await) });
            }
            runtime::yield_if_needed().await;
        }
        let (mut status, mut rows) = (BTreeMap::new(), 0);
        while let Some((client, offsets)) = answers.next().await {
            if let Ok(Some(offsets)) = offsets {
                rows += offsets.len();
                check_rows(rows)?;
                status.insert(client.id.clone(), offsets);
            }
            runtime::yield_if_needed().await;
        }
        Ok(status)
    }
}

/// Of two connections with one id, the older is likely dead.
async fn find_consumer(broker: &Broker, group: &Group, id: &ClientId) -> Result<Peer> {
    let online = broker.clients.online_group(group).await;
    let members = online.into_iter().flat_map(|online| online.members);
    let found = members.filter(|(_, it)| it.client.id == *id);
    let Some((peer, member)) = found.max_by_key(|(peer, _)| peer.connection) else {
        let (id, group) = (excerpt(id.as_str()), excerpt(group.as_str()));
        bail!(
            NotFound,
            "the client {id:?} is not online in the group {group:?}"
        );
    };
    require_version(&member.client, Version::V3_1_8_SNAPSHOT)?;
    Ok(peer)
}

async fn ask(
    broker: &Broker,
    peer: Peer,
    group: Group,
    id: ClientId,
    question: Question,
) -> Result<ClientReport> {
    let context = format!("cannot ask the client {:?}", id.as_str());
    let report = broker
        .clients
        .call(peer, async |it| it.ask(group, id, question).await)
        .await;
    let report = report.map_err(|it| it.kind.because(format_args!("{context}: {it}")))?;
    check_bytes(report.body.len()).map(|()| report)
}
