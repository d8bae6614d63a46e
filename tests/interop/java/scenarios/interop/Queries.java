package interop;

import static interop.Check.await;
import static interop.Check.awaitEqual;
import static interop.Check.equal;
import static interop.Check.fails;
import static interop.Messages.bodies;
import static interop.Messages.body;
import static interop.Messages.message;
import static interop.Messages.numbered;
import static interop.Messages.sorted;

import java.util.List;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** Finding messages by key, unique key, offset id and time. */
@SuppressWarnings("deprecation") // The clients' query methods are deprecated in favour of the admin tool's.
final class Queries {
    private static final long HOUR_MILLIS = 3_600_000;

    private Queries() {}

    static List<MessageExt> byKey(DefaultMQProducer client, String topic, String key) throws Exception {
        return client.queryMessage(topic, key, 64, 0, Long.MAX_VALUE).getMessageList();
    }

    private static Message keyed(Fixture f, String text, String... keys) {
        Message keyed = message(f.topic, text);
        keyed.setKeys(List.of(keys));
        return keyed;
    }

    @Scenario
    static void queryByKey(Fixture f) throws Exception {
        f.createTopic(4);
        DefaultMQProducer producer = f.producer();
        List<String> texts = numbered("keyed", 8);
        for (int i = 0; i < texts.size(); i++) {
            producer.send(keyed(f, texts.get(i), "shared", "键" + i), f.queue(i % 4));
        }
        awaitEqual(texts, () -> sorted(bodies(byKey(producer, f.topic, "shared"))), "the matches from every queue");
        equal(List.of(texts.get(5)), bodies(byKey(producer, f.topic, "键5")), "the match of a second key");
        equal(3, producer.queryMessage(f.topic, "shared", 3, 0, Long.MAX_VALUE).getMessageList().size(), "the limit");
        fails(MQClientException.class, () -> byKey(producer, f.topic, "absent"));
        long past = System.currentTimeMillis() - HOUR_MILLIS;
        fails(MQClientException.class, () -> producer.queryMessage(f.topic, "shared", 64, 0, past));
    }

    /** "Aa" and "BB" have one Java hash. The client would filter the stranger out, so this asks bare. */
    @Scenario
    static void queryComparesRealKey(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        producer.send(keyed(f, "stranger", "BB"));
        producer.send(keyed(f, "wanted", "Aa"));
        List<String> found = await("the match", () -> bodies(Wire.records(new Wire(Wire.QUERY_MESSAGE)
            .with("topic", f.topic).with("key", "Aa").with("maxNum", 64)
            .with("beginTimestamp", 0).with("endTimestamp", Long.MAX_VALUE).call())), all -> all.contains("wanted"));
        equal(List.of("wanted"), found, "the matches");
    }

    @Scenario
    static void queryById(Fixture f) throws Exception {
        f.createTopic(4);
        DefaultMQProducer producer = f.producer();
        var admin = Cluster.instance(producer).getMQAdminImpl();
        for (int id = 0; id < 4; id++) {
            String text = "in queue " + id;
            SendResult sent = producer.send(message(f.topic, text), f.queue(id));
            // Not viewMessage, which first reads a unique key as an address and dials it.
            awaitEqual(text, () -> body(admin.queryMessageByUniqKey(f.topic, sent.getMsgId())), "the unique match");
            MessageExt viewed = producer.viewMessage(f.topic, sent.getOffsetMsgId());
            equal(List.of(text, id, sent.getMsgId()), List.of(body(viewed), viewed.getQueueId(), viewed.getMsgId()),
                "the message at an offset id");
        }
    }

    @Scenario
    static void queryByTime(Fixture f) throws Exception {
        f.createTopic(2);
        DefaultMQProducer producer = f.producer();
        for (String text : numbered("timed", 5)) {
            f.send(producer, 1, List.of(text));
            long sent = System.currentTimeMillis();
            await("the clock to move on", System::currentTimeMillis, now -> now > sent + 10);
        }
        List<MessageExt> stored = f.awaitStored(0, 5);
        MessageQueue queue = f.queue(0);
        for (MessageExt one : stored) {
            equal(one.getQueueOffset(), producer.searchOffset(queue, one.getStoreTimestamp()), "the offset at a time");
            equal(one.getQueueOffset(), producer.searchOffset(queue, one.getStoreTimestamp() - 1), "just before it");
        }
        long first = stored.get(0).getStoreTimestamp();
        equal(0L, producer.searchOffset(queue, first - HOUR_MILLIS), "the offset long before");
        equal(0L, producer.searchOffset(f.queue(1), first), "the offset in an empty queue");
        equal(first, producer.earliestMsgStoreTime(queue), "the earliest store time");
    }
}
