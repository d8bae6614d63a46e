package interop;

import static interop.Check.await;
import static interop.Check.equal;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

/** The brokers of a replicated group, which the runner knows by their places in {@link #ADDRESSES}. */
final class Replicas {
    static final List<String> ADDRESSES = List.of(System.getenv("INTEROP_REPLICAS").split(","));

    private static final int PULL_RETRY_IMMEDIATELY = 20;
    private static final int CALL_MILLIS = 3000;

    private Replicas() {}

    /** Has the runner send a signal or {@code start} a broker, and returns once the name server shows it. */
    static void order(String verb, int broker, String... settings) throws IOException {
        System.out.println("=== ORDER " + verb + " " + broker + " " + String.join(" ", settings));
        equal((int) '\n', System.in.read(), "the runner's answer");
    }

    static String master() throws InterruptedException {
        return await("a master", () -> Cluster.api().getTopicRouteInfoFromNameServer("TBW102", CALL_MILLIS)
            .getBrokerDatas().get(0).getBrokerAddrs().get(0L), Objects::nonNull);
    }

    /** Outlasts an election. */
    static void createTopic(String topic, int queues) throws InterruptedException {
        await("the topic to be made", () -> {
            Cluster.api().createTopic(master(), "TBW102", new TopicConfig(topic, queues, queues, Cluster.READ_WRITE),
                CALL_MILLIS);
            return true;
        }, made -> made);
        Cluster.awaitRoute(topic, queues);
    }

    /** A member answers from its own copy only on a connection that does nothing but read. */
    static Line connect(String broker) throws IOException {
        return Line.to(broker, CALL_MILLIS);
    }

    /** The next few messages in one broker's copy of a queue. */
    static List<MessageExt> pull(String broker, String topic, int queueId, long offset) throws Exception {
        try (Line line = connect(broker)) {
            return pull(line, topic, queueId, offset);
        }
    }

    static List<MessageExt> pull(Line broker, String topic, int queueId, long offset) throws Exception {
        RemotingCommand reply = broker.call(Wire.pull(topic, queueId, offset).request);
        boolean isAtEnd = reply.getCode() == Wire.PULL_NOT_FOUND || reply.getCode() == PULL_RETRY_IMMEDIATELY;
        return isAtEnd ? List.of() : Wire.records(reply);
    }

    /** One broker's copy of a queue, whose offsets must count up from zero. */
    static List<MessageExt> read(String broker, String topic, int queueId) throws Exception {
        List<MessageExt> all = new ArrayList<>();
        try (Line line = connect(broker)) {
            for (List<MessageExt> next; !(next = pull(line, topic, queueId, all.size())).isEmpty();) {
                for (MessageExt message : next) {
                    equal((long) all.size(), message.getQueueOffset(), "the next offset in " + topic + " at " + broker);
                    all.add(message);
                }
            }
        }
        return all;
    }

    static void awaitQueue(String broker, String topic, int queueId, List<String> texts) throws InterruptedException {
        Check.awaitEqual(texts, () -> Messages.bodies(read(broker, topic, queueId)), "the queue at " + broker);
    }
}
