use std::time::Instant;

use corestage::model::SubscriptionGroupConfig;
use corestage::protocol::{Request, RequestCode};
use rustix::process::Signal;

use crate::common::{Node, wait_for, wait_until};
use crate::traffic::{Draft, GROUP, Receipt, User, draft, long_poll, pull, texts};
use crate::{
    QUEUES, SECRET, Site, TOPIC, assert_copies, empty_disk, leave_group, registered, wait_for_info,
};

pub struct Group {
    pub members: Vec<Node>,
    pub site: Site,
}

impl Group {
    /// Three members that are not running, with the store paths of RocketMQ's DLedger samples.
    pub fn new(configure: impl Fn(Node) -> Node) -> Self {
        let site = Site::new();
        let nodes = Vec::from_iter((0..3).map(|_| site.broker()));
        let peers = (0..)
            .zip(&nodes)
            .map(|(n, it)| format!("n{n}-{}", it.ports.replication()));
        let peers = Vec::from_iter(peers).join(";");
        let member = |(n, node): (u32, Node)| {
            let log = node.store().join("commitlog");
            configure(node)
                .set("storePathCommitLog", log.display())
                .set("enableDLegerCommitLog", true)
                .set("dLegerGroup", "RaftNode00")
                .set("dLegerPeers", &peers)
                .set("dLegerSelfId", format!("n{n}"))
        };
        let members = (0..).zip(nodes).map(member).collect();
        Self { members, site }
    }

    pub fn start(mut self) -> Self {
        self.members
            .iter_mut()
            .for_each(|it| it.spawn(it.command()));
        self.members.iter_mut().for_each(Node::wait_until_ready);
        self
    }

    /// The member that the name server calls the master.
    pub fn routed(&self) -> Option<usize> {
        let master = registered(&self.site).remove(&0)?;
        self.members
            .iter()
            .position(|it| it.broker_addr().to_string() == master)
    }

    pub fn leader_besides(&self, old: Option<usize>) -> usize {
        wait_for("a leader", || self.routed().filter(|&new| Some(new) != old))
    }

    /// Tries until a master takes the request, as a loaded machine may cause an election at any time.
    pub fn on_master(&self, mut attempt: impl FnMut(&mut User) -> bool) -> usize {
        wait_for("a master that accepts", || {
            self.routed()
                .filter(|&it| attempt(&mut User::of(&self.members[it])))
        })
    }

    pub fn insist(&self, request: Request) {
        self.on_master(|user| user.code(request.clone()) == 0);
    }

    pub fn produce(&self, draft: Draft<'_>) -> Receipt {
        let mut answer = None;
        self.on_master(|user| {
            answer
                .insert(user.try_produce(&draft).unwrap())
                .response_code()
                .0
                == 0
        });
        Receipt::of(&answer.unwrap())
    }

    /// Commits to the master alone, until every member has the offset.
    pub fn commit_everywhere(&self, queue: i32, offset: i64) {
        self.on_master(|user| {
            user.commit(queue, offset);
            self.members
                .iter()
                .all(|it| User::of(it).has_copied_offset(queue, offset))
        });
    }

    /// Sends to every queue, makes the consumer group, and gives the master.
    pub fn send(&self, text: &str) -> usize {
        for queue in 0..QUEUES {
            self.produce(draft(TOPIC, queue, text));
        }
        self.on_master(|user| user.pull_code(pull(TOPIC, 0, 0)) == 0)
    }

    /// On every member, apart from repeats of a send whose outcome was unknown.
    #[track_caller]
    pub fn assert_all_hold(&self, expected: &[&str]) {
        for (member, queue) in self
            .members
            .iter()
            .flat_map(|it| (0..QUEUES).map(move |queue| (it, queue)))
        {
            let mut user = User::of(member);
            wait_until("every message", || {
                if !user.has_topic(TOPIC) || user.retry_max().is_none() {
                    return false;
                }
                let messages = user.read_queue(TOPIC, queue);
                let mut held = texts(&messages);
                held.dedup();
                assert!(expected.starts_with(&held), "{held:?}");
                held == expected
            });
        }
    }
}

