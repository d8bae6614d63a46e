use std::fs::File;

use corestage::net::blocking::Client;
use corestage::protocol::{Request, RequestCode};
use corestage_shards::Timestamp;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::{Node, Ports, wait_until};
use crate::tool::{Running, Tool, column, connect, numbered, served, two_brokers};

/// A member of group `G` that subscribes to `T` for as long as the connection lives.
fn join(node: &Node, consume_type: &str) -> Client {
    let heartbeat = json!({"clientID": "host\u{1b}[2J@1", "consumerDataSet": [{
        "groupName": "G",
        "consumeType": consume_type,
        "messageModel": "CLUSTERING",
        "subscriptionDataSet": [{"topic": "T", "subString": "paid"}],
    }]});
    let mut client = connect(node);
    let request = Request::new(RequestCode::HEART_BEAT).body(heartbeat.to_string());
    client.call_ok(&request).unwrap();
    client
}

fn lag(tool: &Tool) -> Value {
    tool.ok("group lag G --json").json()["lag"].clone()
}

#[test]
fn a_topic_is_created_described_changed_and_deleted_on_every_broker() {
    let (_nodes, tool) = two_brokers();
    assert_eq!(tool.ok("topic list --json").json(), json!([]));
    assert!(tool.ok("topic list --all").out.contains("TBW102"));
    assert_eq!(
        tool.ok("topic create T --queues 2").rows(),
        [
            "Created topic T on broker-a: 2 queues, read-write.",
            "Created topic T on broker-b: 2 queues, read-write."
        ]
    );
    assert_eq!(
        tool.ok("topic create T --json").json()["brokers"][1]["result"],
        "unchanged"
    );
    tool.run("topic create T --queues 1")
        .fails(1, "add --update");
    tool.run("topic create T --broker c")
        .fails(4, "no broker called c");
    tool.ok("topic create T --queues 3 --update --broker broker-b");
    assert_eq!(
        tool.ok("topic list").rows()[1..],
        ["T 5 read-write broker-a, broker-b"]
    );

    tool.feed("send T", numbered(0..10)).ok();
    let described = tool.ok("topic describe T --json").json();
    assert_eq!(described["messages"], 10);
    assert_eq!(described["queues"].as_array().unwrap().len(), 5);
    assert!(
        tool.ok("topic describe T")
            .rows()
            .contains(&"broker-b 3 3 read-write".to_owned())
    );

    assert_eq!(
        tool.ok("topic delete T").out,
        "Deleted topic T from broker-a, broker-b.\n"
    );
    assert_eq!(tool.ok("topic list --json").json(), json!([]));
    tool.run("topic describe T").fails(4, "does not exist");
    tool.run("topic delete TBW102").fails(1, "system topic");
}

#[test]
fn an_offline_group_is_reset_to_the_start_the_end_or_a_time() {
    let (_nodes, tool) = two_brokers();
    tool.ok("topic create T --queues 2");
    tool.feed("send T", numbered(0..12)).ok();
    let between = Timestamp::now().0 + 1;
    wait_until("the clock", || Timestamp::now().0 >= between);
    tool.feed("send T", numbered(12..17)).ok();

    tool.run("group reset G -t T --to end")
        .fails(4, "group G does not exist");
    tool.ok("group create G");
    tool.ok("group reset G -t T --to start");
    assert_eq!(lag(&tool), 17);
    tool.ok("group reset G -t T --to end --dry-run");
    assert_eq!(lag(&tool), 17);
    tool.ok(&format!("group reset G -t T --to {between}"));
    assert_eq!(tool.ok("group list").rows()[1..], ["G 0 5 T"]);
    assert_eq!(
        tool.ok("group lag G -t T").rows().last().unwrap(),
        "Total 5"
    );
    assert_eq!(
        tool.ok("topic describe T --json").json()["groups"],
        json!(["G"])
    );
    assert_eq!(
        tool.ok("group reset G -t T --to end --json").json()["online"],
        false
    );
    assert_eq!(lag(&tool), 0);

    tool.ok("group delete G");
    tool.run("group lag G").fails(4, "does not exist");
    tool.ok("group create G");
    assert_eq!(tool.ok("group lag G --json").json()["queues"], json!([]));
}

