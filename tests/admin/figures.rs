//! Rates and totals.

use corestage::protocol::body::KvTable;

use super::*;
use crate::traffic::pull;

fn traffic(name: &str, key: &str) -> Request {
    let request = Request::new(Code::VIEW_BROKER_STATS_DATA);
    request.field("statsName", name).field("statsKey", key)
}

#[test]
fn the_runtime_figures_count_the_traffic_of_every_core() {
    let (node, mut user) = stocked(Node::serve());
    let mut other = User::of(&node);
    other.produce(draft("T", 1, "m"));
    assert_eq!(other.send_code(draft("T", 9, "m")), 1);
    let pulled = [user.pull(pull("T", 0, 0)), other.pull(pull("T", 1, 0))];
    let bytes: usize = pulled.iter().map(|it| it.body().len()).sum();
    let first = user.message("T", 0, 0).store_time();

    let KvTable { table } = user.body(Request::new(Code::GET_BROKER_RUNTIME_INFO));
    let number = |key: &str| table[key].parse::<i64>().unwrap();
    let totals = [
        "msgPutTotalTodayNow",
        "msgGetTotalTodayNow",
        "putMessageFailedTimes",
    ];
    assert_eq!(totals.map(number), [5, 8, 1]);
    assert_eq!(number("putMessageSizeTotal"), bytes as i64);
    assert!(number("commitLogMaxOffset") > bytes as i64);
    assert_eq!(number("earliestMessageTimeStamp"), first.0);
    assert!(number("bootTimestamp") <= first.0);
    let rates = Vec::from_iter(
        table["putTps"]
            .split(' ')
            .map(|it| it.parse::<f64>().unwrap()),
    );
    assert!(
        rates.len() == 3 && rates[2] > 0.0 && rates[2] <= 5.0,
        "{rates:?}"
    );
    // rocketmq-exporter drops all of a broker's figures if it cannot parse one of these.
    let whole = "bootTimestamp brokerVersion commitLogMinOffset dispatchBehindBytes dispatchMaxBuffer getMessageEntireTimeMax \
        msgGetTotalTodayMorning msgGetTotalYesterdayMorning msgPutTotalTodayMorning msgPutTotalYesterdayMorning pageCacheLockTimeMills \
        putMessageEntireTimeMax putMessageTimesTotal remainTransientStoreBufferNumbs startAcceptSendRequestTimeStamp";
    assert!(whole.split(' ').all(|key| number(key) >= 0));
    for pool in ["send", "pull", "query"] {
        let figures = ["Size", "Capacity", "HeadWaitTimeMills"];
        assert!(
            figures
                .iter()
                .all(|it| number(&format!("{pool}ThreadPoolQueue{it}")) >= 0)
        );
    }
    assert_eq!(table["putMessageDistributeTime"].split(' ').count(), 13);
    assert_eq!(table["getTransferedTps"], table["getTransferredTps"]);
    assert!((0.0..=1.0).contains(&table["commitLogDiskRatio"].parse::<f64>().unwrap()));
}

#[test]
fn traffic_is_counted_by_topic_and_group_from_the_first_message() {
    let (_node, mut user) = stocked(Node::serve());
    let bytes = user.pull(pull("T", 0, 1)).body().len();
    let pair = format!("T@{GROUP}");
    for (name, key, sum, each) in [
        ("TOPIC_PUT_NUMS", "T", 4, 1),
        ("BROKER_PUT_NUMS", "DefaultCluster", 4, 1),
        ("GROUP_GET_NUMS", &pair, 2, 2),
        ("GROUP_GET_SIZE", &pair, bytes, bytes),
    ] {
        let day = &user.value(traffic(name, key))["statsDay"];
        assert_eq!(
            (&day["sum"], &day["avgpt"]),
            (&json!(sum), &json!(each as f64)),
            "{name}"
        );
    }
    for (name, key) in [
        ("TOPIC_PUT_NUMS", "U"),
        ("SNDBCK_PUT_NUMS", &pair),
        ("OTHER", "T"),
    ] {
        assert_eq!(user.refusal(traffic(name, key)).0, 1);
    }
}
