//! Retention and full disks, through the real binary. No test depends on how full the machine's disk
//! is: each sets thresholds that every disk is on one side of, or brings a small disk of its own.

mod common;
mod traffic;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

use corestage::protocol::{Request, RequestCode as Code};

use common::{Node, wait_for, wait_until};
use traffic::{GROUP, User, about_queue, draft, pull};

const SEGMENT_BYTES: usize = 64 << 10;
const BODY: [u8; 4000] = [b'x'; 4000];
/// Enough for several segments.
const MESSAGES: i64 = 80;

/// One shard, so that a test knows which segments there are. No hour is the hour to delete.
fn node() -> Node {
    Node::serve()
        .set("shardCount", 1)
        .set("mappedFileSizeCommitLog", SEGMENT_BYTES)
        .set("cleanResourceInterval", 20)
        .set("deleteWhen", "")
}

fn filled(node: &Node) -> User {
    let mut user = User::of(node);
    user.create_topic("T", 1);
    for _ in 0..MESSAGES {
        user.produce(draft("T", 0, BODY));
    }
    user
}

fn restarted(node: &mut Node, settings: &[(&str, &dyn ToString)]) -> User {
    assert!(node.terminate().success());
    for (key, value) in settings {
        node.configure(key, value.to_string());
    }
    node.restart();
    User::of(node)
}

impl User {
    fn min_offset(&mut self, topic: &str) -> i64 {
        self.number(about_queue(Code::GET_MIN_OFFSET, topic, 0), "offset")
    }

    fn delete_expired(&mut self) {
        assert_eq!(self.code(Request::new(Code::DELETE_EXPIRED_COMMITLOG)), 0);
    }

    fn wait_until_old_messages_go(&mut self) {
        wait_until("old messages to go", || self.min_offset("T") > MESSAGES / 2);
    }

    /// The remark of a send that is refused, which must be for want of space.
    fn refusal(&mut self) -> Option<String> {
        let answer = self.try_produce(&draft("T", 0, BODY)).unwrap();
        let refusal = answer.success().err()?;
        assert_eq!(refusal.code.0, 14, "{refusal}");
        assert!(refusal.remark.contains("disk is full"), "{refusal}");
        Some(refusal.remark)
    }
}

#[test]
fn a_request_deletes_what_has_expired_and_nothing_else() {
    let mut node = node().start();
    let mut user = User::of(&node);
    user.produce(draft("Quiet", 0, "only"));
    let mut user = filled(&node);
    user.delete_expired();
    assert_eq!(user.min_offset("T"), 0);

    let mut user = restarted(&mut node, &[("fileReservedTime", &0)]);
    assert_eq!(user.min_offset("T"), 0);
    user.delete_expired();
    let min = user.min_offset("T");
    assert!(min > MESSAGES / 2, "{min}");
    let moved = user.pull(pull("T", 0, 0));
    assert_eq!(moved.response_code().0, 21);
    assert_eq!(moved.required("nextBeginOffset"), Ok(min));
    // The queue is no longer young, so a new group follows its own rule for where to start.
    let offset = about_queue(Code::QUERY_CONSUMER_OFFSET, "T", 0).field("consumerGroup", GROUP);
    assert_eq!(user.code(offset), 22);

    node.kill();
    node.restart();
    let mut user = User::of(&node);
    assert_eq!(user.min_offset("Quiet"), 1);
    assert_eq!(user.produce(draft("Quiet", 0, "next")).queue_offset, 1);
}

#[test]
fn expired_segments_go_in_the_local_hour() {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let in_zone = |hours_east: u64| (since_epoch.as_secs() / 3600 + hours_east) % 24;
    // The hour may end while the test runs.
    let hours = format!("{:02};{:02}", in_zone(9), in_zone(10));
    let mut node = node().set("fileReservedTime", 0).set("deleteWhen", hours);
    let start_in = |node: &mut Node, zone| {
        let mut command = node.command();
        command.env("TZ", zone);
        node.spawn(command);
        node.wait_until_ready();
    };
    start_in(&mut node, "UTC0");
    assert_eq!(filled(&node).min_offset("T"), 0);
    assert!(node.terminate().success());

    start_in(&mut node, "EAST-9");
    User::of(&node).wait_until_old_messages_go();
}

