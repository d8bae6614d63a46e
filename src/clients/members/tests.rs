use super::*;
use crate::model::limits::{GROUP_MEMBERS_MAX, GROUP_SUBSCRIPTIONS_MAX, SUBSCRIPTION_BYTES_MAX};
use crate::model::{ConsumerData, MessageModel, SubscriptionData};
use crate::net::ConnectionId;
use crate::router::CONTROL_CORE;

const TIMEOUT: Duration = Duration::from_secs(120);

fn peer(number: usize) -> Peer {
    Peer {
        core: CONTROL_CORE,
        connection: ConnectionId(number as u64),
    }
}

fn member(id: &str, last_heartbeat: Instant) -> Member {
    let client = Client {
        may_be_second: false,
        protocol: "remoting",
        id: ClientId::new(id),
        address: ([127, 0, 0, 1], 1).into(),
        language: Language::JAVA,
        version: Version::OURS,
    };
    Member {
        client: client.into(),
        last_heartbeat,
    }
}

fn data(subscriptions: &[(&str, &str, i64)]) -> ConsumerData {
    let subscription = |&(topic, tags, sub_version): &(&str, &str, i64)| SubscriptionData {
        topic: topic.into(),
        sub_string: tags.into(),
        sub_version,
        ..SubscriptionData::default()
    };
    ConsumerData {
        group_name: "g".into(),
        subscription_data_set: subscriptions.iter().map(subscription).collect(),
        ..ConsumerData::default()
    }
}

impl Consumers {
    fn heartbeat(&mut self, peer: Peer, member: Member, data: &ConsumerData) -> Result<(), Limit> {
        let compiled = self.admit(peer, data)?.compile(data);
        self.enter(peer, member, compiled)
    }

    fn close(&mut self, peer: Peer) {
        while self.leave_any(peer) {}
    }
}

fn effects(consumers: &mut Consumers) -> Vec<String> {
    let describe = |effect| match effect {
        Effect::Publish(Publication { subscriptions, .. }) => {
            let Some(table) = subscriptions else {
                return "withdraw".to_owned();
            };
            let entries = table.by_topic.iter();
            let entries = entries.map(|(topic, it)| format!(" {topic}={}", it.data.sub_string));
            let mut entries: Vec<_> = entries.collect();
            entries.sort();
            format!("publish{}", entries.concat())
        }
        Effect::Rebalance(_) => "rebalance".to_owned(),
        Effect::Warn(mismatch) => mismatch.difference,
        Effect::WarnOfSharedId(warning) => warning,
    };
    consumers.take_effects().into_iter().map(describe).collect()
}

fn beat(all: &mut Consumers, n: usize, topics: &[(&str, &str, i64)]) -> Vec<String> {
    let member = member(&format!("client-{n}"), Instant::now());
    all.heartbeat(peer(n), member, &data(topics)).unwrap();
    effects(all)
}

#[test]
fn a_group_is_told_of_new_members_and_topics_but_not_of_expressions() {
    let all = &mut Consumers::default();
    assert_eq!(beat(all, 1, &[("T", "a", 5)]), ["publish T=a", "rebalance"]);
    assert_eq!(beat(all, 1, &[("T", "a", 5)]), [""; 0]);
    assert_eq!(beat(all, 1, &[("T", "older", 4)]), ["publish T=older"]);
    assert_eq!(beat(all, 1, &[("T", "b", 6)]), ["publish T=b"]);
    assert_eq!(beat(all, 1, &[("U", "*", 1)]), ["publish U=*", "rebalance"]);
    assert_eq!(beat(all, 2, &[("U", "*", 1)]), ["publish U=*", "rebalance"]);
    all.close(peer(1));
    assert_eq!(effects(all), ["publish U=*", "rebalance"]);
    all.leave(peer(2), &Group::new("g"));
    assert_eq!(effects(all), ["withdraw"]);
    assert_eq!(beat(all, 3, &[]), ["publish", "rebalance"]);
}

#[test]
fn a_mismatch_is_reported_once_until_the_members_agree() {
    let all = &mut Consumers::default();
    let warning = r#"from T the first takes tags "a||b" and the second tags "c""#;
    beat(all, 1, &[("T", "b || a", 1), ("%RETRY%g", "*", 1)]);
    beat(all, 2, &[("T", "a||b", 1)]);
    assert!(!all.group("g").unwrap().is_mismatched());
    let mut warns = |n, tags| beat(all, n, &[("T", tags, 1)]).contains(&warning.to_owned());
    let steps = [(2, "c"), (2, "c"), (1, "a||b"), (2, "a||b"), (2, "c")];
    let warned = steps.map(|(n, tags)| warns(n, tags));
    assert_eq!(warned, [true, false, false, false, true]);
}

#[test]
fn a_groups_table_is_made_of_those_of_the_members_that_are_left() {
    let all = &mut Consumers::default();
    beat(all, 1, &[("T", "paid", 1)]);
    let joined = beat(all, 2, &[("T", "debug", 2), ("U", "*", 2)]);
    assert_eq!(joined[0], "publish T=debug U=*");
    assert_eq!(all.disagreements()["g"].sources.len(), 2);
    all.close(peer(2));
    assert_eq!(effects(all), ["publish T=paid", "rebalance"]);
    assert!(all.disagreements().is_empty() && !all.group("g").unwrap().is_mismatched());
}

#[test]
fn a_member_that_broadcasts_holds_no_offset() {
    let all = &mut Consumers::default();
    beat(all, 1, &[("T", "paid", 1)]);
    let broadcasting = ConsumerData {
        message_model: Some(MessageModel::Broadcasting),
        ..data(&[("T", "debug", 2)])
    };
    let second = member("second", Instant::now());
    all.heartbeat(peer(2), second, &broadcasting).unwrap();
    assert!(all.disagreements().is_empty());
    assert!(!all.group("g").unwrap().subscriptions().is_broadcasting());
    all.close(peer(1));
    assert!(all.group("g").unwrap().subscriptions().is_broadcasting());
}

