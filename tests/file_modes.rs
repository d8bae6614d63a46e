//! Nothing that holds messages or metadata is open to other users.

mod common;
mod traffic;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use corestage::protocol::{Request, RequestCode};

use common::{Node, corestage};
use traffic::{User, draft, texts};

fn with_umask(umask: &str, inner: &Command, home: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"umask "$0" && exec "$@""#, umask]);
    command.arg(inner.get_program()).args(inner.get_args());
    command.env("HOME", home).env_remove("NAMESRV_ADDR");
    command.current_dir(home);
    command
}

fn start(node: &mut Node, umask: &str) {
    node.spawn(with_umask(umask, &node.command(), node.dir()));
    node.wait_until_ready();
}

/// Runs the server for as long as it takes to store a message.
fn fill(node: &mut Node, umask: &str) {
    start(node, umask);
    let mut client = User::of(node);
    client.create_topic("T", 1);
    client.produce(draft("T", 0, "private"));
    assert!(node.terminate().success());
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

/// The path and all that is under it.
fn tree(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten();
    let below = entries.flat_map(|entry| tree(&entry.unwrap().path()));
    below.chain([path.to_owned()]).collect()
}

#[track_caller]
fn assert_modes(top: &Path, directories: u32, files: u32) {
    let paths = tree(top);
    assert!(paths.len() > 1);
    for path in paths {
        let expected = if path.is_dir() { directories } else { files };
        assert!(mode(&path) == expected, "{path:?}: {:o}", mode(&path));
    }
}

fn open_to_all(top: &Path) {
    for path in tree(top) {
        let mode = if path.is_dir() { 0o755 } else { 0o644 };
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
}

#[test]
fn a_new_store_is_its_owners_alone() {
    let mut node = Node::serve();
    fill(&mut node, "022");
    assert_modes(&node.store(), 0o700, 0o600);
}

#[test]
fn a_umask_that_shuts_out_others_decides_what_the_group_may_do() {
    let mut node = Node::serve();
    fill(&mut node, "027");
    assert_modes(&node.store(), 0o750, 0o640);
}

#[test]
fn a_start_closes_an_open_store() {
    let mut node = Node::serve();
    fill(&mut node, "022");
    open_to_all(&node.store());
    start(&mut node, "022");
    assert_eq!(texts(&User::of(&node).read_queue("T", 0)), ["private"]);
    node.kill();
    assert_modes(&node.store(), 0o700, 0o600);
    assert!(node.log().contains("was open to every user"));
}

#[test]
fn a_start_leaves_alone_what_is_not_the_stores() {
    let mut node = Node::serve();
    let (disk, notes) = (node.dir().join("disk"), node.store().join("notes"));
    node.configure("storePathCommitLog", disk.display());
    fill(&mut node, "022");
    fs::write(&notes, "").unwrap();
    std::os::unix::fs::symlink(&notes, node.store().join("config/link")).unwrap();
    open_to_all(&node.store());
    open_to_all(&disk);
    start(&mut node, "022");
    node.kill();
    let modes = [&node.store(), &disk, &notes].map(|path| mode(path));
    assert_eq!(modes, [0o755, 0o755, 0o644]);
    assert_eq!(mode(&node.store().join("config")), 0o700);
    assert_modes(&disk.join("shard-001"), 0o700, 0o600);
}

#[test]
fn an_import_and_a_repair_make_private_files() {
    let mut node = Node::serve();
    fill(&mut node, "022");
    let run = |arguments: &[&str]| {
        let mut command = corestage(node.dir());
        command.args(arguments);
        let output = with_umask("022", &command, node.dir()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    let copy = node.dir().join("copy");
    fs::create_dir(&copy).unwrap();
    open_to_all(&copy);
    let settings = [
        "storePathRootDir=copy",
        "diskMinFreeBytes=1",
        "mappedFileSizeCommitLog=1048576",
    ];
    let settings = settings.map(|it| ["--set", it]).concat();
    run(&[&["import", "--from", "data"], &settings[..]].concat());
    assert_modes(&copy, 0o700, 0o600);

    let is_log = |path: &PathBuf| path.extension().is_some_and(|it| it == "log");
    for log in tree(&node.store()).into_iter().filter(is_log) {
        let mut bytes = fs::read(&log).unwrap();
        if let Some(at) = memchr::memmem::find(&bytes, b"private") {
            bytes[at] ^= 1;
            fs::write(log, bytes).unwrap();
        }
    }
    run(&["store", "repair", "data"]);
    assert!(tree(&node.store()).iter().any(|it| it.ends_with("repairs")));
    assert_modes(&node.store(), 0o700, 0o600);
}

#[test]
fn a_name_servers_files_are_its_owners_alone() {
    let mut node = Node::namesrv();
    let directory = node.dir().join("names");
    node.configure("kvConfigPath", directory.join("kv.json").display());
    start(&mut node, "022");
    let put = Request::new(RequestCode::PUT_KV_CONFIG).field("namespace", "n");
    let put = put.field("key", "k").field("value", "v");
    User::at(node.namesrv_addr()).call_ok(&put).unwrap();
    node.kill();
    assert_modes(&directory, 0o700, 0o600);

    open_to_all(&directory);
    start(&mut node, "022");
    node.kill();
    assert_modes(&directory, 0o755, 0o600);
}
