//! The files: start-up, reload, white lists, and the admin requests that change them.

use std::fs::{self, Permissions};
use std::net::{Ipv6Addr, TcpListener};
use std::os::unix::fs::{PermissionsExt, symlink};

use corestage::protocol::signature::Credentials;
use corestage::protocol::{Request, RequestCode as Code};
use serde_json::{Value, json};

use crate::common::{Node, wait_until};
use crate::traffic::{User, draft, long_poll};
use crate::{
    RULES, SECRET, account, guarded, is_denial, main_file, metric, shop, signing, web_page,
};

const MASK: &str = "******";

fn put(name: &str) -> Request {
    Request::new(Code::UPDATE_AND_CREATE_ACL_CONFIG).field("accessKey", name)
}

fn delete(name: &str) -> Request {
    Request::new(Code::DELETE_ACL_CONFIG).field("accessKey", name)
}

fn white_list(addresses: &str) -> Request {
    Request::new(Code::UPDATE_GLOBAL_WHITE_ADDRS_CONFIG).field("globalWhiteAddrs", addresses)
}

fn listing() -> Request {
    Request::new(Code::GET_BROKER_CLUSTER_ACL_CONFIG)
}

fn listed(admin: &mut User, name: &str) -> Option<Value> {
    let all: Value = serde_json::from_slice(admin.call_ok(&listing()).unwrap().body()).unwrap();
    let mut accounts = all["plainAccessConfigs"].as_array().unwrap().iter();
    accounts.find(|it| it["accessKey"] == name).cloned()
}

#[test]
fn a_broken_or_missing_file_stops_start_up() {
    let broken = RULES.replace("secretKey: hush-shopper", "secretKey hush-shopper: 1");
    let mut node = guarded(Node::serve(), &broken);
    let mut fails_with = |text: &str| {
        node.spawn(node.command());
        assert_eq!(node.wait_for_exit().code(), Some(1));
        let log = node.log();
        assert!(log.contains(text) && !log.contains(SECRET), "{log}");
        main_file(&node)
    };
    let path = fails_with("plain_acl.yml, line 5");
    // The sample has no secrets, so that nobody runs with published ones.
    fs::write(&path, include_str!("../../conf/plain_acl.yml")).unwrap();
    fails_with("needs a secretKey");
    fs::remove_file(path).unwrap();
    fails_with("there is no ACL file");
}

#[test]
fn the_sample_works_once_it_has_secrets_and_is_found_beside_the_config() {
    let sample = include_str!("../../conf/plain_acl.yml");
    let sample = sample.replace("secretKey:", "secretKey: 01234567");
    let mut node = guarded(Node::serve(), &sample).unset("rocketmqHome");
    let config = node.dir().join("conf/acl/broker.conf");
    fs::write(&config, "traceOn=true").unwrap();
    let mut command = node.command();
    command.env_remove("ROCKETMQ_HOME").current_dir("/");
    command.arg("-c").arg(config);
    node.spawn(command);
    node.wait_until_ready();
    let mut checkout = signing(&node, "checkout", "01234567");
    assert!(checkout.may_send("Orders") && !checkout.may_send("Other"));
}

#[test]
fn edits_take_effect_and_a_broken_one_keeps_the_old_rules() {
    let node = shop(Node::serve());
    // Connections go to the cores in turn.
    let mut shoppers = [(); 2].map(|()| account(&node, "shopper"));
    let mut may = |topic| shoppers.each_mut().map(|it| it.may_send(topic));
    let is_broken = || metric(&node, &["corestage_acl_files_broken"]) == 1.0;
    assert!(!is_broken());

    fs::write(main_file(&node), RULES.replace("Inbox=SUB", "Inbox=PUB")).unwrap();
    wait_until("the new rules", || may("Inbox") == [true; 2]);

    let extra = node.dir().join("conf/acl/team/extra.yaml");
    fs::create_dir(extra.parent().unwrap()).unwrap();
    fs::write(&extra, "accounts:\n- secretKey: \"hush-extra\n").unwrap();
    node.wait_for_log("the old access rules stay in force");
    assert!(is_broken() && may("Inbox") == [true; 2]);
    let mut operator = account(&node, "operator");
    assert_eq!(operator.code(delete("liberal")), 210);

    let first =
        "accounts: [{accessKey: shopper, secretKey: hush-shopper, topicPerms: [Vault=PUB]}]";
    fs::write(&extra, first).unwrap();
    wait_until("the directory's rules", || may("Vault") == [true; 2]);
    assert!(!is_broken() && may("Inbox") == [false; 2]);
    assert!(node.log().contains("\"shopper\" is defined again"));

    operator.call_ok(&delete("shopper")).unwrap();
    assert!(may("Vault") == [false; 2] && may("Inbox") == [false; 2]);
    assert!(!node.log().contains(SECRET));
}

