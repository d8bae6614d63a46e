//! Takes each caller of the replication port to the core of its shard, and there to what it has come for.

use std::cell::Cell;
use std::rc::Rc;

use corestage_shards::runtime::{self, CoreId};

use super::forwarding::ANY_SHARD;
use super::handshake::{self, HandshakeError};
use super::identity::Purpose;
use super::link::Link;
use super::listener::{Caller, ReplicaListener};
use super::{Replication, peers, stream};
use crate::config::Part;
use crate::router::CONTROL_CORE;

/// It runs on the control core, until the broker stops.
pub(super) async fn serve(replication: Rc<Replication>, listener: runtime::Listener) {
    let (registration, own) = (
        replication.metadata().registration.clone(),
        replication.clone(),
    );
    let name_servers =
        move || Vec::from_iter(registration.name_servers().into_iter().map(|it| it.0));
    let members = move || {
        let contacts = own.contacts();
        let listings = contacts.members.iter().flat_map(|it| &it.list);
        Vec::from_iter(listings.map(|it| it.address.clone()))
    };
    let router = &replication.router;
    let port = ReplicaListener::new(
        router.config(),
        router.security.tls.clone(),
        name_servers,
        members,
    );
    let (host, count) = (replication.clone(), Rc::new(Cell::new(0usize)));
    let on_call = move |caller: Caller| {
        let router = &host.router;
        let core = match caller.shard {
            ANY_SHARD => CoreId(count.replace(count.get().wrapping_add(1)) % router.cores().len()),
            shard if shard.index() < router.shard_count => router.core_of(shard),
            _ => CONTROL_CORE,
        };
        router.post(core, |it: &Rc<Replication>| {
            it.tasks.spawn(take(it.clone(), caller))
        });
    };
    port.serve(listener, replication.tasks.stopping(), on_call)
        .await;
}

async fn take(replication: Rc<Replication>, caller: Caller) {
    match receive(&replication, &caller).await {
        // It only asked which store this broker holds.
        Ok(()) | Err(HandshakeError::NotJoined) => {}
        Err(error) => {
            let text = format!("not replicating with the caller at {}: {error}", caller.ip);
            replication.warnings.warn(text);
        }
    }
}

async fn receive(replication: &Rc<Replication>, caller: &Caller) -> Result<(), HandshakeError> {
    let contacts = replication.contacts();
    let mut ours = contacts.identity(Purpose::Replicate);
    ours.members = contacts
        .members
        .as_deref()
        .filter(|_| caller.shard != ANY_SHARD)
        .cloned();
    let answer = handshake::answer(&contacts.config, &contacts.security, &ours, caller);
    let Some(answered) = replication.tasks.unless_stopping(answer).await else {
        return Ok(());
    };
    let (stream, theirs) = answered?;
    theirs.store()?.check(&contacts.store)?;
    if replication.part == Part::Master {
        let slave = theirs.slave.ok_or(HandshakeError::Malformed)?;
        stream::feed(replication, caller, slave, Link::new(stream, Part::Master)).await;
        return Ok(());
    }
    // One that this member does not list is new to it, or has yet to hear of its own removal.
    let peer = theirs.member.filter(|&it| Some(it) != ours.member);
    let peer = peer.ok_or(HandshakeError::Malformed)?;
    match (theirs.purpose, replication.shard(caller.shard)) {
        (Purpose::Forward(forwarded), _) => replication.take_in(stream, forwarded, peer).await?,
        (Purpose::Release, _) => replication.release(peer).await,
        (Purpose::Probe, _) => {}
        (Purpose::Replicate, Some(shard)) => {
            let link = Link::new(stream, Part::Member);
            peers::exchange(replication, &shard, peer, theirs.format()?, link).await;
        }
        (Purpose::Fetch, Some(shard)) => {
            let link = Link::new(stream, Part::Member);
            // The caller reports what goes wrong.
            drop(
                replication
                    .tasks
                    .unless_stopping(shard.replica.serve_fetches(&link))
                    .await,
            );
        }
        (_, None) => return Err(HandshakeError::Malformed),
    }
    Ok(())
}
