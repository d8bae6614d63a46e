package interop;

import static interop.Check.equal;
import static interop.Check.fails;
import static interop.Messages.bodies;
import static interop.Messages.message;

import java.util.List;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageDecoder;

/** Illegal requests get upstream's codes, and store nothing. */
final class Refusals {
    private static final int WRITE_ONLY = 2;

    private Refusals() {}

    @Scenario
    static void illegalMessages(Fixture f) throws Exception {
        f.createTopic(1);
        DefaultMQProducer producer = f.producer();
        producer.setMaxMessageSize(Integer.MAX_VALUE);
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        Message wordy = message(f.topic, "wordy");
        wordy.putUserProperty("long", "x".repeat(Short.MAX_VALUE));
        for (Message illegal : List.of(new Message(f.topic, new byte[(4 << 20) + 1]), wordy)) {
            int code = fails(MQBrokerException.class, () -> producer.send(illegal, f.queue(0))).getResponseCode();
            equal(Wire.MESSAGE_ILLEGAL, code, "the answer to an oversized message");
        }

        Wire.send("no spaces", "x").expect(Wire.SYSTEM_ERROR, "a bad topic name");
        Wire.send("t".repeat(128), "x").expect(Wire.SYSTEM_ERROR, "a long topic name");
        Wire.send("SCHEDULE_TOPIC_XXXX", "x").expect(Wire.NO_PERMISSION, "a reserved topic");
        Wire.send(f.topic, "x").with("queueId", 1).expect(Wire.SYSTEM_ERROR, "a queue out of range");
        Wire.send(f.topic + "-absent", "x").with("defaultTopic", f.topic)
            .expect(Wire.TOPIC_NOT_EXIST, "a topic that cannot be created");
        Wire.send(f.topic, "").carrying(MessageDecoder.encodeMessages(List.of(message(f.topic, "x"))))
            .with("batch", true).with("properties", "DELAY\u00011").expect(Wire.MESSAGE_ILLEGAL, "a delayed batch");
        new Wire(9999).expect(Wire.REQUEST_CODE_NOT_SUPPORTED, "an unknown request");

        equal(0L, producer.send(message(f.topic, "legal")).getQueueOffset(), "the first legal message's offset");
        equal(List.of("legal"), bodies(f.awaitStored(0, 1)), "the queue");
    }

    @Scenario
    static void illegalPulls(Fixture f) throws Exception {
        Wire.pull(f.topic, 0, 0).expect(Wire.TOPIC_NOT_EXIST, "an unknown topic");
        Cluster.createTopic(f.topic, 1, WRITE_ONLY);
        Wire.pull(f.topic, 0, 0).expect(Wire.NO_PERMISSION, "a write-only topic");
        f.createTopic(1);
        Wire.pull(f.topic, 0, 0).expect(Wire.PULL_NOT_FOUND, "an empty queue");
        Wire.pull(f.topic, 1, 0).expect(Wire.SYSTEM_ERROR, "a queue out of range");
    }
}
