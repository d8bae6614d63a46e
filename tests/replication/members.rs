//! `corestage member`, and the ways into a group and out of a lost one.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::common::{Node, corestage, wait_until};
use crate::raft::Group;
use crate::traffic::{User, draft};
use crate::{TOPIC, empty_disk, registered, store_tool, wait_for_info};

impl Group {
    pub fn member_command(&self, arguments: &[&str]) -> Command {
        let (mut command, namesrv) = (
            corestage(self.site.namesrv.dir()),
            self.site.namesrv.namesrv_addr(),
        );
        command.arg("member").args(arguments).args([
            "--json",
            "--broker",
            "broker-a",
            "-n",
            &namesrv.to_string(),
        ]);
        command.stdout(std::process::Stdio::piped());
        command
    }

    /// The members' names and roles afterwards, or what it complains of.
    pub fn member(&self, arguments: &[&str]) -> Result<Vec<String>, String> {
        let output = self.member_command(arguments).output().unwrap();
        if !output.status.success() {
            return Err(String::from_utf8(output.stderr).unwrap());
        }
        let listing: Value = serde_json::from_slice(&output.stdout).unwrap();
        let describe = |it: &Value| {
            format!(
                "{} {}",
                it["name"].as_str().unwrap(),
                it["role"].as_str().unwrap()
            )
        };
        Ok(Vec::from_iter(
            listing["members"].as_array().unwrap().iter().map(describe),
        ))
    }

    fn item(&self, n: usize) -> String {
        format!("n{n}-{}", self.members[n].ports.replication())
    }

    /// Starts another member, which knows only of the one with the number `known`.
    fn start_newcomer(&mut self, known: usize) -> String {
        let n = self.members.len();
        self.members.push(
            self.site
                .broker()
                .unset("shardCount")
                .set("enableDLegerCommitLog", true),
        );
        let (item, peers) = (
            self.item(n),
            format!("{};{}", self.item(n), self.item(known)),
        );
        let node = &mut self.members[n];
        node.configure("dLegerGroup", "RaftNode00");
        node.configure("dLegerPeers", peers);
        node.configure("dLegerSelfId", format!("n{n}"));
        node.spawn(node.command());
        node.wait_for_log(&format!("corestage member add {item}"));
        item
    }
}

#[test]
fn a_group_replaces_its_members_while_it_serves() {
    let mut group = Group::new(|node| node).start();
    group.send("first");
    group.commit_everywhere(0, 1);
    group.member(&["lead", "n0"]).unwrap();
    group.members[2].kill();
    let refusal = |group: &Group, arguments: &[&str]| group.member(arguments).unwrap_err();
    wait_until("the loss to show", || {
        group
            .member_command(&["list"])
            .output()
            .is_ok_and(|it| it.stdout.windows(5).any(|it| it == b"false"))
    });
    assert!(
        refusal(&group, &["remove", "n1"]).contains("no majority, as these are down or behind: n2")
    );
    assert!(refusal(&group, &["remove", "n9"]).contains("has no member n9"));
    assert!(refusal(&group, &["add", "n1-127.0.0.1:1"]).contains("remove that member first"));

    // A dead member does not keep its replacement waiting.
    let item = group.start_newcomer(1);
    assert!(
        refusal(&group, &["add", &item.replace("n3", "n4")]).contains("its dLegerSelfId is \"n3\"")
    );
    assert_eq!(group.member(&["add", &item]).unwrap()[3], "n3 follower");
    group.member(&["remove", "n2"]).unwrap();
    assert_eq!(group.member(&["remove", "n0"]).unwrap().len(), 2);
    assert!(group.members[0].wait_for_exit().success());
    assert_eq!(
        group.member(&["lead", "n3"]).unwrap(),
        ["n1 follower", "n3 leader"]
    );
    assert_eq!(User::of(&group.members[3]).committed(0), Some(1));
    group.send("second");

    // One knows of its removal, and the other learns of it.
    group.members[2].spawn_again();
    assert!(group.members[2].wait_for_exit().success());
    for removed in [0, 2] {
        group.members[removed].spawn_again();
        assert!(!group.members[removed].wait_for_exit().success());
        assert!(
            group.members[removed]
                .log()
                .contains("has been removed from its Raft group")
        );
    }

    // The stored members count, and not dLegerPeers, also for a member with a new disk.
    group.members[3].kill();
    empty_disk(&group.members[3]);
    group.members[1].kill();
    group.members[1].restart();
    group.members[3].restart();
    group.members.remove(2);
    group.members.remove(0);
    group.send("third");
    group.assert_all_hold(&["first", "second", "third"]);
    wait_until("only the two", || registered(&group.site).len() == 2);
    assert!(
        registered(&group.site)
            .keys()
            .all(|id| [0, 2, 4].contains(id))
    );
}

