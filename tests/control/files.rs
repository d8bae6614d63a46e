//! The metadata files under crashes and damage.

use std::fs;
use std::io::Write;
use std::path::Path;

use corestage::json;

use super::*;
use crate::common::wait_until;

const FILES: [&str; 3] = [
    "topics.json",
    "subscriptionGroup.json",
    "consumerOffset.json",
];
const JOURNAL: &str = "metadata.journal";

type Damage = fn(&mut Vec<u8>);

const DAMAGES: [Damage; 3] = [
    Vec::clear,
    |content| content.truncate(content.len() / 2),
    |content| content.fill(0),
];

fn damage(path: &Path, how: Damage) {
    let mut content = fs::read(path).unwrap();
    how(&mut content);
    fs::write(path, content).unwrap();
}

/// A stopped broker with something in each file.
fn stopped() -> Node {
    let (mut node, mut user) = started();
    user.create_topic("T", 2);
    user.set_group(|group| group.retry_max_times = 3);
    user.fill("T", 0, 2);
    user.fill("T", 1, 2);
    user.ok(commit("T", 0, 1));
    assert!(node.terminate().success());
    node
}

#[track_caller]
fn assert_intact(user: &mut User) {
    assert_eq!(user.topic("T"), Some(TopicConfig::new("T", 2)));
    let groups = user.groups().subscription_group_table;
    assert_eq!(groups[GROUP].retry_max_times, 3);
    assert_eq!(user.committed("T", 0), Some(1));
}

#[track_caller]
fn assert_start_refused(node: &mut Node, name: &str) {
    node.spawn(node.command());
    assert_eq!(node.wait_for_exit().code(), Some(1));
    let (log, path) = (node.log(), file(node, name));
    let last = log.lines().last().unwrap();
    assert!(last.contains(path.to_str().unwrap()), "{last}");
}

/// Saves of this file fail for as long as the returned directory exists.
fn obstruct(node: &Node, name: &str) -> PathBuf {
    let obstacle = file(node, &format!("{name}.tmp"));
    wait_until("a moment between saves", || {
        fs::create_dir(&obstacle).is_ok()
    });
    obstacle
}

fn append_to_journal(node: &Node, text: &str) {
    let journal = fs::File::options().append(true).open(file(node, JOURNAL));
    journal.unwrap().write_all(text.as_bytes()).unwrap();
}

fn journal_line(json: &str) -> String {
    format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes()))
}

#[test]
fn an_acknowledged_change_survives_kill_9() {
    let (mut node, mut user) = started();
    for round in 1..=4 {
        user.create_topic(&format!("T{round}"), round);
        user.ok(delete_topic(&format!("T{}", round - 1)));
        user.set_group(|group| group.retry_max_times = round as i32);
        let before = (user.topics(), user.groups());
        user.produce(traffic::draft(&format!("Auto{round}"), 0, "x"));
        node.kill();

        user = restarted(&mut node);
        let mut topics = user.topics().topic_config_table;
        assert!(topics.remove(&*format!("Auto{round}")).is_some());
        assert_eq!(topics, before.0.topic_config_table);
        assert_eq!(user.groups(), before.1);
    }
}

#[test]
fn the_files_catch_up_by_themselves_and_the_journal_empties() {
    let (node, mut user) = started();
    let pending = (0..500).map(|n| user.send(&put_topic(&format!("T{n}"), 4, 6)).unwrap());
    for opaque in Vec::from_iter(pending) {
        user.response(opaque).unwrap().success().unwrap();
    }
    let read = |name| fs::read(file(&node, name)).unwrap();
    wait_until("the fold", || {
        read(JOURNAL) == b"corestage metadata journal 1\n"
    });
    let saved: TopicConfigWrapper = json::from_slice(&read("topics.json")).unwrap();
    assert_eq!(saved.topic_config_table.len(), 509);
    assert_eq!(saved, user.topics());
}

#[test]
fn damaged_files_fall_back_to_their_copies_and_are_mended() {
    let mut node = stopped();
    for how in DAMAGES {
        FILES
            .iter()
            .for_each(|name| damage(&file(&node, name), how));
        assert_intact(&mut restarted(&mut node));
        let log = node.log();
        for name in FILES {
            let names_it = |line: &&str| line.contains("WARN") && line.contains(name);
            assert!(log.lines().find(names_it).unwrap().contains(".bak"));
        }
        assert!(node.terminate().success());
        for name in FILES {
            let read = |suffix| fs::read(file(&node, &format!("{name}{suffix}"))).unwrap();
            assert_eq!(read(""), read(".bak"));
        }
    }
}

