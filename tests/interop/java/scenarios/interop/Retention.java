package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.require;
import static interop.Messages.message;
import static interop.Messages.numbered;

import java.util.List;
import java.util.Objects;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;

/** A consumer that is away for a while misses nothing, whatever happens to the disk or the clock. */
final class Retention {
    private static final int UPDATE_BROKER_CONFIG = 25;
    private static final int GET_MIN_OFFSET = 31;
    private static final int DELETE_EXPIRED_COMMITLOG = 329;
    private static final int BACKLOG = 290;

    private Retention() {}

    @Scenario
    static void retentionOnShortDisk(Fixture f) throws Exception {
        DefaultMQProducer producer = f.producer();
        List<String> backlog = sendWhileAway(f, producer);
        Cluster.order("fill 89");
        clean();
        equal(0L, minOffset(f), "the first offset at 89%");

        Cluster.order("fill 92");
        String remark = await("a refusal", () -> refusal(f, producer), Objects::nonNull);
        require(remark.contains("the group " + f.group + " is behind on the topic " + f.topic), remark);
        f.consume().awaitAll(backlog);
        await("a send to be accepted", () -> refusal(f, producer), Objects::isNull);
        require(minOffset(f) > 0, "consumed messages made the room");
    }

    /** With no retention time everything has expired, as after a jump of the clock. */
    @Scenario
    static void retentionPastExpiry(Fixture f) throws Exception {
        DefaultMQProducer producer = f.producer();
        List<String> backlog = sendWhileAway(f, producer);
        new Wire(UPDATE_BROKER_CONFIG).carrying("fileReservedTime=0").expect(Wire.SUCCESS, "the update");
        clean();
        f.consume().awaitExactly(backlog);
        awaitEqual(BACKLOG + 1L, () -> Cluster.committed(f.group, f.topic, 1), "the committed offset");
        clean();
        require(minOffset(f) > BACKLOG / 2, "consumed messages expire");
    }

    /** The group reads one message and leaves. The backlog takes about a quarter of the disk. */
    private static List<String> sendWhileAway(Fixture f, DefaultMQProducer producer) throws Exception {
        f.createTopic(1);
        producer.send(message(f.topic, "first"));
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer leaver = f.consumer(consumer -> consumer.registerMessageListener(inbox.concurrently()));
        awaitEqual(1L, () -> Cluster.committed(f.group, f.topic, 1), "the committed offset");
        leaver.shutdown();
        List<String> backlog = numbered("unread", BACKLOG);
        for (String text : backlog) {
            Message message = message(f.topic, text);
            message.putUserProperty("padding", "x".repeat(28_000));
            producer.send(message);
        }
        return backlog;
    }

    /** Returns once a whole pass of retention has run. */
    private static void clean() throws Exception {
        new Wire(DELETE_EXPIRED_COMMITLOG).expect(Wire.SUCCESS, "the request to clean");
    }

    private static long minOffset(Fixture f) throws Exception {
        Wire request = new Wire(GET_MIN_OFFSET).with("topic", f.topic).with("queueId", 0);
        return Long.parseLong(Wire.succeeded(request.call()).getExtFields().get("offset"));
    }

    private static String refusal(Fixture f, DefaultMQProducer producer) throws Exception {
        try {
            producer.send(message(f.topic, "probe"), f.queue(0));
            return null;
        } catch (MQBrokerException refused) {
            return refused.getErrorMessage();
        }
    }
}
