//! The broker starts however the machine's block devices are numbered.

mod common;
mod traffic;

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Command, Stdio};

use common::Node;
use rustix::fs::{major, minor};
use traffic::{User, draft, texts};

/// NVMe disks and their partitions share one major number, in the order in which the kernel finds them.
#[test]
fn the_first_device_of_the_stores_major_number_may_be_a_partition() {
    let mut node = Node::serve();
    let (disk, by_number) = (node.dir().join("nvme0n1"), node.dir().join("block"));
    for directory in [&disk.join("queue"), &disk.join("nvme0n1p1"), &by_number] {
        fs::create_dir_all(directory).unwrap();
    }
    fs::write(disk.join("queue/rotational"), "0\n").unwrap();
    fs::write(disk.join("nvme0n1p1/partition"), "1\n").unwrap();
    let device = fs::metadata(node.dir()).unwrap().dev();
    let numbered = |minor| by_number.join(format!("{}:{minor}", major(device)));
    symlink(disk.join("nvme0n1p1"), numbered(0)).unwrap();
    if minor(device) != 0 {
        symlink(&disk, numbered(minor(device))).unwrap();
    }

    let (server, mut command) = (node.command(), Command::new("unshare"));
    command.args(["--user", "--map-root-user", "--mount", "sh", "-c"]);
    command.arg(r#"mount --bind "$0" /sys/dev/block && exec "$@""#);
    command.arg(&by_number).stdin(Stdio::null());
    command.arg(server.get_program()).args(server.get_args());
    command.env("HOME", node.dir()).env_remove("NAMESRV_ADDR");
    node.spawn(command);
    node.wait_until_ready();
    let mut client = User::of(&node);
    client.create_topic("T", 1);
    client.produce(draft("T", 0, "kept"));
    assert_eq!(texts(&client.read_queue("T", 0)), ["kept"]);
    assert!(node.terminate().success());
}