#[test]
fn with_no_good_copy_the_broker_names_the_file_and_touches_nothing() {
    let mut node = stopped();
    for (name, how) in FILES.iter().flat_map(|name| DAMAGES.map(|how| (name, how))) {
        let copies = [file(&node, name), file(&node, &format!("{name}.bak"))];
        let good = fs::read(&copies[0]).unwrap();
        copies.iter().for_each(|copy| damage(copy, how));
        let bad = fs::read(&copies[0]).unwrap();
        assert_start_refused(&mut node, name);
        for copy in copies {
            assert_eq!(fs::read(&copy).unwrap(), bad);
            fs::write(copy, &good).unwrap();
        }
    }
    assert_intact(&mut restarted(&mut node));
}

#[test]
fn removed_files_are_never_passed_over_in_silence_and_cost_no_message() {
    let mut node = stopped();
    for name in FILES {
        fs::remove_file(file(&node, name)).unwrap();
        fs::remove_file(file(&node, &format!("{name}.bak"))).unwrap();
    }
    let mut user = restarted(&mut node);
    for name in FILES {
        let warning = format!("{name} and its .bak copy are missing");
        assert!(node.log().contains(&warning), "{name}");
    }
    user.create_topic("T", 2);
    assert_eq!(user.read_queue("T", 0).len(), 2);
}

#[test]
fn a_backup_that_lags_loses_no_change() {
    let (mut node, mut user) = started();
    let obstacle = obstruct(&node, "topics.json.bak");
    user.create_topic("Late", 1);
    let has_it = |name| {
        fs::read_to_string(file(&node, name))
            .unwrap()
            .contains("Late")
    };
    wait_until("half a fold", || has_it("topics.json"));
    node.wait_for_log("stay in the journal");
    assert!(!has_it("topics.json.bak"));
    node.kill();

    fs::remove_dir(obstacle).unwrap();
    damage(&file(&node, "topics.json"), Vec::clear);
    assert!(restarted(&mut node).topic("Late").is_some());
}

#[test]
fn a_torn_journal_is_cut_and_a_damaged_one_is_reported() {
    let mut node = stopped();
    let line = journal_line(r#"[{"purged":"Other"}]"#);
    append_to_journal(&node, &line[..20]);
    assert_intact(&mut restarted(&mut node));
    assert!(node.log().contains("cutting its last 20 bytes"));
    assert!(node.terminate().success());

    append_to_journal(&node, &(line.replace("Other", "Othes") + &line));
    assert_start_refused(&mut node, JOURNAL);
    damage(&file(&node, JOURNAL), |content| content.fill(0));
    assert_start_refused(&mut node, JOURNAL);
    fs::remove_file(file(&node, JOURNAL)).unwrap();
    assert_intact(&mut restarted(&mut node));
}

#[test]
fn a_deletion_that_only_reached_the_journal_is_finished_at_start() {
    let mut node = stopped();
    let deletion = r#"[{"purging":"T"},{"changed":{"change":{"deleteTopic":"T"},"version":{"counter":10,"timestamp":1}}}]"#;
    append_to_journal(&node, &journal_line(deletion));
    let mut user = restarted(&mut node);
    assert_eq!(user.topic("T"), None);
    user.create_topic("T", 2);
    assert_eq!(
        [0, 1].map(|queue| user.read_from("T", queue, 0).len()),
        [0, 0]
    );
    assert_eq!(user.committed("T", 0), None);
}

#[test]
fn a_deletion_does_not_depend_on_the_export_of_the_offsets() {
    let mut node = stopped();
    node.configure("flushConsumerOffsetInterval", 200);
    let mut user = restarted(&mut node);
    let obstacle = obstruct(&node, "consumerOffset.json");
    user.ok(delete_topic("T"));
    node.wait_for_log("the export of the consumer offsets is out of date");
    node.kill();

    fs::remove_dir(obstacle).unwrap();
    let mut user = restarted(&mut node);
    user.create_topic("T", 1);
    assert_eq!(user.committed("T", 0), None);
}