#[test]
fn a_change_reads_one_table_for_each_interest_however_many_members_have_it() {
    let all = &mut Consumers::default();
    for n in 0..1000 {
        beat(all, n, &[("T", ["old", "new"][n % 2], n as i64)]);
    }
    assert_eq!(all.group("g").unwrap().tables().count(), 2);
    assert_eq!(all.disagreements()["g"].sources.len(), 2);
    (0..1000)
        .skip(1)
        .step_by(2)
        .for_each(|n| all.close(peer(n)));
    assert_eq!(effects(all)[998..], ["publish T=old", "rebalance"]);
    assert!(all.disagreements().is_empty());
}

#[test]
fn an_expression_that_does_not_compile_hides_no_other_with_its_text() {
    let all = &mut Consumers::default();
    for (n, kind, text) in [(1, "TAG", "a"), (2, "SQL92", "a > 1"), (3, "SQL", "a > 1")] {
        let mut data = data(&[("T", text, n as i64)]);
        data.subscription_data_set[0].expression_type = kind.into();
        all.heartbeat(peer(n), member("c", Instant::now()), &data)
            .unwrap();
    }
    assert_eq!(all.disagreements()["g"].sources.len(), 2);
}

#[test]
fn all_members_get_one_list_until_it_changes() {
    let all = &mut Consumers::default();
    let list = |all: &Consumers, n| all.group("g").unwrap().client_ids_for(peer(n));
    beat(all, 2, &[]);
    beat(all, 1, &[]);
    let before = list(all, 1);
    assert_eq!(**before, ["client-1", "client-2"].map(ClientId::new));
    beat(all, 2, &[]);
    assert!(Arc::ptr_eq(&before, &list(all, 2)));
    all.close(peer(1));
    assert_eq!(**list(all, 2), [ClientId::new("client-2")]);
}

#[test]
fn a_member_is_silent_only_once_the_timeout_has_passed() {
    let start = Instant::now();
    let is_silent = |time| member("c", start).is_silent(start + time, TIMEOUT);
    assert_eq!([TIMEOUT, TIMEOUT * 2].map(is_silent), [false, true]);
}

#[test]
fn producers_take_turns_and_an_id_finds_its_newest_connection() {
    let (mut all, group, id) = (Producers::default(), Group::new("p"), ClientId::new("c"));
    for n in [1, 2, 1] {
        let member = member("c", Instant::now());
        all.heartbeat(peer(n), member, group.clone()).unwrap();
    }
    let picks = [(); 4].map(|()| all.pick(&group).unwrap());
    assert_eq!(picks, [2, 1, 2, 1].map(peer));
    assert_eq!(all.find(&id), Some(peer(2)));
    assert!(all.leave_any(peer(2)) && !all.leave_any(peer(2)));
    assert_eq!(all.find(&id), Some(peer(1)));
    all.leave_any(peer(1));
    assert_eq!((all.find(&id), all.pick(&group)), (None, None));
}

#[test]
fn a_full_group_keeps_its_members_and_refuses_the_next() {
    let mut all = Consumers::default();
    let mut join = |n: usize| {
        let member = member(&n.to_string(), Instant::now());
        all.heartbeat(peer(n), member, &data(&[]))
    };
    (0..GROUP_MEMBERS_MAX).for_each(|n| join(n).unwrap());
    assert_eq!(join(GROUP_MEMBERS_MAX), Err(Limit::GroupMembers));
    assert_eq!(join(0), Ok(()));
}

#[test]
fn subscriptions_are_bounded_and_their_room_comes_back() {
    let mut all = Consumers::default();
    let member = member("c", Instant::now());
    let many = data(&vec![("T", "*", 1); GROUP_SUBSCRIPTIONS_MAX + 1]);
    let refusal = all.heartbeat(peer(0), member.clone(), &many);
    assert_eq!(refusal, Err(Limit::GroupSubscriptions));

    // Every copy shares this text, which is weighed for each.
    let mut heavy = data(&[("T", "*", 1)]);
    heavy.subscription_data_set[0].tags_set = vec!["x".repeat(1 << 20).into(); 16];
    let fill = |all: &mut Consumers| {
        let mut join = |n| all.heartbeat(peer(n), member.clone(), &heavy);
        let refused = (0..=SUBSCRIPTION_BYTES_MAX >> 24).find(|&n| join(n).is_err());
        assert_eq!(join(refused.unwrap()), Err(Limit::SubscriptionBytes));
        assert_eq!(join(0), Ok(()));
        refused.unwrap()
    };
    let fitted = fill(&mut all);
    (0..fitted).for_each(|n| all.close(peer(n)));
    assert_eq!(fill(&mut all), fitted);
}

#[test]
fn memberships_are_bounded_for_each_connection_and_in_all() {
    let groups = (0..CONNECTION_GROUPS_MAX).map(|n| Group::new(&n.to_string()));
    let (groups, extra) = (Vec::from_iter(groups), Group::new("extra"));
    let mut all = Memberships::default();
    for n in 0..MEMBERS_MAX {
        all.add(peer(n / groups.len()), &groups[n % groups.len()])
            .unwrap();
    }
    assert_eq!(all.add(peer(0), &extra), Err(Limit::ConnectionGroups));
    assert_eq!(all.add(peer(usize::MAX), &extra), Err(Limit::Members));
    all.remove(peer(0), &groups[0]);
    assert_eq!(all.add(peer(usize::MAX), &extra), Ok(()));
}
