package interop;

import static interop.Check.equal;
import static interop.Messages.message;

import java.util.List;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;

/** One script, which every run of the suite plays on Apache RocketMQ and on Corestage. Both must print this. */
final class Comparison {
    private static final String EXPECTED = """
        $ topicStatus -t @TOPIC
        #Broker Name #QID #Min Offset #Max Offset #Last Updated
        broker-a 0 0 4 TIME
        broker-a 1 0 5 TIME
        broker-a 2 0 4 TIME
        broker-a 3 0 0
        $ consumerProgress -g @GROUP
        #Topic #Broker Name #QID #Broker Offset #Consumer Offset #Diff #LastTime
        TOPIC broker-a 0 4 3 1 TIME
        TOPIC broker-a 1 5 0 5 N/A
        TOPIC broker-a 2 4 0 4 N/A
        TOPIC broker-a 3 0 0 0 N/A
        Consume TPS: 0.00
        Diff Total: 10
        $ topicRoute -t @TOPIC
        {
        "brokerDatas":[
        {
        "brokerAddrs":{0:"ADDRESS"
        },
        "brokerName":"broker-a",
        "cluster":"InteropCluster"
        }
        ],
        "filterServerTable":{},
        "queueDatas":[
        {
        "brokerName":"broker-a",
        "perm":6,
        "readQueueNums":4,
        "topicSysFlag":0,
        "writeQueueNums":4
        }
        ]
        }
        $ topicRoute -t @TOPIC -l
        #ClusterName #BrokerName #BrokerAddrs #ReadQueue #WriteQueue #Perm
        InteropCluster broker-a {0=ADDRESS} 4 4 6
        ---
        Total: 1 4 4
        $ queryMsgByKey -t @TOPIC -k wanted
        #Message ID #QID #Offset
        ID 0 0
        ID 1 1
        ID 2 2
        ID 1 4
        ID 2 3
        """;

    private Comparison() {}

    @Scenario
    static void onlyFourSameAsApache(Fixture f) throws Exception {
        Mqadmin tool = new Mqadmin(f);
        tool.prints("updateTopic -c @CLUSTER -t @TOPIC -r 4 -w 4", "success");
        Cluster.awaitRoute(f.topic, 4);
        DefaultMQProducer producer = f.producer();
        for (int i = 0; i < 10; i++) {
            producer.send(keyed(f, i % 4 == 0 ? "wanted other" : "other"), f.queue(i % 3));
        }
        producer.send(List.of(keyed(f, "other"), keyed(f, "wanted")), f.queue(1));
        Message delayed = keyed(f, "wanted");
        delayed.setDelayTimeLevel(1);
        producer.send(delayed, f.queue(2));
        f.awaitStored(2, 4);
        Progress.haveConsumed(f, 3);
        tool.comesToPrint("queryMsgByKey -t @TOPIC -k wanted", " 2 3$");

        StringBuilder transcript = new StringBuilder();
        for (String command : List.of("topicStatus -t @TOPIC", "consumerProgress -g @GROUP", "topicRoute -t @TOPIC",
            "topicRoute -t @TOPIC -l", "queryMsgByKey -t @TOPIC -k wanted")) {
            transcript.append("$ ").append(command).append('\n').append(general(f, tool.prints(command).text()));
        }
        equal(EXPECTED, transcript.toString(), "the transcript");
    }

    /** Each gets a store time of its own, since that is what orders the matches of different shards. */
    private static Message keyed(Fixture f, String keys) throws InterruptedException {
        Thread.sleep(2);
        Message message = message(f.topic, "body");
        message.setKeys(keys);
        return message;
    }

    /** Without ids, addresses and times. */
    private static String general(Fixture f, String text) {
        return text.replace(f.topic, "TOPIC").replace(Cluster.BROKER, "ADDRESS").replaceAll("\\b[0-9A-F]{32,}\\b", "ID")
            .replaceAll("20\\d\\d-\\d\\d-\\d\\d [\\d:,]+", "TIME").replaceAll("-{9,}", "---")
            .lines().filter(line -> !line.isEmpty()).collect(Collectors.joining("\n", "", "\n"));
    }
}