#[test]
fn a_short_disk_refuses_sends_and_deletes_early_only_where_that_is_allowed() {
    let mut node = node().set("cleanFileForciblyEnable", false).start();
    let commit = about_queue(Code::UPDATE_CONSUMER_OFFSET, "T", 0)
        .field("consumerGroup", GROUP)
        .field("commitOffset", 1);
    assert_eq!(filled(&node).code(commit), 0);

    let mut user = restarted(&mut node, &[("diskMinFreeBytes", &i64::MAX)]);
    assert!(user.refusal().unwrap().contains("diskMinFreeBytes"));
    user.delete_expired();
    assert_eq!(user.read_queue("T", 0).len() as i64, MESSAGES);

    let mut user = restarted(&mut node, &[("cleanFileForciblyEnable", &true)]);
    user.wait_until_old_messages_go();
    node.wait_for_log("before they expired");
    let log = node.log();
    let mut warnings = log.lines().filter(|it| it.contains("before they expired"));
    let warning = warnings.next().unwrap();
    assert!(warning.contains("WARN") && !warning.contains("with 0 unconsumed"));
}

#[test]
fn pending_timers_are_not_carried_round_and_round() {
    let mut node = node().start();
    let mut user = User::of(&node);
    user.create_topic("T", 1);
    for _ in 0..MESSAGES {
        user.produce(draft("T", 0, BODY).with("DELAY", 18));
    }
    let mut user = restarted(&mut node, &[("diskMinFreeBytes", &i64::MAX)]);
    node.wait_for_log("shard 0 is left alone");
    user.delete_expired();
    assert!(node.terminate().success());
}

/// A tmpfs that holds the store, in a mount namespace that ends with the server.
struct SmallDisk {
    /// The mount, as seen from outside the namespace.
    root: PathBuf,
}

impl SmallDisk {
    const BYTES: usize = 16 << 20;

    /// Starts the node on it, or says why that cannot be done.
    fn start(node: &mut Node) -> Option<Self> {
        Self::start_at(node, &node.store())
    }

    fn start_at(node: &mut Node, path: &Path) -> Option<Self> {
        let mount = format!(
            r#"mount -t tmpfs -o size={} tmpfs "$0" && exec "$@""#,
            Self::BYTES
        );
        fs::create_dir(path).unwrap();
        let in_namespace = || {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-root-user", "--mount", "sh", "-c", &mount]);
            command.arg(path).stdin(Stdio::null());
            command
        };
        let probe = in_namespace().arg("true").output();
        if !probe.as_ref().is_ok_and(|probe| probe.status.success()) {
            // Not `eprintln!`, which the test harness would hide.
            let notice = "SKIPPED: a full disk is not tested, for want of a mount namespace";
            let notice = format!("{notice}: {probe:?}\n");
            io::stderr().write_all(notice.as_bytes()).unwrap();
            return None;
        }
        let (server, mut command) = (node.command(), in_namespace());
        command.arg(server.get_program()).args(server.get_args());
        command.env("HOME", node.dir()).env_remove("NAMESRV_ADDR");
        node.spawn(command);
        node.wait_until_ready();
        let pid = node.pid().as_raw_nonzero();
        let root = format!("/proc/{pid}/root{}", path.display()).into();
        Some(Self { root })
    }

    /// Takes space until at most `free_bytes` are left.
    fn squeeze_to(&self, free_bytes: usize) {
        let mut options = File::options();
        let mut filler = options
            .create(true)
            .append(true)
            .open(self.filler())
            .unwrap();
        while self.free_bytes() > free_bytes && filler.write_all(&[1; 4096]).is_ok() {}
    }

    fn free_bytes(&self) -> usize {
        let stats = rustix::fs::statvfs(&self.root).unwrap();
        (stats.f_bavail * stats.f_frsize) as usize
    }

    fn release(&self) {
        fs::remove_file(self.filler()).unwrap();
    }

    fn filler(&self) -> PathBuf {
        self.root.join("filler")
    }
}

#[test]
fn over_the_warning_percentage_sends_are_refused_until_space_returns() {
    let node = node().set("diskMinFreeBytes", 0);
    let mut node = node.set("cleanFileForciblyEnable", false);
    let Some(disk) = SmallDisk::start(&mut node) else {
        return;
    };
    let mut user = filled(&node);
    disk.squeeze_to(SmallDisk::BYTES / 100 * 8);
    node.wait_for_log("disk is full");
    let remark = wait_for("a refusal", || user.refusal());
    assert!(remark.contains("diskSpaceWarningLevelRatio"), "{remark}");
    assert!(user.read_queue("T", 0).len() as i64 >= MESSAGES);
    disk.release();
    wait_until("a send to be accepted", || user.refusal().is_none());
}

