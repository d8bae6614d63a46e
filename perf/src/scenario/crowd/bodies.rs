//! Requests whose lists are as long as the limits allow, and ones that fill a frame and must be refused.

use anyhow::{Result, ensure};
use corestage::model::limits::{CONNECTION_GROUPS_MAX, GROUP_SUBSCRIPTIONS_MAX, LOCK_QUEUES_MAX};
use corestage::protocol::body::LockedQueues;
use corestage::protocol::{Request, RequestCode as Code, SendHeader};
use corestage_shards::record::sys_flag;
use serde_json::{Value, json};

use super::Probe;
use crate::client::{GROUP, PATIENCE};
use crate::clock;
use crate::report::Report;

pub const TURN_MILLIS: f64 = 20.0;
const REFUSED_BYTES: usize = 15_000_000;
const TOPICS: usize = 100_000;
const ZSTD: i32 = 2 << 8;

pub fn run(probe: &Probe, report: &mut Report) -> Result<()> {
    refuse_long_lists(probe, report)?;
    show_zstd_body(probe, report)?;
    join_and_lock(probe, report)?;

    let topics = list(TOPICS, |n| json!({"topicName": format!("topic-{n}")}));
    let create = Request::new(Code::UPDATE_AND_CREATE_TOPIC_LIST)
        .json_body(&json!({"topicConfigList": topics}));
    probe.measure(report, "100,000 new topics", || {
        Ok(probe.connect()?.call_ok(&create).map(drop)?)
    })
}

fn list(len: usize, element: impl Fn(usize) -> Value) -> Value {
    (0..len).map(element).collect()
}

fn refuse_long_lists(probe: &Probe, report: &mut Report) -> Result<()> {
    let (client, elements) = (
        &mut probe.connect()?,
        vec!["{}"; REFUSED_BYTES / 3].join(","),
    );
    for (name, code, before, after) in [
        (
            "heartbeat of 15 MB",
            Code::HEART_BEAT,
            r#"{"clientID":"c","consumerDataSet":[{"groupName":"g","subscriptionDataSet":["#,
            "]}]}",
        ),
        (
            "locks of 15 MB",
            Code::LOCK_BATCH_MQ,
            r#"{"clientId":"c","consumerGroup":"g","mqSet":["#,
            "]}",
        ),
        (
            "topics of 15 MB",
            Code::UPDATE_AND_CREATE_TOPIC_LIST,
            r#"{"topicConfigList":["#,
            "]}",
        ),
        (
            "groups of 15 MB",
            Code::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP_LIST,
            r#"{"groupConfigList":["#,
            "]}",
        ),
    ] {
        let request = Request::new(code).body([before, &elements, after].concat());
        let answer = probe.measure(report, name, || Ok(client.call(&request)?))?;
        ensure!(answer.success().is_err(), "the broker took the {name}");
    }
    Ok(())
}

fn show_zstd_body(probe: &Probe, report: &mut Report) -> Result<()> {
    // A window of 128 MiB, and blocks that each repeat one byte 128 Ki times.
    let body = [
        &[0x28, 0xB5, 0x2F, 0xFD, 0x00, 0x88][..],
        &[0x02, 0x00, 0x10, b'x'].repeat(9000),
    ]
    .concat();
    probe.cluster.create_topic("zstd", 1)?;
    let (mut client, mut header) = (probe.connect()?, SendHeader::new(GROUP, "zstd", 0));
    header.sys_flag = sys_flag::COMPRESSED | ZSTD;
    let sent =
        client.send_with(|to, out| header.write(out, Code::SEND_MESSAGE_V2, to).finish(&body))?;
    let id: String = client.response(sent)?.success()?.required("msgId")?;
    let page = probe.measure(report, "zstd body of 36 KB", || {
        probe.get(&format!("/api/message?id={id}"))
    })?;
    ensure!(
        page.contains("xxxx"),
        "the console does not show the body: {page}"
    );
    Ok(())
}

fn join_and_lock(probe: &Probe, report: &mut Report) -> Result<()> {
    let subscriptions = |len| {
        list(
            len,
            |n| json!({"topic": format!("topic-{n}"), "subString": "a || b"}),
        )
    };
    let consumer =
        |group: &str, len| json!({"groupName": group, "subscriptionDataSet": subscriptions(len)});
    let heartbeat = |consumers: Value| {
        Request::new(Code::HEART_BEAT)
            .json_body(&json!({"clientID": "c", "consumerDataSet": consumers}))
    };
    let wide = heartbeat(json!([consumer(GROUP, GROUP_SUBSCRIPTIONS_MAX)]));
    let many = heartbeat(list(CONNECTION_GROUPS_MAX, |n| {
        consumer(&format!("group-{n}"), 1)
    }));
    let (mut client, readers) = (
        probe.connect()?,
        Request::new(Code::QUERY_TOPIC_CONSUME_BY_WHO).field("topic", "topic-0"),
    );
    for (name, heartbeat) in [("10,000 subscriptions", wide), ("10,000 groups", many)] {
        probe.measure(report, name, || {
            probe.connect()?.call_ok(&heartbeat)?;
            clock::retry(PATIENCE, || {
                let left: Value = client.call_ok(&readers)?.json_body()?;
                ensure!(
                    left["groupList"] == json!([]),
                    "a closed connection is still a member"
                );
                Ok(())
            })
        })?;
    }

    let queues = list(
        LOCK_QUEUES_MAX,
        |id| json!({"topic": "locked", "brokerName": "b", "queueId": id}),
    );
    let locks = json!({"clientId": "c", "consumerGroup": GROUP, "mqSet": queues});
    let request = Request::new(Code::LOCK_BATCH_MQ).json_body(&locks);
    let answer = probe.measure(report, "65,536 locks", || Ok(client.call_ok(&request)?))?;
    let granted = answer.json_body::<LockedQueues>()?.locked.len();
    ensure!(
        granted == LOCK_QUEUES_MAX,
        "only {granted} locks were granted"
    );
    Ok(())
}
