//! A replica keeps every segment that its master has.

use corestage::protocol::{Request, RequestCode};

use crate::common::{Node, wait_until};
use crate::disk::SmallDisk;
use crate::raft::Group;
use crate::slaves::{master, restart_as, slave};
use crate::traffic::{User, about_queue, draft};
use crate::{Site, TOPIC, info, wait_for_info};

const MESSAGES: usize = 300;
const SHORT_DISK: &str = "cleanFileForciblyEnable=true\ndiskMinFreeBytes=1000000000000000";
const NOTHING_KEPT: &str = "fileReservedTime=0\nkeepExpiredUntilConsumed=false";

impl User {
    fn configure(&mut self, lines: &str) {
        let request = Request::new(RequestCode::UPDATE_BROKER_CONFIG);
        assert_eq!(self.code(request.body(lines.as_bytes().to_vec())), 0);
    }

    /// Runs a pass of retention.
    fn min_offset_after_cleaning(&mut self) -> i64 {
        assert_eq!(
            self.code(Request::new(RequestCode::DELETE_EXPIRED_COMMITLOG)),
            0
        );
        self.number(about_queue(RequestCode::GET_MIN_OFFSET, TOPIC, 0), "offset")
    }
}

fn with_small_segments(node: Node) -> Node {
    node.set("mappedFileSizeCommitLog", 64 << 10)
}

#[test]
fn a_follower_with_a_short_disk_keeps_what_its_leader_has_and_later_serves_it() {
    let mut group = Group::new(with_small_segments).start();
    (0..MESSAGES).for_each(|_| _ = group.produce(draft(TOPIC, 0, [b'x'; 2000])));
    let short = (group.send("last") + 1) % 3;
    let mut user = User::of(&group.members[short]);
    wait_until("the copy", || user.max_offset(TOPIC, 0) > MESSAGES as i64);
    user.configure(SHORT_DISK);
    assert_eq!(user.min_offset_after_cleaning(), 0);
    group.members[short].wait_for_log("deletes only what its master has deleted");
    user.configure("cleanFileForciblyEnable=auto\ndiskMinFreeBytes=1");

    for member in &mut group.members {
        member.kill();
        member.configure("preferredLeaderId", format!("n{short}"));
    }
    let group = group.start();
    wait_until("the follower to lead", || group.routed() == Some(short));
    assert!(User::of(&group.members[short]).retained(0).len() > MESSAGES);

    // Once the leader has deleted them, a follower whose disk is short does too, though they have not expired there.
    let mut follower = User::of(&group.members[(short + 1) % 3]);
    follower.configure(SHORT_DISK);
    User::of(&group.members[short]).configure(NOTHING_KEPT);
    wait_until("the follower to free space", || {
        User::of(&group.members[short]).min_offset_after_cleaning();
        follower.min_offset_after_cleaning() > 0
    });
}

#[test]
fn a_slave_that_would_keep_less_than_its_master_takes_over_with_everything() {
    let site = Site::new();
    let mut old = with_small_segments(master(&site, "ASYNC_MASTER")).start();
    let new = with_small_segments(slave(&site, 1)).set("fileReservedTime", 0);
    let mut new = new.set("keepExpiredUntilConsumed", false).start();
    let (mut user, mut copy) = (User::of(&old), User::of(&new));
    (0..MESSAGES).for_each(|_| _ = user.produce(draft(TOPIC, 0, [b'x'; 2000])));
    wait_until("the copy", || copy.max_offset(TOPIC, 0) == MESSAGES as i64);
    assert_eq!(copy.min_offset_after_cleaning(), 0);
    old.kill();
    assert!(new.terminate().success());
    new.configure("fileReservedTime", 72);
    restart_as(&mut new, "ASYNC_MASTER", 0);
    assert_eq!(User::of(&new).retained(0).len(), MESSAGES);
}

#[test]
fn a_slave_whose_disk_is_full_falls_behind_and_goes_on_once_its_master_has_deleted() {
    let site = Site::new();
    let master = master(&site, "ASYNC_MASTER").start();
    let mut slave = Node::broker(&[site.namesrv.namesrv_addr()])
        .set("brokerRole", "SLAVE")
        .set("brokerId", 1)
        .set("mappedFileSizeCommitLog", 1 << 20)
        .set("cleanFileForciblyEnable", true)
        .set("diskMinFreeBytes", 0);
    let Some(_disk) = SmallDisk::start(&mut slave) else {
        return;
    };
    wait_for_info(&slave, "replicationCaughtUp", "true");
    let (mut user, mut copy) = (User::of(&master), User::of(&slave));
    let count = SmallDisk::BYTES / 100_000 + 20;
    (0..count).for_each(|_| _ = user.produce(draft(TOPIC, 0, [b'x'; 100_000])));
    wait_until("the cause", || {
        info(&slave, "replicationFault").is_some_and(|it| it.contains("no space"))
    });
    assert_eq!(copy.min_offset_after_cleaning(), 0);

    user.configure(NOTHING_KEPT);
    wait_until("the slave to catch up", || {
        user.min_offset_after_cleaning();
        copy.min_offset_after_cleaning() > 0 && copy.max_offset(TOPIC, 0) == count as i64
    });
}