#[test]
fn a_waiting_pull_ends_under_the_new_rules() {
    let node = shop(Node::serve());
    let mut operator = account(&node, "operator");
    let set = |key: &str, value: &str| put("watcher").field(key, value);
    let (right, wrong) = ("hush-watcher", "no secret");
    let own_list = set("whiteRemoteAddress", "127.0.0.1");
    let nothing = || set("whiteRemoteAddress", "");
    let cases = [
        (right, nothing(), set("defaultTopicPerm", "PUB|SUB"), false),
        (right, nothing(), set("defaultTopicPerm", "PUB"), true),
        (right, nothing(), set("defaultGroupPerm", "DENY"), true),
        (right, nothing(), set("secretKey", "hush-other"), true),
        (right, nothing(), delete("watcher"), true),
        (wrong, own_list.clone(), set("admin", "true"), false),
        (wrong, own_list, nothing(), true),
        (wrong, white_list("127.0.0.1"), white_list(""), true),
    ];
    for (offset, (secret, before, change, is_denied)) in (0..).zip(cases) {
        let afresh = set("secretKey", right).field("admin", false);
        let afresh = afresh.field("defaultTopicPerm", "SUB");
        for request in [afresh.field("defaultGroupPerm", "SUB"), before] {
            operator.call_ok(&request).unwrap();
        }
        let mut watcher = signing(&node, "watcher", secret);
        let waiting = watcher.start_pull(&long_poll("Open", 0, offset));
        // Requests are admitted in order, so the pull has been.
        watcher.max_offset("Open", 0);
        operator.call_ok(&change).unwrap();
        operator.produce(draft("Open", 0, "news"));
        let answer = watcher.response(waiting).unwrap();
        assert_eq!(is_denial(&answer), is_denied, "{change:?}");
        assert_eq!(answer.body().is_empty(), is_denied);
    }
}

#[test]
fn an_admin_makes_changes_and_deletes_an_account() {
    let mut node = shop(Node::serve());
    let real = node.dir().join("real.yml");
    fs::rename(main_file(&node), &real).unwrap();
    fs::set_permissions(&real, Permissions::from_mode(0o644)).unwrap();
    symlink(&real, main_file(&node)).unwrap();
    let (name, secret) = ("new: \"one\" #", "hush-'\"\n    admin: true\n\\ 密");
    let mut operator = account(&node, "operator");
    let made = put(name).field("secretKey", secret);
    let made = made.field("topicPerms", "Open=PUB, Inbox=SUB");
    operator.call_ok(&made).unwrap();
    assert!(signing(&node, name, secret).may_send("Open"));
    let changed = put(name).field("defaultGroupPerm", "SUB");
    operator.call_ok(&changed).unwrap();
    assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert!(main_file(&node).is_symlink());
    assert!(node.log().contains("the admin \"operator\" at 127.0.0.1"));
    assert!(!node.log().contains(SECRET));

    node.kill();
    node.restart();
    let mut operator = account(&node, "operator");
    let expected = json!({
        "accessKey": name, "secretKey": MASK, "admin": false, "whiteRemoteAddress": "",
        "defaultTopicPerm": "DENY", "defaultGroupPerm": "SUB",
        "topicPerms": ["Open=PUB", "Inbox=SUB"], "groupPerms": [],
    });
    assert_eq!(listed(&mut operator, name), Some(expected));
    let versions = operator.call_ok(&Request::new(Code::GET_BROKER_CLUSTER_ACL_INFO));
    let versions: String = versions.unwrap().required("allAclFileVersion").unwrap();
    let versions: Value = serde_json::from_str(&versions).unwrap();
    assert_eq!(versions[main_file(&node).to_str().unwrap()]["counter"], 2);

    operator.call_ok(&delete(name)).unwrap();
    assert!(!signing(&node, name, secret).may_send("Open"));
    assert_eq!(listed(&mut operator, name), None);
    assert!(account(&node, "shopper").may_send("Open"));
}