#[test]
fn an_online_group_is_described_and_told_to_move() {
    let (node, tool) = served(Node::serve());
    tool.ok("topic create T --queues 1");
    tool.ok("send T a b c");
    tool.ok("group create G --retries 3");
    tool.ok("group reset G -t T --to start");
    let mut member = join(&node, "CONSUME_PASSIVELY");

    let described = tool.ok("group describe G --json").json();
    assert_eq!(described["members"][0]["clientId"], "host\u{1b}[2J@1");
    assert_eq!(described["brokers"][0]["retries"], 3);
    let text = tool.ok("group describe G");
    assert!(text.out.contains("host\\u001b[2J@1"), "{text:?}");
    assert!(text.rows().contains(&"T 3 paid".to_owned()), "{text:?}");
    tool.run("group delete G").fails(1, "has 1 member online");

    let moved = tool.ok("group reset G -t T --to end --json").json();
    assert_eq!(
        (&moved["online"], &moved["queues"][0]["to"]),
        (&json!(true), &json!(3))
    );
    while member.request().unwrap().request_code() != RequestCode::RESET_CONSUMER_CLIENT_OFFSET {}
}

#[test]
fn a_reset_that_pull_consumers_would_ignore_is_refused() {
    let (node, tool) = served(Node::serve());
    tool.ok("send T a");
    let _member = join(&node, "CONSUME_ACTIVELY");
    tool.run("group reset G -t T --to end")
        .fails(1, "pull consumers online");
}

#[test]
fn status_shows_the_figures_of_live_brokers_and_fails_for_a_hung_one() {
    let started = Timestamp::now().0;
    let ([_namesrv, a, _b], tool) = two_brokers();
    let status = tool.ok("status --json").json();
    assert_eq!(status["nameServers"][0]["brokers"], 2);
    let first = &status["brokers"][0];
    assert_eq!(first["address"], a.broker_addr().to_string());
    assert!(first["bootTime"].as_i64().unwrap() >= started);
    assert!((0.0..=1.0).contains(&first["diskUsedRatio"].as_f64().unwrap()));
    wait_until("a send rate", || {
        tool.ok("send broker-a x");
        tool.ok("status --json").json()["brokers"][0]["inPerSecond"].as_f64() > Some(0.0)
    });

    a.signal(Signal::STOP);
    wait_until("only the hung broker to be down", || {
        let ran = tool.run("status --json --timeout 2s");
        assert_eq!(ran.code, 3, "{ran:?}");
        !ran.out.is_empty()
            && column(ran.json()["brokers"].as_array().unwrap(), "up") == ["false", "true"]
    });
}

#[test]
fn name_servers_are_tried_in_turn_and_their_absence_has_a_remedy() {
    let (node, _) = served(Node::serve());
    let unused = Ports::claim();
    let tool = Tool::new(unused.namesrv());
    for command in ["status", "topic list", "group list", "send T x", "tail T"] {
        tool.run(command)
            .fails(3, "hint: start one with `corestage serve`");
    }
    tool.ok(&format!(
        "send T x -n {};{}",
        unused.namesrv(),
        node.namesrv_addr()
    ));
    tool.run("status -n localhost").fails(2, "HOST:PORT");
    tool.run(&format!("status -n {}", node.broker_addr()))
        .fails(3, "not a name server");
}

#[test]
fn completions_name_the_commands_and_a_full_disk_is_an_error() {
    for shell in ["bash", "zsh", "fish"] {
        let ran = Running::spawn(|it| _ = it.args(["completions", shell]))
            .finish()
            .ok();
        assert!(ran.out.contains("no-follow") && ran.out.contains("doctor"));
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    let running = Running::spawn(|it| _ = it.args(["completions", "bash"]).stdout(full));
    running.finish().fails(1, "cannot write the output");
}

#[test]
fn an_update_keeps_the_attributes_and_the_fields_that_only_5_x_tools_set() {
    let (node, tool) = served(Node::serve());
    let mut admin = connect(&node);
    let topic = json!({"topicName": "T", "attributes": {"+message.type": "FIFO"}});
    let request = Request::new(RequestCode::UPDATE_AND_CREATE_TOPIC_LIST);
    admin
        .call_ok(&request.json_body(&json!({"topicConfigList": [topic]})))
        .unwrap();
    let group = json!({"groupName": "G", "consumeMessageOrderly": true, "attributes": {"+priority.factor": "1"}});
    let request = Request::new(RequestCode::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP);
    admin.call_ok(&request.json_body(&group)).unwrap();

    tool.ok("topic create T --queues 2 --update");
    tool.ok("group create G --retries 2 --update");
    let mut fetch = |code| -> Value {
        let request = Request::new(code).field("topic", "T").field("group", "G");
        admin.call_ok(&request).unwrap().json_body().unwrap()
    };
    let topic = fetch(RequestCode::GET_TOPIC_CONFIG);
    assert_eq!(topic["attributes"], json!({"message.type": "FIFO"}));
    let group = fetch(RequestCode::GET_SUBSCRIPTIONGROUP_CONFIG);
    assert_eq!(group["attributes"], json!({"priority.factor": "1"}));
    assert_eq!(group["consumeMessageOrderly"], true);
}
