//! A Raft shard's connections: one to each other member, dialled by the one that is earlier in the list.
//!
//! - A newer connection from a member replaces the older one, which that member has given up.
//! - A shard that leads while another member leads the control log hands itself to that member.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corestage_shards::env::LocalBoxFuture;
use corestage_shards::replica::{Member, MemberConfig, MemberId, Peers};
use corestage_shards::{ShardError, runtime};
use futures_lite::future::or;

use super::handshake::HandshakeError;
use super::link::Link;
use super::{CONTROL_SHARD, ReplicatedShard};
use crate::replication::Replication;
use crate::router::CONTROL_CORE;

const REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// How often a shard that the wrong member leads checks whether its wanted leader can take it.
const HAND_OVER_PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Links(RefCell<BTreeMap<MemberId, Rc<Link>>>);

impl Links {
    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn has(&self, peer: MemberId) -> bool {
        self.0.borrow().contains_key(&peer)
    }
}

impl Peers for Links {
    fn send(&self, to: MemberId, message: Vec<u8>) -> LocalBoxFuture<'_, ()> {
        let link = self.0.borrow().get(&to).cloned();
        Box::pin(async move {
            if let Some(link) = link {
                // Raft makes up for what is lost, and the receiving side reports the cause.
                let _ = link.send(&message).await;
            }
        })
    }
}

/// Makes the shard a member of its Raft group.
pub(super) async fn start(
    replication: &Rc<Replication>,
    shard: &Rc<ReplicatedShard>,
) -> Result<(), ShardError> {
    let config = replication.router.config();
    let id = config.member_id().expect("the config names this member");
    let member = MemberConfig {
        id,
        members: (1..=config.dleger_peers.len() as u64)
            .map(MemberId)
            .collect(),
        seed: getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)),
    };
    let member = Member::start(shard.replica.clone(), member, shard.links.clone()).await?;
    shard.member.get_or_init(|| member.clone());
    for (peer, address) in config.other_members().filter(|&(peer, _)| peer > id) {
        replication.tasks.spawn(keep_dialling(
            replication.clone(),
            shard.clone(),
            peer,
            address,
        ));
    }
    replication
        .tasks
        .spawn(keep_reporting(replication.clone(), member.clone()));
    if shard.id != CONTROL_SHARD {
        replication
            .tasks
            .spawn(keep_handing_over(replication.clone(), member, id));
    }
    Ok(())
}

/// Carries a member's messages until the connection ends.
pub(super) async fn exchange(
    replication: &Replication,
    shard: &ReplicatedShard,
    peer: MemberId,
    format: u32,
    link: Link,
) {
    let link = Rc::new(link);
    let Some(member) = shard.member.get() else {
        return;
    };
    let name = replication.router.config().member_name(peer);
    if let Some(older) = shard.links.0.borrow_mut().insert(peer, link.clone()) {
        older.close();
    }
    if shard.id == CONTROL_SHARD {
        tracing::info!("connected to the member {name}, in store format {format}");
    }
    let listen = async {
        loop {
            match link.receive().await {
                Ok(message) => member.receive(peer, message).await,
                Err(error) => return error,
            }
        }
    };
    let cause = replication.tasks.unless_stopping(listen).await;
    link.close();
    let mut links = shard.links.0.borrow_mut();
    links.retain(|_, known| !Rc::ptr_eq(known, &link));
    if let Some(cause) = cause.filter(|_| shard.id == CONTROL_SHARD) {
        tracing::warn!("lost the connection to the member {name}: {cause}");
    }
}

async fn keep_dialling(
    replication: Rc<Replication>,
    shard: Rc<ReplicatedShard>,
    peer: MemberId,
    address: String,
) {
    let connect = async || -> Result<_, HandshakeError> {
        let (link, theirs) = replication.dial(&address, shard.id).await?;
        theirs.check_member(peer)?;
        Ok((link, theirs.format()?))
    };
    while let Some(dialled) = replication.tasks.unless_stopping(connect()).await {
        match dialled {
            Ok((link, format)) => exchange(&replication, &shard, peer, format, link).await,
            Err(error) if shard.id == CONTROL_SHARD => {
                let text = format!("no connection to the member at {address}: {error}");
                replication.warnings.warn(text);
            }
            Err(_) => {}
        }
        replication.tasks.sleep(REDIAL_PAUSE).await;
    }
}

/// Wakes this core's shards and the elector whenever the shard changes hands.
async fn keep_reporting(replication: Rc<Replication>, member: Rc<Member>) {
    while replication
        .tasks
        .unless_stopping(member.changed.notified())
        .await
        .is_some()
    {
        replication.leaders_changed.notify();
        replication
            .router
            .post(CONTROL_CORE, |replication: &Rc<Replication>| {
                replication.leaders_changed.notify()
            });
    }
}

async fn keep_handing_over(replication: Rc<Replication>, member: Rc<Member>, own: MemberId) {
    let wanted_leader = || {
        replication
            .wanted_leader
            .get()
            .filter(|&wanted_leader| wanted_leader != own && member.status().is_leading)
    };
    while replication
        .tasks
        .unless_stopping(
            replication
                .leaders_changed
                .until(|| wanted_leader().is_some()),
        )
        .await
        .is_some()
    {
        if let Some(wanted_leader) =
            wanted_leader().filter(|wanted_leader| member.status().in_step.contains(wanted_leader))
        {
            member.hand_over(wanted_leader);
        }
        or(
            runtime::sleep(HAND_OVER_PERIOD),
            replication.leaders_changed.notified(),
        )
        .await;
    }
}