/// `request` with the signature that the admin made for `seen`, as somebody who has no secret would send it.
fn replayed(seen: &[(&str, &str)], body: &str, request: Request) -> Request {
    let fields = seen
        .iter()
        .map(|(key, value)| (key.as_bytes().into(), value.as_bytes().into()));
    let signature = Credentials::new("operator", "hush-operator").sign(fields, body.as_bytes());
    request
        .field("AccessKey", "operator")
        .field("Signature", signature)
}

#[test]
fn no_answer_to_an_admins_signature_holds_a_secret() {
    let node = shop(Node::serve().set("replicationSecret", "hush-replicas-only"));
    let mut stranger = User::of(&node);
    // `brokerStatus` has no field of its own.
    let answer = stranger.call_ok(&replayed(&[], "", listing())).unwrap();
    assert!(String::from_utf8_lossy(answer.body()).contains("shopper"));
    for code in (0..4000).map(Code).filter(|it| it.name().is_some()) {
        let answer = stranger
            .call(&replayed(&[], "", Request::new(code)))
            .unwrap();
        let fields = String::from_iter(answer.fields().map(|(_, value)| value.text()));
        let body = String::from_utf8_lossy(answer.body());
        let all = format!("{} {fields} {body}", answer.remark());
        assert!(!all.contains(SECRET), "{code}: {all}");
    }
}

#[test]
fn the_mask_leaves_a_secret_as_it_is_and_is_nobodys_secret() {
    let node = shop(Node::serve());
    let mut operator = account(&node, "operator");
    let shown = listed(&mut operator, "shopper").unwrap();
    let edited = put("shopper").field("secretKey", shown["secretKey"].as_str().unwrap());
    assert_eq!(shown["secretKey"], MASK);
    operator
        .call_ok(&edited.field("topicPerms", "Vault=PUB"))
        .unwrap();
    assert!(account(&node, "shopper").may_send("Vault"));
    assert!(!signing(&node, "shopper", MASK).may_send("Vault"));

    assert_eq!(operator.code(put("newcomer").field("secretKey", MASK)), 209);
    let masked = RULES.replace("hush-shopper", &format!("'{MASK}'"));
    fs::write(main_file(&node), masked).unwrap();
    node.wait_for_log("the old access rules stay in force");
}

#[test]
fn a_signed_send_or_pull_cannot_be_cut_up_into_a_change_of_the_accounts() {
    let node = shop(Node::serve());
    let mut stranger = User::of(&node);
    let pull = [
        ("consumerGroup", "shopper"),
        ("subscription", "*"),
        ("topic", "Open"),
    ];
    let send = [("a", "producers"), ("i", "WAIT\u{1}true"), ("j", "0")];
    let new_admin = put("producersWAIT\u{1}").field("admin", true);
    let everybody = || white_list("*").field("before", "shopper");
    for (request, code) in [
        (replayed(&pull, "", everybody().field("rest", "Open")), 211),
        (
            replayed(&pull, "", delete("shopper").field("rest", "*Open")),
            210,
        ),
        (replayed(&pull, "", delete("shopper").body("*Open")), 210),
        (
            replayed(&send, "message", new_admin.field("secretKey", "0message")),
            209,
        ),
    ] {
        assert_eq!(stranger.code(request), code);
    }
    assert_eq!(fs::read_to_string(main_file(&node)).unwrap(), RULES);
    // The 5.x tool adds this field to every request.
    let mut operator = account(&node, "operator");
    operator
        .call_ok(&delete("shopper").field("ReqT", 0))
        .unwrap();
}

#[test]
fn a_bad_change_is_refused_whole() {
    let node = shop(Node::serve());
    let mut operator = account(&node, "operator");
    let outside = node.dir().join("outside.yml");
    fs::write(&outside, "").unwrap();
    let elsewhere = white_list("*").field("aclFileFullPath", outside.to_str().unwrap());
    for (request, code) in [
        (put("newcomer"), 209),
        (put("short").field("secretKey", "hush-long"), 209),
        (put("shopper").field("secretKey", "hush-"), 209),
        (put("shopper").field("topicPerms", "A=PUB,B=hush-"), 209),
        (put("shopper").field("groupPerms", "A"), 209),
        (put("shopper").field("defaultTopicPerm", "ALL"), 209),
        (
            put("shopper").field("whiteRemoteAddress", "10.0.0.0/8"),
            209,
        ),
        (delete("stranger"), 210),
        (white_list("10.0.0.1,localhost"), 211),
        (elsewhere, 211),
    ] {
        let answer = operator.call(&request).unwrap();
        assert_eq!(answer.response_code().0, code, "{request:?}");
        assert!(!answer.remark().contains(SECRET));
    }
    fs::create_dir(node.dir().join("conf/plain_acl.yml.tmp")).unwrap();
    assert_eq!(operator.code(delete("shopper")), 210);
    assert!(account(&node, "shopper").may_send("Open"));
    assert_eq!(fs::read_to_string(main_file(&node)).unwrap(), RULES);
    assert_eq!(fs::read_to_string(outside).unwrap(), "");
}

