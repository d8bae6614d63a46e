//! How the process starts and stops, and that each fault of the machine ends in one line with its remedy.

mod common;
#[path = "startup/families.rs"]
mod families;
#[path = "startup/io_backend.rs"]
mod io_backend;
mod traffic;

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use common::{Node, sandbox};
use corestage::protocol::{Request, RequestCode};
use rustix::process::{Resource, Rlimit, Signal, prlimit};
use traffic::{User, draft, texts};

/// Runs `command` as the node, and checks that it fails with one error that holds all `words`.
#[track_caller]
fn assert_command_fails(node: &mut Node, command: Command, words: &[&str]) {
    node.spawn(command);
    assert_ends_in_error(node, words);
    assert!(!node.log().contains("is ready"));
}

#[track_caller]
fn assert_ends_in_error(node: &mut Node, words: &[&str]) {
    assert_eq!(node.wait_for_exit().code(), Some(1));
    let log = node.log();
    let errors: Vec<_> = log
        .lines()
        .filter(|line| line.contains(" ERROR "))
        .collect();
    assert_eq!(errors, [log.lines().last().unwrap()]);
    assert!(!log.contains("panicked"));
    for word in words {
        assert!(errors[0].contains(word), "{word:?} is missing");
    }
}

#[track_caller]
fn assert_start_fails(node: &mut Node, words: &[&str]) {
    assert_command_fails(node, node.command(), words);
}

#[test]
fn start_up_names_the_addresses_the_store_and_the_shards() {
    let node = Node::serve().set("shardCount", 3).start();
    let log = node.log();
    for address in [node.namesrv_addr(), node.broker_addr(), node.ports.vip()] {
        assert!(log.contains(&address.to_string()));
        TcpStream::connect(address).unwrap();
    }
    assert!(log.contains(node.store().to_str().unwrap()) && log.contains("3 shards"));
}

#[test]
fn serve_defaults_to_loopback_and_to_a_store_of_its_own() {
    let node = Node::serve()
        .unset("bindAddress")
        .unset("storePathRootDir")
        .start();
    assert!(node.dir().join("corestage-store/manifest.json").exists());
    assert!(!node.dir().join("store").exists());
    for port in [node.namesrv_addr().port(), node.broker_addr().port()] {
        // A wildcard listener would hold the port on every address.
        TcpListener::bind(("127.0.0.2", port)).unwrap();
    }
}

#[test]
fn sigterm_and_ctrl_c_stop_every_role_cleanly() {
    for mut node in [Node::serve(), Node::namesrv(), Node::broker(&[])] {
        for signal in [Signal::TERM, Signal::INT] {
            node.restart();
            node.signal(signal);
            assert_eq!(node.wait_for_exit().code(), Some(0));
            assert!(node.log().ends_with("stopped cleanly\n"));
        }
    }
}

#[test]
fn a_broker_finds_its_name_server_in_the_environment_and_leaves_it_on_sigterm() {
    let namesrv = Node::namesrv().start();
    let mut broker = Node::broker(&[]).unset("namesrvAddr");
    let mut command = broker.command();
    command.env("NAMESRV_ADDR", namesrv.namesrv_addr().to_string());
    broker.spawn(command);
    let mut client = User::at(namesrv.namesrv_addr());
    let route = || Request::new(RequestCode::GET_ROUTEINFO_BY_TOPIC).field("topic", "TBW102");
    common::wait_until("the route", || client.code(route()) == 0);
    assert!(broker.terminate().success());
    common::wait_until("the route to go", || client.code(route()) == 17);
}

#[test]
fn a_second_store_does_not_get_a_broker_name_that_is_in_use() {
    let namesrv = Node::namesrv().start();
    let mut first = Node::broker(&[namesrv.namesrv_addr()]).start();
    let mut second = Node::broker(&[namesrv.namesrv_addr()]);
    second.spawn_again();
    second.wait_for_log(&format!("belongs to the master at {}", first.broker_addr()));
    assert!(first.terminate().success());
    first.restart();
    let route = Request::new(RequestCode::GET_ROUTEINFO_BY_TOPIC).field("topic", "TBW102");
    let route = User::at(namesrv.namesrv_addr()).call_ok(&route).unwrap();
    let route = str::from_utf8(route.body()).unwrap();
    assert!(route.contains(&first.broker_addr().to_string()), "{route}");
}

#[test]
fn a_shard_that_cannot_write_stops_the_process_and_loses_nothing() {
    let mut node = Node::serve().set("flushDiskType", "SYNC_FLUSH").start();
    let mut client = User::of(&node);
    client.create_topic("T", 1);
    client.produce(draft("T", 0, "kept"));
    // The log file and the metadata stay below this size; the next message crosses it.
    let (current, maximum) = (Some(256 << 10), Some(256 << 10));
    prlimit(
        Some(node.pid()),
        Resource::Fsize,
        Rlimit { current, maximum },
    )
    .unwrap();
    let answer = client.try_produce(&draft("T", 0, vec![b'x'; 512 << 10]));
    assert!(!answer.is_ok_and(|frame| frame.success().is_ok()));
    assert_ends_in_error(&mut node, &["shard-00", "File too large"]);

    node.restart();
    assert_eq!(texts(&User::of(&node).read_queue("T", 0)), ["kept"]);
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let mut node = Node::serve()
        .set("logFormat", "json")
        .set("no\u{1b}Such", 1)
        .start();
    node.terminate();
    let log = node.log();
    let events: Vec<serde_json::Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(events[0]["level"], "WARN");
    assert_eq!(events.last().unwrap()["message"], "stopped cleanly");
    assert!(!log.contains('\u{1b}'));
}