#[test]
fn forced_cleaning_makes_room_and_takes_no_more_than_it_needs() {
    let mut node = node().set("diskMinFreeBytes", 0);
    let Some(disk) = SmallDisk::start(&mut node) else {
        return;
    };
    let mut user = filled(&node);
    for _ in 0..SmallDisk::BYTES * 3 / 2 / BODY.len() {
        wait_until("a send to be accepted", || user.refusal().is_none());
    }
    let line = SmallDisk::BYTES / 100 * 15;
    wait_until("the disk to be back at 85%", || disk.free_bytes() >= line);
    let kept = user.max_offset("T", 0) - user.min_offset("T");
    assert!(kept as usize * BODY.len() > SmallDisk::BYTES / 2, "{kept}");
}

#[test]
fn the_disk_that_counts_is_the_one_that_holds_the_log() {
    let mut node = node()
        .set("diskMinFreeBytes", 0)
        .set("cleanFileForciblyEnable", false);
    let logs = node.dir().join("logs");
    node.configure("storePathCommitLog", logs.display());
    let Some(disk) = SmallDisk::start_at(&mut node, &logs) else {
        return;
    };
    let mut user = filled(&node);
    disk.squeeze_to(SmallDisk::BYTES / 100 * 8);
    node.wait_for_log("diskSpaceWarningLevelRatio");
    wait_for("a refusal", || user.refusal());
    disk.release();
    wait_until("a send to be accepted", || user.refusal().is_none());
}

#[test]
fn a_crowd_of_clients_leaves_the_log_the_descriptors_it_needs_to_roll() {
    let mut node = node();
    let (server, mut command) = (node.command(), Command::new("sh"));
    command.args(["-c", r#"ulimit -n 200 && exec "$0" "$@""#]);
    command
        .arg(server.get_program())
        .args(server.get_args())
        .env("HOME", node.dir());
    node.spawn(command);
    node.wait_until_ready();
    let mut user = User::of(&node);
    user.create_topic("T", 1);
    let _crowd: Vec<_> = (0..250)
        .map(|_| std::net::TcpStream::connect(node.broker_addr()).unwrap())
        .collect();
    node.wait_for_log("ulimit -n`, which leaves room for 100");
    for _ in 0..MESSAGES {
        user.produce(draft("T", 0, BODY));
    }
    assert_eq!(user.read_queue("T", 0).len() as i64, MESSAGES);
}

#[test]
fn a_disk_with_no_byte_left_loses_nothing_and_recovers_unaided() {
    let node = node().set("flushConsumerOffsetInterval", 20);
    let mut node = node.set("cleanFileForciblyEnable", false);
    let Some(disk) = SmallDisk::start(&mut node) else {
        return;
    };
    let mut user = filled(&node);
    assert_eq!(user.pull_code(pull("T", 0, 0)), 0);
    let mut accepted = MESSAGES as usize;
    wait_until("a refusal", || {
        disk.squeeze_to(0);
        let is_refused = user.refusal().is_some();
        accepted += usize::from(!is_refused);
        is_refused
    });
    assert_eq!(user.read_queue("T", 0).len(), accepted);

    // The journal's last block has room for a few changes.
    let refused = (0..).find_map(|n| {
        disk.squeeze_to(0);
        let (topic, mut admin) = (format!("New{n}"), User::of(&node));
        let request = Request::new(Code::UPDATE_AND_CREATE_TOPIC)
            .field("topic", &topic)
            .field("readQueueNums", 1)
            .field("writeQueueNums", 1)
            .field("perm", 6);
        Some((topic, admin.call(&request).unwrap().success().err()?))
    });
    let (topic, refusal) = refused.unwrap();
    assert_eq!(refusal.code.0, 14, "{refusal}");
    assert!(refusal.remark.contains("No space left"), "{refusal}");
    assert_eq!(user.pull_code(pull(&topic, 0, 0)), 17);

    disk.release();
    wait_until("a send to be accepted", || user.refusal().is_none());
    user.create_topic(&topic, 1);
    assert_eq!(user.read_queue("T", 0).len(), accepted + 1);
    assert!(node.terminate().success());
}