#[test]
fn without_access_control_nobody_changes_accounts() {
    let node = guarded(Node::serve(), RULES).unset("aclEnable").start();
    let mut user = User::of(&node);
    assert_eq!(user.code(delete("shopper")), 210);
    assert_eq!(user.code(listing()), 1);
    assert!(signing(&node, "stranger", "anything").may_send("Any"));
}

#[test]
fn the_global_white_list_opens_everything_but_the_accounts() {
    let node = shop(Node::serve());
    let (mut operator, mut stranger) = (account(&node, "operator"), User::of(&node));
    for (addresses, is_listed) in [
        ("127.0.0.1", true),
        ("127.0.0.2,::1", false),
        ("10.0.0.1,127.0.0.{3,1}", true),
        ("127.0.0.2-9", false),
        ("127.0-1.*.*", true),
        ("", false),
        ("*", true),
    ] {
        operator.call_ok(&white_list(addresses)).unwrap();
        assert_eq!(stranger.may_send("Vault"), is_listed, "{addresses}");
    }
    stranger.create_topic("Another", 1);
    let mut shopper = account(&node, "shopper");
    for request in [put("shopper"), delete("shopper"), white_list(""), listing()] {
        assert!(stranger.is_denied(&request) && shopper.is_denied(&request));
    }
    assert_eq!(web_page(&node, "/api/topics", "").0, 401);
}

#[test]
fn an_accounts_white_list_stands_in_for_the_signature_alone() {
    let node = shop(Node::serve());
    let mut operator = account(&node, "operator");
    let mut unsigned = signing(&node, "shopper", "no secret");
    for (addresses, is_listed) in [("127.0.1.*", false), ("127.0.0.*", true)] {
        for name in ["shopper", "operator"] {
            let change = put(name).field("whiteRemoteAddress", addresses);
            operator.call_ok(&change).unwrap();
        }
        assert_eq!(unsigned.may_send("Open"), is_listed);
        assert!(!unsigned.may_send("Vault"));
    }
    assert!(signing(&node, "operator", "no secret").is_denied(&listing()));
}

#[test]
fn a_white_list_knows_clients_by_ipv6() {
    if TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let node = Node::broker(&[]).set("bindAddress", "::1");
    let node = guarded(node, "globalWhiteRemoteAddresses: ['::1-2']").start();
    let mut user = User::at((Ipv6Addr::LOCALHOST, node.broker_addr().port()).into());
    assert!(user.may_send("Any"));
    let others = "globalWhiteRemoteAddresses: ['::{2,3}', 127.0.0.1]";
    fs::write(main_file(&node), others).unwrap();
    wait_until("the new list", || !user.may_send("Any"));
}

#[test]
fn no_secret_is_logged_printed_or_served() {
    let node = shop(Node::serve().set("logLevel", "trace"));
    assert!(!signing(&node, "hush-shopper", "shopper").may_send("Open"));
    node.wait_for_log("no account has its access key");
    let change = put("newcomer").field("secretKey", "hush-newcomer");
    assert!(account(&node, "shopper").is_denied(&change));
    let mut operator = account(&node, "operator");
    operator.call_ok(&change).unwrap();
    let mut shown = vec![web_page(&node, "/metrics", "").1];
    for code in [Code::GET_BROKER_CONFIG, Code::GET_BROKER_RUNTIME_INFO] {
        let answer = operator.call_ok(&Request::new(code)).unwrap();
        shown.push(String::from_utf8_lossy(answer.body()).into_owned());
    }
    let printed = node.command().arg("-p").output().unwrap();
    shown.extend([printed.stdout, printed.stderr].map(|it| String::from_utf8(it).unwrap()));
    assert!(shown[1].contains("aclEnable=true") && shown[3].contains("aclEnable=true"));
    shown.push(node.log());
    shown
        .iter()
        .for_each(|it| assert!(!it.contains(SECRET), "{it}"));
}