#[test]
fn a_master_and_its_slave_become_a_group_and_keep_their_stores() {
    let mut group = Group::new(|node| node);
    let [master, slave, third] = &mut group.members[..] else {
        unreachable!()
    };
    master.configure("brokerRole", "SYNC_MASTER");
    slave.configure("brokerRole", "SLAVE");
    slave.configure("brokerId", 1);
    for node in [&mut *master, &mut *slave] {
        node.configure("enableDLegerCommitLog", false);
        node.restart();
    }
    wait_for_info(master, "replicationConfirmingSlave", "1");
    User::of(master).produce_all("before");
    User::of(master).commit(0, 1);
    third.spawn_again();
    for node in [&mut *master, &mut *slave] {
        assert!(node.terminate().success());
        node.configure("enableDLegerCommitLog", true);
    }
    slave.spawn_again();
    // The founder needs nobody's copy in order to serve.
    master.restart();
    [&*slave, &*third]
        .iter()
        .for_each(|it| it.signal(Signal::STOP));
    if !master.log().contains("the members of the group are now") {
        wait_until("a send", || {
            User::of(master).send_code(draft("Early", 0, "alone")) == 0
        });
    }
    [&*slave, &*third]
        .iter()
        .for_each(|it| it.signal(Signal::CONT));
    wait_until("three voters", || {
        group
            .member(&["list"])
            .unwrap()
            .iter()
            .all(|it| !it.ends_with("learner"))
    });
    assert!(
        group.members[1]
            .log()
            .contains("this store was a slave's, and joins")
    );

    group.members[0].kill();
    let leader = group.leader_besides(Some(0));
    group.members[0].restart();
    group.send("after");
    group.assert_all_hold(&["before", "after"]);
    assert_eq!(User::of(&group.members[leader]).committed(0), Some(1));
}

#[test]
fn one_command_recovers_from_a_lost_majority() {
    let mut group = Group::new(|node| node).start();
    group.send("first");
    group.assert_all_hold(&["first"]);
    group.members.iter_mut().for_each(Node::kill);
    assert!(
        store_tool(&group.members[1], "recover-group")
            .status
            .success()
    );
    group.members[1].restart();
    assert_eq!(group.member(&["list"]).unwrap(), ["n1 leader"]);
    group.on_master(|user| user.send_code(draft(TOPIC, 0, "second")) == 0);
    group.members[1].kill();
    group.members[1].restart();

    empty_disk(&group.members[0]);
    group.members[0].spawn_again();
    group.members[0].wait_for_log("corestage member add");
    group.member(&["add", &group.item(0)]).unwrap();
    group.members[0].wait_until_ready();
    let held = User::of(&group.members[1]).retained(0);
    assert_eq!((&*held[0], &*held[held.len() - 1]), ("first", "second"));
    wait_until("the copy", || {
        User::of(&group.members[0]).retained(0) == held
    });
}

#[test]
fn a_sole_founder_with_a_new_disk_founds_no_second_group() {
    let mut group = Group::new(|node| node);
    group.members.truncate(1);
    let own = group.item(0);
    group.members[0].configure("dLegerPeers", &own);
    group.members[0].restart();
    for _ in 0..2 {
        let item = group.start_newcomer(0);
        group.member(&["add", &item]).unwrap();
    }
    group.send("first");
    group.members[0].kill();
    empty_disk(&group.members[0]);
    group.members[0].spawn_again();
    group.members[0].wait_for_log("name that member in dLegerPeers");
    group.members[0].kill();
    let peers = format!("{own};{}", group.item(1));
    group.members[0].configure("dLegerPeers", peers);
    group.members[0].restart();
    group.assert_all_hold(&["first"]);
}
