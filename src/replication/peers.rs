//! A Raft shard's connections: one to each other member.
//!
//! - The member with the lower number dials. The other does so only after a wait, in case the first does not know of it.
//! - A newer connection from a member replaces the older one, which that member has given up.
//! - A shard that leads while another member leads the control log hands itself to that member.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use corestage_shards::env::{Io, LocalBoxFuture};
use corestage_shards::replica::{
    Copies, Member, MemberConfig, MemberId, Members, Past, Peers, Wire,
};
use corestage_shards::{ShardError, ShardId, runtime};

use super::contacts::ShardCopies;
use super::handshake::HandshakeError;
use super::identity::Purpose;
use super::link::Link;
use super::{CONTROL_SHARD, ReplicatedShard};
use crate::config::Part;
use crate::replication::Replication;
use crate::router::CONTROL_CORE;

const SECOND_DIAL_PAUSE: Duration = Duration::from_secs(1);
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// How often a shard that the wrong member leads checks whether its wanted leader can take it.
const HAND_OVER_PERIOD: Duration = Duration::from_millis(50);

pub(super) struct Links {
    replication: Weak<Replication>,
    shard: ShardId,
    open: RefCell<BTreeMap<MemberId, Rc<Link>>>,
    /// Those for which a task runs that dials them.
    dialled: RefCell<BTreeSet<MemberId>>,
}

impl Links {
    pub fn new(replication: &Rc<Replication>, shard: ShardId) -> Rc<Self> {
        Rc::new(Self {
            replication: Rc::downgrade(replication),
            shard,
            open: RefCell::default(),
            dialled: RefCell::default(),
        })
    }

    /// Those to one of `members`.
    pub fn count(&self, members: &Members) -> usize {
        members.ids().filter(|&it| self.has(it)).count()
    }

    pub fn has(&self, peer: MemberId) -> bool {
        self.open.borrow().contains_key(&peer)
    }
}

impl Copies for Links {
    fn connect(&self, to: MemberId) -> Io<'_, Box<dyn Wire>> {
        Box::pin(async move {
            let replication = self
                .replication
                .upgrade()
                .ok_or(io::ErrorKind::NotConnected)?;
            ShardCopies(replication.contacts(), self.shard)
                .connect(to)
                .await
        })
    }
}

impl Peers for Links {
    fn send(&self, to: MemberId, message: Vec<u8>) -> LocalBoxFuture<'_, ()> {
        let link = self.open.borrow().get(&to).cloned();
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
    past: Past,
) -> Result<(), ShardError> {
    let contacts = replication.contacts();
    let id = contacts
        .config
        .member_id()
        .expect("the config names this member");
    let mut members = contacts
        .members
        .as_deref()
        .expect("a member has a group")
        .clone();
    // Each shard counts its own steps from the founding.
    if shard.id != CONTROL_SHARD && members.version > 1 {
        members.version = 0;
    }
    let seed = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
    let member = MemberConfig {
        id,
        members,
        past,
        seed,
    };
    let member = Member::start(shard.replica.clone(), member, shard.links.clone()).await?;
    shard.member.get_or_init(|| member.clone());
    replication
        .tasks
        .spawn(keep_finding_peers(replication.clone(), shard.clone(), id));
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
    let name = replication.contacts().name_of(peer);
    if let Some(older) = shard.links.open.borrow_mut().insert(peer, link.clone()) {
        older.close();
    }
    if shard.id == CONTROL_SHARD {
        tracing::info!("connected to the member {name}, in store format {format}");
    }
    member.greet(peer);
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
    let mut links = shard.links.open.borrow_mut();
    links.retain(|_, known| !Rc::ptr_eq(known, &link));
    if let Some(cause) = cause.filter(|_| shard.id == CONTROL_SHARD) {
        tracing::warn!("lost the connection to the member {name}: {cause}");
    }
}

/// The members of the group, and those that this shard has yet to drop, each with its address.
fn listed(replication: &Replication, shard: &ReplicatedShard) -> BTreeMap<MemberId, String> {
    let lists = [
        shard.member.get().map(|it| it.members()),
        replication.contacts().members.clone(),
    ];
    let listings = lists.iter().flatten().flat_map(|it| &it.list);
    listings.map(|it| (it.id, it.address.clone())).collect()
}

async fn keep_finding_peers(
    replication: Rc<Replication>,
    shard: Rc<ReplicatedShard>,
    own: MemberId,
) {
    let changed = || {
        replication
            .tasks
            .unless_stopping(replication.leaders_changed.notified())
    };
    loop {
        for peer in listed(&replication, &shard)
            .into_keys()
            .filter(|&it| it != own)
        {
            if shard.links.dialled.borrow_mut().insert(peer) {
                let dialling = keep_dialling(replication.clone(), shard.clone(), peer, own < peer);
                replication.tasks.spawn(dialling);
            }
        }
        if changed().await.is_none() {
            return;
        }
    }
}

async fn keep_dialling(
    replication: Rc<Replication>,
    shard: Rc<ReplicatedShard>,
    peer: MemberId,
    is_first: bool,
) {
    let connect = async |address: &str| -> Result<_, HandshakeError> {
        let contacts = replication.contacts();
        let (stream, theirs) = contacts.dial(address, shard.id, Purpose::Replicate).await?;
        theirs.check_member(peer)?;
        Ok((Link::new(stream, Part::Member), theirs.format()?))
    };
    let (mut pause, mut was_connected) = (Duration::ZERO, !is_first);
    while replication.tasks.sleep(pause).await
        && let Some(address) = listed(&replication, &shard).remove(&peer)
    {
        pause = if is_first {
            REDIAL_PAUSE
        } else {
            SECOND_DIAL_PAUSE
        };
        let is_connected = shard.links.has(peer);
        if std::mem::replace(&mut was_connected, is_connected && !is_first) || is_connected {
            continue;
        }
        match replication.tasks.unless_stopping(connect(&address)).await {
            Some(Ok((link, format))) => exchange(&replication, &shard, peer, format, link).await,
            Some(Err(error)) if shard.id == CONTROL_SHARD => {
                let text = format!("no connection to the member at {address}: {error}");
                replication.warnings.warn(text);
            }
            _ => {}
        }
    }
    shard.links.dialled.borrow_mut().remove(&peer);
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
    // With no space to record a new term, a member never learns who leads the control log now.
    let must_give_way = || match replication.wanted_leader.get() {
        Some(wanted) => wanted != own,
        None => !member.is_fit(),
    };
    let is_due = || {
        replication
            .leaders_changed
            .until(|| must_give_way() && member.status().is_leading)
    };
    while replication.tasks.unless_stopping(is_due()).await.is_some() {
        let status = member.status();
        let successor = replication
            .wanted_leader
            .get()
            .or(status.fit.first().copied());
        if let Some(successor) = successor.filter(|it| status.in_step.contains(it)) {
            member.hand_over(successor);
        }
        runtime::timeout(HAND_OVER_PERIOD, replication.leaders_changed.notified()).await;
    }
}