#[test]
fn a_failover_keeps_messages_topics_groups_offsets_timers_and_transactions() {
    let configure = |node: Node| {
        node.set("replicationSecret", SECRET)
            .set("messageDelayLevel", "2s")
    };
    let mut group = Group::new(configure).start();
    group.send("first");
    let mut readers = SubscriptionGroupConfig::new(GROUP);
    readers.retry_max_times = 3;
    group
        .insist(Request::new(RequestCode::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP).json_body(&readers));
    group.commit_everywhere(0, 1);
    wait_for("each member to register under its id", || {
        let (leader, registered) = (group.routed()?, registered(&group.site));
        let has_its_id = |(n, member): (usize, &Node)| {
            let id = if n == leader { 0 } else { n as i64 + 1 };
            registered.get(&id) == Some(&member.broker_addr().to_string())
        };
        group
            .members
            .iter()
            .enumerate()
            .all(has_its_id)
            .then_some(leader)
    });
    group.produce(draft("Doomed", 0, "old life"));
    group.insist(Request::new(RequestCode::DELETE_TOPIC_IN_BROKER).field("topic", "Doomed"));
    let half = group.produce(draft("Held", 0, "half").half());
    let delayed = group.produce(draft("Held", 1, "delayed").with("DELAY", 1));
    let old = group.leader_besides(None);

    let killed = Instant::now();
    group.members[old].kill();
    group.leader_besides(Some(old));
    let new = group.send("second");
    println!("the failover took {:?}", killed.elapsed());
    let mut user = User::of(&group.members[new]);
    assert_eq!((user.committed(0), user.retry_max()), (Some(1), Some(3)));
    assert!(user.has_topic("Held") && !user.has_topic("Doomed"));
    group.produce(draft("Doomed", 0, "new life"));
    assert_eq!(user.message("Doomed", 0, 0).text(), "new life");
    group.on_master(|user| user.code(half.verdict(8)) == 0 || user.max_offset("Held", 0) > 0);
    // A held message's offset counts those of its kind, and so the repeats of its send.
    let deliveries = delayed.queue_offset as usize + 1;
    user.message("Held", 1, deliveries as i64 - 1);

    group.members[old].restart();
    group.send("third");
    group.assert_all_hold(&["first", "second", "third"]);
    let mut user = User::of(&group.members[old]);
    assert_eq!(texts(&user.read_queue("Held", 0)), ["half"]);
    assert_eq!(
        texts(&user.read_queue("Held", 1)),
        vec!["delayed"; deliveries]
    );
}

#[test]
fn a_leader_without_a_majority_acknowledges_nothing_and_withdraws() {
    let group = Group::new(|node| node).start();
    let leader = group.send("first");
    let signal_others = |signal| {
        let others = group
            .members
            .iter()
            .enumerate()
            .filter(|(n, _)| *n != leader);
        others.for_each(|(_, member)| member.signal(signal));
    };
    signal_others(Signal::STOP);
    let mut user = User::of(&group.members[leader]);
    let group_change =
        Request::new(RequestCode::DELETE_SUBSCRIPTIONGROUP).field("groupName", "TOOLS_CONSUMER");
    let send = user.post(&draft(TOPIC, 0, "second")).unwrap();
    assert_ne!(User::of(&group.members[leader]).code(group_change), 0);
    assert_eq!(user.response(send).unwrap().response_code().0, 14);
    wait_until("the leader to withdraw", || group.routed() != Some(leader));
    user.assert_holds(&["first"]);

    signal_others(Signal::CONT);
    let leader = group.send("second");
    group.members[leader].signal(Signal::STOP);
    group.leader_besides(Some(leader));
    group.send("third");
    group.members[leader].signal(Signal::CONT);
    wait_for_info(&group.members[leader], "replicationRole", "follower");
    group.send("fourth");
    group.assert_all_hold(&["first", "second", "third", "fourth"]);
}