#[test]
fn the_open_files_limit_is_raised() {
    let mut node = Node::namesrv();
    let mut command = node.command();
    sandbox::limit(&mut command, Resource::Nofile, 64, 512);
    node.spawn(command);
    node.wait_until_ready();
    let limits =
        fs::read_to_string(format!("/proc/{}/limits", node.pid().as_raw_nonzero())).unwrap();
    let line = limits
        .lines()
        .find(|line| line.starts_with("Max open files"));
    assert_eq!(line.unwrap().split_whitespace().nth(3), Some("512"));
}

#[test]
fn a_wrong_value_in_the_config_file() {
    let mut node = Node::serve();
    fs::write(node.dir().join("b.conf"), "# mode\nflushDiskType=SYNC\n").unwrap();
    let mut command = node.command();
    command.args(["-c", "b.conf"]);
    let words = ["b.conf:2", "flushDiskType", "ASYNC_FLUSH or SYNC_FLUSH"];
    assert_command_fails(&mut node, command, &words);
    assert!(!node.store().exists());
}

#[test]
fn a_port_in_use() {
    let mut node = Node::serve();
    for (address, key) in [
        (node.broker_addr(), "listenPort"),
        (node.ports.vip(), "listenPort"),
        (node.namesrv_addr(), "namesrvListenPort"),
    ] {
        let _taken = TcpListener::bind(address).unwrap();
        assert_start_fails(&mut node, &[&address.to_string(), "in use", key]);
    }
}

#[test]
fn a_locked_store() {
    let first = Node::serve().start();
    let mut second = Node::serve().set("storePathRootDir", first.store().display());
    assert_start_fails(&mut second, &["locked", "storePathRootDir"]);
}

#[test]
fn an_unwritable_store() {
    let mut node = Node::serve();
    fs::create_dir(node.store()).unwrap();
    fs::set_permissions(node.store(), fs::Permissions::from_mode(0o555)).unwrap();
    let mut command = node.command();
    sandbox::obey_file_permissions(&mut command);
    assert_command_fails(&mut node, command, &["cannot write", "make it writable"]);
}

#[test]
fn an_apache_store() {
    let mut node = Node::serve();
    fs::create_dir_all(node.store().join("commitlog")).unwrap();
    fs::write(node.store().join("commitlog/00000000000000000000"), "x").unwrap();
    assert_start_fails(&mut node, &["Apache RocketMQ store", "import"]);
    assert_eq!(fs::read_dir(node.store()).unwrap().count(), 1);
}

#[test]
fn an_apache_store_where_apache_keeps_it_by_default() {
    let with_apache_store = |node: Node| {
        fs::create_dir_all(node.dir().join("store/commitlog")).unwrap();
        node.unset("storePathRootDir")
    };
    let mut node = with_apache_store(Node::broker(&[]));
    assert_start_fails(&mut node, &["corestage import --from", "storePathRootDir="]);
    let own = node.dir().join("corestage-store");
    assert!(!own.exists());

    let mut node = node.set("storePathRootDir", own.display()).start();
    assert!(node.terminate().success());
    node.unset("storePathRootDir").start();

    let trial = with_apache_store(Node::serve()).start();
    assert!(trial.log().contains("corestage import --from"));
}

#[test]
fn a_store_from_a_newer_version() {
    let mut node = Node::serve();
    fs::create_dir(node.store()).unwrap();
    fs::write(
        node.store().join("manifest.json"),
        r#"{"formatVersion":999}"#,
    )
    .unwrap();
    assert_start_fails(&mut node, &["999", "run a newer Corestage"]);
}

#[test]
fn a_filesystem_that_refuses_o_direct() {
    let mut node = Node::serve();
    let mut command = node.command();
    sandbox::refuse_o_direct(&mut command);
    assert_command_fails(&mut node, command, &["O_DIRECT", "ext4"]);
}

#[test]
fn blocked_io_uring() {
    for call in sandbox::IO_URING_CALLS {
        let mut node = Node::serve().set("ioBackend", "uring");
        let mut command = node.command();
        sandbox::block(&mut command, call);
        assert_command_fails(&mut node, command, &["io_uring", "seccomp"]);
    }
}

#[test]
fn a_kernel_with_rings_but_without_their_probe() {
    let mut node = Node::serve().set("ioBackend", "uring");
    let mut command = node.command();
    sandbox::fail(&mut command, libc::SYS_io_uring_register, libc::EINVAL);
    assert_command_fails(&mut node, command, &["Linux 5.8"]);
}

#[test]
fn a_memlock_limit_that_other_processes_have_used_up() {
    let mut node = Node::serve().set("ioBackend", "uring");
    let mut command = node.command();
    sandbox::limit(&mut command, Resource::Memlock, 512 << 10, 512 << 10);
    sandbox::fail(&mut command, libc::SYS_io_uring_setup, libc::ENOMEM);
    assert_command_fails(&mut node, command, &["512 KiB", "share", "ulimit -l"]);
}

#[test]
fn too_low_a_memlock_limit() {
    let mut node = Node::serve().set("ioBackend", "uring");
    let mut command = node.command();
    sandbox::limit(&mut command, Resource::Memlock, 64 << 10, 64 << 10);
    assert_command_fails(&mut node, command, &["64 KiB", "ulimit -l"]);
}

#[test]
fn metadata_without_a_good_copy() {
    let mut node = Node::serve().start();
    node.terminate();
    for name in ["brokerOverrides.json", "brokerOverrides.json.bak"] {
        fs::write(node.store().join("config").join(name), [0; 100]).unwrap();
    }
    assert_start_fails(&mut node, &["brokerOverrides.json", "restore"]);
}
