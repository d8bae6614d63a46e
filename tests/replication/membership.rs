//! Which stores may be in a group together, and how one leaves it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use corestage_shards::store::FORMAT_VERSION;
use serde_json::{Value, json};

use crate::common::{Node, PATIENCE};
use crate::raft::Group;
use crate::relay::{self, CONTROL_LOG};
use crate::slaves::master;
use crate::traffic::{User, draft};
use crate::{Site, TOPIC, empty_disk, info, leave_group};

fn files_in(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|it| it.unwrap().path());
    let read = |path: PathBuf| match path.is_dir() {
        true => files_in(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    paths.flat_map(read).collect()
}

#[track_caller]
fn assert_refused(node: &mut Node, cause: &str) {
    let before = files_in(&node.store());
    node.spawn(node.command());
    node.wait_for_log(cause);
    assert!(!node.wait_for_exit().success());
    assert!(files_in(&node.store()) == before, "the store was changed");
}

#[test]
fn a_member_leaves_its_group_only_by_the_command() {
    let mut group = Group::new(|node| node).start();
    group.send("first");
    group.assert_all_hold(&["first"]);
    let member = &mut group.members[0];
    assert!(!leave_group(member).status.success(), "the store is in use");
    member.kill();
    member.configure("enableDLegerCommitLog", false);
    for (role, id) in [("SLAVE", 1), ("ASYNC_MASTER", 0)] {
        member.configure("brokerRole", role);
        member.configure("brokerId", id);
        assert_refused(member, "corestage store leave-group");
    }
    member.configure("enableDLegerCommitLog", true);
    member.restart();
    group.send("second");
    group.assert_all_hold(&["first", "second"]);

    group.members.iter_mut().for_each(Node::kill);
    let member = &mut group.members[0];
    assert!(leave_group(member).status.success());
    let again = String::from_utf8(leave_group(member).stderr).unwrap();
    assert!(again.contains("belongs to no Raft group"), "{again}");
    let before = files_in(&member.store());
    member.spawn(member.command());
    member.wait_for_log("still waiting for the other members");
    member.kill();
    assert!(files_in(&member.store()) == before, "the store was changed");
    member.configure("enableDLegerCommitLog", false);
    member.restart();
    let mut user = User::of(member);
    user.produce_all("alone");
    let mut held = user.retained(0);
    held.dedup();
    assert_eq!(held, ["first", "second", "alone"]);
}

#[test]
fn a_member_of_an_earlier_founding_is_refused_and_nothing_is_erased() {
    const REFUSAL: &str = "different foundings";
    let mut group = Group::new(|node| node).start();
    group.send("first");
    group.assert_all_hold(&["first"]);
    group.members[0].kill();
    group.leader_besides(Some(0));
    group.send("only in the old group");
    group.members[1..].iter_mut().for_each(Node::kill);

    let store = group.members[2].store().read_link().unwrap();
    let aside = store.with_extension("aside");
    fs::rename(&store, &aside).unwrap();
    fs::create_dir(&store).unwrap();
    empty_disk(&group.members[1]);
    let founder = &mut group.members[0];
    assert!(leave_group(founder).status.success());
    founder.configure("enableDLegerCommitLog", false);
    founder.restart();
    assert!(founder.terminate().success());
    founder.configure("enableDLegerCommitLog", true);
    let mut group = group.start();
    (0..200).for_each(|_| _ = group.produce(draft(TOPIC, 0, "acknowledged")));

    group.members[2].kill();
    fs::remove_dir_all(&store).unwrap();
    fs::rename(&aside, &store).unwrap();
    group.members[2].restart();
    group.members.iter().for_each(|it| it.wait_for_log(REFUSAL));
    assert_eq!(
        info(&group.members[2], "replicationCaughtUp").unwrap(),
        "false"
    );
    let leader = group.send("last");
    let held = User::of(&group.members[leader]).retained(0);
    assert!(held.iter().filter(|it| *it == "acknowledged").count() >= 200);

    // An empty member cannot tell which of the two is meant.
    let member = &mut group.members[1];
    member.kill();
    empty_disk(member);
    member.spawn(member.command());
    member.wait_for_log(REFUSAL);
    assert!(!member.store().join("manifest.json").exists());
}

/// Goes through the handshake as a slave whose identity has these fields, and gives the master's identity.
fn call_as(master: &Node, fields: Value) -> (TcpStream, Value) {
    let mut stream = TcpStream::connect(master.ports.replication()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
        .write_all(&[&b"CORESTG"[..], &[CONTROL_LOG]].concat())
        .unwrap();
    let send = |message: &Value| relay::send(&stream, message.to_string().as_bytes()).unwrap();
    let receive = || serde_json::from_slice::<Value>(&relay::receive(&stream).unwrap()).unwrap();
    send(&json!({"protocol": 1, "nonce": vec![0; 16], "listed": null}));
    assert!(receive()["Ok"].is_array());
    send(&Value::Null);
    let theirs = receive()["Ok"][1].take();
    let mut ours = json!({"broker_name": "broker-a", "group": null, "member": null, "holding": theirs["holding"]});
    ours["holding"]["Shared"]["formatVersion"] = fields["format_version"].clone();
    ours.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    send(&ours);
    (stream, theirs)
}

#[test]
fn peers_need_a_store_format_that_both_know() {
    let site = Site::new();
    let master = master(&site, "ASYNC_MASTER").start();
    let older = FORMAT_VERSION - 1;
    let (stream, identity) = call_as(&master, json!({"format_version": older}));
    assert!(relay::receive(&stream).is_err());
    master.wait_for_log(&format!(
        "in store format {older}, and this broker in {FORMAT_VERSION}"
    ));
    // With these, a broker of format 1 names the two formats in its own log.
    assert_eq!(identity["format_version"], FORMAT_VERSION);
    assert_eq!(
        identity["holding"]["Shared"]["formatVersion"],
        FORMAT_VERSION
    );

    let slave = json!({"broker_id": 1, "run": 1});
    let newer =
        json!({"format_min": FORMAT_VERSION, "format_version": FORMAT_VERSION + 1, "slave": slave});
    let (stream, _) = call_as(&master, newer);
    assert!(relay::receive(&stream).is_ok());
}