#[test]
fn members_restart_one_by_one_and_the_preferred_one_leads() {
    let mut group = Group::new(|node| node.set("preferredLeaderId", "n2")).start();
    let mut sent = Vec::new();
    wait_until("the preferred leader", || group.routed() == Some(2));
    for (n, text) in [(2, "a"), (0, "b"), (1, "c")] {
        group.send(text);
        sent.push(text);
        let offset = sent.len() as i64;
        let leader = group.on_master(|user| {
            user.commit(0, offset);
            true
        });
        wait_for_info(&group.members[leader], "replicationPeers", "2");
        wait_for_info(&group.members[leader], "replicationLagBytes", "0");
        assert!(group.members[n].terminate().success());
        let leader = group.leader_besides(Some(n));
        User::of(&group.members[leader]).wait_for_offset(0, Some(offset));
        group.members[n].restart();
        wait_until("the preferred leader", || group.routed() == Some(2));
    }
    group.assert_all_hold(&sent);
    wait_until("a stop that hands over", || {
        wait_for_info(&group.members[2], "replicationRole", "leader");
        assert!(group.members[2].terminate().success());
        let has_handed_over = group.members[2].log().contains("handing over");
        group.members[2].restart();
        has_handed_over
    });
}

#[test]
fn a_member_that_stops_has_its_long_polls_asked_again() {
    let mut group = Group::new(|node| node).start();
    let leader = group.send("first");
    let mut user = User::of(&group.members[leader]);
    let end = user.max_offset(TOPIC, 0);
    let parked = user.start_pull(&long_poll(TOPIC, 0, end));
    assert_eq!(user.pull_code(pull(TOPIC, 0, end)), 19);
    assert!(group.members[leader].terminate().success());
    assert_eq!(user.response(parked).unwrap().response_code().0, 19);
}

#[test]
fn a_member_with_an_empty_disk_rejoins_and_can_lead() {
    let mut group = Group::new(|node| node).start();
    group.send("first");
    group.commit_everywhere(1, 1);
    group.members[0].kill();
    empty_disk(&group.members[0]);
    group.leader_besides(Some(0));
    group.send("second");
    group.members[0].restart();
    group.assert_all_hold(&["first", "second"]);

    group.members.iter_mut().for_each(Node::kill);
    group
        .members
        .iter_mut()
        .for_each(|it| it.configure("preferredLeaderId", "n0"));
    let group = group.start();
    wait_until("the rejoined member to lead", || group.routed() == Some(0));
    assert_eq!(User::of(&group.members[0]).committed(1), Some(1));
    group.send("third");
    group.assert_all_hold(&["first", "second", "third"]);
}

#[test]
fn a_store_with_data_founds_a_group_and_cannot_join_one() {
    let mut group = Group::new(|node| node);
    let run_alone = |node: &mut Node, text| {
        node.configure("enableDLegerCommitLog", false);
        node.restart();
        User::of(node).produce_all(text);
        User::of(node).commit(0, 1);
        assert!(node.terminate().success());
        node.configure("enableDLegerCommitLog", true);
    };
    run_alone(&mut group.members[1], "alone");
    let mut group = group.start();
    let leader = group.send("together");
    group.assert_all_hold(&["alone", "together"]);
    for member in &group.members {
        assert_copies(member, &group.members[leader]);
        User::of(member).wait_for_offset(0, Some(1));
    }

    let deserter = &mut group.members[2];
    deserter.kill();
    deserter.configure("dLegerSelfId", "n1");
    deserter.spawn(deserter.command());
    assert!(!deserter.wait_for_exit().success());
    assert!(deserter.log().contains("is that of the member n2"));
    deserter.configure("dLegerSelfId", "n2");
    assert!(leave_group(deserter).status.success());
    run_alone(deserter, "apart");
    deserter.spawn(deserter.command());
    assert!(!deserter.wait_for_exit().success());
    assert!(deserter.log().contains("belongs to no Raft group"));
}
